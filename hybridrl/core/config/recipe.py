"""The recipe: everything that decides a run. Sizes are global, and named for their unit."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from hybridrl.core.config import limits, loading, secrets
from hybridrl.core.config.algorithm import (
    GROUP_ADVANTAGES,
    SUPERVISED,
    AlgorithmSettings,
    CriticSettings,
    ReferenceSettings,
    RewardModelSettings,
    TeacherSettings,
)
from hybridrl.core.config.checkpoint import CheckpointSettings
from hybridrl.core.config.cluster import ClusterSettings
from hybridrl.core.config.curriculum import CurriculumSettings
from hybridrl.core.config.data import DataSettings
from hybridrl.core.config.environment import EnvironmentSettings
from hybridrl.core.config.own_devices import layout_in, layout_keys
from hybridrl.core.config.plan import PlanSettings
from hybridrl.core.config.recipe_file import read_recipe
from hybridrl.core.config.relevance import why_irrelevant
from hybridrl.core.config.reward import AUTO, Rewards, ScoringSettings
from hybridrl.core.config.rollout import RolloutSettings
from hybridrl.core.config.section import Location, Named, OneOrMany, Section, Size, TopP
from hybridrl.core.config.train import TrainSettings
from hybridrl.core.errors import InputError
from hybridrl.core.layout import ParallelDims

Saving = Literal["share_prompts", "skip_groups", "reuse_logprobs", "chunk_head", "overlap_scoring"]


class ModelSettings(Section):
    path: Location | None = None
    """A hub name or a folder."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    tokenizer: Location | None = None
    """A hub name or a folder, if the tokenizer is not the model's own."""
    random_weights: bool = False
    """Read only the config and the tokenizer, and draw the weights from `run.seed`."""
    trust_remote_code: bool = False
    """Allow Python code that comes with the model to run."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is bfloat16 on a GPU that has it, float16 on an older one, and float32 on a CPU."""
    lora_rank: NonNegativeInt = 0
    """0 trains every weight."""
    lora_alpha: PositiveFloat | None = None
    """By default twice the rank."""
    lora_targets: Annotated[tuple[str, ...], OneOrMany] = ()
    """Names of the linear layers to adapt, such as `q_proj`. By default all but the head."""
    tower: Literal["auto", "frozen", "trained", "none"] = "auto"
    """The vision tower and its projector. `auto` is `frozen` if the data has images, or a tool or
    an agent could bring some."""

    @property
    def alpha(self) -> float:
        return self.lora_alpha or 2.0 * self.lora_rank

    def required_path(self) -> str:
        if not self.path:
            raise InputError("model.path is not set. Give a hub name or a folder.")
        return self.path


class EvalSettings(Section):
    every: PositiveInt | None = None
    """In steps. `data.eval` is always evaluated before the first step and after the last."""
    samples: PositiveInt = 1
    """Responses to each prompt. Above 1, pass@k is reported too."""
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    """By default 0 (the likeliest token) for one sample, and the rollouts' for several."""
    top_p: TopP = 1.0
    """As `rollout.top_p`."""
    top_k: NonNegativeInt = 0
    """As `rollout.top_k`."""
    max_new_tokens: PositiveInt | None = None
    """By default the rollouts'."""


class TrackingSettings(Section):
    """Where a run's metrics and model go, beside its folder."""

    trackers: Annotated[tuple[Literal["wandb", "tensorboard", "swanlab"], ...], OneOrMany] = ()
    """One or a list. Each needs the extra of its name."""
    project: str = Field(default="hybridrl", pattern=r"^[\w.+-]{1,100}$")
    """The project in Weights & Biases and SwanLab. The default yields to their own variables."""
    name: str | None = Field(default=None, min_length=1, coerce_numbers_to_str=True)
    """The run's name there, and in the report. By default that of `run.dir`."""
    group: str | None = Field(default=None, min_length=1, coerce_numbers_to_str=True)
    """The group of runs that it belongs to there."""
    push_to: str | None = Field(default=None, pattern=r"^([\w.-]+/)?[\w.-]+$")
    """A hub repository, such as `owner/name`, that gets the model. A new one is private."""
    push_at: Literal["checkpoints", "end"] = "checkpoints"
    """`checkpoints` also pushes in the background while the run goes on."""


