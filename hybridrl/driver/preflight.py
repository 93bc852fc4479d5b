"""Checks before launch: everything that can be known, and refused, before a worker starts."""

import itertools
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybridrl.algorithms.algorithm import Algorithm
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.hf.shape import context_of
from hybridrl.backends.hf.tokenizer import check_fit, load_tokenizer
from hybridrl.core import plugins
from hybridrl.core.config import loading
from hybridrl.core.config.data import DataSettings
from hybridrl.core.config.recipe import BUILT_IN_ROLES, Recipe
from hybridrl.core.config.reward import AUTO, RewardSettings
from hybridrl.core.episode import Episode
from hybridrl.core.errors import InputError, RunError, UnsuitedEngineError
from hybridrl.core.prompt import Prompt
from hybridrl.core.sampling import SamplingParams
from hybridrl.driver import models
from hybridrl.driver.planning import Hardware, Plan, make_plan
from hybridrl.driver.planning.checks import allowed_engines
from hybridrl.outputs.monitoring.rollout_log import file_of, read_rollouts
from hybridrl.outputs.monitoring.statistics import summarise
from hybridrl.outputs.run_dir import Record
from hybridrl.tasks.agents.runner import AgentRunner, agent_of, command_of
from hybridrl.tasks.data import Prompts, load_prompts
from hybridrl.tasks.data.column_report import ColumnReport
from hybridrl.tasks.environments.agent_loop import AgentLoop, code_of
from hybridrl.tasks.rewards import Scorer
from hybridrl.tasks.rewards.proof import SAMPLE_SIZE, prove_samples
from hybridrl.tasks.rewards.scorer import Binding
from hybridrl.tasks.rewards.shaping import no_verifier
from hybridrl.workers.policy import PolicyWorker
from hybridrl.workers.role import Role
from hybridrl.workers.scoring_models import CriticWorker, ReferenceWorker, RewardModelWorker

if TYPE_CHECKING:
    from pydantic import BaseModel

log = logging.getLogger(__name__)

_WORKERS = {
    "policy": PolicyWorker,
    "reference": ReferenceWorker,
    "critic": CriticWorker,
    "reward_model": RewardModelWorker,
}


@dataclass(frozen=True)
class Preflight:
    """What the checks have loaded and worked out. The run's parts are built from it."""

    recipe: Recipe
    sources: dict[str, ModelSource]
    tokenizer: Any
    tokenizer_folder: str
    stop_tokens: tuple[int, ...]
    prompts: Prompts
    longest_prompt: int
    examples: list[Prompt]
    """One prompt for each source and reward, on which the rewards are tried."""
    scorer: Scorer
    agent_loop: AgentLoop | AgentRunner | None
    own_roles: dict[str, tuple[type[Role[Any]], "BaseModel"]]
    plan: Plan
    steps: int
    fingerprints: dict[str, str]
    first_rules: bool
    """Whether the run began under the first release's rules for choosing rows."""
    record: Record | None = None
    """What the run's folder is to say of this command. An evaluation has none."""


