"""Every layout, built and rehearsed as one rank of 64 whose collectives reach nobody.

Values are meaningless here, and test_layouts.py checks them on fewer ranks. This checks what
depends on the cluster's size: groups, their timeouts, shards and the rehearsal's shapes.
"""

import itertools
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from hybridrl.backends.fsdp.model import ShardedModel
from hybridrl.backends.training.mesh import local
from hybridrl.core.config.recipe import Recipe
from hybridrl.core.layout import ParallelDims
from tests.backends.fsdp.workers import make_worker
from tests.ranks import start
from tests.runs import ROOT

RANKS, TIMEOUT_S = 64, 1234
KINDS = ("replicas", "pipeline", "sequence", "tensor", "expert")
EXPERTS, MICROBATCH_TOKENS = 8, 64
SIZES = {
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 8,
    "num_experts": EXPERTS,
    "vocab_size": 128,
    "tie_word_embeddings": True,
}

TWOS = [
    ParallelDims(**dict.fromkeys(kinds, 2))
    for count in range(len(KINDS) + 1)
    for kinds in itertools.combinations(KINDS, count)
]
WIDE = [
    ParallelDims(tensor=8, replicas=8),
    ParallelDims(sequence=8, pipeline=4),
    ParallelDims(tensor=4, sequence=2, pipeline=4, expert=8, replicas=2),
]
SHIPPED = [Recipe.load(path).train.layout for path in sorted(ROOT.glob("examples/recipes/*.yaml"))]
LAYOUTS = list(dict.fromkeys([*TWOS, *WIDE, *SHIPPED]))
# Rank 61 lies on every pipeline's last stage, and rank 2 on its first.
CASES = {61: LAYOUTS, 2: [layout for layout in LAYOUTS if layout.pipeline > 1]}


def layers(layout):
    return max(2, layout.pipeline)


def place_of(rank, layout):
    """Give a rank's index along each direction. Tensor ranks are neighbours."""
    sizes = {
        "tensor": layout.tensor,
        "sequence": layout.sequence,
        "data": RANKS // (layout.tensor * layout.sequence * layout.pipeline * layout.replicas),
        "pipeline": layout.pipeline,
        "replicas": layout.replicas,
    }
    place = {}
    for name, size in sizes.items():
        rank, place[name] = divmod(rank, size)
    return place


def peers(rank, layout, *directions):
    """List the ranks that differ from `rank` along `directions` alone."""
    fixed = {name: at for name, at in place_of(rank, layout).items() if name not in directions}
    return [other for other in range(RANKS) if fixed.items() <= place_of(other, layout).items()]


def expected_groups(rank, layout):
    root = peers(rank, layout, "data", "sequence", "tensor")
    groups = {"root": root, "blocks": peers(rank, layout, "data", "sequence")}
    if layout == ParallelDims():
        return groups
    groups |= {name: peers(rank, layout, name) for name in ("tensor", "sequence", "replicas")}
    groups["tokens"] = peers(rank, layout, "sequence", "tensor")
    row, column = divmod(root.index(rank), layout.expert)
    groups["expert"] = root[row * layout.expert :][: layout.expert]
    groups["fsdp"] = root[column :: layout.expert]
    if layout.pipeline > 1:
        stages = peers(rank, layout, "pipeline")
        groups |= {"pipeline": stages, "ends": [stages[0], stages[-1]]}
    return groups


def group_of(mesh, name):
    if name in ("expert", "fsdp"):
        return mesh.experts.get_group(name)
    return getattr(mesh, name) if name in ("pipeline", "ends") else getattr(mesh, name).get_group()


def rehearsed(rank, layout, folder, timeouts):
    attributes = {"rank": rank, "world_size": RANKS, "collective_timeout_s": TIMEOUT_S}
    worker = make_worker(folder, MICROBATCH_TOKENS, parallel_dims=layout, **attributes)
    model, inputs, backward = worker.trainer.model, [], set()
    groups = {name: group_of(model.mesh, name) for name in expected_groups(rank, layout)}
    for name, block in model.blocks().items():

        def note(_, arguments, output, name=name):
            inputs.append((name, arguments[0].shape[1]))
            output.register_hook(lambda _: backward.add(name))

        block.register_forward_hook(note)
    worker.dry_run(prompt_tokens=9, new_tokens=12, group_size=2, groups=8)
    assert worker.trainer.data_rank == layout.data_rank(rank, RANKS)
    return {
        "groups": {name: dist.get_process_group_ranks(each) for name, each in groups.items()},
        "timeouts": {timeouts.get(each) for each in groups.values()},
        "shards": {name: local(tensor).numel() for name, tensor in model.tensors.items()},
        "inputs": inputs,
        "backward": backward,
    }