class RunSettings(Section):
    dir: Location | None = None
    """By default a folder under `runs/`, which only a command that learns the same shares."""
    start_from: Location | None = None
    """Another run's checkpoint, or that run for its newest. This run goes on from its step."""
    weights_only: bool = False
    """Take only the weights of `run.start_from`, as the initial model, and count from step 0."""
    seed: NonNegativeInt = 0
    """Decides the order of the data and every random draw."""
    log_rollouts_every: NonNegativeInt = 1
    """In steps. 0 logs none."""
    log_rollouts_limit: Size = ByteSize(2**30)
    """Past this size, `rollouts/` is thinned evenly. The first and the newest stay."""
    profile: Annotated[tuple[PositiveInt, ...], OneOrMany] = ()
    """Steps to record in `trace.json.gz`, for Perfetto."""
    savings_off: Annotated[tuple[Saving, ...], OneOrMany] = ()
    """Optimisations to switch off, to measure their worth. The gradient stays the same."""


class RoleSettings(Section):
    group: Named | None = None
    """A subclass of `Role`, for a role of your own."""
    worker: Named | None = None
    """A subclass of a built-in role's worker: `policy`, `reference`, `critic`, `reward_model`,
    `teacher`."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """Checked against the group's `Settings`."""


class Recipe(Section):
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    reward: Rewards = AUTO
    """A built-in reward, `file.py:function`, or a weighted list of them."""
    scoring: ScoringSettings = ScoringSettings()
    environment: EnvironmentSettings = EnvironmentSettings()
    algorithm: AlgorithmSettings = AlgorithmSettings()
    critic: CriticSettings = CriticSettings()
    reference: ReferenceSettings = ReferenceSettings()
    reward_model: RewardModelSettings = RewardModelSettings()
    teacher: TeacherSettings = TeacherSettings()
    roles: dict[str, RoleSettings] = Field(default_factory=dict)
    """Your own roles, and your subclasses of the built-in ones, by name."""
    rollout: RolloutSettings = RolloutSettings()
    curriculum: CurriculumSettings = CurriculumSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    cluster: ClusterSettings = ClusterSettings()
    plan: PlanSettings = PlanSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    tracking: TrackingSettings = TrackingSettings()
    run: RunSettings = RunSettings()
    _branch_layers: tuple[Mapping[str, Any], ...] = ()
    """A branch's own keys as they were given, since some have a meaning only over its trunk's."""

    @classmethod
    def load(cls, *layers: "Recipe | str | Path | Mapping[str, Any] | Iterable[str]") -> Self:
        """Each layer is a recipe, a YAML file, a mapping (keys may be dotted) or `key=value`s.

        Later layers win, and `${env:NAME}` in a value stands for an environment variable. Raises
        InputError, with a line for each key at fault.
        """
        given = tuple(_mappings_in(layers))
        if not _amends_a_trunk(values := loading.merge(*given)):
            return loading.validate(cls, secrets.with_variables(values))
        values, _ = loading.split_amendments(values)
        recipe = loading.validate(cls, secrets.with_variables(values), is_partial=True)
        BaseModel.__setattr__(recipe, "_branch_layers", _copied(given))
        return recipe

    @classmethod
    def amended(cls, file: str | Path, *layers: Any) -> Self:
        """Like `load`, but without the keys of `file` that mean nothing to a new algorithm."""
        values = loading.merge(read_recipe(file))
        before, now = StoredRecipe.load(values), StoredRecipe.load(values, *layers)
        dropped = [(section, name) for section, name, _ in _irrelevant_keys(now)]
        if before.is_supervised != now.is_supervised:  # SFT's rate is 20 times that of RL.
            dropped += [("train", name) for name in ("lr", "steps", "epochs")]
        for section, name in dropped:
            values[section] = {k: x for k, x in (values.get(section) or {}).items() if k != name}
        return cls.load(values, *layers)

    def as_layers(self) -> tuple[Mapping[str, Any], ...]:
        """Return the keys that were given, for `load`."""
        return self._branch_layers or (self.model_dump(exclude_unset=True),)

    @property
    def amends_its_trunk(self) -> bool:
        """Whether these are only a branch's own keys, to be laid over its trunk's recipe."""
        return bool(self.run.start_from and not self.model.path)

    @property
    def is_supervised(self) -> bool:
        return self.algorithm.name in SUPERVISED

    @property
    def names_a_reward(self) -> bool:
        sources = (*(self.data.train or ()), *(self.data.eval or ()))
        named = self.reward != AUTO or any(source.reward for source in sources)
        return named or self.environment.gives_rewards

    @property
    def generates(self) -> bool:
        """Whether anything is sampled, in training or in evaluation. A replay counts as sampled."""
        return self.names_a_reward or not self.is_supervised

    @property
    def limits_prompts(self) -> bool:
        """Whether `data.max_prompt_tokens` holds. Its default is only for RL."""
        return "max_prompt_tokens" in self.data.model_fields_set or not self.is_supervised

    def with_value(self, key: str, value: Any) -> Self:
        """Return a copy in which `section.name` has `value`. The value is not validated."""
        section, name = key.split(".")
        changed = getattr(self, section).model_copy(update={name: value})
        return self.model_copy(update={section: changed})

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Copy as pydantic does. In a branch's keys, `update` becomes one more layer."""
        copy = super().model_copy(update=update, deep=deep)
        if self._branch_layers and update:
            layer = {
                k: x.model_dump(exclude_unset=True) if isinstance(x, Section) else x
                for k, x in update.items()
            }
            BaseModel.__setattr__(copy, "_branch_layers", (*self._branch_layers, layer))
        return copy

    @model_validator(mode="before")
    @classmethod
    def _is_within_limits(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            limits.check_size(values)
        return values

    @model_serializer(mode="wrap")
    def _as_stored(
        self, dump: SerializerFunctionWrapHandler, info: SerializationInfo
    ) -> dict[str, Any]:
        """Leave out the keys that mean nothing to the algorithm, and in JSON the secrets."""
        values = dump(self)
        if self._branch_layers:
            amendments = loading.split_amendments(loading.merge(*self._branch_layers))[1]
            values = loading.merge(
                {k: x for k, x in values.items() if k not in amendments}, amendments
            )
        for section, name, _ in () if self.amends_its_trunk else _irrelevant_keys(self):
            values.get(section, {}).pop(name, None)
            if values.get(section) == {}:
                del values[section]
        if not self.limits_prompts:
            values.get("data", {}).pop("max_prompt_tokens", None)
        return secrets.without_secrets(values) if info.mode_is_json() else values

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if not self.amends_its_trunk and (problems := list(conflicts(self))):
            raise InputError("\n".join(problems))
        return self


class StoredRecipe(Recipe):
    """One that a run has stored. A rule that is newer than that run must not lock it away."""

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        return self


def run_of_a_branch(*layers: Any) -> RunSettings | None:
    """Return the section `run` if the layers amend a trunk's recipe, and check nothing else."""
    values = loading.merge(*_mappings_in(layers))
    return Recipe.load({"run": values["run"]}).run if _amends_a_trunk(values) else None


def _amends_a_trunk(values: Mapping[str, Any]) -> bool:
    run, model = values.get("run"), values.get("model")
    names_a_model = isinstance(model, Mapping) and model.get("path")
    return bool(isinstance(run, Mapping) and run.get("start_from") and not names_a_model)


def _copied(value: Any) -> Any:
    """Copy the containers, which the caller may change later, and share functions and data sets."""
    if type(value) is dict:
        return {key: _copied(each) for key, each in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value


def _mappings_in(layers: Iterable[Any]) -> Iterator[Mapping[str, Any]]:
    for layer in layers:
        if isinstance(layer, Recipe):
            yield from layer.as_layers()
        elif isinstance(layer, str | Path):
            yield read_recipe(layer)
        else:
            yield layer if isinstance(layer, Mapping) else loading.parse_overrides(layer, Recipe)


def _irrelevant_keys(recipe: Recipe) -> Iterator[tuple[str, str, str]]:
    """Yield the section and the name of each key that has no effect, and the reason."""
    algorithm, generates = recipe.algorithm.name, recipe.generates
    for section, settings in recipe:
        for name in type(settings).model_fields if isinstance(settings, Section) else ():
            if reason := why_irrelevant(f"{section}.{name}", algorithm, generates):
                yield section, name, reason


BUILT_IN_ROLES = ("policy", "reference", "critic", "reward_model", "teacher")


def roles_of(recipe: Recipe) -> dict[str, int]:
    """Map the built-in roles that hold a model, apart from the policy, to their own devices."""
    roles = {}
    # Under LoRA the policy's frozen weights are the reference.
    if recipe.algorithm.kl_coef > 0 and not recipe.model.lora_rank:
        roles["reference"] = recipe.reference.devices
    advantage = recipe.algorithm.with_preset().advantage
    own_advantage = advantage not in (*GROUP_ADVANTAGES, "returns")
    if advantage == "gae" or (recipe.algorithm.name == "ppo" and own_advantage):
        roles["critic"] = recipe.critic.devices
    if recipe.reward_model.path and recipe.reward_model.weight:
        roles["reward_model"] = recipe.reward_model.devices
    if recipe.algorithm.name == "distill":
        roles["teacher"] = recipe.teacher.devices
    return roles


def layouts_of(recipe: Recipe) -> dict[str, ParallelDims]:
    """Map the policy, and each role that has devices of its own, to the layout on its devices."""
    own = (role for role, devices in roles_of(recipe).items() if devices)
    return {"policy": recipe.train.layout} | {x: layout_in(getattr(recipe, x)) for x in own}


def conflicts(recipe: Recipe) -> Iterator[str]:
    """Describe the settings that are each valid, and make no sense together."""
    given = [
        reason
        for section, name, reason in _irrelevant_keys(recipe)
        if name in getattr(recipe, section).model_fields_set
        and getattr(getattr(recipe, section), name) is not None
    ]
    if given:  # What follows would only advise on keys that must go.
        yield from given
        return
    if recipe.is_supervised:
        yield from _supervised_conflicts(recipe)
    else:
        yield from _algorithm_conflicts(recipe)
        yield from _rollout_conflicts(recipe)
        yield from recipe.curriculum.conflicts(recipe.rollout)
    if recipe.algorithm.name == "distill":
        yield from _distillation_conflicts(recipe)
    yield from _role_conflicts(recipe)
    if not recipe.model.lora_rank and (recipe.model.lora_alpha or recipe.model.lora_targets):
        yield "model.lora_alpha and model.lora_targets need model.lora_rank above 0."
    for key in ("adam_beta1", "adam_beta2", "adam_epsilon"):
        is_default = getattr(recipe.train, key) == TrainSettings.model_fields[key].default
        if recipe.train.optimizer == "sgd" and not is_default:
            yield f"train.{key} has no effect under train.optimizer=sgd. Remove one of them."
    if recipe.model.lora_rank and recipe.model.tower == "trained":
        yield "model.lora_rank trains only adapters. Remove it, or set model.tower=frozen."
    divided = (replace(x, replicas=1) != ParallelDims() for x in layouts_of(recipe).values())
    if recipe.train.compile and any(divided):
        yield (
            "train.compile has not been tested with tensor, sequence, pipeline or expert parallel. "
            "Set train.compile=false, or those sizes to 1."
        )
    if recipe.run.weights_only and not recipe.run.start_from:
        yield "run.weights_only needs run.start_from, which says whose weights."
    if recipe.cluster.debug and (recipe.cluster.devices or 1) > 1:
        yield "cluster.debug runs one device. Set cluster.devices=1."
    if recipe.cluster.debug and recipe.cluster.address:
        yield "cluster.debug runs without Ray. Remove cluster.address."
    own = {**roles_of(recipe), "generator": recipe.rollout.devices not in (0, "auto")}
    for role in recipe.cluster.role_nodes:
        if role != "policy" and not own.get(role):
            key = "rollout" if role == "generator" else role
            yield f"cluster.role_nodes.{role} needs devices of that role's own. Set {key}.devices."


def _supervised_conflicts(recipe: Recipe) -> Iterator[str]:
    name, data = recipe.algorithm.name, recipe.data
    own = (
        f"environment.{x}" for x in ("name", "agent", "command") if getattr(recipe.environment, x)
    )
    key = next(own, "reward")
    said = f"{key} has no effect under algorithm.name={name}"
    if recipe.names_a_reward and name == "reward_model":
        yield f"{said}, which generates nothing. Remove it."
    elif recipe.names_a_reward and not (data.eval or data.eval_fraction):
        yield f"{said}, but to evaluate. Remove it, or set data.eval or data.eval_fraction."


def _distillation_conflicts(recipe: Recipe) -> Iterator[str]:
    if not recipe.teacher.path:
        yield "algorithm.name=distill needs teacher.path. Give a hub name or a folder."
    if (recipe.algorithm.sampling_rounds or 1) > 1:
        yield (
            "algorithm.sampling_rounds drops groups of equal rewards, from which a student "
            "learns as much as from others. Remove it."
        )


def _algorithm_conflicts(recipe: Recipe) -> Iterator[str]:
    algorithm, rollout = recipe.algorithm.with_preset(), recipe.rollout
    compares = algorithm.advantage in GROUP_ADVANTAGES or (algorithm.sampling_rounds or 1) > 1
    is_rewarded = recipe.reward != AUTO or bool(recipe.reward_model.path)
    if rollout.group_size == 1 and compares and (algorithm.name != "distill" or is_rewarded):
        yield (
            f"rollout.group_size=1 leaves {algorithm.name} nothing to compare a response with. "
            "Use 2 or more, or algorithm.name=reinforce_pp or ppo."
        )
    trajectories = rollout.prompts_per_step * rollout.group_size
    if recipe.train.updates_per_step > trajectories:
        yield (
            f"train.updates_per_step={recipe.train.updates_per_step} is more than the "
            f"{trajectories} trajectories of a step. Use at most {trajectories}."
        )
    if algorithm.kl_coef and algorithm.kl_in == "loss" and algorithm.kl_estimator == "k1":
        yield (
            "algorithm.kl_estimator=k1 in the loss has an expected gradient of zero. "
            "Use k2 or k3, or algorithm.kl_in=reward."
        )
    if algorithm.kl_coef and algorithm.kl_in == "reward" and (rollout.top_p < 1 or rollout.top_k):
        yield (
            "algorithm.kl_in=reward takes the sampler's probabilities, which rollout.top_p and "
            "rollout.top_k change. Remove them, or use algorithm.kl_in=loss with k3."
        )
    if algorithm.truncated_penalty and algorithm.truncated_reward is not None:
        yield (
            "algorithm.truncated_reward replaces the reward that algorithm.truncated_penalty "
            "would lower. Remove one of them."
        )
    if algorithm.gamma < 1 and algorithm.advantage in GROUP_ADVANTAGES:
        yield f"algorithm.gamma has no effect on the advantage {algorithm.advantage}. Remove it."


def _rollout_conflicts(recipe: Recipe) -> Iterator[str]:
    rollout = recipe.rollout
    if rollout.max_concurrent != "auto" and rollout.max_concurrent < rollout.group_size:
        yield (
            f"rollout.max_concurrent={rollout.max_concurrent} is less than one group, whose "
            f"responses start together. Use {rollout.group_size} (rollout.group_size) or more."
        )
    key = f"rollout.max_staleness={rollout.max_staleness}"
    if rollout.max_staleness and recipe.algorithm.correction == "none":
        yield (
            f"{key} trains on tokens from older weights, and algorithm.correction=none leaves the "
            "loss nothing to correct that with. Use truncate or mask, or rollout.max_staleness=0."
        )
    if rollout.max_staleness and (rollout.top_p < 1 or rollout.top_k):
        yield (
            f"{key} cannot be corrected under rollout.top_p or rollout.top_k: the loss would need "
            "the share of the probability that they kept under the older weights. "
            "Remove them, or use rollout.max_staleness=0."
        )


def _role_conflicts(recipe: Recipe) -> Iterator[str]:
    present = roles_of(recipe)
    if "critic" not in present and recipe.critic != type(recipe.critic)():
        yield "The critic keys have no effect without a critic. Set algorithm.name=ppo."
    if "reference" not in present and recipe.reference.devices:
        yield "reference.devices needs a reference model: algorithm.kl_coef above 0, and no LoRA."
    if "reward_model" not in present and recipe.reward_model.devices:
        yield "reward_model.devices needs reward_model.path, and a weight other than 0."
    for name in BUILT_IN_ROLES[1:]:
        settings = getattr(recipe, name)
        for kind, size in asdict(layout_in(settings)).items():
            if size > 1 and not settings.devices:
                yield (
                    f"{layout_keys(name)[kind]}={size} needs devices of that role's own. Set "
                    f"{name}.devices, or {layout_keys('policy')[kind]} for the policy's devices."
                )
    for name, role in recipe.roles.items():
        if name not in BUILT_IN_ROLES:
            if not role.group or role.worker:
                yield f"roles.{name} is a role of your own. Give it `group: file.py:Class` only."
            if name in ("generator", "rewards") or not name.isidentifier():
                yield f"roles.{name}: that name cannot be used. Pick another, such as `judge`."
        elif not role.worker or role.group or role.settings:
            yield f"roles.{name} is a built-in role. Give it `worker: file.py:Class` only."
        elif name != "policy" and name not in present:
            yield f"roles.{name} has no effect, since this recipe has no {name}."
