"""`report.html`: one file that needs no network, made from the run's folder alone."""

import base64
import functools
import hashlib
import itertools
import json
import logging
import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from hybridrl.core import run_files
from hybridrl.core.errors import InputError
from hybridrl.core.run_files import json_rows
from hybridrl.core.terminal import printable
from hybridrl.outputs.monitoring.diagnoses import findings
from hybridrl.outputs.monitoring.display import shortened
from hybridrl.outputs.monitoring.history import History
from hybridrl.outputs.monitoring.logged_rows import whole_episodes
from hybridrl.outputs.monitoring.statistics import fmean
from hybridrl.outputs.monitoring.summary import changes_since_start
from hybridrl.outputs.ownership import OwnFiles
from hybridrl.outputs.report.later_evaluations import add_later_evaluations
from hybridrl.outputs.report.thumbnails import thumbnails_of
from hybridrl.outputs.storage import StorageError, StoragePath

log = logging.getLogger(__name__)

_REFRESH_EVERY_S = 30.0
_SHARE_OF_THE_TIME = 0.01
_FILES_ARRIVE_S = 1.0
"""Time for a step's files to reach the folder."""

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:;
  style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>hybridrl</title>
<style>{style}</style>
<main></main>
<script type="application/json" id="data">{data}</script>
<script>{script}</script>
"""
T = TypeVar("T")

_PAIRED_EVALUATIONS = 12
_STEPS, _GROUPS, _RESPONSES, _MESSAGES, _CHARACTERS = 10, 6, 16, 24, 3000
"""How much the browser of groups holds."""
_UNSHOWN_ARRAYS = re.compile(rb', "logprobs": \[[-+., 0-9e]*\], "versions": \[[, 0-9]*\]')
"""They would take most of the time and the memory of parsing a line."""
_MOST_POINTS = 2000
_STRETCHES = 400
_ENDS = 10
"""This many values at each end stay as they are, since the page quotes them."""


def page_of(folders: Sequence[Path]) -> str:
    def read(*names: str) -> str:
        return "\n".join((Path(__file__).parent / name).read_text("utf-8") for name in names)

    runs = [contents_of(folder) for folder in folders]
    contents = {"runs": runs, "written": time.strftime("%Y-%m-%d %H:%M %Z")}
    script = f"/* uPlot: {read('uplot/LICENSE')} */\n"
    script += read("uplot/uPlot.iife.min.js", "charts.js", "page.js")
    return _PAGE.format(
        # No text can end the element that holds it, and the page's script never parses it as HTML.
        data=json.dumps(contents, separators=(",", ":")).replace("<", "\\u003c"),
        style=read("uplot/uPlot.min.css", "page.css"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def write_report(folders: Sequence[Path], output: Path | None) -> Path:
    """Write a run's report, or a comparison of several, to `output` or into the first folder."""
    name, page = run_files.COMPARISON if folders[1:] else run_files.REPORT, page_of(folders)
    try:
        if not output:
            OwnFiles(folders[0]).write(name, [page])
            return folders[0] / name
        if output.is_file():
            with output.open("rb") as file:
                if not page.encode().startswith(file.read(100)):
                    raise InputError(
                        f"--output: {output} exists, and is no report. Name a new file."
                    )
        with StoragePath(str(output.absolute())).scratch_file() as scratch:
            scratch.write(page.encode())
            scratch.move_to(StoragePath(str(output.absolute())))
        return output
    except (OSError, StorageError) as error:
        cause, target = getattr(error, "strerror", error), output or folders[0] / name
        raise InputError(f"Cannot write {target}: {cause}. Use --output FILE.") from None