def as_rank(rank, folders):
    """Give each layout's findings, or its traceback."""
    import torch.testing._internal.distributed.fake_pg  # It registers the backend.

    torch.set_num_threads(1)
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=RANKS)
    # The fake backend keeps no timeout, so note what each group is given.
    timeouts, new_group, probe = {}, dist.new_group, ShardedModel._fault_of

    def noting_new_group(ranks, timeout=None, **options):
        group = new_group(ranks, timeout, **options)
        timeouts[group] = timeout
        return group

    def probe_without_verdict(*arguments):
        probe(*arguments)  # Its outputs differ, since no other rank sends its part.

    dist.new_group = noting_new_group
    dist.distributed_c10d._set_pg_timeout = lambda timeout, group: timeouts.update({group: timeout})
    ShardedModel._fault_of = probe_without_verdict
    dist.recv = lambda vote, **_: vote.fill_(1)  # The other stages agree that shapes are known.
    findings = {}
    for layout in CASES[rank]:
        try:
            findings[layout] = rehearsed(rank, layout, folders[layout], timeouts)
        except Exception:
            findings[layout] = traceback.format_exc()
    return findings


@pytest.fixture(scope="module")
def folders(tiny_model):
    return {
        layout: tiny_model(
            "qwen3_moe" if layout.expert > 1 else "qwen3", num_hidden_layers=layers(layout), **SIZES
        )
        for layout in LAYOUTS
    }


@pytest.fixture(scope="module")
def findings(folders):
    waits = {rank: start(as_rank, rank, folders) for rank in CASES}
    return {rank: wait() for rank, wait in waits.items()}


def name_of(layout):
    return "-".join(f"{kind}{size}" for kind, size in vars(layout).items() if size > 1) or "fsdp"


@pytest.mark.parametrize(
    ("rank", "layout"),
    [pytest.param(rank, x, id=f"{rank}-{name_of(x)}") for rank in CASES for x in CASES[rank]],
)
def test_a_rank_has_its_groups_and_shards_and_rehearses(rank, layout, findings, folders):
    found = findings[rank][layout]
    assert isinstance(found, dict), found
    assert found["groups"] == expected_groups(rank, layout)
    if layout != ParallelDims():  # Plain FSDP uses the world itself.
        assert found["timeouts"] == {timedelta(seconds=TIMEOUT_S)}

    stage, count = place_of(rank, layout)["pipeline"], layers(layout) // layout.pipeline
    blocks = [f"model.layers.{stage * count + index}" for index in range(count)]
    shards, holders = found["shards"], RANKS // (layout.pipeline * layout.replicas)
    assert {".".join(name.split(".")[:3]) for name in shards if ".layers." in name} == set(blocks)
    whole = load_file(f"{folders[layout]}/model.safetensors")
    for name in ("model.embed_tokens.weight", f"{blocks[0]}.self_attn.q_proj.weight"):
        assert shards[name] == whole[name].numel() // holders, name
    if layout.expert > 1:
        # Experts are dealt out whole, and FSDP then gives each holder whole ones, while they last.
        one = whole[f"{blocks[0]}.mlp.experts.0.down_proj.weight"].numel()
        dealt = torch.arange(EXPERTS // layout.expert).chunk(holders // layout.expert)
        at = found["groups"]["fsdp"].index(rank)
        own = len(dealt[at]) if at < len(dealt) else 0
        assert shards[f"{blocks[0]}.mlp.experts.down_proj"] == own * one

    fed = MICROBATCH_TOKENS - 2  # Each response is counted with its prompt's last token.
    passes = [(name, -(-fed // layout.sequence)) for name in blocks] * layout.pipeline
    assert found["inputs"] == passes and found["backward"] == set(blocks)
