"""Running stages one after another, each under its deadline."""

import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

from gpu_checking.environment import Environment
from gpu_checking.processes import ProcessTree
from gpu_checking.pytest_plugin import EVENTS
from gpu_checking.results import Record, Results
from gpu_checking.stages import Stage

_LEAST_START_S = 30
_LOG_BYTES, _WORKER_LOG_BYTES, _WORKER_LOGS = 20_000, 8_000, 12


def run_stages(
    stages: Sequence[Stage], environments: Sequence[Environment], results: Results, limit_s: float
) -> bool:
    """Run each stage in the first environment that has its needs.

    Return whether some stage passed, none failed, and the time was enough for all.
    """
    end = time.monotonic() + limit_s
    statuses: dict[str, list[str]] = {}
    for stage in stages:
        environment = next((each for each in environments if not each.lack(stage)), None)
        left_s = end - time.monotonic()
        earlier = results.stages.get(stage.name)
        record: Record
        if not environment:
            record = {"status": "skipped", "reason": environments[0].lack(stage)}
        elif left_s < min(_LEAST_START_S, limit_s / 2):
            reason = f"The time ran out. Run it with --stage {stage.name}."
            record = {"status": "not run", "reason": reason}
        else:
            record = _run(stage, environment, min(stage.deadline_s, left_s), results)
        results.write(stage.name, earlier if earlier and record["status"] == "not run" else record)
        print(f"{stage.name}: {record['status']}. {record['reason']}")
        statuses.setdefault(record["status"], []).append(stage.name)
    print()
    for status, names in statuses.items():
        print(f"{status.capitalize()}: {', '.join(names)}.")
    print(f"The results are in {results.path}.")
    return set(statuses) - {"skipped"} == {"passed"}


def _run(stage: Stage, environment: Environment, deadline_s: float, results: Results) -> Record:
    print(f"{stage.name}: running, for at most {deadline_s:.0f} s.")
    start, now = time.monotonic(), datetime.now(UTC).isoformat(timespec="seconds")
    record: Record = {"status": "running", "reason": None, "started": now, "seconds": 0}
    record |= {"environment": environment.facts, "tests": {}}

    def save(**changes: object) -> None:
        record.update(changes, seconds=round(time.monotonic() - start, 1))
        results.write(stage.name, record)

    save()
    # Ray keeps its folder in TMPDIR only if that path is short.
    with tempfile.TemporaryDirectory(prefix="gc", ignore_cleanup_errors=True) as folder:
        scratch, status, reason = Path(folder).resolve(), "failed", "It was interrupted."
        try:
            exit_status = _follow(stage, environment, scratch, start + deadline_s, record, save)
            status, reason = _verdict(exit_status, record["tests"], stage, deadline_s)
        finally:
            logs = {"logs": dict(_logs_in(scratch))} if status == "failed" else {}
            save(status=status, reason=reason, **logs)
    return record


def _follow(
    stage: Stage,
    environment: Environment,
    scratch: Path,
    deadline: float,
    record: Record,
    save: Callable[[], None],
) -> int | None:
    """Run the stage's tests, saving each event. Return pytest's status, or None at the deadline."""
    command = [environment.python, "-m", "pytest", stage.tests, "-m", "gpu", "--slow"]
    command += ["--capture=no", "--tb=short", "--verbose", f"--basetemp={scratch / 'tests'}"]
    command += ["-p", "gpu_checking.pytest_plugin", "-p", "no:cacheprovider"]
    command += ["--rehearse"] if environment.rehearsal else []
    variables = environment.variables() | {"TMPDIR": str(scratch), EVENTS: str(scratch / "events")}
    if environment.rehearsal or not stage.uses_hub:
        variables["HF_HUB_OFFLINE"] = "1"
    if stage.trains_outside_ray:  # A run's own trainers get this setting from hybridrl.
        variables.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    with (scratch / "events").open("w+") as events:
        processes = ProcessTree(command, variables, scratch / "pytest.txt")
        try:
            while True:
                exit_status = processes.first.poll()
                for name, test in _new_events(events):
                    record["tests"][name] = test
                    save()
                    _show(name, test)
                if exit_status is not None:
                    return exit_status
                if time.monotonic() > deadline:
                    processes.abort()
                    return None
                time.sleep(0.1)
        finally:
            processes.kill()


def _new_events(file: IO[str]) -> Iterator[tuple[str, Record]]:
    position = file.tell()
    while (line := file.readline()).endswith("\n"):
        position = file.tell()
        yield json.loads(line)
    file.seek(position)  # The last line may be half written.


def _show(name: str, test: Record) -> None:
    if test["status"] == "running":
        return
    print(f"  {test['status']:8}{test.get('seconds', 0):5.0f} s  {name}")
    for figure, value in test.get("figures", {}).items():
        print(f"      {figure}: {json.dumps(value)}")
    for line in test.get("message", "").splitlines()[-8:]:
        print(f"      {line:.200}")


def _verdict(
    exit_status: int | None, tests: dict[str, Record], stage: Stage, deadline_s: float
) -> tuple[str, str]:
    counts = Counter(test["status"] for test in tests.values())
    running = "".join(f" in {name}" for name, test in tests.items() if test["status"] == "running")
    if exit_status is None and deadline_s < stage.deadline_s and not counts["failed"]:
        return "not run", f"The time ran out{running}. Run it with --stage {stage.name}."
    if exit_status is None:
        return "failed", f"It was ended{running}, at its deadline of {deadline_s:.0f} s."
    if counts and set(counts) == {"skipped"} and exit_status in (0, 5):  # 5: a whole file skipped.
        return "skipped", " ".join(dict.fromkeys(test["message"] for test in tests.values()))
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    if counts["failed"] and not running:
        return "failed", f"Tests: {tally}."
    if exit_status or running or not counts["passed"]:
        return "failed", f"pytest ended{running} with status {exit_status}."
    return "passed", f"Tests: {tally}."


def _logs_in(scratch: Path) -> Iterator[tuple[str, list[str]]]:
    """Give the end of pytest's output, and of the newest logs of the runs and of Ray."""
    yield "pytest", _end_of(scratch / "pytest.txt", _LOG_BYTES)
    logs = [*scratch.glob("tests/**/*.log"), *scratch.glob("*/session_2*/logs/*.err")]
    logs = [path for path in logs if path == path.resolve() and path.stat().st_size]
    logs.sort(key=lambda path: (path.suffix == ".log", path.stat().st_mtime), reverse=True)
    for path in logs[:_WORKER_LOGS]:
        yield str(path.relative_to(scratch)), _end_of(path, _WORKER_LOG_BYTES)


def _end_of(path: Path, size: int) -> list[str]:
    return path.read_bytes()[-size:].decode(errors="replace").splitlines()