def prepare(
    recipe: Recipe, hardware: Hardware | None, frozen: bool, first_rules: bool
) -> Preflight:
    """Load and check all that a run needs. Weights come last, so bad input costs no download."""
    check_names(recipe)
    allowed_engines(recipe.rollout)
    sources = models.sources_of(recipe, weights=False)
    if not (first_rules or frozen):
        models.check_lora_targets(sources["policy"])
    folder = models.tokenizer_folder(recipe.model, sources["policy"])
    key = "model.tokenizer" if recipe.model.tokenizer else "model.path"
    tokenizer = load_tokenizer(folder, recipe.model.trust_remote_code, key)
    models.check_vocabularies(recipe, sources, tokenizer)
    stop_tokens = models.stop_tokens(sources["policy"], tokenizer, recipe.rollout.stop_tokens)
    rows = sources["policy"].config().get_text_config().vocab_size
    check_fit(tokenizer, rows, stop_tokens, key)
    environment, rewards = recipe.environment, recipe.reward
    agent = AgentRunner(recipe, tokenizer, stop_tokens, rows) if environment.has_agent else None
    agent_loop: AgentLoop | AgentRunner | None = agent
    if environment.name or environment.tools:
        agent_loop = AgentLoop(environment, recipe.data, tokenizer, stop_tokens)
    if agent_loop:
        stop_tokens = tuple(sorted(agent_loop.chat.stop_tokens))
    if environment.gives_rewards and rewards == AUTO:
        rewards = (RewardSettings(name=no_verifier),)
    guess = any(part.name == "auto" for part in rewards)
    encoder = agent_loop.chat if agent_loop else None
    prompts = load_prompts(
        recipe.data,
        tokenizer,
        recipe.run.seed,
        guess,
        encoder,
        max_eval_tokens=None if first_rules else _room_for_evaluation(recipe, sources["policy"]),
        # An environment may make each episode from its seed, with the same prompt for all.
        overlap="keep" if frozen else "remove_some" if environment.gives_rewards else "remove",
        first_rules=first_rules,
    )
    _check_embedded(prompts, tokenizer, rows)
    examples, evaluated = _examples_of(prompts), list(itertools.chain(*prompts.eval.values()))
    unanswered = (prompt.answer is None for prompt, _ in prompts.rows_in_use())
    if recipe.reward_model.path and rewards == AUTO and all(unanswered):
        if not all(prompt.reward for prompt in evaluated):
            raise InputError(
                "Evaluation scores with `reward` alone, and this recipe has only a reward model. "
                "Set `reward`, or one for each source in data.eval"
                + ("." if frozen else ", or remove data.eval and data.eval_fraction.")
            )
        if "reward_model" in sources:
            rewards = (RewardSettings(name=no_verifier),)
    scorer = Scorer(rewards, {prompt.reward for prompt in examples})
    players = {"the agent": agent.columns_of} if agent else {}
    if environment.name:
        players["the environment"] = lambda prompt: dict(prompt.columns)
    prompts = _scorable(prompts, scorer, players)
    examples, evaluated = _examples_of(prompts), list(itertools.chain(*prompts.eval.values()))
    lengths = [len(prompt.tokens) for prompt in evaluated]
    lengths += [prompts.train.longest_tokens] if prompts.train else []
    steps = recipe.train.steps
    if recipe.train.epochs and prompts.train:
        prompts_needed = recipe.train.epochs * prompts.train.epoch_size
        steps = math.ceil(prompts_needed / recipe.rollout.prompts_per_step)
    if recipe.rollout.replay:
        lengths.append(_check_replay(Path(recipe.rollout.replay), steps, sources["policy"]))
    _check_best_metric(recipe, prompts)
    plan = _plan(recipe, sources, max(lengths), hardware, frozen)
    _check_runnable(plan)
    if agent:
        agent.chat.context_tokens = plan.choices.max_tokens
    if recipe.scoring.proof:
        _prove(recipe, scorer, replace(prompts, train=None) if frozen else prompts, first_rules)
    sources = models.sources_of(recipe, weights=True)
    fingerprints = {
        "model" if role == "policy" else role: models.fingerprint(source)
        for role, source in sources.items()
        if role != "reference"
    }
    fingerprints |= models.tokenizer_fingerprints(tokenizer, recipe.data.chat_template)
    fingerprints["data"] = prompts.train.fingerprint if prompts.train else ""
    return Preflight(
        recipe=recipe,
        sources=sources,
        tokenizer=tokenizer,
        tokenizer_folder=folder,
        stop_tokens=stop_tokens,
        prompts=prompts,
        longest_prompt=max(lengths),
        examples=examples,
        scorer=scorer,
        agent_loop=agent_loop,
        own_roles=own_roles(recipe),
        plan=plan,
        steps=steps,
        fingerprints=fingerprints,
        first_rules=first_rules,
    )


