"""Parallel layouts against float64. Starting ranks is the cost, so each set runs many layouts."""

import functools
import itertools
import time

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from hybridrl.backends.fsdp.trainer import FsdpTrainer
from hybridrl.backends.hf import files, meta_model
from hybridrl.backends.hf.lora import Lora
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.trainer import OptimizerConfig, RuntimeConfig
from hybridrl.backends.training.mesh import local, mesh_of
from hybridrl.cluster.worker import Worker
from hybridrl.core.errors import InputError
from hybridrl.core.layout import ParallelDims
from hybridrl.outputs.checkpoints import shards
from hybridrl.outputs.checkpoints.export import export
from hybridrl.outputs.storage import StoragePath
from tests import published, reference, tiny
from tests.backends.fsdp.cases import (
    CPU,
    OBJECTIVE,
    SAMPLING,
    PlainObjective,
    batch_of,
    expected_logprobs,
    expected_loss,
    expected_weights,
    logprobs_of,
    make_rows,
    make_trainer,
    make_trees,
    own_device,
    packs,
    update,
    weights_of,
)
from tests.backends.fsdp.more_families import ALL_FAMILIES
from tests.ranks import on_ranks

LR = 0.5
ROWS = make_rows() + make_trees()
GPU = "cuda" if torch.cuda.is_available() else "cpu"  # The CPU under --rehearse.
KINDS = ("tensor", "sequence", "pipeline", "expert", "replicas")
# Odd sizes leave uneven shards and stages.
DENSE = {"vocab_size": 33, "intermediate_size": 126, "num_hidden_layers": 3}
MODELS = {
    "tied": ("llama", DENSE | {"attention_bias": True, "mlp_bias": True}),
    "deep": ("llama", {"num_hidden_layers": 5}),
    "qwen3": ("qwen3", DENSE),
    "windowed": ("mistral", DENSE),
    "moe": ("qwen3_moe", {"tie_word_embeddings": True}),
    "routed to all": ("qwen3_moe", {"num_experts_per_tok": 4}),  # Rounding cannot reroute a token.
    "scaled": ("granite", {"embedding_multiplier": 3.0}),
}


def twos(*kinds):
    return ParallelDims(**dict.fromkeys(kinds, 2))


def combinations(count):
    return [("moe", twos(*kinds)) for kinds in itertools.combinations(KINDS, count)]


ALONE = [
    ("qwen3", twos("tensor")),
    ("windowed", twos("sequence")),
    ("tied", twos("pipeline")),
    ("moe", twos("expert")),
    ("tied", twos("replicas")),
]
SETS = {
    "two": (2, "cpu", ALONE),
    "four": (
        4,
        "cpu",
        [
            *ALONE,
            ("tied", twos("tensor", "pipeline")),
            ("qwen3", twos("tensor", "sequence")),
            ("windowed", ParallelDims(sequence=4)),
            ("deep", ParallelDims(pipeline=4)),
        ],
    ),
    "pairs": (
        4,
        "cpu",
        [*combinations(2), ("moe", ParallelDims(expert=4)), ("scaled", twos("tensor", "pipeline"))],
    ),
    "eight": (
        8,
        "cpu",
        [*combinations(2), *combinations(3), ("tied", twos("tensor", "pipeline"))],
    ),
    "sixteen": (16, "cpu", [*combinations(4), *combinations(5)]),
    "nccl": (
        4,
        GPU,
        [
            ("qwen3", twos("tensor")),
            ("tied", twos("pipeline")),
            ("moe", twos("expert")),
            ("tied", twos("tensor", "pipeline")),
            ("moe", twos("tensor", "sequence", "expert")),
            ("windowed", twos("sequence", "replicas")),
        ],
    ),
}
MARKS = {"two": (), "four": (), "nccl": pytest.mark.gpu}
CASES_PER_START = 5  # Each layout's groups leave threads that poll, and slow the next case.
COLLECTIVES = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl"}


@pytest.fixture(scope="module")
def folders(tiny_model):
    return {name: tiny_model(family, **sizes) for name, (family, sizes) in MODELS.items()}


