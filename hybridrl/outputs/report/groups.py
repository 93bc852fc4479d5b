"""Choosing the logged groups that the page holds, so that a prompt can be followed over steps.

The first groups of some steps are chosen, and of each set's last evaluation. Their prompts are
then looked for at other steps. What does not fit is left out, from the least wanted up.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hybridrl.core import run_files
from hybridrl.outputs.monitoring.logged_rows import whole_episodes
from hybridrl.outputs.report.curves import spread
from hybridrl.outputs.report.responses import group_of

_STEPS, _GROUPS, _RESPONSES = 10, 32, 16
_VISITS = 8
"""The most steps at which a prompt is shown, in training and in each set."""
_SEARCHED_FILES, _SEARCHED_BYTES = 1024, 2**29
"""How much of rollouts/ is searched for the chosen prompts."""
_GROUP = re.compile(rb'"group": (\d+)')
_UNSHOWN_ARRAYS = re.compile(rb', "logprobs": \[[-+., 0-9e]*\], "versions": \[[, 0-9]*\]')
"""They would take most of the time and the memory of parsing a line."""


class _Log(NamedTuple):
    """One file of responses."""

    evaluation: str | None
    """The set's name, or None in training."""
    step: int
    path: Path
    size: int
    modified: int


class _Visit(NamedTuple):
    """One group in a file."""

    log: _Log
    offset: int
    key: str
    """The same wherever the same prompt is."""


def groups_of(
    folder: Path,
    evaluations: Mapping[str, Mapping[int, Path]],
    size: int,
    plain: Callable[[Any], Any],
) -> dict[str, Any]:
    """Give `rollouts` by step, and the `evaluated` groups by set and step, in `size` bytes.

    `evaluations` has each set's files by step. `plain` makes a group fit for the page.
    """
    paths = (folder / run_files.ROLLOUTS).glob("*.jsonl")
    trained = _logs(None, {int(path.stem): path for path in paths if path.stem.isdecimal()})
    firsts, searched = spread(trained, _STEPS), spread(trained, _SEARCHED_FILES)
    while sum(log.size for log in searched) > _SEARCHED_BYTES and len(searched) > _STEPS:
        searched = spread(searched, len(searched) // 2)
    logs = sorted({*firsts, *searched}, key=lambda log: log.step)
    firsts.reverse()
    for name, files in evaluations.items():
        own = spread(_logs(name, files), _VISITS)
        logs, firsts = [*logs, *own], [*firsts[:1], *own[-1:], *firsts[1:]]
    chosen: dict[_Visit, Any] = {}
    for visit in _by_priority(firsts, logs):
        if group := _group_at(visit):
            shown = plain({**group, "key": visit.key})
            size -= len(json.dumps(shown, ensure_ascii=False).replace("<", "\\u003c").encode())
            if size < 0 and chosen:
                break
            chosen[visit] = shown
    found: dict[str | None, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for visit in sorted(chosen, key=lambda each: (each.log.step, each.offset)):
        found[visit.log.evaluation][str(visit.log.step)].append(chosen[visit])
    rollouts = found.pop(None, {})
    return {"rollouts": rollouts, "evaluated": {plain(name): x for name, x in found.items()}}


def _logs(evaluation: str | None, paths: Mapping[int, Path]) -> list[_Log]:
    logs = []
    for step in sorted(paths):
        with contextlib.suppress(OSError):  # The run has just thinned its rollouts.
            found = paths[step].stat()
            logs.append(_Log(evaluation, step, paths[step], found.st_size, found.st_mtime_ns))
    return logs


def _by_priority(firsts: list[_Log], logs: list[_Log]) -> list[_Visit]:
    """Order the first groups of `firsts`, and the other groups in `logs` with the same prompts."""
    heads = [pair for log in firsts for pair in enumerate(_visits(log)[:_GROUPS])]
    same: dict[str, dict[str | None, list[_Visit]]] = {x.key: defaultdict(list) for _, x in heads}
    for visit in itertools.chain.from_iterable(map(_visits, logs)):
        if visit.key in same:
            same[visit.key][visit.log.evaluation].append(visit)
    ranked = []
    for rank, head in heads:
        ranked.append((rank, head))
        for visits in same[head.key].values():
            first, *later = spread(visits, _VISITS)
            # A prompt's first and last steps come with it, and those between a little later.
            ranked += [(rank, each) for each in (first, *later[-1:])]
            ranked += [(2 * rank + 2, each) for each in later[:-1]]
    return list(dict.fromkeys(visit for _, visit in sorted(ranked, key=lambda pair: pair[0])))


@functools.lru_cache(2 * _SEARCHED_FILES)
def _visits(log: _Log) -> list[_Visit]:
    """Index a file by its prompts, and only once, or a live report would keep the driver busy."""
    visits, offset, above, seen = [], 0, None, Counter[str]()
    with contextlib.suppress(OSError), log.path.open("rb") as file:
        for line in file:
            if (group := _GROUP.search(line)) and group[1] != above:
                above, key = group[1], _key_of(line)
                # Rows of a set may share a prompt. Their order tells them apart.
                twins = seen[key] if log.evaluation else 0
                visits.append(_Visit(log, offset, f"{key}-{twins}"))
                seen[key] += 1
            offset += len(line)
    return visits


def _key_of(line: bytes) -> str:
    """Hash a line's prompt, without parsing the rest."""
    text = line.partition(b'"prompt": ')[2].decode(errors="replace")
    with contextlib.suppress(ValueError):
        text = text[: json.JSONDecoder().raw_decode(text)[1]]
    return hashlib.sha256(text.encode()).hexdigest()[:12]


@functools.lru_cache(1024)
def _group_at(visit: _Visit) -> dict[str, Any] | None:
    """Read one group. Give None if its file is gone, or has something else than a run writes."""
    with (
        contextlib.suppress(OSError, LookupError, TypeError, AttributeError, StopIteration),
        visit.log.path.open("rb") as file,
    ):
        file.seek(visit.offset)
        _, episodes = next(itertools.groupby(whole_episodes(_rows(file)), lambda x: x["group"]))
        return group_of(list(itertools.islice(episodes, _RESPONSES)))
    return None


def _rows(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        with contextlib.suppress(ValueError):
            yield json.loads(_UNSHOWN_ARRAYS.sub(b"", line))
