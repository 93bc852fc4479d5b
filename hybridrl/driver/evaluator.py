"""Workers that evaluate one model after another, with one start of the engine."""

import contextlib
import gc
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.core import run_files
from hybridrl.core.errors import InputError
from hybridrl.driver.build import Builder
from hybridrl.driver.named_code import algorithm_of
from hybridrl.driver.nodes import pool_for
from hybridrl.driver.preflight import Preflight
from hybridrl.driver.recorder import evaluate
from hybridrl.outputs.monitoring.display import Display, divert_vllm_log
from hybridrl.outputs.monitoring.profiling import Stopwatch
from hybridrl.outputs.monitoring.summary import responses_file
from hybridrl.outputs.ownership import OwnFiles
from hybridrl.rollout.source import BatchSource
from hybridrl.workers.policy import PolicyGroup, PolicyWorker


class Evaluator:
    """Starts its workers with the first model. They last as long as `stack`."""

    def __init__(self, prepared: Preflight, stack: contextlib.ExitStack) -> None:
        if prepared.recipe.is_supervised:  # No step will need the reference of a training row.
            prepared = replace(prepared, prompts=replace(prepared.prompts, train=None))
        self._prepared, self._stack = prepared, stack
        self._workers: tuple[BatchSource, PolicyGroup] | None = None

    def evaluate(
        self,
        model: ModelSource,
        step: int,
        output: Path,
        root: Path,
        about: Mapping[str, Any],
        notes: Mapping[str, str],
    ) -> dict[str, Any]:
        """Evaluate `model`, which has the first one's tensors. See `recorder.evaluate`."""
        prepared, files = self._prepared, OwnFiles(root)
        written = [responses_file(output, name) for name in prepared.prompts.eval]
        for path in (*written, output / run_files.SUMMARY) if root == output else ():
            if path.exists() and not files.owns(path.name):
                raise InputError(f"--output: {path} would be overwritten. Name another folder.")
        if self._workers:
            sampled = model.for_length(prepared.plan.choices.max_tokens)
            # Any call to the policy puts the engines to sleep, and they wake with its weights.
            self._workers[1].broadcast(_load, sampled).result()
        else:
            self._workers = self._start(model, output / run_files.LOGS)
        metrics = evaluate(*self._workers, step, output, root, about, notes)
        return metrics | ({"responses": str(output)} if prepared.recipe.generates else {})

    def _start(self, model: ModelSource, logs: Path) -> tuple[BatchSource, PolicyGroup]:
        prepared = replace(self._prepared, sources=self._prepared.sources | {"policy": model})
        choices, cluster = prepared.plan.choices, prepared.recipe.cluster
        if cluster.debug:
            divert_vllm_log(logs)
        pool = self._stack.enter_context(pool_for(prepared, choices, logs))
        display = Display(live=not cluster.debug)
        with display.loading(pool.weights_read):
            builder = Builder(prepared, choices, pool)
            source = builder.batch_source(display, Stopwatch())
            policy = builder.frozen_policy(model)
            roles = builder.roles(algorithm_of(prepared.recipe))
        source.connect(policy, roles)
        return source, policy


def _load(worker: PolicyWorker, model: ModelSource) -> None:
    """Replace a frozen policy's model. The old one goes first, since the plan has room for one."""
    del worker.trainer
    gc.collect()
    PolicyWorker.__init__(worker, worker.context, model, None)