def own_rows(layout, rank, ranks, rows=ROWS):
    """Of three or more sets, one gets no rows."""
    sets = layout.data(ranks)
    dealt, own = sets - (sets > 2), layout.data_rank(rank, ranks)
    return [row for index, row in enumerate(rows) if index // 3 % dealt == own]


def step(trainer, lr=LR):
    rows = own_rows(trainer.config.layout, dist.get_rank(), dist.get_world_size())
    values = PlainObjective(lambda output, batch: (output.values @ batch.fields["w"], {}))
    return update(
        trainer, rows, values if trainer.model.source.head == "score" else OBJECTIVE, lr=lr
    )


def step_in_each(cases, folders, kind):
    results, device = [], own_device(kind)
    for index, (model, layout) in enumerate(cases):
        sizes = {"tokens_per_microbatch": 60, "recomputed_layers": index % 2, "offload": "all"}
        sizes["keeps"] = ("gathered", "logits") if index % 3 else ()
        trainer = make_trainer(folders[model], device=device, layout=layout, **sizes)
        rows = own_rows(layout, dist.get_rank(), dist.get_world_size())
        trainer.dry_run(batch_of(make_rows([(3, (4,))])), SAMPLING)
        trainer.offload()
        scores = logprobs_of(trainer, rows)
        statistics = step(trainer)
        trainer.offload()
        results.append((packs(trainer), scores, statistics, weights_of(trainer)))
    return results


@pytest.fixture(scope="module")
def stepped(folders):
    @functools.cache
    def run(name, part):
        ranks, kind, cases = SETS[name]
        cases = cases[part * CASES_PER_START :][:CASES_PER_START]
        try:
            return on_ranks(ranks, step_in_each, cases, folders, kind, backend=COLLECTIVES[kind])
        except AssertionError as error:  # Kept, so that the set does not run again for each case.
            return error

    return run


@pytest.fixture(scope="module")
def float64(folders, tmp_path_factory):
    @functools.cache
    def expect(model):
        scratch = tmp_path_factory.mktemp(model)
        start, expected = expected_weights(folders[model], ROWS, LR, scratch)
        initial = reference.load(folders[model]).requires_grad_(False)
        logprobs = functools.cache(lambda row: expected_logprobs(initial, ROWS[row : row + 1]))
        return (logprobs, expected_loss(initial, ROWS)), start, expected

    return expect


def name_of(model, layout):
    return "-".join([model, *(f"{kind}{n}" for kind, n in vars(layout).items() if n > 1)])


@pytest.mark.parametrize(
    ("name", "index"),
    [
        pytest.param(
            name, i, id=f"{name}-{name_of(*case)}", marks=MARKS.get(name, pytest.mark.slow)
        )
        for name, (_, _, cases) in SETS.items()
        for i, case in enumerate(cases)
    ],
)
def test_every_rank_has_the_float64_scores_and_step(name, index, stepped, float64):
    part, place = divmod(index, CASES_PER_START)
    if isinstance(outcomes := stepped(name, part), AssertionError):
        raise outcomes
    ranks, _, cases = SETS[name]
    model, layout = cases[index]
    (logprobs, loss), start, expected = float64(model)
    norm = torch.cat([(expected[name] - start[name]).flatten() for name in start]).norm() / LR
    order = list(outcomes[0][place][-1])
    for rank, results in enumerate(outcomes):
        packed, scores, statistics, weights = results[place]
        assert packed
        wanted = [
            x for row in own_rows(layout, rank, ranks, range(len(ROWS))) for x in logprobs(row)
        ]
        assert scores.tolist() == pytest.approx(wanted, abs=1e-4)
        assert statistics["loss"] == pytest.approx(float(loss), rel=1e-4)
        assert statistics["grad_norm"] == pytest.approx(float(norm), rel=1e-4)
        assert list(weights) == order and set(order) == set(start)
        reference.assert_same_change(start, expected, weights)


def step_in_bfloat16(cases, folders, kind):
    device, results = own_device(kind), []
    for model, layout in cases:
        trainer = make_trainer(folders[model], device=device, layout=layout, dtype=torch.bfloat16)
        assert packs(trainer)
        step(trainer)
        results.append(weights_of(trainer))
    return results


@pytest.mark.parametrize(
    "kind",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param(GPU, marks=pytest.mark.gpu)],
    ids=["gloo", "nccl"],
)
def test_bfloat16_stays_as_close_to_float64_as_it_must_on_one_device(kind, folders, float64):
    cases = [
        ("qwen3", twos("tensor", "sequence")),
        ("tied", twos("tensor", "pipeline")),
        ("routed to all", twos("pipeline", "expert")),
    ]
    results = on_ranks(4, step_in_bfloat16, cases, folders, kind, backend=COLLECTIVES[kind])[0]
    for (model, _), weights in zip(cases, results, strict=True):
        reference.assert_same_change(*float64(model)[1:], weights, tolerance=0.1)


def assert_like_plain_fsdp(make, layouts):
    """Two steps, since an adapter's and a new head's zeros stop the first gradient."""
    plain = make(ParallelDims())
    start = weights_of(plain)
    norms = [step(plain)["grad_norm"] for _ in range(2)]
    moved = {name: t for name, t in weights_of(plain).items() if not t.equal(start[name])}
    for layout in layouts:
        trainer = make(layout)
        assert [step(trainer)["grad_norm"] for _ in range(2)] == pytest.approx(norms, rel=1e-4)
        reference.assert_same_change({n: start[n] for n in moved}, moved, weights_of(trainer))


def adapters(folders, _):
    assert_like_plain_fsdp(
        lambda layout: make_trainer(folders["tied"], lora=Lora(3, 6), layout=layout),
        [twos("tensor"), twos("sequence", "pipeline")],
    )


