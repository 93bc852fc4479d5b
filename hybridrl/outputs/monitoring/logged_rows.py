"""How a logged response holds its row's answer and columns, so that it can be scored again."""

import base64
import datetime
import decimal
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

_LONGEST_REPEATED = 2000
"""A cell with more characters is written only on the first line of its group."""
_TYPED = "$type"
_READERS: dict[str, Callable[[str], Any]] = {
    "float": float,
    "Decimal": decimal.Decimal,
    "bytes": base64.b64decode,
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
}


def row_fields(answer: Any, columns: Mapping[str, Any]) -> tuple[str, str]:
    """Return the JSON that ends the first line of a group, and the JSON that ends the others."""
    said, cells = _json(answer), {name: _json(cell) for name, cell in columns.items()}

    def fields(answer: str, cells: Mapping[str, str]) -> str:
        inner = ", ".join(f"{json.dumps(name)}: {cell}" for name, cell in cells.items())
        return f'"answer": {answer}, "columns": {{{inner}}}'

    def repeated(cell: str) -> str:
        return cell if len(cell) <= _LONGEST_REPEATED else json.dumps({_TYPED: "as_above"})

    return fields(said, cells), fields(repeated(said), {k: repeated(v) for k, v in cells.items()})


def parsed(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Parse each line, with its cells in full. Raise ValueError if one cannot be restored."""
    above: dict[str, Any] = {}
    group, last = None, (None, None, None)
    for line in lines:
        values = json.loads(line, object_hook=_typed)
        if "columns" in values:
            cells = {f"columns.{name}": cell for name, cell in values["columns"].items()}
            cells["answer"] = values.get("answer")
            above = above if values.get("group") == group else {}
            for name in [name for name, cell in cells.items() if cell == {_TYPED: "as_above"}]:
                if name not in above:
                    raise ValueError(f"{name} is on the first line of its group, which is missing")
                cells[name] = above[name]
            above, group = cells, values.get("group")
            values["answer"] = cells["answer"]
            values["columns"] = {name: cells[f"columns.{name}"] for name in values["columns"]}
            # A group shares one mapping, by which a replay writes it only once again.
            row = group, values["answer"], values["columns"]
            last = last if last == row else row
            _, values["answer"], values["columns"] = last
        yield values


def by_episode(lines: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """Group each episode's lines. One without `spans` is whole, whatever its neighbours are."""
    for key, own in itertools.groupby(lines, lambda x: [x.get("episode")] * ("spans" in x)):
        yield from [list(own)] if key else ([line] for line in own)  # noqa: B031 (one or the other)


def whole_episodes(lines: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield one line for each episode, with all of its tokens in the order of their sampling."""
    for own in by_episode(lines):
        if "spans" not in own[0]:
            yield own[0]
            continue
        tokens, sampled, earned = dict[int, int](), set[int](), []
        for line in own:
            places = [place for span in line["spans"] for place in range(*span)]
            tokens.update(zip(places, line["tokens"], strict=True))
            sampled.update(itertools.compress(places, line["loss_mask"]))
            earned += [(places[at], reward) for at, reward in line["turn_rewards"]]
        flat = [tokens[place] for place in sorted(tokens)]
        mask = [int(place in sampled) for place in sorted(tokens)]
        whole = own[0] | {"tokens": flat, "loss_mask": mask, "turn_rewards": earned}
        images = [each for line in own for each in line.get("images", ())]
        yield whole | ({"images": images} if images else {})


def _json(cell: Any) -> str:
    try:
        return json.dumps(cell, allow_nan=False, default=_tagged, skipkeys=True)
    except ValueError:
        return json.dumps(_finite(cell), default=_tagged, skipkeys=True)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return _tagged(value) if isinstance(value, float) and not math.isfinite(value) else value


def _tagged(value: Any) -> Any:
    """Write what JSON lacks with the name of its type."""
    text = base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
    kind = next((x.__name__ for x in type(value).__mro__ if x.__name__ in _READERS), None)
    return {_TYPED: kind, "value": text} if kind else text


def _typed(values: dict[str, Any]) -> Any:
    if len(values) == 2 and "value" in values and (read := _READERS.get(str(values.get(_TYPED)))):
        return read(values["value"])
    return values