def _check_embedded(prompts: Prompts, tokenizer: Any, rows: int) -> None:
    """Refuse a prompt with one of the tokenizer's added tokens that the model has no row for."""
    for prompt, where in prompts.rows_in_use() if len(tokenizer) > rows else ():
        if (token := max(prompt.tokens)) >= rows:
            raise InputError(
                f"{where}: the prompt has the token {tokenizer.decode([token])!r}, whose id "
                f"{token} is past the model's {rows} embeddings. Remove it from the row or the "
                "chat template, or set model.tokenizer to the model's own."
            )


def _scorable(
    prompts: Prompts, scorer: Scorer, players: Mapping[str, Callable[[Prompt], Mapping[str, Any]]]
) -> Prompts:
    """Leave out the rows that cannot be scored, and say what became of the others' columns.

    `players` give the columns that an environment or an agent reads, and raise if one is missing.
    """

    def readers(prompt: Prompt) -> dict[str, Mapping[str, Any]]:
        given = {part.name: Binding(part, prompt).columns() for part in scorer.parts(prompt)}
        return {**given, **{name: columns_of(prompt) for name, columns_of in players.items()}}

    def check(prompt: Prompt) -> None:
        scorer.check(prompt)
        for columns_of in players.values():
            columns_of(prompt)
        column_report.add(prompt)

    column_report = ColumnReport(readers)
    prompts = prompts.scorable(check)
    column_report.log()
    return prompts


def _prove(recipe: Recipe, scorer: Scorer, prompts: Prompts, first_rules: bool) -> None:
    try:
        scorer.check_sources()
        prove_samples(scorer, recipe.scoring, prompts.samples(SAMPLE_SIZE))
    except InputError as error:
        if not first_rules:
            raise
        log.warning(f"{error}\nThis run began before that was checked, so it goes on.")


def _examples_of(prompts: Prompts) -> list[Prompt]:
    evaluated = list(itertools.chain(*prompts.eval.values()))
    firsts = {(prompt.source, prompt.reward): prompt for prompt in reversed(evaluated)}
    return [*(prompts.train.examples() if prompts.train else ()), *firsts.values()]


def _room_for_evaluation(recipe: Recipe, policy: ModelSource) -> int:
    """Return the longest evaluation prompt. A limit that the user has set holds here too."""
    limit = recipe.data.max_prompt_tokens
    context = context_of(policy.config().get_text_config())
    room = (context or 0) - max(recipe.eval.max_new_tokens or 0, recipe.rollout.max_new_tokens)
    is_default = limit == DataSettings.model_fields["max_prompt_tokens"].default
    return room if is_default and room > 0 else limit


def with_next_engine(prepared: Preflight, error: UnsuitedEngineError) -> Preflight:
    """Plan again for the engine after the one that has failed, if the recipe allows one."""
    recipe, plan = prepared.recipe, prepared.plan
    allowed, _ = allowed_engines(recipe.rollout)
    others = allowed[allowed.index(plan.choices.engine) + 1 :]
    if not others or recipe.cluster.debug:  # Workers in this process cannot start twice.
        raise RunError(f"{error} Set rollout.engine=transformers.") from None
    log.warning(f"{error} So the {others[0]} engine generates, which is slower.")
    rollout = recipe.rollout.model_copy(update={"engine": others[0]})
    chosen = recipe.model_copy(update={"rollout": rollout})
    plan = _plan(chosen, prepared.sources, prepared.longest_prompt, plan.hardware)
    _check_runnable(plan)
    return replace(prepared, plan=plan)


def plan_without_data(recipe: Recipe) -> Plan:
    check_names(recipe)
    allowed_engines(recipe.rollout)
    return _plan(recipe, models.sources_of(recipe, weights=False), None)


def _plan(
    recipe: Recipe,
    sources: dict[str, ModelSource],
    longest_prompt: int | None,
    hardware: Hardware | None = None,
    frozen: bool = False,
) -> Plan:
    def with_extra(extra: dict[str, int]) -> Plan:
        longest = longest_prompt or recipe.data.max_prompt_tokens
        return make_plan(
            recipe,
            sources,
            longest,
            extra,
            hardware,
            data_loaded=bool(longest_prompt),
            frozen=frozen,
        )

    plan = with_extra({})
    devices = plan.choices.policy_devices
    extra = {name: kind.memory_bytes(s, devices) for name, (kind, s) in own_roles(recipe).items()}
    return with_extra(extra) if extra else plan


