"""The subcommands. Each is a function that declares its arguments, calls the package and prints.

A command's docstring is its help text. It imports what is slow to load only once it has parsed its
arguments, so that `--help` and a mistyped key are answered at once.
"""

import contextlib
import dataclasses
import json
import logging
import os
import sys
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybridrl.cli.arguments import RECIPE, RECIPE_HELP, add_settings, recipe_from, split_settings
from hybridrl.cli.comparing import compare, report, sweep
from hybridrl.core import run_files
from hybridrl.core.config.cluster import ClusterSettings
from hybridrl.core.config.data import DataSettings
from hybridrl.core.config.loading import merge, parse_overrides, validate
from hybridrl.core.config.recipe import Recipe
from hybridrl.core.config.secrets import with_variables
from hybridrl.core.errors import InputError, RunError
from hybridrl.core.failures import failed
from hybridrl.core.processes import handle_stop_signals
from hybridrl.core.terminal import print_json, printable

if TYPE_CHECKING:
    from hybridrl.tasks.rewards import Score

_STEP_HELP = "a step's number, or `best` (default: the last)"


def train(parser: ArgumentParser, argv: list[str]) -> None:
    """Train a policy, or resume the run in run.dir."""
    add_settings(parser, RECIPE_HELP, RECIPE)
    recipe = recipe_from(parser.parse_intermixed_args(argv).settings)
    from hybridrl.driver.api import train

    print(train(recipe))


def launch(parser: ArgumentParser, argv: list[str]) -> None:
    """Form a cluster and train on it. Run the same command on every node."""
    from hybridrl.cluster.launch.job import PORT, job_from
    from hybridrl.cluster.launch.launcher import HeadLauncher, follow

    parser.epilog = "Under dstack, SkyPilot or Slurm, --nodes, --rank and --head are not needed."
    parser.add_argument("--nodes", type=int, metavar="N", help="how many nodes there are")
    parser.add_argument("--rank", type=int, help="this node's number, from 0")
    parser.add_argument("--head", metavar="HOST", help="node 0's name or address")
    parser.add_argument("--port", type=int, help=f"where node 0 listens (default {PORT})")
    text = "this node's devices where there are no GPUs (default: its part of cluster.devices)"
    parser.add_argument("--cpu-devices", type=int, metavar="N", help=text)
    text = "how long to wait for all nodes (default: cluster.timeout_s)"
    parser.add_argument("--timeout-s", type=float, metavar="SECONDS", help=text)
    parser.add_argument("target", metavar="RECIPE.yaml | SCRIPT.py")
    add_settings(parser, "keys that override the recipe, or the script's arguments")
    arguments = parser.parse_intermixed_args(argv)
    flags = {name: getattr(arguments, name) for name in ("nodes", "rank", "head", "port")}
    job = job_from(os.environ, flags)
    if arguments.cpu_devices is not None and arguments.cpu_devices < 0:
        raise InputError("--cpu-devices cannot be negative.")
    if arguments.timeout_s is not None and not arguments.timeout_s > 0:
        raise InputError("--timeout-s must be above 0.")
    words = [arguments.target, *arguments.settings]
    is_script = arguments.target.endswith(".py")
    cluster = _cluster_settings(words, is_script)
    cpus = arguments.cpu_devices
    if cpus is None:
        cpus = len(range(job.rank, cluster.devices or job.nodes, job.nodes))
    timeout_s = arguments.timeout_s or cluster.timeout_s
    signals: list[int] = []
    handle_stop_signals(lambda number, _: signals.append(number))
    if job.rank:
        # As long as the driver may go on waiting for this node.
        follow(job, cpus, timeout_s, (cluster.max_restarts + 2) * cluster.timeout_s, signals)
        return
    command = [sys.executable, *([] if is_script else ["-m", "hybridrl", "train"]), *words]
    if status := HeadLauncher(job, timeout_s, signals).run(command, cpus):
        sys.exit(status)


def plan(parser: ArgumentParser, argv: list[str]) -> None:
    """Check a recipe, and print its layout, memory, time and cost."""
    add_settings(parser, RECIPE_HELP, RECIPE)
    parser.add_argument("--json", action="store_true", help="print the plan as one JSON object")
    arguments = parser.parse_intermixed_args(argv)
    recipe = recipe_from(arguments.settings)
    from hybridrl.driver.api import plan

    found = plan(recipe)
    print(json.dumps(found.to_json()) if arguments.json else found.render())


def data(parser: ArgumentParser, argv: list[str]) -> None:
    """Print each row of a data set as it is understood."""
    parser.add_argument("file", metavar="FILE", help="a file, a folder or a hub data set")
    text = "such as data.columns.prompt=task, algorithm.name=sft, or model.path=NAME for tokens"
    add_settings(parser, text)
    text = "prove the verifier on every row, and print those that fail; takes reward=NAME too"
    parser.add_argument("--check", action="store_true", help=text)
    arguments = parser.parse_intermixed_args(argv)
    if arguments.file.endswith((".yaml", ".yml")):
        raise InputError(
            f"{arguments.file} is a recipe. Name its data file, and then any keys, as in "
            "`hybridrl data problems.csv data.columns.prompt=task`."
        )
    values = merge({"data.train.path": arguments.file}, parse_overrides(arguments.settings, Recipe))
    if arguments.check:
        from hybridrl.driver.scoring import check_verifiers
        from hybridrl.tasks.data import check_files

        settings = validate(DataSettings, values.pop("data"), "data.")
        check_files(settings)
        lines = check_verifiers(settings, values)
    else:
        from hybridrl.driver.row_preview import preview_rows

        lines = preview_rows(Recipe.load(values))
    with contextlib.closing(lines):
        for line in lines:
            print_json(line)


