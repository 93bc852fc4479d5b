"""Megatron's layouts against float64, and its checkpoints against FSDP's."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist

from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.trainer import OptimizerConfig
from hybridrl.cluster.worker import Worker
from hybridrl.core.layout import ParallelDims
from hybridrl.outputs.checkpoints import shards
from hybridrl.outputs.checkpoints.export import export
from hybridrl.outputs.storage import StoragePath
from tests import reference, tiny
from tests.backends.fsdp import test_routing as routing
from tests.backends.fsdp.cases import (
    SAMPLING,
    assert_same_steps,
    batch_of,
    expected_logprobs,
    float64_steps,
    logprobs_of,
    make_rows,
    make_trainer,
    own_device,
    update,
    weights_of,
)
from tests.backends.fsdp.test_layouts import COLLECTIVES, GPU, LR, ROWS, name_of, own_rows, twos
from tests.backends.megatron.cases import FAMILIES, needs_megatron, save_family
from tests.ranks import on_ranks
from tests.routes import save_mixture
from tests.runs import weights

pytestmark = needs_megatron
SLOW, KINDS = pytest.mark.slow, ("tensor", "sequence", "pipeline", "expert")
ON_TWO = [
    ("Qwen2.5", twos("tensor")),
    ("Qwen2-MoE", twos("tensor")),
    ("Mistral", twos("sequence")),
    ("Llama 3", twos("pipeline")),
    ("Qwen3-MoE", twos("expert")),
    ("Mixtral", ParallelDims()),
]
PAIRS = [("Qwen3-MoE", twos(*kinds)) for kinds in itertools.combinations(KINDS, 2)]
ON_FOUR = [
    ("Llama 3", twos("tensor", "pipeline")),
    ("Llama 3", ParallelDims(sequence=4)),
    ("Qwen2-MoE", twos("tensor", "expert")),
    ("Qwen2-MoE", ParallelDims(expert=4)),
    ("Qwen3", twos("tensor")),
]
SETS = [
    pytest.param(2, "cpu", ON_TWO, id="two"),
    pytest.param(1, "cpu", [(x, ParallelDims()) for x in FAMILIES], id="one", marks=SLOW),
    pytest.param(3, "cpu", [("Llama 3", ParallelDims(pipeline=3))], id="three", marks=SLOW),
    pytest.param(4, "cpu", ON_FOUR, id="four", marks=SLOW),
    pytest.param(4, "cpu", PAIRS, id="pairs", marks=SLOW),
    pytest.param(8, "cpu", [("Qwen3-MoE", twos(*KINDS))], id="eight", marks=SLOW),
    pytest.param(2, GPU, ON_TWO, id="nccl", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: save_family(tmp_path_factory.mktemp("model"), family))


def rows_of(trainer):
    return own_rows(trainer.config.layout, dist.get_rank(), dist.get_world_size())


def two_steps_in_each(cases, kind, dtype=torch.float32):
    results, device = [], own_device(kind)
    for index, (folder, layout) in enumerate(cases):
        sizes = {"tokens_per_microbatch": 60, "recomputed_layers": index % 3, "offload": "all"}
        trainer = make_trainer(
            folder, device=device, dtype=dtype, backend="megatron", layout=layout, **sizes
        )
        trainer.dry_run(batch_of(make_rows([(3, (4,))])), SAMPLING)
        scores, norms = logprobs_of(trainer, rows_of(trainer)), []
        for _ in range(2):
            norms.append(update(trainer, rows_of(trainer), lr=LR / 10)["grad_norm"])
            trainer.offload()
        results.append((scores, norms[0], weights_of(trainer)))
    return results


@pytest.mark.parametrize(("ranks", "kind", "cases"), SETS)
def test_every_rank_has_the_float64_scores_and_steps(ranks, kind, cases, saved, tmp_path, subtests):
    given = [(saved(family), layout) for family, layout in cases]
    outcomes = on_ranks(ranks, two_steps_in_each, given, kind, backend=COLLECTIVES[kind])
    for place, (family, layout) in enumerate(cases):
        with subtests.test(name_of(family, layout)):
            folder = saved(family)
            start, first = float64_steps(folder, 1, tmp_path, ROWS, LR)
            norm = torch.cat([(first[name] - start[name]).flatten() for name in start]).norm() / LR
            start, end = float64_steps(folder, 2, tmp_path, ROWS, LR / 10)
            for rank, results in enumerate(outcomes):
                scores, grad_norm, found = results[place]
                wanted = expected_logprobs(reference.load(folder), own_rows(layout, rank, ranks))
                assert scores.tolist() == pytest.approx(wanted, abs=1e-4)
                assert grad_norm == pytest.approx(float(norm), rel=1e-4)
                assert set(found) == set(start)
                assert_same_steps(start, end, found)


@pytest.mark.parametrize(
    "kind",
    [pytest.param("cpu", marks=SLOW), pytest.param(GPU, marks=pytest.mark.gpu)],
    ids=["gloo", "nccl"],
)
def test_bfloat16_stays_as_close_to_float64_as_fsdp_must(kind, saved, tmp_path):
    cases = [
        (saved("Qwen3"), twos("tensor")),
        (saved("Llama 3"), twos("pipeline")),
        (saved("routed to all"), twos("expert")),
    ]
    arguments = cases, kind, torch.bfloat16
    results = on_ranks(2, two_steps_in_each, *arguments, backend=COLLECTIVES[kind])[0]
    for (folder, _), (*_, found) in zip(cases, results, strict=True):
        assert_same_steps(*float64_steps(folder, 2, tmp_path, ROWS, LR / 10), found, tolerance=0.1)


def as_worker(folder, backend, layout, **settings):
    adamw = OptimizerConfig("adamw", weight_decay=0.1, betas=(0.8, 0.9), epsilon=1e-4)
    trainer = make_trainer(folder, adamw, backend=backend, layout=layout, offload="all", **settings)
    worker = Worker()
    worker.state, worker.rest, worker.device_type = trainer.state, trainer.offload, "cpu"
    return trainer, worker


def save(worker, folder):
    shards.start_saving(worker, folder / "policy")
    shards._saves[worker][0].result()


def resume_in_a_chain(folder, scratch, chain):
    """Each link loads the last one's checkpoint, saves it again, and takes one AdamW step."""
    saves = StoragePath(scratch)
    for number, (backend, layout) in enumerate(chain):
        trainer, worker = as_worker(folder, backend, layout)
        if number:
            shards.load(worker, saves / f"after-{number - 1}" / "policy")
            shards.end_step(worker, number, keep=True)
            save(worker, saves / f"before-{number}")
        update(trainer, rows_of(trainer), lr=1e-2)
        save(worker, saves / f"after-{number}")
    unbroken, _ = as_worker(folder, "fsdp", ParallelDims())
    for _ in chain:
        update(unbroken, rows_of(unbroken), lr=1e-2)
    return weights_of(trainer), weights_of(unbroken)