def _check_runnable(plan: Plan) -> None:
    if plan.hypothetical:
        raise InputError(
            "cluster.device_memory describes GPUs that are not here. `hybridrl plan` can answer "
            "for them. To train, remove that key."
        )
    if not plan.fits:
        raise InputError(plan.shortfall())


def _check_best_metric(recipe: Recipe, prompts: Prompts) -> None:
    best = recipe.checkpoint.best or ""
    name, _, statistic = best.removeprefix("eval/").rpartition("/")
    example = Episode.of([], correct=1)
    known = summarise([[example] * recipe.eval.samples])
    inner = any(best.startswith(f"eval/{each}/") and name != each for each in prompts.eval)
    if best.startswith("eval/") and not (inner or (name in prompts.eval and statistic in known)):
        names = ", ".join(f"eval/{name}/accuracy" for name in prompts.eval)
        fix = f"Use {names}." if names else "Set data.eval or data.eval_fraction."
        raise InputError(f"checkpoint.best: no evaluation gives {best}. {fix}")


def _check_replay(folder: Path, steps: int, policy: ModelSource) -> int:
    """Check the logs to replay, and return the length of their longest prompt."""
    size, longest = policy.config().get_text_config().vocab_size, 0
    for step in range(1, steps + 1):
        if not file_of(folder, step).exists():
            raise InputError(
                f"rollout.replay: {file_of(folder, step)} does not exist. Name a run's rollouts "
                f"folder{f', and set train.steps={step - 1}' if step > 1 else ''}."
            )
        for episode in read_rollouts(folder, step):
            if episode.tokens.max() >= size:
                raise InputError(f"rollout.replay: step {step} is from another model's vocabulary.")
            longest = max(longest, int(episode.loss_mask.argmax()))
    return longest


def check_names(recipe: Recipe) -> None:
    """Load all code that the recipe names, so that a bad name fails before any download."""
    algorithm_of(recipe)
    for role in BUILT_IN_ROLES:
        worker_of(recipe, role)
    own_roles(recipe)
    sources = (*(recipe.data.train or ()), *(recipe.data.eval or ()))
    Scorer(recipe.reward, [source.reward for source in sources if source.reward])
    if recipe.environment.agent:
        agent_of(recipe.environment)
    elif recipe.environment.command:
        command_of(recipe.environment)
    else:
        code_of(recipe.environment)


def algorithm_of(recipe: Recipe) -> Algorithm:
    train, rollout = recipe.train, recipe.rollout
    sizes = rollout.max_new_tokens, train.updates_per_step, train.passes_per_step
    sampling = SamplingParams(rollout.temperature, rollout.top_p, rollout.top_k)
    return Algorithm(recipe.algorithm, *sizes, recipe.run.savings_off, sampling)


def worker_of(recipe: Recipe, role: str) -> Any:
    named = recipe.roles[role].worker if role in recipe.roles else _WORKERS[role]
    return _subclass_of(_WORKERS[role], named, f"roles.{role}.worker")


def own_roles(recipe: Recipe) -> dict[str, tuple[type[Role[Any]], "BaseModel"]]:
    roles = {}
    for name, role in recipe.roles.items():
        if name not in BUILT_IN_ROLES:
            kind = _subclass_of(Role, role.group, f"roles.{name}.group")
            roles[name] = (
                kind,
                loading.validate(kind.Settings, role.settings, f"roles.{name}.settings."),
            )
    return roles


def _subclass_of(base: type, named: Any, key: str) -> Any:
    kind = plugins.resolve(named, key) if isinstance(named, str) else named
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise InputError(f"{key}: {named} must be a subclass of hybridrl.{base.__name__}.")
    return kind
