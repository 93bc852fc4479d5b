"""LoRA in half precision, where an adapter's output is smaller than a step of the type."""

import pytest
import torch
import transformers

from hybridrl.backends.hf.lora import Lora
from hybridrl.core.layout import ParallelDims
from tests import reference
from tests.backends.fsdp.cases import logprobs_of, make_rows, make_trainer, update, weights_of
from tests.gpu.device import in_a_process_group, on_each_device
from tests.ranks import on_ranks

LORA = Lora(4, 8)
BIASED = {"attention_bias": True, "mlp_bias": True}


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    """GPT-2 stores its matrices transposed, and Phi-3 gathers and splits around its own."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_embd=64, n_layer=2, n_head=4)
    transformers.GPT2LMHeadModel(config).save_pretrained(gpt2 := tmp_path_factory.mktemp("gpt2"))
    phi3 = tiny_model("phi3_long_rope", rope_parameters=None)
    return {"plain": tiny_model(), "biased": tiny_model(**BIASED), "gpt2": str(gpt2), "phi3": phi3}


def share_of_a_small_update(folder, device):
    """Return how much of float32's change in log-probabilities bfloat16 shows."""
    rows, changes = make_rows([(4, [60] * 8)] * 32), []
    for dtype in (torch.float32, torch.bfloat16):
        trainer = make_trainer(folder, lora=LORA, device=device, dtype=dtype)
        with trainer.model.without_adapters():
            before = logprobs_of(trainer, rows)
        assert logprobs_of(trainer, rows).equal(before)
        update(trainer, rows, lr=1e-4)
        changes.append(logprobs_of(trainer, rows) - before)
    exact, found = changes
    return float(found @ exact / (exact @ exact))


@on_each_device
@pytest.mark.parametrize("name", ["plain", "biased", "gpt2"])
def test_bfloat16_shows_an_update_that_is_far_under_one_of_its_steps(name, device, folders):
    share = in_a_process_group(device, share_of_a_small_update, folders[name], device)
    assert share == pytest.approx(1, abs=0.2)


def two_steps(folder, tensor):
    layout = ParallelDims(tensor=tensor)
    trainer = make_trainer(folder, lora=LORA, dtype=torch.float16, layout=layout)
    with trainer.model.without_adapters():
        before = logprobs_of(trainer, make_rows())
    assert logprobs_of(trainer, make_rows()).equal(before)
    start = weights_of(trainer)
    for _ in range(2):  # The adapter's zeros stop half of the first gradient.
        update(trainer, make_rows(), lr=0.5)
    return start, weights_of(trainer)


def with_tensor_parallel_2(folders):
    return [two_steps(folder, 2)[1] for folder in folders]


@pytest.mark.usefixtures("world")
def test_tensor_parallelism_changes_nothing(folders):
    chosen = [folders["biased"], folders["phi3"]]
    for folder, found in zip(chosen, on_ranks(2, with_tensor_parallel_2, chosen)[0], strict=True):
        start, expected = two_steps(folder, 1)
        moved = {name: each for name, each in start.items() if not each.equal(expected[name])}
        reference.assert_same_change(moved, expected, found, tolerance=0.02)
