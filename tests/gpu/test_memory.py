"""The plan's figures against what PyTorch's CUDA allocator hands out, and the card holds."""

from unittest import mock

import pytest
import torch

pytest.importorskip("pydantic")

from hybridrl.backends import selection
from hybridrl.backends.fsdp import sharding
from hybridrl.backends.hf.lora import Lora
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.trainer import OptimizerConfig, RuntimeConfig
from hybridrl.backends.training.mesh import local
from hybridrl.core.config.recipe import Recipe
from hybridrl.driver.planning import make_plan
from tests.backends.fsdp.cases import PlainObjective, Row, update
from tests.driver.planning.shapes import save_config
from tests.gpu import example_shape
from tests.gpu.device import DEVICE, ON_GPU, in_a_process_group
from tests.gpu.learning import needs_ray


def random_weights(model, *_):
    for parameter in model.parameters():
        local(parameter).detach().normal_(0, 0.02)
    return set()


def planned_and_measured(folder, settings, prompt):
    """Bytes at the peak of an update, with the longest responses and with short ones."""
    recipe = Recipe.load(["rollout.engine=transformers", "train.offload=none", *settings.split()])
    rank, rollout = recipe.model.lora_rank, recipe.rollout
    source = ModelSource(folder, lora=Lora(rank, rank) if rank else None)
    plan = make_plan(recipe, {"policy": source}, prompt, {})
    if not plan.fits:
        return None
    choices, phases = plan.choices, plan.placements[0].phases
    dtype = getattr(torch, choices.dtype)
    sizes = "tokens_per_microbatch", "tokens_per_head_chunk", "recomputed_layers", "keeps"
    config = RuntimeConfig(DEVICE, dtype, **{name: getattr(choices, name) for name in sizes})
    with mock.patch.object(sharding, "load_shards", random_weights):
        trainer = selection.start_trainer(source, config, OptimizerConfig())
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    for length in (prompt + rollout.max_new_tokens, prompt + 16):
        rows = [
            Row(torch.full((length,), group), torch.arange(length) >= prompt, torch.ones(length))
            for group in range(rollout.prompts_per_step)
            for _ in range(rollout.group_size)
        ]
        update(
            trainer, rows, PlainObjective(lambda output, _: (output.logprobs.mean(), {})), lr=1e-6
        )
    planned = max(phases[name].total for name in ("policy backward", "policy step"))
    return planned, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Qwen2.5-0.5B", "train.tokens_per_microbatch=5200"),
        (
            "Qwen2.5-7B",
            "model.lora_rank=16 train.tokens_per_microbatch=5200 train.recomputed_layers=all",
        ),
    ],
)
def test_the_plan_is_within_15_percent_of_an_update(name, settings, tmp_path, record_property):
    if "lora" in settings:
        pytest.importorskip("peft")
    folder = save_config(tmp_path, name, **({} if ON_GPU else example_shape.TINY))
    sizes, prompt = "rollout.prompts_per_step=4", 1024
    if not ON_GPU:
        sizes, prompt = f"{sizes} rollout.max_new_tokens=20", 8
    found = in_a_process_group(DEVICE, planned_and_measured, folder, f"{sizes} {settings}", prompt)
    if not found:
        pytest.skip("needs a larger GPU")
    if not ON_GPU:
        pytest.skip("the update ran, but only a GPU's allocator counts its bytes")
    planned, measured, reserved = (each / 2**30 for each in found)
    record_property("gib", {"planned": planned, "allocated": measured, "reserved": reserved})
    assert 0.97 <= planned / measured <= 1.15


@pytest.mark.gpu
@needs_ray
def test_the_reserves_cover_what_a_run_holds_beside_its_tensors(tmp_path, record_property):
    run = example_shape.train(tmp_path, {"rollout.prompts_per_step": 32} if ON_GPU else {})
    record_property("gib", gib := example_shape.memory_gib(run))
    assert gib["real_peak"] > 0
    if ON_GPU:  # A CPU's plan has no reserves.
        assert gib["real_peak"] <= gib["planned_tensors"] + sum(gib["planned_reserves"].values())
