"""Replaying random routes, against float64 with each router's formula written out."""

import functools
import itertools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from hybridrl.core.errors import RunError
from hybridrl.core.layout import ParallelDims
from tests import published, reference
from tests.backends.fsdp.cases import (
    OBJECTIVE,
    SAMPLING,
    Row,
    batch_of,
    expected_logprobs,
    expected_loss,
    logprobs_of,
    make_rows,
    make_trainer,
    make_trees,
    path_to,
    weights_of,
)
from tests.ranks import on_ranks
from tests.routes import MIXTURES, own_routes, routed, routers_of, save_mixture

LR = 0.5
ROWS = make_rows(((9, (2, 20, 7)), (1, (3, 5)), (6, (11, 4, 4)))) + make_trees()[2:]
KINDS = ("tensor", "sequence", "pipeline", "expert")
_LIKE_ANOTHER = ("Qwen3-Next", "Mixtral", "GLM-4-MoE", "Nemotron-H")
FAMILIES = [pytest.param(x, marks=[pytest.mark.slow] * (x in _LIKE_ANOTHER)) for x in MIXTURES]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: save_mixture(tmp_path_factory.mktemp("moe"), family))


def random_routes(layers):
    """Give each row's routes, with -1 where there is no record."""
    draw = np.random.default_rng(0)
    routes = [draw.random((len(row.tokens), layers, 8)).argsort()[..., :2] for row in ROWS]
    routes[1][:9] = routes[2][:9] = routes[0][:9]  # The last group disagrees on its prompt.
    routes[1][12:15] = routes[4][:] = -1
    return routes


def batch_with(routes, rows=slice(None)):
    def runs(own):
        return {
            at: own[at : at + 1].astype(np.uint8) for at in range(len(own)) if own[at].min() >= 0
        }

    return batch_of(ROWS[rows]).with_rows(model_inputs=[{"routes": runs(x)} for x in routes[rows]])


def chains(routes):
    """Make a row of each loss token of a tree."""
    for row, own in zip(ROWS, routes, strict=True):
        if row.parents is None:
            yield row, own
        for place in row.loss_mask.nonzero()[:, 0].tolist() if row.parents else ():
            path = path_to(row, place)
            yield Row(row.tokens[path], torch.tensor(path) == place, row.w[path]), own[path]


@functools.cache
def expected(folder, family):
    """Give the routes, the log-probabilities, and the checkpoint's tensors after a step."""
    model, loss, logprobs = reference.load(folder), 0, []
    routes = random_routes(len(routers_of(model)))
    for row, own in chains(routes):
        with routed(model, family, own):
            loss += expected_loss(model, [row])
            logprobs += expected_logprobs(model, [row])
    reference.sgd(model, loss, LR)
    model.save_pretrained(f"{folder}-stepped")
    return routes, logprobs, load_file(f"{folder}-stepped/model.safetensors")


def assert_stepped(folder, family, weights):
    before, after = published.text_tensors(folder), expected(folder, family)[2]
    moved = {name: x for name, x in before.items() if (after[name] - x).norm() > 1e-4}
    assert any("gate.weight" in name or "router" in name for name in moved)
    reference.assert_same_change(moved, after, weights)


def step(trainer, batch):
    statistics = trainer.forward_backward(batch, OBJECTIVE)
    trainer.optimizer_step(LR)
    return statistics


@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_is_that_of_the_recorded_routes(family, saved, world):
    routes, logprobs, _ = expected(saved(family), family)
    trainer = make_trainer(saved(family), replays_routes=True, recomputed_layers=2)
    found = trainer.forward(batch_with(routes), SAMPLING).logprobs
    assert found.tolist() == pytest.approx(logprobs, abs=1e-4)
    assert (logprobs_of(trainer, ROWS) - found).abs().max() > 1e-2
    step(trainer, batch_with(routes))
    assert_stepped(saved(family), family, weights_of(trainer))


@pytest.mark.parametrize("packing", ["NONE", "PADDED", "PACKED"])
def test_routes_follow_their_tokens_in_every_packing(packing, saved, world, monkeypatch):
    from hybridrl.backends.fsdp.model import Packing, ShardedModel

    choose = ShardedModel._choose_packing
    monkeypatch.setattr(ShardedModel, "_choose_packing", lambda x: choose(x) and Packing[packing])
    trainer = make_trainer(folder := saved("Qwen3-MoE"), replays_routes=True)
    assert trainer.model.packing.name == packing
    step(trainer, batch_with(expected(folder, "Qwen3-MoE")[0]))
    assert_stepped(folder, "Qwen3-MoE", weights_of(trainer))


