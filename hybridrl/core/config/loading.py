"""From YAML and `key=value` overrides to typed settings, with errors that name the key."""

import difflib
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from hybridrl.core.config import secrets
from hybridrl.core.config.data import Source, as_sources
from hybridrl.core.config.limits import MOST_BYTES, BoundedLoader, LimitError, check_size
from hybridrl.core.config.reward import RewardSettings, as_parts
from hybridrl.core.errors import InputError, first_line
from hybridrl.core.redaction import redacted

Settings = TypeVar("Settings", bound=BaseModel)

# The keys that take one item or a list: how to spell that list out, and an item's further settings.
_LISTS: dict[str, tuple[Callable[[Any], Any], set[str]]] = {
    "data.train": (as_sources, Source.model_fields.keys() - {"path", "rows"}),
    "data.eval": (as_sources, Source.model_fields.keys() - {"path", "rows"}),
    "reward": (as_parts, RewardSettings.model_fields.keys() - {"name"}),
}
_SCHEDULES = r"curriculum\.(max_new_tokens|weights\..+)"
_MOST_PROBLEMS = 20
_NUMBER_OR_SWITCH = (
    r"[-+]?((0|[1-9][\d_]*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?|[-+]?\.inf|\.nan"
    r"|(?i:true|false|yes|no|on|off|null)"
)


class _Loader(BoundedLoader):
    """YAML in which `1e-6` is a number, and a key that is given twice is an error."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"'{key.value:.100}' is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, OverflowError):
            kind = node.tag.rpartition(":")[2]
            problem = f"{node.value!r:.60} is no valid {kind}. If it is text, quote it"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would read as a number."""


for _class in (_Loader, _Dumper):
    _class.add_implicit_resolver(
        "tag:yaml.org,2002:float",
        re.compile(r"^[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$"),
        list("-+.0123456789"),
    )


def to_yaml(settings: BaseModel) -> str:
    return yaml.dump(settings.model_dump(mode="json"), Dumper=_Dumper, sort_keys=False)


def _parse(text: str | bytes) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (ValueError, OverflowError, TypeError) as error:
        # PyYAML lets these out for an escape that is no character, or a tag of the wrong kind.
        raise yaml.YAMLError(first_line(error)) from None


def read_yaml(path: str | Path) -> dict[str, Any]:
    try:
        with Path(path).expanduser().open("rb") as file:
            text = file.read(MOST_BYTES + 1)
        if len(text) > MOST_BYTES:
            raise InputError(
                f"{path} is too large for a recipe, which may have {MOST_BYTES >> 20} MiB. "
                "Put rows and long texts in files of their own."
            )
        values = _parse(text)
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        invalid = "" if isinstance(error, LimitError) else "not valid YAML: "
        problem = str(getattr(error, "problem", error))
        # A password that starts with * or ! reads as an alias or a tag.
        problem = re.sub(r"(alias|tag|tag handle) ['\"].*", r"\1. If it is text, quote it", problem)
        raise InputError(f"{where}: {invalid}{problem:.300}.") from None
    if not isinstance(values, dict | None):
        raise InputError(f"{path} must hold keys and values, such as 'train: {{steps: 10}}'.")
    return values or {}


def parse_overrides(overrides: Iterable[str], kind: type[BaseModel]) -> dict[str, Any]:
    """Read each `key=value` as the key's type in `kind` asks: text stays as it was typed."""
    values, fields = {}, all_keys(kind)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise InputError(
                f"{_shown(override)} is not a setting. Write key=value, as in train.lr=1e-6."
            )
        if key in fields:
            types = set(_types_in(fields[key].annotation))
        else:
            types = {dict if any(x.startswith(f"{key}.") for x in fields) else Any}
        try:
            values[key] = _value_of(key, text, types)
        except LimitError as error:
            raise InputError(f"{key:.100}: {error.problem}.") from None
        except yaml.YAMLError:
            raise InputError(
                f"{key}: its value is not valid YAML. To pass it as text, write \"{key}='...'\"."
            ) from None
    return values


