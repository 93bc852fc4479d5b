"""Checks before launch: everything that can be known, and refused, before a worker starts."""

import contextlib
import itertools
import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.hf.shape import context_of
from hybridrl.backends.hf.tokenizer import check_fit, load_tokenizer
from hybridrl.backends.selection import ENGINES
from hybridrl.core.config.algorithm import ON_PAIRS
from hybridrl.core.config.data import DataSettings
from hybridrl.core.config.recipe import Recipe
from hybridrl.core.episode import Episode
from hybridrl.core.errors import InputError, RunError, UnsuitedEngineError
from hybridrl.core.prompt import Prompt
from hybridrl.driver import models, reward_checks
from hybridrl.driver.data_sizes import is_quick_to_read, sizes_of
from hybridrl.driver.defaults import with_defaults
from hybridrl.driver.named_code import check_names, own_roles
from hybridrl.driver.planning import Hardware, Plan, make_plan
from hybridrl.driver.planning.arrangement import ENGINE_KEY
from hybridrl.driver.planning.checks import allowed_engines
from hybridrl.driver.planning.lengths import DataSizes
from hybridrl.driver.resume import keys_given
from hybridrl.driver.seeing import chosen_vision, possible_vision, seeing
from hybridrl.driver.stored_models import with_same_configs
from hybridrl.driver.trunk import Trunk, with_recipe_of_trunk
from hybridrl.outputs.monitoring.rollout_log import file_of, read_rollouts
from hybridrl.outputs.monitoring.statistics import summarise
from hybridrl.outputs.run_dir import Record
from hybridrl.rollout.curriculum import check_curriculum
from hybridrl.tasks.agents.runner import AgentRunner
from hybridrl.tasks.data import Prompts, ReplyRules, load_prompts
from hybridrl.tasks.data.column_report import ColumnReport
from hybridrl.tasks.data.named_templates import closing_tokens
from hybridrl.tasks.data.templates import ChatEncoder, read_chat_template
from hybridrl.tasks.environments.agent_loop import AgentLoop
from hybridrl.tasks.rewards import Scorer
from hybridrl.workers.role import Role

if TYPE_CHECKING:
    from pydantic import BaseModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preflight:
    """What the checks have loaded and worked out. The run's parts are built from it."""

    recipe: Recipe
    sources: dict[str, ModelSource]
    tokenizer: Any
    tokenizer_folder: str
    stop_tokens: tuple[int, ...]
    unshared_ids: list[int]
    """The ids on which a teacher's vocabulary differs from the policy's."""
    prompts: Prompts
    longest_prompt: int
    """Among those to which the policy responds, or 0."""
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
    trunk: Trunk | None = None
    """The checkpoint of another run at which this one began."""

    @property
    def first_step(self) -> int:
        """The step after which the run's own begin."""
        return self.trunk.origin["step"] if self.trunk else 0