@pytest.mark.slow
def test_compiled_layers_replay_too(saved, world):
    folder = saved("Qwen3-MoE")
    settings = {"compile": True, "recomputed_layers": 1, "tokens_per_microbatch": 40}
    trainer = make_trainer(folder, replays_routes=True, **settings)
    step(trainer, batch_with(expected(folder, "Qwen3-MoE")[0]))
    assert_stepped(folder, "Qwen3-MoE", weights_of(trainer))


def step_in_layouts(folder, routes, layouts):
    results = []
    for layout in layouts:
        settings = {"layout": layout, "recomputed_layers": 3, "tokens_per_microbatch": 24}
        trainer = make_trainer(folder, replays_routes=True, **settings)
        ranks = 1 + max(
            layout.data_rank(x, dist.get_world_size()) for x in range(dist.get_world_size())
        )
        statistics = step(trainer, batch_with(routes, slice(trainer.data_rank, None, ranks)))
        results.append((statistics, weights_of(trainer)))
    return results


@pytest.mark.parametrize(
    ("family", "together"),
    [
        ("Qwen3-MoE", 1),
        pytest.param("Qwen3-MoE", 2, marks=pytest.mark.slow),
        pytest.param("GLM-4-MoE", 2, marks=pytest.mark.slow),
    ],
)
def test_routes_follow_their_tokens_in_every_layout(family, together, saved):
    layouts = [ParallelDims(**dict.fromkeys(x, 2)) for x in itertools.combinations(KINDS, together)]
    routes = expected(folder := saved(family), family)[0]
    for statistics, weights in on_ranks(2**together, step_in_layouts, folder, routes, layouts)[0]:
        assert_stepped(folder, family, weights)
        # One random pair in 28 is the router's own.
        assert 0.9 < statistics["routes/differing"] / statistics["routes/replayed"] < 1


def test_only_another_set_of_experts_counts_as_differing(saved, world):
    trainer = make_trainer(folder := saved("Mixtral"), replays_routes=True, recomputed_layers=2)
    row = ROWS[1]
    routes = own_routes(reference.load(folder), row.tokens)[:20]
    routes[:5] = routes[:5, :, ::-1].copy()
    for place in (3, 11, 12):  # In the last layer, which changes no other choice.
        routes[place, -1, 0] = min(set(range(8)) - set(routes[place, -1]))
    statistics = step(trainer, batch_of([row]).with_rows(model_inputs=[{"routes": {0: routes}}]))
    assert (statistics["routes/differing"], statistics["routes/replayed"]) == (3, 40)


def test_a_model_that_is_not_told_to_replay_ignores_routes(saved, world):
    trainer, batch = make_trainer(saved("Mixtral")), batch_with(random_routes(2))
    assert trainer.forward(batch, SAMPLING).logprobs.equal(logprobs_of(trainer, ROWS))


@pytest.mark.parametrize(
    "routes", [np.zeros((3, 1, 2)), np.zeros((3, 2, 3)), np.full((3, 2, 2), 8)]
)
def test_routes_of_another_model_are_refused(routes, saved, world):
    batch = batch_of(ROWS[:1]).with_rows(model_inputs=[{"routes": {0: routes.astype(np.uint8)}}])
    with pytest.raises(RunError, match=r"takes 2 of 8 in each of 2\. Set train.routing_replay"):
        make_trainer(saved("Mixtral"), replays_routes=True).forward(batch, SAMPLING)


def test_routes_that_an_engine_left_at_zero_are_refused(saved, world):
    blank = {"routes": {0: np.zeros((3, 2, 2), np.uint8)}}
    batch = batch_of(ROWS[:1]).with_rows(model_inputs=[blank])
    with pytest.raises(RunError, match="name one expert twice"):
        make_trainer(saved("Mixtral"), replays_routes=True).forward(batch, SAMPLING)


def test_a_router_that_does_not_obey_is_found_at_the_start(saved, world, monkeypatch, caplog):
    def forward(self, hidden):
        logits = hidden @ self.weight.T
        return logits, logits.topk(2).values.softmax(-1), logits.argsort(descending=True)[:, :2]

    monkeypatch.setattr(type(routers_of(reference.load(saved("Mixtral")))[0]), "forward", forward)
    trainer, batch = (
        make_trainer(saved("Mixtral"), replays_routes=True),
        batch_with(random_routes(2)),
    )
    assert "without routing replay, since its experts do not follow" in caplog.text
    assert trainer.forward(batch, SAMPLING).logprobs.equal(logprobs_of(trainer, ROWS))


def test_a_router_without_a_top_k_is_named(tmp_path, world, caplog):
    folder = published.save_model(tmp_path, ("PhimoeForCausalLM", {"num_local_experts": 4}))
    make_trainer(folder, replays_routes=True)
    assert "without routing replay, since its routers do not choose by a top-k" in caplog.text
