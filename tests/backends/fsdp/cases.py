"""Rows and a plain objective that the trainer's tests share."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

from hybridrl.backends import selection
from hybridrl.backends.hf.family import Packing
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.trainer import OptimizerConfig, RuntimeConfig
from hybridrl.backends.training.packing import Packer
from hybridrl.core.batch import Batch
from hybridrl.core.episode import Episode
from hybridrl.core.sampling import SamplingParams
from tests import reference

CPU = torch.device("cpu")
TEMPERATURE = 0.7
SAMPLING = SamplingParams(TEMPERATURE)
ENTROPY_WEIGHT = 0.01
SGD = OptimizerConfig("sgd", max_grad_norm=0)
# Each run of a tree is the place that it follows, its observed tokens and its sampled ones.
TREES = (
    # Forks at the prompt's end, inside another fork, with no observed token, and inside the prompt.
    ((-1, 6, 5), (5, 3, 4), (13, 1, 6), (5, 0, 3), (2, 2, 2)),
    ((-1, 6, 4),),
    # A run that goes on after a fork, a second root, and a branch with nothing to train.
    ((-1, 4, 3), (1, 0, 2), (6, 2, 3), (-1, 3, 2), (3, 4, 0)),
)


def packs(trainer):
    return trainer.model.packing >= Packing.PACKED


class Row(NamedTuple):
    tokens: torch.Tensor
    loss_mask: torch.Tensor
    w: torch.Tensor
    """The weight of each token's log-probability in the loss."""
    group: int = 0
    parents: list[int] | None = None


def make_rows(groups=((9, (2, 60, 7)), (1, (3, 5)), (14, (1,)), (6, (11, 4, 4, 20))), seed=0):
    """Each group is a prompt's length and its responses' lengths."""
    generator = torch.Generator().manual_seed(seed)
    rows = []
    for group, (prompt_length, lengths) in enumerate(groups):
        prompt = torch.randint(32, (prompt_length,), generator=generator)
        for length in lengths:
            tokens = torch.cat([prompt, torch.randint(32, (length,), generator=generator)])
            weights = torch.randn(len(tokens), generator=generator) / 30
            rows.append(Row(tokens, torch.arange(len(tokens)) >= prompt_length, weights, group))
    return rows


def make_trees(trees=TREES):
    """The rows are one group, and agree in their first six tokens."""
    generator, rows = torch.Generator().manual_seed(1), []
    for runs in trees:
        parents, mask = [], []
        for parent, observed, sampled in runs:
            parents += [parent, *range(len(mask), len(mask) + observed + sampled - 1)]
            mask += [False] * observed + [True] * sampled
        tokens = torch.randint(32, (len(mask),), generator=generator)
        tokens[:6] = torch.arange(4, 10)
        weights = torch.randn(len(mask), generator=generator) / 30
        rows.append(Row(tokens, torch.tensor(mask), weights, 99, parents))
    return rows


def batch_of(rows):
    episodes = [
        Episode.of(row.tokens.numpy(), row.loss_mask.numpy(), parents=row.parents, group=row.group)
        for row in rows
    ]
    return Batch.of(episodes).with_tokens(w=[row.w for row in rows])


def packer_of(rows, packing=Packing.SHARED_PREFIXES, token_limit=4096, unit="token"):
    batch = batch_of(rows)
    return Packer(batch, {"input_ids": batch["tokens"]}, packing, token_limit, unit, ["w"])


def pack_all(rows, device=CPU):
    packer = packer_of(rows)
    return packer.pack(sorted(piece for size in packer.sizes for piece in size.rows), device)


def weighted(output, batch):
    loss = (output.logprobs * batch.fields["w"]).sum() + ENTROPY_WEIGHT * output.entropy.sum()
    return loss, {"loss": loss}


@dataclass(frozen=True)
class PlainObjective:
    """As much of an `Objective` as a trainer uses."""

    loss: Callable
    unit: str = "token"
    fields: tuple = ("w",)
    sampling: SamplingParams = SAMPLING

    def __call__(self, output, batch):
        return self.loss(output, batch)