def prepare(
    recipe: Recipe, hardware: Hardware | None, frozen: bool, first_rules: bool
) -> Preflight:
    """Load and check all that a run needs. Weights come last, so bad input costs no download."""
    check_names(recipe)
    allowed_engines(recipe.rollout)
    sources = models.sources_of(with_same_configs(recipe), weights=False)
    if not (first_rules or frozen):
        models.check_lora_targets(sources["policy"])
    folder = models.tokenizer_folder(recipe.model, sources["policy"])
    key = "model.tokenizer" if recipe.model.tokenizer else "model.path"
    tokenizer = load_tokenizer(folder, recipe.model.trust_remote_code, key)
    models.check_vocabularies(recipe, sources, tokenizer)
    unshared_ids = models.unshared_ids(recipe, sources, tokenizer) if "teacher" in sources else []
    closing = closing_tokens(read_chat_template(recipe.data.chat_template), tokenizer)
    endings = *recipe.rollout.stop_tokens, *closing
    stop_tokens = models.stop_tokens(sources["policy"], tokenizer, endings)
    rows = sources["policy"].config().get_text_config().vocab_size
    check_fit(tokenizer, rows, stop_tokens, key)
    environment = recipe.environment
    agent = AgentRunner(recipe, tokenizer, stop_tokens, rows) if environment.has_agent else None
    agent_loop: AgentLoop | AgentRunner | None = agent
    if environment.name or environment.tools:
        agent_loop = AgentLoop(environment, recipe.data, tokenizer, stop_tokens)
    if agent_loop:
        stop_tokens = tuple(sorted(agent_loop.chat.stop_tokens))
    encoder = agent_loop.chat if agent_loop else None
    prompts = _load(recipe, sources["policy"], tokenizer, encoder, frozen, first_rules)
    stop_tokens = tuple(sorted({*stop_tokens, *prompts.end_tokens}))
    steps, replayed = _steps_of(recipe, prompts), _Replayed()
    if recipe.rollout.replay:
        replayed = _check_replay(Path(recipe.rollout.replay), steps, sources["policy"])
    vision = chosen_vision(recipe, sources, bool(prompts.images) or replayed.has_images)
    sources = seeing(sources, vision)
    if encoder:
        encoder.vision = vision
    _check_embedded(prompts, tokenizer, rows)
    if recipe.is_supervised:
        _report_columns(replace(prompts, eval={}) if recipe.generates else prompts)
    sampled = _sampled_from(recipe, prompts)
    scorer = reward_checks.scorer_for(recipe, sampled, frozen)
    players = {"the agent": agent.columns_of} if agent else {}
    if environment.name:
        players["the environment"] = lambda prompt: dict(prompt.columns)
    sampled = reward_checks.scorable(sampled, scorer, players)
    if recipe.generates:
        prompts = replace(sampled, train=sampled.train or prompts.train)
    lengths = [len(prompt.tokens) for prompt in itertools.chain(*sampled.eval.values())]
    lengths += [sampled.train.longest_tokens] if sampled.train else []
    check_curriculum(recipe.curriculum, prompts.train)
    if recipe.curriculum.hook:  # It may make longer prompts than the data has.
        room = _room_for_evaluation(recipe, sources["policy"])
        lengths.append(min(room, recipe.data.max_prompt_tokens))
    steps = _steps_of(recipe, prompts)
    _check_best_metric(recipe, prompts)
    longest_prompt = max([*lengths, replayed.longest_prompt])
    data = sizes_of(prompts, steps)
    plan = _plan(recipe, sources, longest_prompt, prompts.longest_row, hardware, frozen, data)
    _check_runnable(plan, recipe)
    if agent:
        agent.chat.context_tokens = plan.choices.max_tokens
    if recipe.scoring.proof and recipe.generates:
        proved = replace(sampled, train=None) if frozen else sampled
        reward_checks.prove(recipe, scorer, proved, first_rules)
    sources = models.sources_of(with_same_configs(recipe), True, vision)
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
        unshared_ids=unshared_ids,
        prompts=prompts,
        longest_prompt=longest_prompt,
        examples=reward_checks.examples_of(sampled),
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
        if (token := max([*prompt.tokens, *(int(x.tokens.max()) for x in prompt.replies)])) >= rows:
            part = "conversation" if prompt.replies else "prompt"
            raise InputError(
                f"{where}: the {part} has the token {tokenizer.decode([token])!r}, whose id "
                f"{token} is past the model's {rows} embeddings. Remove it from the row or the "
                "chat template, or set model.tokenizer to the model's own."
            )


def _load(
    recipe: Recipe,
    policy: ModelSource,
    tokenizer: Any,
    encoder: ChatEncoder | None,
    frozen: bool,
    first_rules: bool,
) -> Prompts:
    replies, gives_rewards = None, recipe.environment.gives_rewards
    if recipe.is_supervised:
        replies = ReplyRules(
            objective=recipe.algorithm.name,
            max_row_tokens=_room_for_a_row(recipe, policy),
            max_prompt_tokens=recipe.data.max_prompt_tokens if recipe.limits_prompts else None,
            generates=recipe.generates,
        )
    return load_prompts(
        recipe.data,
        tokenizer,
        recipe.run.seed,
        any(part.name == "auto" for part in reward_checks.rewards_of(recipe)),
        encoder,
        max_eval_tokens=None if first_rules else _room_for_evaluation(recipe, policy),
        # An environment may make each episode from its seed, with the same prompt for all.
        overlap="keep" if frozen else "remove_some" if gives_rewards else "remove",
        first_rules=first_rules,
        replies=replies,
        vision=possible_vision(recipe, policy),
    )


