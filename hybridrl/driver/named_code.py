"""Loading the algorithm, the workers and the roles that a recipe names."""

from typing import TYPE_CHECKING, Any

from hybridrl.algorithms.algorithm import Algorithm
from hybridrl.algorithms.supervised import SupervisedAlgorithm
from hybridrl.core import plugins
from hybridrl.core.config import loading
from hybridrl.core.config.recipe import BUILT_IN_ROLES, Recipe, roles_of
from hybridrl.core.errors import InputError
from hybridrl.core.sampling import SamplingParams
from hybridrl.rollout.hook import hook_of
from hybridrl.tasks.agents.runner import agent_of, command_of
from hybridrl.tasks.environments.agent_loop import code_of
from hybridrl.tasks.rewards import Scorer
from hybridrl.workers.policy import PolicyWorker
from hybridrl.workers.role import Role
from hybridrl.workers.scoring_models import CriticWorker, ReferenceWorker, RewardModelWorker
from hybridrl.workers.teacher import TeacherWorker

if TYPE_CHECKING:
    from pydantic import BaseModel

_WORKERS = {
    "policy": PolicyWorker,
    "reference": ReferenceWorker,
    "critic": CriticWorker,
    "reward_model": RewardModelWorker,
    "teacher": TeacherWorker,
}


def check_names(recipe: Recipe) -> None:
    """Load all code that the recipe names, so that a bad name fails before any download."""
    algorithm_of(recipe)
    for role in ("policy", *roles_of(recipe)):
        worker_of(recipe, role)
    own_roles(recipe)
    if recipe.curriculum.hook:
        hook_of(recipe.curriculum.hook)
    sources = (*(recipe.data.train or ()), *(recipe.data.eval or ()))
    Scorer(recipe.reward, [source.reward for source in sources if source.reward])
    if recipe.environment.agent:
        agent_of(recipe.environment)
    elif recipe.environment.command:
        command_of(recipe.environment)
    else:
        code_of(recipe.environment)


def algorithm_of(recipe: Recipe) -> Algorithm | SupervisedAlgorithm:
    if recipe.is_supervised:
        return SupervisedAlgorithm(recipe.algorithm)
    train, rollout = recipe.train, recipe.rollout
    sizes = rollout.max_new_tokens, train.updates_per_step, train.passes_per_step
    sampling = SamplingParams(rollout.temperature, rollout.top_p, rollout.top_k)
    teacher = recipe.teacher if "teacher" in roles_of(recipe) else None
    return Algorithm(recipe.algorithm, *sizes, recipe.run.savings_off, sampling, teacher)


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