OBJECTIVE = PlainObjective(weighted)


def make_trainer(
    folder, optimizer=SGD, lora=None, device=CPU, head="tokens", backend="fsdp", **settings
):
    config = RuntimeConfig(device, tokens_per_head_chunk=7, **settings)
    source = ModelSource(folder, head=head, lora=lora)
    return selection.start_trainer(source, config, optimizer, backend)


def update(trainer, rows, objective=OBJECTIVE, *, lr, should_stop=None):
    statistics = trainer.forward_backward(batch_of(rows), objective, should_stop)
    return statistics | trainer.optimizer_step(lr, should_stop)


def logprobs_of(trainer, rows):
    return trainer.forward(batch_of(rows), SAMPLING).logprobs


def weights_of(trainer):
    return {name: tensor.cpu().clone() for name, tensor in trainer.weights(torch.float32)}


def path_to(row, place):
    return [] if place < 0 else [*path_to(row, row.parents[place]), place]


def distributions(model, row, temperature=TEMPERATURE):
    """Give [loss tokens, vocabulary]. In a tree, each token gets a pass over its own context."""
    if row.parents is None:
        return reference.distributions(model, row.tokens, row.loss_mask, temperature)
    paths = [row.tokens[path_to(row, place)] for place in row.loss_mask.nonzero()[:, 0].tolist()]
    masks = [torch.arange(len(path)) == len(path) - 1 for path in paths]
    pairs = zip(paths, masks, strict=True)
    return torch.cat([reference.distributions(model, *pair, temperature) for pair in pairs])


def expected_logprobs(model, rows, temperature=TEMPERATURE):
    found = []
    for row in rows:
        labels = row.tokens[row.loss_mask][:, None]
        found += distributions(model, row, temperature).gather(1, labels)[:, 0].tolist()
    return found


def expected_loss(model, rows):
    loss = 0
    for row in rows:
        everything = distributions(model, row)
        chosen = everything.gather(1, row.tokens[row.loss_mask][:, None])[:, 0]
        entropy = -(everything.exp() * everything).sum()
        loss += (chosen * row.w[row.loss_mask]).sum() + ENTROPY_WEIGHT * entropy
    return loss


def expected_weights(folder, rows, lr, scratch):
    """The checkpoint's tensors before and after one float64 SGD step on `OBJECTIVE`."""
    model = reference.load(folder)
    reference.sgd(model, expected_loss(model, rows), lr)
    model.save_pretrained(scratch)
    return load_file(f"{folder}/model.safetensors"), load_file(f"{scratch}/model.safetensors")


def float64_model(folder):
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    return reference.load(folder, getattr(transformers, name))


def float64_steps(folder, steps, scratch, rows, lr):
    """Return the checkpoint's tensors before and after the steps, as transformers saves them."""
    model = float64_model(folder)
    model.save_pretrained(scratch / "start")
    for _ in range(steps):
        reference.sgd(model, expected_loss(model, rows), lr)
    model.save_pretrained(scratch / "end")
    return [load_file(scratch / each / "model.safetensors") for each in ("start", "end")]


def assert_same_steps(start, end, found, tolerance=1e-3):
    """A tensor that text does not move, such as a tower's, stays as it was or is not sent."""
    still = {name for name in start if (end[name] - start[name]).abs().max() < 1e-9}
    for name in still & set(found):
        torch.testing.assert_close(found[name], start[name].float())
    moved = {name: each for name, each in start.items() if name not in still}
    reference.assert_same_change(moved, end, found, tolerance)


def own_device(kind):
    """NCCL lets ranks share a GPU if it takes them for different hosts. They talk over loopback."""
    if kind == "cpu":
        return CPU
    if torch.cuda.device_count() < dist.get_world_size():
        os.environ.update(NCCL_HOSTID=f"rank{dist.get_rank()}", NCCL_NET="Socket")
    device = torch.device("cuda", dist.get_rank() % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device