def _room_for_a_row(recipe: Recipe, policy: ModelSource) -> int | None:
    limit, context = recipe.data.max_row_tokens, context_of(policy.config().get_text_config())
    if limit and context and limit > context:
        raise InputError(
            f"data.max_row_tokens={limit} exceeds the model's context. Use {context} or less."
        )
    return limit or context


def _sampled_from(recipe: Recipe, prompts: Prompts) -> Prompts:
    """Keep the prompts to which the policy will respond."""
    if not recipe.generates:
        return replace(prompts, train=None, eval={})
    return replace(prompts, train=None) if recipe.is_supervised else prompts


def _report_columns(prompts: Prompts) -> None:
    report = ColumnReport(lambda _: {})
    for prompt, _ in prompts.rows_in_use():
        report.add(prompt)
    report.log()


def _steps_of(recipe: Recipe, prompts: Prompts) -> int:
    train = recipe.train
    if not (train.epochs and prompts.train):
        return train.steps
    size = recipe.rollout.prompts_per_step
    if recipe.is_supervised:
        size = prompts.train.at_most_an_epoch(train.rows_per_step)
    return math.ceil(train.epochs * prompts.train.epoch_size / size)


def _room_for_evaluation(recipe: Recipe, policy: ModelSource) -> int:
    """Return the longest evaluation prompt. A limit that the user has set holds here too."""
    limit = recipe.data.max_prompt_tokens
    context = context_of(policy.config().get_text_config())
    room = (context or 0) - max(recipe.eval.max_new_tokens or 0, recipe.rollout.max_new_tokens)
    is_default = limit == DataSettings.model_fields["max_prompt_tokens"].default
    return room if is_default and room > 0 else limit


def with_next_engine(prepared: Preflight, error: UnsuitedEngineError) -> Preflight:
    """Plan again for the engine after the one that has failed, if the recipe allows one.

    An engine that `auto` has divided is first tried whole, since the fault may lie in dividing it.
    """
    recipe, plan = prepared.recipe, prepared.plan
    if plan.choices.engine_tensor_parallel > 1 and recipe.rollout.tensor_parallel == "auto":
        whole = recipe.with_value("rollout.engine", plan.choices.engine).with_value(ENGINE_KEY, 1)
        with contextlib.suppress(InputError):  # It may not fit.
            prepared = _planned_again(prepared, whole, plan.layout_by_key | {ENGINE_KEY: 1})
            log.warning(f"{error} Trying again with {ENGINE_KEY}=1.")
            return prepared
    allowed, _ = allowed_engines(recipe.rollout)
    later = allowed[allowed.index(plan.choices.engine) + 1 :]
    others = [name for name in later if not ENGINES[name].package or ENGINES[name].version()]
    if not others or recipe.cluster.debug:  # Workers in this process cannot start twice.
        raise RunError(f"{error} Set rollout.engine=transformers.") from None
    log.warning(f"{error} So the {others[0]} engine generates, which is slower.")
    rollout = recipe.rollout.model_copy(update={"engine": others[0]})
    chosen = recipe.model_copy(update={"rollout": rollout})
    return _planned_again(prepared, chosen, plan.layout_by_key)


def in_layout(prepared: Preflight, kept: dict[str, int]) -> Preflight:
    """Give a run that resumes the layout that it had, unless its devices or keys have changed."""
    is_same = kept.items() <= prepared.plan.layout_by_key.items()
    return prepared if is_same else _planned_again(prepared, prepared.recipe, kept)


def _planned_again(prepared: Preflight, recipe: Recipe, kept: dict[str, int]) -> Preflight:
    longest = prepared.longest_prompt, prepared.prompts.longest_row
    data = sizes_of(prepared.prompts, prepared.steps)
    plan = _plan(recipe, prepared.sources, *longest, prepared.plan.hardware, False, data, kept)
    _check_runnable(plan, recipe)
    return replace(prepared, plan=plan)