class LiveReport:
    """Rewrites a run's report from a thread, which sleeps 99 times as long as it has worked."""

    def __init__(self, folder: Path, write: Callable[[str, list[str]], None]) -> None:
        """Start the thread. `write` takes a file's name in `folder`, and its text."""
        self._folder, self._write_file, self._warned = folder, write, False
        self._outdated, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep_fresh, daemon=True)
        self._thread.start()

    def outdate(self) -> None:
        self._outdated.set()

    def close(self) -> None:
        self._closed.set()
        self._outdated.set()
        self._thread.join()
        self._write()

    def _keep_fresh(self) -> None:
        sleep_s = _REFRESH_EVERY_S / 10
        while not self._closed.wait(sleep_s):
            self._outdated.wait()
            if self._closed.wait(_FILES_ARRIVE_S):
                return
            self._outdated.clear()
            start = time.thread_time()
            self._write()
            sleep_s = max(_REFRESH_EVERY_S, (time.thread_time() - start) / _SHARE_OF_THE_TIME)

    def _write(self) -> None:
        try:
            self._write_file(run_files.REPORT, [page_of([self._folder])])
        except Exception as error:  # No report is worth a run.
            if not self._warned:
                log.warning(f"report.html could not be written: {error!r}.")
            self._warned = True


def contents_of(folder: Path) -> dict[str, Any]:
    """Collect the page's data on one run. Its size is bounded, however long the run is."""
    history = History.read(folder)
    diagnosed = [asdict(each) for each in findings(history)]
    later = add_later_evaluations(history, folder)
    files = [
        path for path in (folder / run_files.ROLLOUTS).glob("*.jsonl") if path.stem.isdecimal()
    ]
    files.sort(key=lambda path: int(path.stem))
    described = {
        "name": history.setting("tracking.name") or folder.resolve().name,
        "step": history.step,
        "recipe": history.recipe,
        "changes": [
            f"{x.get('key')} from step {x.get('step')} on, before which it was {x.get('from')}"
            for x in json_rows(folder / run_files.CHANGES)
        ],
        "plan": history.plan,
        "reward": history.reward_name,
        "supervised": history.is_supervised,
        "held_out": history.held_out_sets,
        "findings": diagnosed,
        "measures": {name: history.measure_of(name) for name in history.eval_sets},
        "graded": history.count("reward/score") > history.count("reward/correct"),
        "evaluations": {
            name: _changes(folder, history, name, later.get(name)) for name in history.eval_sets
        },
        "rollouts": {int(path.stem): _groups_of(path) for path in _spread(files, _STEPS)},
    }
    columns = {
        printable(name): curve_of(*each, history.step) for name, each in history.columns.items()
    }
    return {**_plain(described), "columns": columns}


