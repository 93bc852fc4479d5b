"""Environment variables in a recipe, and the form in which a recipe is stored: with no secret.

A stored recipe has `${env:NAME}` in each secret's place, so that it still runs once NAME is set.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hybridrl.core.config.data import as_sources
from hybridrl.core.errors import InputError
from hybridrl.core.redaction import HIDDEN, Secret, remember

Key = tuple[str, ...]

_VARIABLE = re.compile(r"\$\{env:(\w+)\}")
_FREE_FORM = {"args", "settings", "vllm_args", "sglang_args", "chat_template_args"}

_SECRET_NAME = re.compile(
    r"(api|access|auth|secret|private)_?(key|token)|passw(or)?d|passphrase|credential"
    r"|authorization|secrets?(_?\d*|_value)$|(^|_)(auth|cookies?|bearer|sig|signature)$|._pwd$"
)
_NAMES_A_SECRET = re.compile(r"_(env|var|variable|file|path|name)$")
_KEY_OR_TOKEN = re.compile(r"((^|_)keys?|token)_?\d*$")
_OF_THE_TASK = re.compile(
    r"(^|_)(eos|bos|eot|pad|unk|sep|mask|stop|start|end|special|think|image|answer|label|column"
    r"|field|input|output|prompt|response|score|reward|sort|group)_?(keys?|token)$"
)
_IN_A_URL = re.compile(
    r"://[^/\s:@{]*:(?!\d+/)(?P<secret>[^\s@]{1,200}(?:@[^/\s@]{1,200})*)@"
    r"|://(?P<token>[^/\s:@]{16,})@"
)
_ASSIGNED = re.compile(r"(?<![\w-])(?P<name>[\w-]{1,40})=(?P<value>[^\s&#;,'\"]+)")
_LABELLED = re.compile(
    r"(?:(?:api.?key|(?:access|auth|api).?token|password)['\"]?: *|--(?:api.?key|token|password) +)"
    r"['\"]?([^\s&#;,'\"]{6,})",
    re.IGNORECASE,
)
_RANDOM = re.compile(r"[A-Za-z0-9]{16}|[0-9a-f]{8}(-[0-9a-f]{4}){3}")
_ISSUED = re.compile(
    r"(?<![\w-])(?:(?:sk-|gsk_|xai-|hf_|gh[pousr]_|github_pat_|xox[abp]-|AKIA|AIza|eyJ)"
    r"(?=[\w.-]{,60}[A-Z0-9])[\w.-]{16,}|(?:(?<=Bearer )|(?<=: Basic ))[\w.~+/=-]{8,})"
)

as_written: dict[tuple[str, str], str] = {}
"""For a setting's name and the text that variables gave it, the text as the recipe had it."""


