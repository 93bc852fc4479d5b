"""Reading a recipe's file, so that what a run has stored there means what it meant to that run."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hybridrl.core import run_files
from hybridrl.core.config import limits, loading


def read_recipe(file: str | Path) -> Mapping[str, Any]:
    values = _with_code_of_cells(loading.read_yaml(file))
    return _in_its_folder(values, Path(file).expanduser().resolve())


def _with_code_of_cells(values: dict[str, Any]) -> dict[str, Any]:
    """Put a notebook's functions in place of their names, by which a run stores them.

    With a name alone, no edit would be noticed and no other process would find them.
    """
    notebook = sys.modules["__main__"]

    def live(value: Any, key: object = None) -> Any:
        if isinstance(value, dict) and key not in ("args", "settings", "rows"):
            return {name: live(each, name) for name, each in value.items()}
        if isinstance(value, list) and key != "rows":
            return [live(each) for each in value]
        if isinstance(value, str) and value.startswith("__main__:"):
            return getattr(notebook, value.removeprefix("__main__:"), value)
        return value

    if hasattr(notebook, "__file__"):
        return values
    limits.check_size(values)
    return {name: live(each, name) for name, each in values.items()}


def _in_its_folder(values: dict[str, Any], file: Path) -> Mapping[str, Any]:
    """Make a run's own recipe mean the folder that it is in, wherever that has been copied to."""
    folder = file.parent
    if file.name != run_files.RECIPE or not run_files.is_a_run(folder):
        return values
    values = loading.merge(values, {"run.dir": str(folder)})
    for section in (each for each in values.values() if isinstance(each, dict)):
        model = re.search(rf"/({run_files.INITIAL}/[^/]+)$", str(section.get("path")))
        if model and (folder / model[1]).exists():
            section["path"] = str(folder / model[1])
    data = values["data"] if isinstance(values.get("data"), dict) else {}
    for sources in (data.get("train"), data.get("eval")):
        for source in sources if isinstance(sources, list) else ():
            path = source.get("path") if isinstance(source, dict) else None
            rows = re.search(rf"/({run_files.DATA}/(train|eval)-\d+/rows\.jsonl)$", str(path))
            if rows and (folder / rows[1]).exists():
                source["path"] = str(folder / rows[1])
    return values