def _value_of(key: str, text: str, types: set[Any]) -> Any:
    """Parse a value by its type. YAML alone would cut at ` #`, and take `12:30` for a number."""
    word = text.strip()
    if text in ("", "null", "~"):
        return None
    if re.fullmatch(r"""'([^']|'')*'|"([^"\\]|\\.)*\"""", word, re.DOTALL):
        return _parse(word)
    if types - {Callable, type(None)} == {str}:
        return text
    if tuple in types and str in types and key not in _LISTS:
        return _texts_of(key, text, numbers=int in types)
    if word.startswith(("[", "{")) or dict in types:
        return _parse(text)
    if key not in _LISTS and re.fullmatch(_NUMBER_OR_SWITCH, word):
        return _parse(word)
    return text


def _texts_of(key: str, text: str, numbers: bool) -> Any:
    """Read one text, or a list of them in brackets."""
    if re.fullmatch(r"\[(/\w+|[A-Z_]{2,})\]", text) and key.startswith("rollout.stop_"):
        raise InputError(
            f"{key}: {text} may be a list, or text with brackets. Write \"{key}='{text}'\" for "
            f"the text, or {key}={text[1:-1]} for the word alone."
        )
    if text.startswith("[") and text.rstrip().endswith("]"):
        node: Any = yaml.compose(text, _Loader)
        if not all(isinstance(each, yaml.ScalarNode) for each in node.value):
            raise yaml.YAMLError
        items = [(each.value, each.style) for each in node.value]
    else:
        items = [(text, None)]
    return [
        int(x) if numbers and not quoted and re.fullmatch(r"\d{1,9}", x) else x
        for x, quoted in items
    ]


def _types_in(annotation: Any) -> Iterable[Any]:
    """List the plain types that a field takes."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        yield from _types_in(arguments[0])
    elif origin in (typing.Union, UnionType, tuple):
        yield from [tuple] * (origin is tuple)
        yield from (x for each in arguments if each is not ... for x in _types_in(each))
    else:
        yield origin or annotation


def _shown(word: str) -> str:
    """Quote a stray word only if it looks like a name. It may be a secret after a stray space."""
    plain = re.fullmatch(r"(?=.*[./]|.{,10}$)[\w./=-]{,80}", word) and not secrets.secrets_in(word)
    return f"'{word}'" if plain else "One of the arguments"


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge layers of settings, of which later ones win. A top-level key may be dotted."""
    merged: dict[str, Any] = {}
    for layer in layers:
        check_size(layer)
        nested = {str(key): _nested(str(key), value) for key, value in layer.items()}
        if any(map(_sets_length, nested.values())) and _sets_length(merged):
            train = merged["train"]
            merged["train"] = {x: train[x] for x in train if x not in ("steps", "epochs")}
        for key, value in nested.items():
            merged = _overlay(merged, value, "", key)
    return merged


def _nested(key: str, value: Any) -> dict[str, Any]:
    first, dot, rest = key.partition(".")
    return {first: _nested(rest, value) if dot else value}


def _sets_length(values: Mapping[str, Any]) -> bool:
    """Tell whether `train.steps` or `train.epochs` is set. Each replaces the other."""
    train = values.get("train")
    return isinstance(train, Mapping) and ("steps" in train or train.get("epochs") is not None)


def _overlay(below: Any, above: Any, key: str, typed: str) -> Any:
    """Lay `above` over `below`, which are both at `key`. `typed` is the key as the layer has it."""
    if key in _LISTS and below is not None and above is not None:
        if typed.startswith(f"{key}.") or _only_amends(above, key):
            below = _only_item(below, key)
        elif _only_amends(below, key):
            above = _only_item(above, key)
    if above is None and isinstance(below, Mapping) and "." not in key and key not in _LISTS:
        return below  # A section whose keys are all commented out.
    if not (isinstance(below, Mapping) and isinstance(above, Mapping)):
        return above
    is_a_schedule = re.fullmatch(_SCHEDULES, key) and not typed.startswith(f"{key}.")
    if is_a_schedule or (key == "curriculum.weights" and not above):
        return above  # The steps of two schedules together would be one that nobody asked for.
    inner = f"{key}." if key else ""
    return {**below, **{x: _overlay(below.get(x), above[x], f"{inner}{x}", typed) for x in above}}


