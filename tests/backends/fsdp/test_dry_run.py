"""The micro-batch with which a worker proves, before the first step, that a step will fit."""

from types import SimpleNamespace

import pytest
import torch

from hybridrl.cluster.group import WorkerGroup
from hybridrl.cluster.pool import ResourcePool
from hybridrl.core.layout import ParallelDims
from hybridrl.workers.model import TrainedWorker
from tests.backends.fsdp.workers import arguments_for, make_worker


def test_the_tokens_spread_over_the_experts(world, tiny_model):
    folder = tiny_model("qwen3_moe", num_experts=64, num_experts_per_tok=4, vocab_size=1000)
    worker, loads = make_worker(folder, 512), []
    for layer in worker.trainer.model.module.model.layers:
        layer.mlp.experts.register_forward_pre_hook(
            lambda _, inputs: loads.append(inputs[1].flatten().bincount(minlength=64))
        )
    worker.dry_run(prompt_tokens=32, new_tokens=96, group_size=4, groups=1)
    assert len(loads) == 2
    reached = [int(load.count_nonzero()) for load in loads]
    assert min(reached) > 32  # One repeated id reaches 4.


@pytest.mark.parametrize(
    ("prompt", "new", "group_size", "groups", "limit", "expected"),
    [
        (21, 10, 4, 9, 120, [30, 9, 9, 9] * 2),
        (21, 10, 16, 1, 70, [30, 9, 9, 9, 9]),
        (21, 10, 4, 9, 16, [30]),
        (2, 2, 2, 30, 150, [3, 1] * 30),  # Random prompts this short would often be equal.
    ],
)
def test_the_microbatch_is_full_and_holds_each_groups_prompt_once(
    world, tiny_model, prompt, new, group_size, groups, limit, expected
):
    worker, lengths = make_worker(tiny_model(), limit), []
    worker.trainer.model.module.model.register_forward_pre_hook(
        lambda _, __, named: lengths.append(named["packed_attention"].segments.query_lengths),
        with_kwargs=True,
    )
    worker.dry_run(prompt, new, group_size, groups)
    assert lengths == [expected]


def test_ranks_have_the_same_rows_only_if_they_run_one_pass_together(world, tiny_model):
    worker, seen = make_worker(tiny_model(), 64), []
    layout = ParallelDims(tensor=2, pipeline=2)
    for rank in range(8):
        worker.trainer = SimpleNamespace(
            data_rank=layout.data_rank(rank, 8),
            dry_run=lambda batch, _: seen.append(batch["tokens"].tolist()),
            offload=lambda: None,
        )
        worker.dry_run(8, 8, 2, 2)
    assert [seen.index(rows) for rows in seen] == [0, 0, 2, 2, 0, 0, 2, 2]


def timeouts_of(worker):
    world = torch.distributed.group.WORLD._get_backend(worker.device)
    return worker.trainer.config.collective_timeout_s, world.options._timeout.total_seconds()


def test_a_pools_worker_gives_its_layout_the_timeout_of_the_world(tiny_model, monkeypatch):
    monkeypatch.setattr("hybridrl.cluster.pool.START_TIMEOUT_S", 617)
    with ResourcePool(1, debug=True) as pool:
        group = WorkerGroup(pool, TrainedWorker, *arguments_for(tiny_model(), 64))
        assert group.broadcast(timeouts_of).result() == [(1234, 1234)]