def with_variables(values: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each `${env:NAME}` in a recipe's values, and mark the secrets in them."""
    return dict(_mapped(_mapped(values, (), _expanded), (), _marked))


def remember_variables() -> None:
    """Hide the secrets among this process's variables, which the user's programs inherit."""
    for name, value in os.environ.items():
        if is_secret(name, value):
            remember(value)


def without_secrets(values: Mapping[str, Any], key: Key = ()) -> dict[str, Any]:
    """Return a recipe's values as they may be stored, shown and sent."""
    return dict(_mapped(values, key, _stored))


def comparable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a recipe's values with nothing that tells one secret from another, or from none."""

    def blanked(value: Any, key: Key) -> Any:
        if not (isinstance(stored := _stored(value, key), str) and _VARIABLE.search(stored)):
            return value
        return None if _is_named_secret(key, value) else _VARIABLE.sub(HIDDEN, stored)

    return dict(_mapped(values, (), blanked))


def variables_in(stored: Mapping[str, Any]) -> dict[str, str]:
    """Map each variable that a stored recipe names to the dotted key that needs it."""
    found: dict[str, str] = {}

    def note(value: Any, key: Key) -> None:
        found.update(dict.fromkeys(_VARIABLE.findall(str(value)), ".".join(key)))

    _mapped(stored, (), note)
    return found


def fingerprints_of_variables(values: Mapping[str, Any]) -> dict[str, str]:
    """Hash the values that are stored by a variable's name, and that are no secrets by name."""
    found = {}

    def note(value: Any, key: Key) -> None:
        names = _VARIABLE.findall(str(_stored(value, key)))
        if names and not (any(map(is_secret, names)) or _is_named_secret(key, "")):
            text = str(value)
            for secret in secrets_in(text):
                text = text.replace(secret, HIDDEN)
            digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()
            found[f"value of {'.'.join(key)}"] = digest[:16]

    rollout = {name: x for name, x in values.get("rollout", {}).items() if name not in _FREE_FORM}
    _mapped({**values, "rollout": rollout}, (), note)
    return found


def is_secret(name: str, value: str | None = None) -> bool:
    """Tell by its name whether a value is a secret. `eos_token` and `key: answer` are none."""
    name = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if _SECRET_NAME.search(name):
        return not _NAMES_A_SECRET.search(name)
    if not _KEY_OR_TOKEN.search(name) or _OF_THE_TASK.search(name):
        return False
    plain = r"<.*>|\[.*\]|\W*|.{,3}" + (r"|[a-z]{1,12}([_.][a-z]{1,12})*" if "key" in name else "")
    return not (value and re.fullmatch(plain, value))


def unmistakable_in(text: str) -> list[str]:
    """Find the passwords in URLs, and the keys that have a well-known issuer's form."""
    in_urls = [each["secret"] or each["token"] for each in _IN_A_URL.finditer(text)]
    return [*in_urls, *_ISSUED.findall(text)]


def secrets_in(text: str) -> list[str]:
    """Find those, a value that follows a secret's name, and a random one in a URL's query."""
    found, has_url = unmistakable_in(text) + _LABELLED.findall(text), "://" in text
    for each in _ASSIGNED.finditer(text):
        in_query = has_url and text[each.start() - 1 : each.start()] in ("?", "&")
        if is_secret(each["name"], each["value"]) or (in_query and _RANDOM.search(each["value"])):
            found.append(each["value"])
    return sorted(dict.fromkeys(x for x in found if "${env:" not in x), key=len, reverse=True)


def _mapped(value: Any, key: Key, change: Callable[[Any, Key], Any]) -> Any:
    """Apply `change` to every single value but those in rows of data."""
    if key in (("data", "train"), ("data", "eval")) and not isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = as_sources(value)
    if key[:1] == ("data",) and key[3:] == ("rows",):
        return value
    if type(value) is dict or (isinstance(value, Mapping) and not _is_free_form(key)):
        return {name: _mapped(each, (*key, str(name)), change) for name, each in value.items()}
    if type(value) in (list, tuple):
        keys = ((*key, str(n), *_label_of(value, n)) for n in range(len(value)))
        return type(value)(_mapped(x, at, change) for x, at in zip(value, keys, strict=True))
    return change(value, key)


def _label_of(items: Sequence[Any], at: int) -> Key:
    """Return the option or header that marks an item as secret, as in `["--api-key", KEY]`."""
    label = items[at - 1] if at and isinstance(items[at - 1], str) else ""
    pair = re.fullmatch(r"[\w-]{1,40}", label) and (label.startswith("-") or len(items) == 2)
    return (label,) if pair and _SECRET_NAME.search(label.lower().replace("-", "_")) else ()


def _expanded(value: Any, key: Key) -> Any:
    if not (isinstance(value, str) and (names := _VARIABLE.findall(value))):
        return value
    for name in names:
        if name not in os.environ:
            raise InputError(
                f"{'.'.join(key)}: the environment variable {name} is not set. Set it, or give "
                "this key its value."
            )
    text = _VARIABLE.sub(lambda found: os.environ[found[1]], value)
    secret = _is_named_secret(key, "") or any(map(is_secret, names))
    if not secret:
        if not _is_free_form(key):
            return text
        with contextlib.suppress(ValueError):
            if isinstance(number := json.loads(text), int | float):
                return number
    as_written[_name_in(key), text] = value
    hidden = [os.environ[x] for x in names if secret or len(os.environ[x]) >= 16]
    return Secret(text, tuple(filter(None, hidden)))


def _marked(value: Any, key: Key) -> Any:
    parts = _secrets_of(value, key)
    if parts and isinstance(value, str):
        return Secret(value, (*getattr(value, "parts", ()), *parts))
    return value


def _stored(value: Any, key: Key) -> Any:
    if isinstance(value, str):
        value = as_written.get((_name_in(key), value), value)
    variable = re.sub(r"\W+", "_", "_".join(("hybridrl", *key)), flags=re.ASCII).upper()
    for number, secret in enumerate(_secrets_of(value, key), 1):
        remember(secret)
        name = variable if is_secret(variable) else f"{variable}_SECRET"
        value = str(value).replace(secret, f"${{env:{name}{f'_{number}' * (number > 1)}}}")
    return value


def _secrets_of(value: Any, key: Key) -> list[str]:
    if type(value) is int and value >= 10**5:
        return [str(value)] if _is_named_secret(key, str(value)) else []
    if not (value and isinstance(value, str)):
        return []
    if _is_named_secret(key, value) and not _VARIABLE.search(value):
        scheme, _, rest = value.partition(" ")
        return [str(value), *[rest] * (scheme in ("Bearer", "Basic", "Token") and bool(rest))]
    # Outside the free-form settings, text with spaces is a prompt, which the model must see.
    return secrets_in(value) if _is_free_form(key) or ("://" in value and " " not in value) else []


def _is_named_secret(key: Key, value: Any) -> bool:
    first = next((at for at, name in enumerate(key) if name in _FREE_FORM), len(key))
    return any(is_secret(name, str(value)) for name in key[first + 1 :])


def _is_free_form(key: Key) -> bool:
    return not _FREE_FORM.isdisjoint(key)


def _name_in(key: Key) -> str:
    """Leave out places in lists, since one item may be written without its list."""
    return next((name for name in reversed(key) if not name.isdecimal()), "")
