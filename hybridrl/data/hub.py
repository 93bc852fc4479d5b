"""Data sets that the `datasets` library opens: on the hub, or saved with `save_to_disk`."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hybridrl.errors import HubUnavailableError, InputError, first_line

log = logging.getLogger("hybridrl")

_TIMEOUT_S = 10


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )


def open_saved(folder: Path, splits: Sequence[str]) -> Any:
    import datasets

    try:
        saved = datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"Cannot read the saved data set {folder}: {error}") from None
    return _pick_split(saved, splits, str(folder)) if isinstance(saved, dict) else saved


def open_hub(name: str, config: str | None, splits: Sequence[str]) -> Any:
    fault = _fault_in_reaching(name)
    try:
        with _cache_only() if fault else contextlib.nullcontext():
            loaded = _load(name, config)
    # The library, its file systems and its HTTP client share no family of exceptions.
    except Exception as error:
        if not fault and isinstance(error, ValueError):
            reason = str(error).partition("Example of usage")[0].strip()
            raise InputError(f"{name}: {reason} Set the source's 'config'.") from None
        raise HubUnavailableError(
            f"'{name}' is no local file or folder, and cannot be fetched from the Hugging Face hub "
            f"({fault or _summary(error)}). Check the name, the network and HF_TOKEN, or give a "
            "local file."
        ) from None
    if fault:
        log.warning(f"Using the cached copy of {name}, since the hub does not give it ({fault}).")
    return _pick_split(loaded, splits, name)


def _fault_in_reaching(name: str) -> str | None:
    """One request with a deadline, since `datasets` itself retries for minutes."""
    import huggingface_hub

    try:
        huggingface_hub.dataset_info(name, timeout=_TIMEOUT_S)
    except Exception as error:
        return _summary(error)
    return None


@contextlib.contextmanager
def _cache_only() -> Iterator[None]:
    import datasets.config
    import huggingface_hub.constants

    before = datasets.config.HF_HUB_OFFLINE, huggingface_hub.constants.HF_HUB_OFFLINE
    datasets.config.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        datasets.config.HF_HUB_OFFLINE, huggingface_hub.constants.HF_HUB_OFFLINE = before


def _load(name: str, config: str | None) -> Any:
    import datasets

    try:
        return datasets.load_dataset(name, config)
    except ValueError as error:
        # GSM8K has several configs, and declares none of them the default.
        if config is None and "main" in str(error):
            return datasets.load_dataset(name, "main")
        raise


def _pick_split(loaded: Any, splits: Sequence[str], name: str) -> Any:
    for split in splits:
        if split in loaded:
            return loaded[split]
    raise InputError(
        f"{name} has no split {' or '.join(splits)}. Name one of {', '.join(loaded)}, as in "
        f"{{path: {name}, split: {next(iter(loaded), 'train')}}}."
    )


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error):.160}"