def score(parser: ArgumentParser, argv: list[str]) -> None:
    """Score the responses in a file."""
    text = "rows with a response and what the reward needs, or a run's log"
    parser.add_argument("file", metavar="FILE", help=text)
    parser.add_argument("--reward", metavar="NAME", help="a built-in reward, or file.py:function")
    add_settings(parser, "such as scoring.timeout_s=5 or data.columns.response=output")
    arguments = parser.parse_intermixed_args(argv)
    named = {"reward.name": arguments.reward} if arguments.reward else {}
    overrides = parse_overrides(arguments.settings, Recipe)
    if named and "reward" in overrides:
        raise InputError("Give --reward or reward=, not both.")
    from hybridrl.driver.scoring import score_file

    path, given = Path(arguments.file).expanduser(), with_variables(merge(named, overrides))
    with contextlib.closing(score_file(path, given)) as scores:
        _print_scores(scores)


def evaluate(parser: ArgumentParser, argv: list[str]) -> None:
    """Evaluate a model, or a run's checkpoints."""
    text = "a run (folder or URL), checkpoint, recipe or model; then keys such as data.eval=FILE"
    add_settings(parser, text, "TARGET | key=value")
    text = "of a run: a number, `best`, several as in 0,20,best, or `all` (default: the last)"
    parser.add_argument("--step", action="append", help=text)
    text = "evaluate step 0 and each checkpoint of a run that is going, until it ends"
    parser.add_argument("--follow", action="store_true", help=text)
    parser.add_argument("--output", type=Path, help="the folder for the responses")
    arguments = parser.parse_intermixed_args(argv)
    from hybridrl.driver.manual_evaluation import evaluate_stored

    target, overrides = split_settings(arguments.settings)
    steps = ",".join(arguments.step) if arguments.step else None

    def show(metrics: dict[str, Any]) -> None:
        print(run_files.json_line(metrics), end="", flush=True)

    evaluate_stored(target, steps, overrides, arguments.output, arguments.follow, show)


def export(parser: ArgumentParser, argv: list[str]) -> None:
    """Turn a checkpoint into a Hugging Face folder."""
    parser.add_argument("run_dir", help="a run's folder or URL, or one of its checkpoints")
    add_settings(parser, "if it has moved", "model.path=...")
    parser.add_argument("--step", help=_STEP_HELP)
    parser.add_argument("--output", type=Path, help="default: RUN_DIR/exports/STEP")
    parser.add_argument("--adapter", action="store_true", help="the LoRA adapter, not merged")
    parser.add_argument("--push", metavar="REPO", help="also upload it to this hub repository")
    arguments = parser.parse_intermixed_args(argv)
    from hybridrl.driver.api import export

    options = {name: getattr(arguments, name) for name in ("step", "output", "adapter", "push")}
    print(export(arguments.run_dir, arguments.settings, **options))


def doctor(parser: ArgumentParser, argv: list[str]) -> None:
    """Check that this machine can train."""
    add_settings(parser, "for the trial run, such as rollout.tensor_parallel=2")
    overrides = parser.parse_intermixed_args(argv).settings
    Recipe.load(overrides)
    from hybridrl.driver.doctor import machine

    def speed() -> str:
        from hybridrl.driver.doctor.speed import calibrate

        return calibrate()

    def trial() -> str:
        from hybridrl.driver.doctor.trial import trial

        return trial(overrides)

    logging.getLogger("hybridrl").setLevel(logging.WARNING)
    failures = []
    for name, check in (
        ("versions", machine.versions),
        ("GPUs", machine.gpus),
        ("shared memory", machine.shared_memory),
        ("network", machine.network),
        ("speed", speed),
        ("trial run", trial),
    ):
        try:
            print(f"ok      {name}: {check()}", flush=True)
        except RunError as error:
            print(f"FAILED  {name}: {error}", flush=True)
            failures.append(name)
    if failures:
        raise RunError(f"These checks failed: {', '.join(failures)}.")


COMMANDS = {
    "eval" if command is evaluate else command.__name__: command
    for command in (
        train,
        sweep,
        launch,
        plan,
        data,
        score,
        evaluate,
        export,
        compare,
        report,
        doctor,
    )
}


def _cluster_settings(words: list[str], is_script: bool) -> ClusterSettings:
    """Read what a launch needs of the recipe, which only node 0 has to have.

    Errors are left to the driver, so that every node ends with the same status.
    """
    keys = "cluster.devices=", "cluster.timeout_s=", "cluster.max_restarts="
    overrides = [word for word in words if word.startswith(keys)]
    for each in [overrides] if is_script else [words, overrides]:
        with contextlib.suppress(InputError):
            return recipe_from(each).cluster
    return ClusterSettings()


def _print_scores(scores: Iterable["Score"]) -> None:
    """Print each score. In the mean, a failure with no reward counts as the lowest, or as 0."""
    statuses: Counter[str] = Counter()
    mean = lowest = 0.0
    scored = lacking = 0
    for score in scores:
        print_json({k: v for k, v in dataclasses.asdict(score).items() if k != "penalty"})
        if score.error and not statuses[score.status]:
            print(printable(score.error), file=sys.stderr)
        statuses[score.status] += 1
        lacking += score.reward is None and failed(score.status)
        if score.reward is not None:
            scored, lowest = scored + 1, min(lowest, score.reward)
            mean += score.reward / scored - mean / scored
    share = lacking / max(1, scored + lacking)
    mean = mean * (1 - share) + lowest * share
    counts = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
    shown = f"{mean:.4f}" if abs(mean) < 1e9 else f"{mean:.4g}"
    print(counts + (f"; mean reward {shown}" if scored else ""), file=sys.stderr)