def plan_without_data(recipe: Recipe) -> Plan:
    recipe = with_recipe_of_trunk(recipe)
    check_names(recipe)
    allowed_engines(recipe.rollout)
    sources = models.sources_of(with_same_configs(recipe), weights=False)
    vision = chosen_vision(recipe, sources, False)
    data = _sizes_of_small_data(recipe, sources["policy"])
    plan = _plan(recipe, seeing(sources, vision), None, data=data)
    if isinstance(vision, str) and not isinstance(possible_vision(recipe, sources["policy"]), str):
        note = "The vision tower is not counted. If the data has images, set model.tower=frozen."
        return replace(plan, notes=(*plan.notes, note))
    return plan


def _sizes_of_small_data(recipe: Recipe, policy: ModelSource) -> DataSizes | None:
    """Read data that is at hand, for the times alone. Its faults are left to `train` and `data`."""
    sees = not isinstance(possible_vision(recipe, policy), str)
    if not is_quick_to_read(recipe.data, may_have_images=sees):
        return None
    recipe = with_defaults(recipe, keys_given(recipe)).with_value("data.eval", None)
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))
    try:
        folder = models.tokenizer_folder(recipe.model, policy)
        tokenizer = load_tokenizer(folder, recipe.model.trust_remote_code, "model.path")
        prompts = _load(recipe, policy, tokenizer, None, False, False)
        return sizes_of(prompts, _steps_of(recipe, prompts))
    except InputError:
        return None
    finally:
        logging.disable(disabled)


def _plan(
    recipe: Recipe,
    sources: dict[str, ModelSource],
    longest_prompt: int | None,
    longest_row: int = 0,
    hardware: Hardware | None = None,
    frozen: bool = False,
    data: DataSizes | None = None,
    kept: dict[str, int] | None = None,
) -> Plan:
    def with_extra(extra: dict[str, int]) -> Plan:
        longest = longest_prompt or recipe.data.max_prompt_tokens
        return make_plan(
            recipe,
            sources,
            longest,
            extra,
            hardware,
            data_loaded=longest_prompt is not None,
            longest_row=longest_row,
            frozen=frozen,
            data=data,
            kept=kept,
            compares=longest_prompt is None,
        )

    plan = with_extra({})
    devices = plan.choices.policy_devices
    extra = {name: kind.memory_bytes(s, devices) for name, (kind, s) in own_roles(recipe).items()}
    return with_extra(extra) if extra else plan


def _check_runnable(plan: Plan, recipe: Recipe) -> None:
    if plan.hypothetical:
        key = "cluster.card" if recipe.cluster.card else "cluster.device_memory"
        raise InputError(
            f"{key} describes GPUs that are not here. `hybridrl plan` can answer for them. To "
            "train, remove that key."
        )
    if not plan.fits:
        raise InputError(plan.shortfall())


def _check_best_metric(recipe: Recipe, prompts: Prompts) -> None:
    best = recipe.checkpoint.best or ""
    name, _, statistic = best.removeprefix("eval/").rpartition("/")
    example = Episode.of([], correct=1)
    known = [*summarise([[example] * recipe.eval.samples])] if recipe.generates else []
    if recipe.is_supervised or recipe.algorithm.name == "distill":
        known += ["loss", *["margin", "pair_accuracy"] * (recipe.algorithm.name in ON_PAIRS)]
    usual = "accuracy" if recipe.names_a_reward or "loss" not in known else "loss"
    inner = any(best.startswith(f"eval/{each}/") and name != each for each in prompts.eval)
    if best.startswith("eval/") and not (inner or (name in prompts.eval and statistic in known)):
        names = ", ".join(f"eval/{name}/{usual}" for name in prompts.eval)
        fix = f"Use {names}." if names else "Set data.eval or data.eval_fraction."
        raise InputError(f"checkpoint.best: no evaluation gives {best}. {fix}")


class _Replayed(NamedTuple):
    longest_prompt: int = 0
    has_images: bool = False


def _check_replay(folder: Path, steps: int, policy: ModelSource) -> _Replayed:
    size, longest, images = policy.config().get_text_config().vocab_size, 0, set()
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
            images |= {x.image for x in episode.images if x.image in images or x.image.data()}
    return _Replayed(longest, bool(images))
