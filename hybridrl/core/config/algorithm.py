"""The recipe's `algorithm` section: a preset, and the choices in it that a user may override."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from hybridrl.core.config.own_devices import OwnDevices
from hybridrl.core.config.section import Named, Section

Fraction = Annotated[float, Field(ge=0, le=1)]
GROUP_ADVANTAGES = ("group_std", "group_mean", "leave_one_out")
ON_PAIRS = ("dpo", "reward_model")
SUPERVISED = ("sft", *ON_PAIRS)
"""These train on a data set's own replies. All others train on rollouts."""

_GRPO: dict[str, Any] = {
    "advantage": "group_std",
    "loss": "clipped",
    "aggregation": "token_mean",
    "clip_low": 0.2,
    "clip_high": 0.2,
    "kl_estimator": "k3",
    "kl_in": "loss",
    "whiten": False,
    "sampling_rounds": 1,
    "overlong_share": 0.0,
}
_KL_IN_REWARD = {"kl_estimator": "k1", "kl_in": "reward"}
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"advantage": "group_mean", "aggregation": "constant"},
    "dapo": {"clip_high": 0.28, "sampling_rounds": 4, "overlong_share": 0.2},
    "rloo": {"advantage": "leave_one_out", "aggregation": "sequence_sum", **_KL_IN_REWARD},
    "reinforce_pp": {
        "advantage": "returns",
        "aggregation": "sequence_mean",
        "whiten": True,
        **_KL_IN_REWARD,
    },
    "gspo": {"loss": "gspo", "aggregation": "sequence_mean", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"loss": "cispo", "clip_low": 1.0, "clip_high": 4.0},
    "ppo": {"advantage": "gae", "whiten": True, **_KL_IN_REWARD},
    "distill": {},
}


class AlgorithmSettings(Section):
    """A key that is left empty takes the preset's value."""

    name: Literal[
        "grpo",
        "dr_grpo",
        "dapo",
        "rloo",
        "reinforce_pp",
        "gspo",
        "cispo",
        "ppo",
        "distill",
        "sft",
        "dpo",
        "reward_model",
    ] = "grpo"
    """The preset."""
    advantage: Named | None = None
    """`group_std`, `group_mean`, `leave_one_out`, `returns`, `gae`, or a function of your own."""
    loss: Named | None = None
    """`clipped`, `gspo`, `cispo`, on pairs `sigmoid`, or a function of your own."""
    beta: PositiveFloat = 0.1
    """DPO's weight of the KL against the initial model."""
    aggregation: Literal["token_mean", "sequence_mean", "sequence_sum", "constant"] | None = None
    """How the tokens' losses add up to the update's."""
    clip_low: Fraction | None = None
    """The ratio is clipped at 1 minus this."""
    clip_high: NonNegativeFloat | None = None
    """The ratio is clipped at 1 plus this."""
    whiten: bool | None = None
    """Give the advantages mean 0 and variance 1 over the step's sampled tokens."""
    kl_coef: NonNegativeFloat = 0.0
    """Weight of the KL against the initial model. Above 0, a reference model is loaded."""
    kl_estimator: Literal["k1", "k2", "k3"] | None = None
    """How the KL is estimated from one sampled token."""
    kl_in: Literal["loss", "reward"] | None = None
    """Where the KL term goes."""
    entropy_coef: float = 0.0
    """Weight of the entropy bonus."""
    correction: Literal["truncate", "mask", "none"] = "truncate"
    """Importance sampling: what happens to a trainer-to-sampler ratio past the cap."""
    correction_level: Literal["token", "sequence"] = "token"
    """Whether that ratio is each token's own, or the product over its response."""
    correction_cap: Annotated[float, Field(ge=1)] = 2.0
    """The cap on that ratio."""
    gamma: Fraction = 1.0
    """Discount for `returns` and `gae`."""
    gae_lambda: Fraction = 0.95
    """1 trusts the observed return, and 0 the critic."""
    sampling_rounds: PositiveInt | None = None
    """Dynamic sampling: above 1, groups of equal rewards are replaced, for so many rounds."""
    overlong_share: Fraction | None = None
    """The last share of `rollout.max_new_tokens`, over which a penalty grows from 0 to 1."""
    truncated_penalty: NonNegativeFloat = 0.0
    """Subtracted from the reward of a response that hit the length limit."""
    truncated_reward: float | None = None
    """Replaces the reward of such a response."""
    mask_truncated: bool = False
    """Leave a response that hit the length limit out of the loss."""

    def with_preset(self) -> Self:
        if self.name in SUPERVISED:
            preset = {"loss": "sigmoid"} if self.name in ON_PAIRS else {}
        else:
            preset = _GRPO | PRESETS[self.name]
        return self.model_copy(update={k: v for k, v in preset.items() if getattr(self, k) is None})


class CriticSettings(OwnDevices):
    """Used when the advantage is `gae`, or under `ppo` with an advantage of your own."""

    path: str | None = None
    """A language model or reward model to start from. By default the policy."""
    lr: NonNegativeFloat = 1e-5
    """The critic's own rate. It follows `train.lr_schedule`."""
    warmup_steps: NonNegativeInt = 0
    """Steps at the start in which only the critic learns."""
    clip: NonNegativeFloat = 0.2
    """How far a value may move within a step before its loss is clipped."""


class ReferenceSettings(OwnDevices):
    """Used when `algorithm.kl_coef` is above 0."""


class TeacherSettings(OwnDevices):
    """Used by `distill`."""

    path: str | None = None
    """A language model with the student's vocabulary."""
    weight: PositiveFloat = 1.0
    """The teacher's weight beside a reward."""
    top_k: NonNegativeInt = 0
    """Match so many of the teacher's likeliest tokens. 0 matches the sampled token alone."""


class RewardModelSettings(OwnDevices):
    path: str | None = None
    """A sequence classifier with one output, whose score is added to the reward."""
    weight: float = 1.0
    """The score's weight in the reward."""