def adapters_beside_experts(folders, _):
    assert_like_plain_fsdp(
        lambda layout: make_trainer(folders["moe"], lora=Lora(3, 6), layout=layout),
        [twos("expert")],
    )


def critic(folders, _):
    def make(layout):
        return make_trainer(folders["qwen3"], head="score", layout=layout)

    assert_like_plain_fsdp(make, [twos("tensor", "sequence"), twos("pipeline")])


def resuming(folders, scratch):
    """A chain of layouts, each of which takes one AdamW step from the last one's checkpoint."""
    chain = [
        twos("tensor"),
        twos("pipeline", "expert"),
        twos("sequence", "replicas"),
        ParallelDims(),
    ]
    source, saves = ModelSource(folders["moe"]), StoragePath(str(scratch))

    def make(layout):
        return make_trainer(
            source.folder, OptimizerConfig("adamw"), offload="optimizer", layout=layout
        )

    unbroken = make(ParallelDims())
    start = weights_of(unbroken)
    for number, layout in enumerate(chain):
        trainer, worker = make(layout), Worker()
        worker.state, worker.rest = trainer.state, trainer.offload
        if number:
            shards.load(worker, saves / str(number - 1) / "policy")
        step(trainer, 1e-3), step(unbroken, 1e-3)
        shards.start_saving(worker, saves / str(number) / "policy")
        while not (saving := shards.saving_state(worker)).ended:
            time.sleep(0.02)
        assert saving.error is None
        weights = weights_of(trainer)
        if dist.get_rank() == 0:
            export(saves / str(number), source, tiny.tokenizer(), scratch / "model")
            exported = load_file(scratch / "model" / "model.safetensors")
            torch.testing.assert_close(exported, weights, rtol=0, atol=0)
    reference.assert_same_change(start, weights_of(unbroken), weights)


def many_rounds(folders, _):
    rows = make_rows([(2, (1, 2, 3))] * 7)
    norms = []
    for layout, tokens in ((ParallelDims(), 4096), (twos("pipeline"), 1)):
        trainer = make_trainer(folders["tied"], layout=layout, tokens_per_microbatch=tokens)
        own = rows if layout.data_rank(dist.get_rank(), 4) == 0 else []
        norms.append(update(trainer, own, lr=LR)["grad_norm"])
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)


def reading(folders, _):
    read = []

    class Counting:
        def __init__(self, lazy):
            self.lazy, self.get_shape = lazy, lazy.get_shape

        def __getitem__(self, part):
            read.append(self.lazy[part].numel())
            return self.lazy[part]

    for layout in (twos("tensor"), twos("pipeline", "expert")):
        read.clear()
        with pytest.MonkeyPatch.context() as patch:
            counted = [(name, Counting(t)) for name, t in files.lazy_weights(folders["moe"])]
            patch.setattr(meta_model, "lazy_weights", lambda _, counted=counted: counted)
            held = make_trainer(folders["moe"], layout=layout).optimizer.parameters.values()
        whole = sum(torch.Size(t.get_shape()).numel() for _, t in counted)
        assert sum(read) == sum(local(each).numel() for each in held) < 0.26 * whole


def refusing(folders, scratch):
    with pytest.raises(InputError, match=r"packed sequences.*sequence_parallel=1"):
        make_trainer(str(scratch / "padded"), layout=twos("sequence"))


def long_rope(folders, scratch):
    """Only one sequence rank has the positions that pass the original context."""
    source, rows = ModelSource(str(scratch / "rope")).for_length(50), make_rows(((9, (41,)),))
    trainer = FsdpTrainer(source, RuntimeConfig(CPU, layout=twos("sequence")))
    expected = expected_logprobs(reference.load(source.folder), rows)
    assert logprobs_of(trainer, rows).tolist() == pytest.approx(expected, abs=1e-4)


def deadlines(*_):
    mesh = mesh_of(twos("pipeline", "expert"), CPU, timeout_s=123)
    groups = mesh.pipeline, mesh.blocks.get_group(), mesh.experts.get_group(1)
    assert {group._get_backend(CPU).options._timeout.seconds for group in groups} == {123}


def run_checks(checks, folders, scratch):
    for check in checks:
        check(folders, scratch)


@pytest.mark.parametrize(
    "checks",
    [
        (resuming, reading, refusing, long_rope, deadlines),
        pytest.param((adapters, critic, many_rounds), marks=pytest.mark.slow),
        pytest.param((adapters_beside_experts,), marks=pytest.mark.slow),
    ],
    ids=lambda checks: "-".join(check.__name__ for check in checks),
)
def test_the_rest_of_the_trainer_in_other_layouts(checks, folders, tmp_path):
    tiny.save_model(tmp_path / "rope", "phi3_long_rope")
    published.save_model(tmp_path / "padded", ALL_FAMILIES["Llama 4"])
    on_ranks(4, run_checks, checks, folders, tmp_path)