def _only_amends(value: Any, key: str) -> bool:
    return isinstance(value, Mapping) and value.keys() <= _LISTS[key][1]


def split_amendments(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Set apart, by dotted key, what only amends an item below, as `data.train.count` does."""
    rest, amendments = {k: dict(x) if isinstance(x, Mapping) else x for k, x in values.items()}, {}
    for key in _LISTS:
        section, _, name = key.rpartition(".")
        holder = rest.get(section) if section else rest
        if isinstance(holder, dict) and _only_amends(holder.get(name), key):
            amendments[key] = holder.pop(name)
    return rest, amendments


def _only_item(value: Any, key: str) -> dict[str, Any]:
    """Spell `a.jsonl` out as {path: a.jsonl}, so that a setting can be added to it."""
    try:
        items = _LISTS[key][0](value) or [{}]
    except ValueError as error:
        raise InputError(f"{key}: {error}.") from None
    if len(items) > 1:
        raise InputError(
            f"{key} is a list of {len(items)}, so a key under it does not say which item it is "
            f"for. Give the whole list, as in '{key}=[{{...}}, {{...}}]', or edit the recipe."
        )
    return dict(items[0])


def validate(
    kind: type[Settings], values: Mapping[str, Any], prefix: str = "", is_partial: bool = False
) -> Settings:
    """Build `kind`, or raise an InputError with one line for each key at fault.

    If `is_partial`, a key may rely on others that will be laid under it.
    """
    try:
        return kind.model_validate(values, context={"is_partial": is_partial})
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for problem in error.errors():
            key = f"{prefix}{_key_of(problem, values):.200}"
            if len(problems) == _MOST_PROBLEMS and key not in problems:
                problems[""] = ["More keys are at fault"]
                break
            problems.setdefault(key, []).append(_explain(problem, key, kind, prefix))
        lines = [
            (f"{key}: " if key else "") + ", or ".join(dict.fromkeys(texts)).rstrip(".")
            for key, texts in problems.items()
        ]
        raise InputError("\n".join(x if x.endswith("?") else x + "." for x in lines)) from None


def _key_of(problem: Any, values: Any) -> str:
    """Return the dotted key, without the names that pydantic gives to a union's members."""
    parts = []
    for part in problem["loc"]:
        in_mapping = isinstance(values, Mapping) and part in values
        if in_mapping or (isinstance(values, list) and part in range(len(values))):
            parts.append(str(part))
            values = values[part]
        elif problem["type"] == "missing":
            parts.append(str(part))
    return ".".join(parts)


def _explain(problem: Any, key: str, kind: type[BaseModel], prefix: str) -> str:
    if problem["type"] == "extra_forbidden":
        known = list(all_keys(kind, prefix))
        value = problem["input"]
        typed = f"{key}.{next(iter(value))}" if isinstance(value, dict) and value else key
        same_leaf = [name for name in known if name.endswith("." + typed.rpartition(".")[2])]
        close = difflib.get_close_matches(re.sub(r"\.\d+", "", typed), same_leaf or known, 1, 0.3)
        return "unknown key." + (f" Did you mean {close[0]}?" if close else "")
    if problem["type"] == "missing":
        return "this key is required"
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    given = redacted(repr(secrets.without_secrets({"args": problem["input"]})["args"]))
    if problem["type"] == "model_type":
        return f"this is a section with keys of its own, not {given:.60}"
    return f"{problem['msg'].removeprefix('Input ')} (got {given:.60})"


def all_keys(kind: type[BaseModel], prefix: str = "") -> dict[str, Any]:
    """Map every dotted key under `kind` to its pydantic field."""
    keys = {}
    for name, field in kind.model_fields.items():
        sections = list(_sections_in(field.annotation))
        if sections != [field.annotation]:
            keys[prefix + name] = field
        for section in sections:
            keys.update(all_keys(section, f"{prefix}{name}."))
    return keys


def _sections_in(annotation: Any) -> Iterable[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _sections_in(argument)
