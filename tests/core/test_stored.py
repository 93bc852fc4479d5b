"""A batch whose bodies are stored must behave as one that holds them, and read them late."""

import pickle
import random
from unittest import mock

import numpy as np
import pytest
import torch

from hybridrl.algorithms.algorithm import Algorithm
from hybridrl.cluster.object_store import Handle
from hybridrl.core.batch import Batch, without_routes
from hybridrl.core.carrying import carrying
from hybridrl.core.config.algorithm import AlgorithmSettings
from hybridrl.core.episode import Episode
from hybridrl.core.errors import RunError
from hybridrl.core.routes import add_routes
from hybridrl.core.stored import batch_of_headers
from hybridrl.outputs.monitoring.metrics import batch_metrics, staleness_metrics
from hybridrl.outputs.monitoring.rollout_log import lines_of, logged_fields
from hybridrl.workers import custody
from tests.trees import forked


class Counted(Handle):
    fetches = 0

    def fetch(self):
        self.fetches += 1
        return super().fetch()


def episodes(routed=False):
    """Chains of several versions, a tree, a failure, an unscored row and a group of equals."""
    chance, made = random.Random(0), []
    for row in range(12):
        episode = forked() if row == 5 else Episode.of([row // 3] * 3)
        for version in range(chance.randint(1, 3), 4) if row != 5 else ():
            episode.add_sampled([row, 7], [-chance.random(), -1], version, extra=[[1.5, 2]] * 2)
            episode.add_observed([9] * (version < 3))
        episode.group, episode.response = row // 3, f"text {row}"
        episode.reward = None if row == 1 else 0.5 if row > 8 else chance.random()
        episode.status = "timeout" if row == 7 else "ok"
        episode.turns = [{"role": "tool", "content": "long", "error": "bad"}] * (row % 2)
        call = {"messages": [], "text": "long", "tokens": 2, "prompt_tokens": 3, "reused": 3}
        episode.calls = [call | {"after": None}] * 2 * (row == 5)
        add_routes(episode, np.ones((3, 1, 2)) if routed else None)
        made.append(episode)
    return made


def both(routed=False):
    whole = episodes(routed)
    stored = Counted([each.body() for each in whole])
    places = [(stored, row) for row in range(len(whole))]
    return Batch.of(whole), batch_of_headers([x.header() for x in whole], places), stored


def assert_same(found, expected):
    assert sorted(found.names) == sorted(expected.names)
    for name in expected.names:
        if isinstance(expected[name], torch.Tensor):
            torch.testing.assert_close(found[name], expected[name], rtol=0, atol=0, equal_nan=True)
        elif name != "model_inputs":
            assert found[name] == expected[name], name


def test_rows_are_selected_joined_and_measured_without_a_fetch():
    whole, lazy, stored = both()
    parts = [[x.select([5, 0]), x.select([]), x.select(x["group"] == 3)] for x in (whole, lazy)]
    expected, found = map(Batch.cat, parts)
    assert found.sizes() == expected.sizes() and not stored.fetches
    assert_same(found, expected)
    assert_same(lazy.select([]), whole.select([]))
    assert_same(Batch.cat([lazy, whole]), Batch.cat([whole, whole]))


@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"name": "grpo"},
        {"name": "rloo", "whiten": True},
        {"name": "dapo", "overlong_share": 0.9},
        {"advantage": lambda batch: batch["reward"] ** 2},
    ],
)
def test_a_step_is_planned_and_measured_from_headers_alone(settings, routed):
    whole, lazy, stored = both(routed)
    algorithm, found = Algorithm(AlgorithmSettings(**settings), 8, updates_per_step=2), []

    def old_logprobs(parts):
        return [x.only().with_tokens(old_logprobs=torch.zeros(x["length"].sum())) for x in parts]

    for batch in map(algorithm.with_advantages, (whole, lazy)):
        updates, metrics = algorithm.plan_step(batch, 4, algorithm.objective, old_logprobs)
        counts = dict.fromkeys(("entropy", "clipped_share", "capped_share", "logprob_gap"), 1.0)
        figures = metrics([counts | {"skipped": 0}] * 2, 0.1)
        figures |= batch_metrics(batch) | staleness_metrics(batch, 4)
        assert "model_inputs" not in without_routes(batch)
        found.append((updates, figures, batch))
    assert not stored.fetches
    (expected, figures, batch), (ours, our_figures, our_batch) = found
    assert our_figures == pytest.approx(figures) and figures["tokens/current"] > 0
    for update, other in zip(ours, expected, strict=True):
        with carrying([]):
            arrived = pickle.loads(pickle.dumps(update))
        assert arrived.deferred("advantages")
        assert_same(arrived, other)
    pieces = [lines_of(logged_fields(our_batch).select(range(at, at + 6)), at) for at in (0, 6)]
    assert [line for piece in pieces for line in piece] == list(lines_of(batch))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_mask_that_a_user_has_changed_counts_in_place_of_the_headers(in_place):
    whole, lazy, _ = both()
    mask = whole["loss_mask"] & (whole["tokens"] != 7)
    if in_place:
        lazy["loss_mask"].copy_(mask)
    changed = (lazy if in_place else lazy.with_tokens(loss_mask=mask)).select(range(6))
    expected = whole.with_tokens(loss_mask=mask).select(range(6))
    for name in ("loss_mask", "logprobs", "versions"):
        assert changed.sums(name).equal(expected.per_row(expected[name]))


def test_fields_that_a_role_stores_are_joined_and_summed_unread():
    whole, lazy, stored = both()
    halves = [whole.select(rows) for rows in (range(5), [], range(5, 12))]
    added = Batch.cat([custody.stored(x, reference_logprobs=x["logprobs"] * 2) for x in halves])
    merged = lazy.merge(added)
    assert merged.sums("reference_logprobs").equal(2 * whole.per_row(whole["logprobs"]))
    assert merged.deferred("reference_logprobs") and not stored.fetches
    assert merged["reference_logprobs"].equal(2 * whole["logprobs"])


def test_a_batch_that_is_pickled_for_a_file_holds_its_own_rows_and_no_others():
    whole, lazy, _ = both()
    ours, plain = (pickle.dumps(x.only("tokens", "response").select([2])) for x in (lazy, whole))
    assert b"text 3" not in ours
    assert_same(pickle.loads(ours), pickle.loads(plain))


def test_a_handle_that_has_outlived_ray_does_not_start_another():
    with mock.patch("ray.is_initialized", bool), pytest.raises(RunError, match="were lost"):
        Handle(None, "a reference", "a dead worker").fetch()


def test_a_deferred_field_of_other_rows_is_refused():
    _, lazy, _ = both()
    with pytest.raises(ValueError, match="'tokens' belongs to rows of other lengths"):
        lazy.select([0]).with_tokens(tokens=lazy.deferred("tokens"))
