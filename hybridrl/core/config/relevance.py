"""Which keys of the recipe mean something to which algorithm.

The others are refused if they are given, and are left out of a recipe that is stored.
"""

from fnmatch import fnmatchcase

from hybridrl.core.config.algorithm import ON_PAIRS, SUPERVISED

_ONLY_FOR = {
    "algorithm.beta": ("dpo",),
    "train.rows_per_step": SUPERVISED,
    "data.max_row_tokens": SUPERVISED,
    "data.min_reward": ("sft",),
    "teacher.*": ("distill",),
}
_OF_TRAINING_ON_ROLLOUTS = (
    *("algorithm.*", "critic.*", "reference.*", "reward_model.*", "curriculum.*"),
    *("rollout.prompts_per_step", "rollout.group_size", "rollout.top_p", "rollout.top_k"),
    *("rollout.devices", "rollout.max_staleness", "rollout.replay"),
    *("train.updates_per_step", "train.passes_per_step", "train.routing_replay"),
)
_OF_GENERATION = (
    *("rollout.*", "environment.*", "scoring.*"),
    *("eval.samples", "eval.temperature", "eval.top_p", "eval.top_k", "eval.max_new_tokens"),
)
_INSTEAD = {
    "rollout.prompts_per_step": "Use train.rows_per_step.",
    "rollout.replay": "Name those rollouts in data.train.",
    "train.passes_per_step": "Use train.epochs.",
    "train.rows_per_step": "Use rollout.prompts_per_step.",
    "data.max_row_tokens": "Use data.max_prompt_tokens and rollout.max_new_tokens.",
}


def why_irrelevant(key: str, algorithm: str, generates: bool) -> str | None:
    """Say that `key`, as `section.name`, has no effect under `algorithm`, and what to do."""

    def among(*patterns: str) -> bool:
        return any(fnmatchcase(key, each) for each in patterns)

    said = f"{key} has no effect under algorithm.name={algorithm}"
    for pattern, names in _ONLY_FOR.items():
        if among(pattern):
            fix = _INSTEAD.get(key, f"It is for {' and '.join(names)}. Remove it.")
            return None if algorithm in names else f"{said}. {fix}"
    is_own = key == "algorithm.name" or (key == "algorithm.loss" and algorithm in ON_PAIRS)
    if algorithm not in SUPERVISED or is_own:
        return None
    if among(*_OF_TRAINING_ON_ROLLOUTS):
        has_beta = (algorithm, key) == ("dpo", "algorithm.kl_coef")
        return f"{said}. {'Use algorithm.beta.' if has_beta else _INSTEAD.get(key, 'Remove it.')}"
    if among(*_OF_GENERATION) and not generates:
        if algorithm == "reward_model":
            return f"{said}, which generates nothing. Remove it."
        return f"{said}, which generates only to evaluate with a `reward`. Name one, or remove it."
    return None
