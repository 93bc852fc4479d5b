import functools

import pytest

from hybridrl.backends.hf.lora import Lora
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.vllm import description
from hybridrl.core.config.recipe import Recipe, roles_of
from hybridrl.driver.planning import make_plan, planner
from tests.driver.planning import shapes


@pytest.fixture(scope="session")
def config_folder(tmp_path_factory):
    @functools.cache
    def folder(name, **changes):
        return shapes.save_config(tmp_path_factory.mktemp("config"), name, **changes)

    return folder


@pytest.fixture(scope="session")
def counted_once():
    return functools.cache(planner.shape_of)


@pytest.fixture
def vllm_package(tmp_path, monkeypatch):
    """A vLLM with CPU kernels, whatever is installed."""
    folder = tmp_path / "vllm"
    folder.mkdir()
    (folder / "_C_AVX2.abi3.so").touch()
    monkeypatch.setattr(description, "vllm_folder", lambda: folder if folder.exists() else None)
    return folder


@pytest.fixture
def plan_of(config_folder, counted_once, vllm_package, monkeypatch):
    """Plans a published shape. `settings` are `key=value` with spaces between, or a recipe."""
    monkeypatch.setattr(planner, "shape_of", counted_once)

    def plan(
        name,
        settings="",
        prompt=None,
        on=shapes.LAPTOP,
        extra=None,
        row=0,
        frozen=False,
        teacher=None,
        options=None,
        **config,
    ):
        """`teacher` is a config's folder. A teacher's path is otherwise the name of a shape."""
        recipe = Recipe.load(settings.split()) if isinstance(settings, str) else settings
        folder, rank = config_folder(name, **config), recipe.model.lora_rank
        head = "score" if recipe.algorithm.name == "reward_model" else "tokens"
        sources = {
            "policy": ModelSource(folder, head=head, lora=Lora(rank, rank) if rank else None)
        }
        for role in roles_of(recipe):
            sources[role] = ModelSource(folder, head="tokens" if role == "reference" else "score")
        if recipe.teacher.path:
            sources["teacher"] = ModelSource(teacher or config_folder(recipe.teacher.path))
        longest = prompt or recipe.data.max_prompt_tokens
        known = {"data_loaded": bool(prompt or row), "longest_row": row, "frozen": frozen}
        return make_plan(recipe, sources, longest, extra or {}, on, **known, **options or {})

    return plan
