"""`hybridrl sweep`: one run for each combination of values and each seed, and then their ranking.

A sweep keeps no state of its own. Each point is an ordinary run in a folder that its values name.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybridrl.cluster.signals import stop_on_signals
from hybridrl.core import plugins, run_files
from hybridrl.core.errors import InputError, RunError
from hybridrl.driver.api import RecipeLike, layer_of
from hybridrl.driver.callbacks import Callbacks
from hybridrl.driver.loop import loop as built_in_loop
from hybridrl.driver.sweep.checks import checked_plan, is_done
from hybridrl.driver.sweep.devices import Machine, Need
from hybridrl.driver.sweep.points import Point, points_of
from hybridrl.driver.sweep.process import PointProcess, packed
from hybridrl.driver.sweep.trunks import from_the_same_step
from hybridrl.driver.train import Loop
from hybridrl.outputs.monitoring.comparison import Comparison, compare
from hybridrl.outputs.monitoring.display import Display, show_messages
from hybridrl.outputs.monitoring.run_labels import runs_in
from hybridrl.outputs.report import write_report
from hybridrl.outputs.run_dir import locked
from hybridrl.outputs.status import last_logged_step
from hybridrl.outputs.storage import StoragePath

if TYPE_CHECKING:
    from hybridrl.driver.planning import Plan

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.25


def sweep(
    recipe: RecipeLike,
    values: Mapping[str, Iterable[Any]] | None = None,
    *,
    seeds: int | Iterable[int] | None = None,
    jobs: int | None = None,
    loop: Loop = built_in_loop,
    callbacks: Iterable[Any] = (),
) -> Comparison:
    """Train each combination of `values` with each seed, under `run.dir`, and rank the runs there.

    `seeds` is a count or a list. At most `jobs` points train at once, and by default as many as the
    devices allow. The ranking's notes name the points that have failed. Each point gets its
    own copy of `callbacks`.
    """
    Callbacks(callbacks)
    options = {"loop": loop, "callbacks": callbacks}
    return run_sweep([layer_of(recipe)], values or {}, seeds, jobs, options)[0]


def run_sweep(
    layers: Sequence[Any],
    values: Mapping[str, Iterable[Any]],
    seeds: int | Iterable[int] | None,
    jobs: int | None,
    options: Mapping[str, Any],
) -> tuple[Comparison, int]:
    """Return the ranking, and how many points have failed. `options` are those of `train`."""
    plugins.begin_command()
    show_messages()
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs={jobs}: give 1 or more, or leave it out.")
    folder, points = points_of(layers, values, seeds)
    with stop_on_signals(), locked(folder):
        points = from_the_same_step(folder, points)
        log.info(f"Checking the recipe of each point ({len(points)}).")
        settings = {point.name.rpartition("/")[0]: point for point in reversed(points)}
        plans = {place: checked_plan(point) for place, point in reversed(settings.items())}
        packed(points[0], options)
        waiting = [(x, plans[x.name.rpartition("/")[0]]) for x in points if not is_done(x)]
        log.info(f"The sweep's folder is {folder.resolve()}.")
        if done := len(points) - len(waiting):
            log.info(f"Points that are done: {done} of {len(points)}.")
        failures = _train(waiting, jobs, options) if waiting else []
        if not (runs := [each for each in runs_in([folder]) if each != folder]):
            raise RunError("\n".join(["No point of the sweep could start.", *failures]))
        found = compare(*runs)
        found = replace(found, notes=[*failures, *found.notes])
        _write_page(folder, runs, found)
    return found, len(failures)


def _train(
    points: Sequence[tuple[Point, "Plan | None"]], jobs: int | None, options: Mapping[str, Any]
) -> list[str]:
    """Start each point once there is room for it. Return a sentence on each that has failed."""
    waiting, machine = _scheduled(points, jobs)
    running: dict[PointProcess, tuple[contextlib.ExitStack, Callable[[int], None]]] = {}
    failures, display, ended = [], Display(), 0
    with contextlib.ExitStack() as stack:
        advance = stack.enter_context(display.activity("sweep", len(points)))
        stack.callback(_stop, running)
        while waiting or running:
            while waiting and (share := machine.take(waiting[0][1])):
                point, bar = waiting.pop(0)[0], stack.enter_context(contextlib.ExitStack())
                steps = None if point.recipe.train.epochs else point.recipe.train.steps
                show = bar.enter_context(display.activity(point.name, steps))
                running[started := PointProcess(point, options, share)] = bar, show
                started.send_work()
                log.info(f"{point.label}: started, with its output in {point.log}.")
            time.sleep(_LOOK_EVERY_S)
            for each, (bar, show) in list(running.items()):
                show(step := last_logged_step(StoragePath(str(each.point.folder.absolute()))))
                if (status := each.process.poll()) is None:
                    continue
                del running[each]
                bar.close()
                machine.give_back(each.share)
                advance(ended := ended + 1)
                if status:
                    failures.append(f"{each.point.label} failed. {each.failure()}")
                    log.warning(f"{failures[-1]} See {each.point.log}.")
                else:
                    log.info(f"{each.point.label}: done at step {step} ({ended} of {len(points)}).")
    return failures


def _scheduled(
    points: Sequence[tuple[Point, "Plan | None"]], jobs: int | None
) -> tuple[list[tuple[Point, Need]], Machine]:
    """Work out what each point needs. Points that join a cluster take it in turn."""
    plans = [plan for _, plan in points if plan]
    if len(plans) < len(points):
        return [(point, Need(0, 0)) for point, _ in points], Machine(0, None, [Need(1, 0)], 1)
    from hybridrl.driver.planning import local_hardware

    here, needs = local_hardware(), [Need(x.choices.devices, x.host_bytes) for x in plans]
    machine = Machine(here.count if here.kind == "cuda" else 0, here.host_bytes, needs, jobs)
    said = f"Points to train: {len(points)}, up to {machine.at_once} at once."
    if here.count > 1 and len(points) > 1 and needs[0].devices == here.count:
        said += f" Each takes all {here.count} GPUs. Lower cluster.devices to train several."
    log.info(said)
    return [(point, need) for (point, _), need in zip(points, needs, strict=True)], machine


def _stop(running: Iterable[PointProcess]) -> None:
    """Have each point save its last step and end. A second Ctrl-C kills them."""
    processes = [each.process for each in running]
    try:
        if processes:
            log.info("Stopping. Each point saves its last step, and the same command resumes.")
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()
    finally:
        for process in processes:
            process.kill()
            process.wait()


def _write_page(folder: Path, runs: Sequence[Path], found: Comparison) -> None:
    try:
        log.info(f"The curves are in {write_report(runs, folder / run_files.COMPARISON, found)}.")
    except InputError as error:
        log.warning(str(error))