def stored_state(folder):
    names = shards.Reader(folder / "policy").read_metadata().state_dict_metadata
    return dict(zip(names, map(shards.tensor_reader(folder / "policy"), names), strict=True))


@pytest.mark.parametrize(
    ("ranks", "chain"),
    [
        (2, [twos("tensor"), twos("pipeline"), None, twos("expert")]),
        pytest.param(4, [twos("tensor", "pipeline"), twos("tensor", "expert"), None], marks=SLOW),
    ],
    ids=["two", "four"],
)
def test_a_checkpoint_resumes_exactly_in_any_layout_or_back_end(ranks, chain, saved, tmp_path):
    chain = [("megatron", layout) if layout else ("fsdp", ParallelDims()) for layout in chain]
    folder, saves = saved("Qwen3-MoE"), StoragePath(str(tmp_path))
    resumed, unbroken = on_ranks(ranks, resume_in_a_chain, folder, str(tmp_path), chain)[0]
    for number in range(1, len(chain)):
        loaded, given = (
            stored_state(saves / x) for x in (f"before-{number}", f"after-{number - 1}")
        )
        assert any(name.endswith("exp_avg_sq") for name in given)
        torch.testing.assert_close(loaded, given, rtol=0, atol=0)
    assert_same_steps(weights(folder), unbroken, resumed)
    export(saves / f"after-{number}", ModelSource(folder), tiny.tokenizer(), tmp_path / "model")
    torch.testing.assert_close(weights(tmp_path / "model"), resumed, rtol=0, atol=0)


def replay_in_each(folder, routes, layouts):
    results = []
    for layout in layouts:
        sizes = {"tokens_per_microbatch": 30, "recomputed_layers": 2}
        trainer = make_trainer(
            folder, backend="megatron", layout=layout, replays_routes=True, **sizes
        )
        own = slice(trainer.data_rank, None, layout.data(dist.get_world_size()))
        results.append(
            (routing.step(trainer, routing.batch_with(routes, own)), weights_of(trainer))
        )
    return results


def test_routes_follow_their_tokens_in_every_layout(tmp_path):
    folder = save_mixture(tmp_path / "model", "Qwen3-MoE")
    routes = routing.expected(folder, "Qwen3-MoE")[0]
    results = on_ranks(2, replay_in_each, folder, routes, list(map(twos, KINDS)))[0]
    for statistics, found in results:
        routing.assert_stepped(folder, "Qwen3-MoE", found)
        assert 0.9 < statistics["routes/differing"] / statistics["routes/replayed"] < 1
        assert statistics["routes/replayed"] <= 2 * statistics["tokens/computed"]