def _plain(value: Any) -> Any:
    """Make a value printable. What a browser's JSON lacks, such as infinity, becomes text."""
    if isinstance(value, Mapping):
        return {printable(str(key)): _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if value is None or (isinstance(value, int | float) and abs(value) < math.inf):
        return value
    return printable(str(value))


def _changes(folder: Path, history: History, name: str, later: str | None) -> dict[int, Any]:
    """Pair some steps with step 0. `later` is the set's own name if `hybridrl eval` made them."""
    measure = history.measure_of(name)
    steps = _spread([x for x in history.steps(f"eval/{name}/{measure}") if x], _PAIRED_EVALUATIONS)
    if later and 0 not in history.steps(f"eval/{name}/{measure}"):
        return {}
    evals = run_files.MANUAL_EVALS if later else run_files.EVALS
    found = {x: changes_since_start(folder, later or name, x, measure, evals) for x in steps}
    return {
        s: {k: v._asdict() for k, v in changes.items()} for s, changes in found.items() if changes
    }


def _spread(items: Sequence[T], most: int) -> list[T]:
    """Pick the first, the last and some between, which mostly stay as more are added."""
    stride = 1
    while len(items[:-1:stride]) >= most:
        stride *= 2
    return [*items[:-1:stride], *items[-1:]]


def _groups_of(path: Path) -> list[dict[str, Any]]:
    try:
        found = path.stat()
    except OSError:  # The run has just thinned its rollouts.
        return []
    return _remembered_groups(path, (found.st_ino, found.st_mtime_ns, found.st_size))


@functools.lru_cache(2 * _STEPS)
def _remembered_groups(path: Path, _version: object) -> list[dict[str, Any]]:
    """Parse a file only once, since a live report would otherwise keep the driver busy."""
    return list(_groups(path))


def _groups(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a step's first groups, without reading the rest of the file."""
    episodes = whole_episodes(json_rows(path, _UNSHOWN_ARRAYS))
    groups = itertools.groupby(episodes, lambda row: row.get("group"))
    for number, group in itertools.islice(groups, _GROUPS):
        answer = (first := next(group)).get("answer")
        rows = [first, *itertools.islice(group, _RESPONSES - 1)]
        expected = [] if answer is None else [{"role": "expected answer", "content": str(answer)}]
        yield {
            "number": number,
            "source": first.get("source"),
            "prompt": _messages([*(first.get("prompt") or ()), *expected]),
            "responses": [_response(row) for row in rows],
            **({"images": images} if (images := thumbnails_of(rows)) else {}),
        }


def _response(row: Mapping[str, Any]) -> dict[str, Any]:
    turns = row.get("turns") or [{"role": "assistant", "content": row.get("response")}]
    shown = {name: row.get(name) for name in ("reward", "advantage", "finish_reason", "status")}
    mask, earned = row.get("loss_mask", []), dict(row.get("turn_rewards") or ())
    if calls := row.get("calls"):
        return {**shown, "tokens": sum(mask), "calls": _calls(calls), "count": len(calls)}
    ends = (at for at, pair in enumerate(itertools.pairwise([*mask, 0])) if pair == (1, 0))
    turns = [
        {**turn, "reward": earned.get(next(ends, None))} if turn["role"] == "assistant" else turn
        for turn in turns
    ]
    return {**shown, "tokens": sum(mask), "turns": _messages(turns)}


def _calls(calls: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Give an agent's first calls. One `continues` another if it has all of that one's tokens."""
    shown = []
    for call in (calls := calls[:_MESSAGES]):
        parent = None if call["after"] is None else calls[call["after"]]
        continues = bool(parent and call["reused"] == parent["prompt_tokens"] + parent["tokens"])
        said = [*call["messages"][-3:], {"role": "assistant", "content": call["text"]}]
        place = {"after": call["after"], "reused": call["reused"], "continues": continues}
        shown.append(place | {"turns": _messages(said, _CHARACTERS // len(calls))})
    return shown


def _messages(
    messages: Sequence[Mapping[str, Any]], characters: int = _CHARACTERS
) -> list[dict[str, Any]]:
    if (extra := len(messages) - _MESSAGES) > 0:
        gap = {"role": "not shown", "content": f"{extra} messages"}
        messages = [*messages[: _MESSAGES // 2], gap, *messages[-_MESSAGES // 2 :]]
    shown = []
    for message in messages:
        parts = [message.get("content") or "", *(message.get("tool_calls") or ())]
        text = "\n".join(
            x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in parts
        )
        text = shortened(text, characters // len(messages))
        marks = {k: message[k] for k in ("name", "error", "reward") if message.get(k) is not None}
        shown.append({"role": str(message.get("role")), "text": text, **marks})
    return shown


def curve_of(steps: list[int], values: list[float], last_step: int) -> list[Any]:
    """Give the steps and the values. Steps without a gap are given by the first alone.

    A long curve is cut into stretches, which are the same for all of a run's metrics. It gives the
    last step and the mean of each, and a third item with the `counts` of values in them and their
    `extremes`: the lowest and highest value of each at its own step, so that no spike is hidden.
    """
    if len(steps) <= _MOST_POINTS:
        gapless = steps[-1] - steps[0] + 1 == len(steps)
        return [steps[0] if gapless else steps, list(map(_short, values))]
    width, places = max(1, -(-last_step // _STRETCHES)), range(len(steps))
    middle = itertools.groupby(places[_ENDS:-_ENDS], lambda at: steps[at] // width)
    stretches = [[at] for at in places[:_ENDS]]
    stretches += [list(stretch) for _, stretch in middle] + [[at] for at in places[-_ENDS:]]
    kept = sorted({pick(x, key=values.__getitem__) for x in stretches for pick in (min, max)})
    extremes = {"steps": [steps[at] for at in kept], "values": [_short(values[at]) for at in kept]}
    return [
        [steps[stretch[-1]] for stretch in stretches],
        [_short(fmean(values[stretch[0] : stretch[-1] + 1])) for stretch in stretches],
        {"counts": list(map(len, stretches)), "extremes": extremes},
    ]


def _short(value: float) -> float:
    return value if isinstance(value, int) else float(f"{value:.4g}")
