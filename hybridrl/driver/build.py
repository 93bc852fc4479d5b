"""Starting the worker groups that a prepared recipe calls for."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from hybridrl.algorithms.algorithm import Algorithm
from hybridrl.algorithms.objectives import ValueObjective
from hybridrl.algorithms.schedule import Schedule
from hybridrl.algorithms.supervised import SupervisedAlgorithm
from hybridrl.backends.engine import EngineSettings
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.trainer import OptimizerConfig
from hybridrl.cluster import preloading
from hybridrl.cluster.group import Pending
from hybridrl.cluster.pool import ResourcePool
from hybridrl.core.config.algorithm import ON_PAIRS
from hybridrl.core.config.recipe import layouts_of
from hybridrl.core.errors import InputError
from hybridrl.core.microbatch import Objective
from hybridrl.core.prompt import Prompt
from hybridrl.core.resolved import ResolvedConfig
from hybridrl.core.sampling import SamplingParams
from hybridrl.driver.named_code import algorithm_of, worker_of
from hybridrl.driver.nodes import placement_specs
from hybridrl.driver.planning.checks import engine_args
from hybridrl.driver.preflight import Preflight
from hybridrl.outputs.monitoring.display import Display
from hybridrl.outputs.monitoring.profiling import Stopwatch
from hybridrl.outputs.ownership import OwnFiles
from hybridrl.rollout.buffer import Backlog, RolloutBuffer
from hybridrl.rollout.curriculum import Curriculum
from hybridrl.rollout.dataset import DatasetSource
from hybridrl.rollout.distillation import DistillationManager
from hybridrl.rollout.manager import RolloutManager
from hybridrl.rollout.pass_rate_log import PassRateLog
from hybridrl.rollout.reference_sums import ReferenceSums
from hybridrl.rollout.replay import Replay
from hybridrl.rollout.router import Router, RoutingLimits
from hybridrl.rollout.scoring import Scoring
from hybridrl.rollout.source import BatchSource, Position
from hybridrl.rollout.weight_sync import GapProbe, WeightSync
from hybridrl.tasks.agents.runner import AgentRunner
from hybridrl.workers.context import Context
from hybridrl.workers.generator import GeneratorGroup, GeneratorWorker
from hybridrl.workers.libraries import import_for_models
from hybridrl.workers.model import TrainedGroup, TrainedWorker, Training
from hybridrl.workers.policy import PolicyGroup, PolicyWorker
from hybridrl.workers.relay import RelayGroup, RelayWorker
from hybridrl.workers.rewards import RewardsGroup, RewardsWorker
from hybridrl.workers.role import Role
from hybridrl.workers.scoring_models import CriticGroup, ReferenceGroup, RewardModelGroup
from hybridrl.workers.teacher import TeacherGroup

# How long a generator works before it reports. A weight update waits for the call under way.
_CALL_S, _INTERRUPTIBLE_CALL_S = 0.25, 0.1
_LISTEN_S = 0.1


class Builder:
    """Starts a run's parts. Each method returns as soon as it can, so they start side by side."""

    def __init__(self, prepared: Preflight, choices: ResolvedConfig, pool: ResourcePool) -> None:
        self._prepared, self._recipe, self._choices = prepared, prepared.recipe, choices
        sizes = {spec.role: spec.devices for spec in placement_specs(self._recipe, choices)}
        self._pools = dict(zip(sizes, pool.split(*sizes.values()), strict=True))
        for role, layout in (layouts_of(self._recipe) | {"policy": choices.layout}).items():
            self._pools[role].parallel_dims = layout
        self._shared = self._pools.pop("policy")
        rollout, cluster = self._recipe.rollout, self._recipe.cluster
        filters = rollout.temperature, rollout.top_p, rollout.top_k
        self._params = SamplingParams(*filters, rollout.max_new_tokens, rollout.group_size)
        self.context = Context(
            choices=choices,
            sampling=SamplingParams() if self._recipe.is_supervised else self._params,
            seed=self._recipe.run.seed,
            share_prompts="share_prompts" not in self._recipe.run.savings_off,
            compile=self._recipe.train.compile,
            trust_remote_code=self._recipe.model.trust_remote_code,
            timeout_s=1e6 if cluster.debug else 2 * cluster.timeout_s + 60,
            routing_replay=self._recipe.train.routing_replay and not self._recipe.is_supervised,
            masks_placeholders=not self._recipe.is_supervised,
        )
        self._all = pool

    def batch_source(
        self, display: Display, stopwatch: Stopwatch, start: Position | None = None
    ) -> BatchSource:
        """Start the source and its workers. Call this before any trainer starts.

        With no `start`, it only evaluates.
        """
        if self._recipe.rollout.replay:
            return Replay(Path(self._recipe.rollout.replay))
        if self._recipe.is_supervised:
            return self._dataset(display, stopwatch, start or Position())
        return self._rollouts(display, stopwatch, start)

    def _dataset(self, display: Display, stopwatch: Stopwatch, start: Position) -> DatasetSource:
        recipe, prepared, references = self._recipe, self._prepared, None
        algorithm = algorithm_of(recipe)
        assert isinstance(algorithm, SupervisedAlgorithm)
        if recipe.algorithm.name == "dpo":
            model = f"{prepared.fingerprints['model']} {self._choices.dtype}"
            files = OwnFiles(Path(recipe.run.dir)) if recipe.run.dir else None
            references = ReferenceSums(model, files, display)
        generation = self._rollouts(display, stopwatch, None) if recipe.generates else None
        rows = prepared.prompts, recipe.train.rows_per_step, prepared.steps, start
        return DatasetSource(*rows, algorithm.objective, references, generation, display)

    def _start_generation(self) -> tuple[GeneratorGroup, WeightSync, RewardsGroup]:
        recipe, prepared, choices = self._recipe, self._prepared, self._choices
        has_stop_strings = recipe.rollout.stop_strings or recipe.environment.has_agent
        settings = EngineSettings(
            source=replace(prepared.sources["policy"], lora=None),
            device=torch.device("cuda:0" if choices.device_type == "cuda" else "cpu"),
            dtype=getattr(torch, choices.dtype),
            max_tokens=choices.max_tokens,
            stop_tokens=prepared.stop_tokens,
            tokenizer_folder=prepared.tokenizer_folder if has_stop_strings else None,
            tensor_parallel=choices.engine_tensor_parallel,
            kv_cache_bytes=choices.kv_cache_bytes,
            max_sequences=choices.max_sequences,
            batched_tokens=choices.batched_tokens,
            share_prompts=self.context.share_prompts,
            record_routes=self.context.routing_replay,
            engine_args=engine_args(recipe.rollout, choices.engine),
        )
        for process in self._all.processes:  # The trainers import while the rest starts.
            process.apply(import_for_models)
        if choices.engine != recipe.rollout.likely_engine:
            preloading.dismiss("generator")
        timeout_s = None if recipe.cluster.debug else recipe.cluster.timeout_s
        nodes = self._all.spawn_per_node("rewards")
        rewards = RewardsGroup(
            nodes, RewardsWorker, prepared.scorer, recipe.scoring, prepared.examples, timeout_s
        )
        dedicated = self._pools.get("generator")
        replicas = (dedicated or self._shared).spawn("generator", settings.tensor_parallel)
        call_s = _INTERRUPTIBLE_CALL_S if recipe.rollout.max_staleness else _CALL_S
        arguments = recipe.rollout.stop_strings, prepared.agent_loop, call_s, timeout_s
        generators = GeneratorGroup(
            replicas,
            GeneratorWorker,
            choices.engine,
            settings,
            *arguments,
            prepared.tokenizer_folder,
        )
        relays = None
        if dedicated:
            replicas.allow_restarts()
            relays = RelayGroup(dedicated, RelayWorker, self.context, settings.tensor_parallel)
        rewards.ready.result()  # A reward that cannot work is found before any model loads.
        if choices.device_type == "cuda":  # The engine must have slept before a trainer allocates.
            generators.ready.result()
        return generators, WeightSync(len(generators) * settings.tensor_parallel, relays), rewards

    def _rollouts(
        self, display: Display, stopwatch: Stopwatch, start: Position | None
    ) -> RolloutManager:
        recipe, prepared, choices = self._recipe, self._prepared, self._choices
        rollout, train, seed = recipe.rollout, prepared.prompts.train, recipe.run.seed
        per_step, curriculum, pass_rate_log = rollout.prompts_per_step, None, None
        if train and start:
            curriculum = Curriculum(recipe.curriculum, train, per_step, self._read_row, start)
            files = OwnFiles(Path(str(recipe.run.dir)))
            pass_rate_log = PassRateLog(files, curriculum.rows, prepared.steps)
        generators, sync, rewards = self._start_generation()
        max_concurrent = None if rollout.max_concurrent == "auto" else rollout.max_concurrent
        backlog = Backlog(per_step, rollout.max_staleness, prepared.steps, start or Position())
        rounds = recipe.algorithm.with_preset().sampling_rounds or 1
        buffer = RolloutBuffer(
            train or (), backlog, self._params, seed, rounds, max_concurrent, curriculum
        )
        limits = RoutingLimits(
            choices.max_sequences,
            max_concurrent,
            "overlap_scoring" not in recipe.run.savings_off,
            # An engine can only start on a GPU that holds no trainer.
            0 if sync.is_colocated else recipe.cluster.max_restarts,
            _LISTEN_S,
        )
        epochs_per_step = rollout.prompts_per_step / train.epoch_size if train else 0
        scoring = Scoring(prepared.scorer, prepared.steps, epochs_per_step)
        probe = None
        if rollout.max_staleness:  # Otherwise every trained token compares engine and trainer.
            probe = GapProbe(prepared.examples[0].tokens, self._params, choices.dtype, seed)
        nodes = [each.info.address for each in rewards.resource_pool.device_processes]
        own = [nodes.index(each.info.address) for each in generators.resource_pool.device_processes]
        router = Router(generators, rewards, buffer, scoring, limits, own)
        evaluation = prepared.prompts, self._eval_params()
        parts = buffer, router, sync, probe, *evaluation, display, stopwatch, self._all.watchdog
        if "teacher" in prepared.sources:
            return DistillationManager(*parts, pass_rate_log, has_reward=recipe.names_a_reward)
        return RolloutManager(*parts, pass_rate_log)

    def _read_row(self, row: Mapping[str, Any], maker: str) -> Prompt:
        """Make a prompt of a row from the user's code, with the checks that the data has had."""
        prepared = self._prepared

        def check(prompt: Prompt) -> None:
            prepared.scorer.check_alone(prompt)
            if isinstance(prepared.agent_loop, AgentRunner):
                prepared.agent_loop.columns_of(prompt)
            if prompt.images and not prepared.sources["policy"].vision:
                raise InputError("it has an image, and the data has none. Set model.tower=frozen.")

        assert prepared.prompts.read_row
        return prepared.prompts.read_row(row, maker, prepared.longest_prompt, check)

    def _eval_params(self) -> SamplingParams:
        settings, rollout = self._recipe.eval, self._recipe.rollout
        temperature = settings.temperature
        if temperature is None:
            temperature = rollout.temperature if settings.samples > 1 else 0.0
        limit = settings.max_new_tokens or rollout.max_new_tokens
        return SamplingParams(temperature, settings.top_p, settings.top_k, limit, settings.samples)

    def frozen_policy(self, source: ModelSource) -> PolicyGroup:
        return PolicyGroup(self._shared, PolicyWorker, self.context, self._as_sampled(source))

    def policy(self, algorithm: Algorithm | SupervisedAlgorithm) -> PolicyGroup:
        lr, late_by = self._recipe.train.lr, self._recipe.critic.warmup_steps
        training = self._training(algorithm, algorithm.objective, lr, late_by)
        return PolicyGroup(*self._placed("policy"), training)

    def roles(self, algorithm: Algorithm | SupervisedAlgorithm) -> dict[str, Role[Any]]:
        recipe, sources = self._recipe, self._prepared.sources
        roles: dict[str, Role[Any]] = {}
        if "reference" in sources:
            roles["reference"] = ReferenceGroup(*self._placed("reference"))
        if "teacher" in sources:
            roles["teacher"] = TeacherGroup(
                *self._placed("teacher"), self._prepared.unshared_ids, recipe.teacher.top_k
            )
        if "reward_model" in sources:
            weight = recipe.reward_model.weight
            roles["reward_model"] = RewardModelGroup(*self._placed("reward_model"), weight)
        if "critic" in sources:
            objective = ValueObjective(recipe.critic.clip)
            training = self._training(algorithm, objective, recipe.critic.lr)
            roles["critic"] = CriticGroup(*self._placed("critic"), training)
        for name, (kind, settings) in self._prepared.own_roles.items():
            roles[name] = kind(self._shared, self.context, settings)  # type: ignore[arg-type]
        return roles

    def dry_run(self, groups: list[Any]) -> Pending[Any]:
        recipe, prompt = self._recipe, self._prepared.longest_prompt
        rollout = recipe.rollout
        sizes, rows = (prompt, rollout.max_new_tokens, rollout.group_size), rollout.prompts_per_step
        if recipe.is_supervised:
            replies = 1 + (recipe.algorithm.name in ON_PAIRS)
            sizes = 1, self._prepared.prompts.longest_row - 1, replies
            rows = recipe.train.rows_per_step
        elif recipe.environment.has_agent and self._choices.device_type == "cuda":
            sizes = prompt, self._choices.max_tokens - prompt, rollout.group_size
        calls = [
            group.broadcast(
                TrainedWorker.dry_run,
                *sizes,
                -(-rows // len(set(group.data_parallel_ranks))),
            )
            for group in groups
            if isinstance(group, TrainedGroup)
        ]
        return Pending.all(calls)

    def _placed(self, role: str) -> tuple[ResourcePool, Any, Context, ModelSource]:
        pool = self._pools.get(role, self._shared)
        source = self._prepared.sources[role]
        if role != "reward_model":  # It reads tokens of its own, and judges as it is published.
            source = self._as_sampled(source)
        return pool, worker_of(self._recipe, role), self.context, source

    def _as_sampled(self, source: ModelSource) -> ModelSource:
        return source.for_length(self._choices.max_tokens)

    def _training(
        self,
        algorithm: Algorithm | SupervisedAlgorithm,
        objective: Objective,
        lr: float,
        late_by: int = 0,
    ) -> Training:
        train, steps = self._recipe.train, self._prepared.steps - late_by
        optimizer = OptimizerConfig(
            train.optimizer,
            train.max_grad_norm,
            train.weight_decay,
            betas=(train.adam_beta1, train.adam_beta2),
            epsilon=train.adam_epsilon,
        )
        schedule = Schedule(lr, train.lr_schedule, train.warmup_steps, steps)
        return Training(optimizer, algorithm, objective, schedule, first_step=late_by + 1)
