"""Every schedule, over stand-in engines whose calls end in a seeded random order."""

import random
from collections import Counter

import pytest

from hybridrl.core.errors import RunError, StopRequested, WorkerLostError
from hybridrl.core.sampling import seed_of
from hybridrl.rollout.ranks import ReplicaState, WorkerState
from hybridrl.rollout.router import RoutingLimits
from tests.rollout.stand_ins import Cluster, length_of, prompts_of


@pytest.mark.parametrize("first_seed", range(0, 120, 30))
def test_under_delays_deaths_and_resumes_the_bound_holds_and_no_prompt_is_lost(first_seed):
    seen = Counter()
    for seed in range(first_seed, first_seed + 30):
        chance = random.Random(seed)
        steps, dedicated = chance.randint(1, 9), chance.random() < 0.6
        settings = {
            "per_step": chance.randint(1, 5),
            "samples": chance.randint(1, 3),
            "staleness": chance.randint(0, 3),
            "replicas": chance.randint(1, 3),
            "dedicated": dedicated,
            "death_rate": chance.choice([0, 0.02]) * dedicated,
            "limits": RoutingLimits(chance.choice([1, 4, 64]), chance.choice([None, 3, 8, 64])),
        }
        cluster, trained = Cluster(steps, seed=seed, **settings), []
        for step in range(1, steps + 1):
            batch = cluster.step(step)
            sampled = batch["loss_mask"]
            lags = step - 1 - batch["versions"][sampled]
            assert 0 <= lags.min() <= lags.max() <= settings["staleness"], (seed, step)
            assert batch["tokens"][sampled].tolist() == batch["versions"][sampled].tolist()
            indexes = prompts_of(batch)
            assert len(indexes) == settings["per_step"]
            lengths = [length_of(i, n) for i in indexes for n in range(settings["samples"])]
            assert (batch["length"] - 1).tolist() == lengths
            assert cluster.most_held <= (settings["limits"].max_concurrent or 99)
            trained += indexes
            seen["spanning"] += sum(len(each[1:].unique()) > 1 for each in batch.split("versions"))
            seen["overtaken"] += trained != sorted(trained)
            seen["deaths"] += cluster.router.restarts
            if chance.random() < 0.15:
                start = cluster.rollouts.position
                seen["owed"] += len(start.owed)
                cluster = Cluster(steps, seed=seed, start=start, **settings)
        assert sorted(trained) == list(range(steps * settings["per_step"])), seed
    assert all(seen[name] for name in ("spanning", "overtaken", "deaths", "owed")), seen


def test_the_router_looks_only_at_replicas_whose_call_has_ended(monkeypatch):
    looks, poll = [], WorkerState.poll
    monkeypatch.setattr(WorkerState, "poll", lambda state: looks.append(state) or poll(state))
    cluster = Cluster(1, per_step=40, replicas=40)
    cluster.step(1)
    replicas = [each for each in looks if isinstance(each, ReplicaState)]
    ended = [each for each in cluster.events if each.endswith(" done") and each != "send done"]
    assert len(replicas) == len(ended) > 200


def test_unfinished_groups_carry_over_so_that_the_engine_takes_fewer_steps():
    def engine_steps(staleness):
        cluster = Cluster(20, per_step=4, staleness=staleness, replicas=1)
        for step in range(1, 21):
            cluster.step(step)
        return cluster.engine_steps

    assert engine_steps(3) < 0.6 * engine_steps(0)


def test_a_group_goes_whole_to_the_least_loaded_replica():
    cluster = Cluster(1, per_step=12, replicas=3, limits=RoutingLimits(4))
    cluster.step(1)
    assert len(set(cluster.given)) == 12
    assert {rank for rank, _ in cluster.given[:12]} == {0, 1, 2}
    assert cluster.most_held == 12


def test_a_dead_replicas_groups_go_to_the_others(caplog):
    cluster = Cluster(1, per_step=4, dedicated=True)
    cluster.weights, cluster.generators.restart = 0, lambda rank: never
    never = cluster.network.later(None)
    cluster.network.open.clear()
    cluster.rollouts.publish()
    cluster.generators.workers[0] = None
    assert prompts_of(cluster.rollouts.next_batch()) == [0, 1, 2, 3]
    assert {index for rank, index in cluster.given if rank == 1} == {0, 1, 2, 3}
    assert "generator rank 0 died. Its 2 groups go to" in caplog.text
    assert cluster.rollouts._metrics["restarts/generator"] == 1


@pytest.mark.parametrize("seed", range(3))
def test_episodes_that_die_with_their_replica_before_they_are_scored_are_sampled_again(seed):
    cluster = Cluster(1, per_step=4, dedicated=True, seed=seed)
    advance = cluster.generators.workers[0].advance

    def dying(tasks):
        if (report := advance(tasks)).headers:
            cluster.generators.workers[0] = None
        return report

    cluster.generators.workers[0].advance = dying
    batch = cluster.step(1)
    assert "lost" in cluster.events and prompts_of(batch) == [0, 1, 2, 3]
    assert (batch["length"] - 1).tolist() == [length_of(i, n) for i in range(4) for n in (0, 1)]


def test_a_group_is_scored_on_its_own_node_unless_that_is_far_busier():
    def scorers(per_step):
        cluster = Cluster(1, per_step=per_step, replicas=1, limits=RoutingLimits(999))
        cluster.step(1)
        return {each.rank for each in cluster.router._scorers.states if each.result}

    assert scorers(8) == {0} and scorers(100) == {0, 1}


def test_the_death_of_a_colocated_replica_is_left_to_the_supervisor():
    with pytest.raises(WorkerLostError, match="died"):
        Cluster(1, death_rate=1).step(1)


@pytest.mark.parametrize("staleness", [0, 2])
def test_dynamic_sampling_replaces_flat_groups_under_any_order_of_calls(staleness):
    def reward(response):
        return int(response.id, 16) / 2**63 if response.prompt.tokens[0] % 3 == 0 else 0.0

    for seed in range(10):
        cluster = Cluster(5, seed=seed, staleness=staleness, rounds=20, reward=reward)
        trained = [index for step in range(1, 6) for index in prompts_of(cluster.step(step))]
        assert (trained if not staleness else sorted(trained)) == list(range(0, 45, 3))


def test_a_flat_group_that_one_step_had_no_rounds_for_is_replaced_in_the_next():
    def reward(response):
        flat = random.Random(response.prompt.tokens[0]).random() < 0.7
        return 0.0 if flat else int(response.id, 16) / 2**63

    for seed in range(5):
        cluster = Cluster(12, seed=seed, staleness=2, dedicated=True, rounds=3, reward=reward)
        for step in range(1, 13):
            size = len(prompts_of(cluster.step(step)))
            assert size == 3 or cluster.rollouts._metrics["sampling/groups_drawn"] == 9


def test_after_an_environments_error_the_engines_still_sleep_for_the_last_save():
    def fail(*_):
        raise RunError("The environment raised.")

    cluster = Cluster(2, replicas=2)
    cluster.generators.workers[0].advance = fail
    with pytest.raises(RunError, match="environment"):
        cluster.step(1)
    while cluster.network.open:  # A process runs its calls in order.
        cluster.network.tick()
    cluster.rollouts.release_devices()
    assert cluster.events.count("sleep done") == 2


def test_weights_that_were_published_and_not_used_are_not_taken_for_the_next_steps():
    cluster = Cluster(2)
    cluster.weights = 0
    cluster.rollouts.publish()
    batch = cluster.step(2)
    assert batch["tokens"][batch["loss_mask"]].unique().tolist() == [1]


@pytest.mark.parametrize("dedicated", [False, True])
def test_the_step_after_an_evaluation_samples_from_the_weights_that_the_engines_hold(dedicated):
    cluster = Cluster(2, dedicated=dedicated)
    cluster.step(1)
    cluster.weights = 1
    list(cluster.rollouts.evaluate(1))
    batch = cluster.step(2)
    assert cluster.events.count("send") == cluster.events.count("clear_cache done") == 2
    assert batch["tokens"][batch["loss_mask"]].unique().tolist() == [1]


def test_a_call_to_the_trainers_after_an_evaluation_finds_the_engines_asleep():
    cluster = Cluster(1)
    cluster.weights = 0
    list(cluster.rollouts.evaluate(0))
    cluster.pool.before_next_call()
    assert cluster.events.count("sleep done") == 2
    cluster.step(1)
    assert cluster.events.count("send") == 2


def test_a_loop_that_skips_a_batch_is_told_so():
    cluster = Cluster(9, staleness=1, dedicated=True, seed=1)
    cluster.step(1)
    with pytest.raises(RunError, match="did not call next_batch in step 2"):
        cluster.step(3)


@pytest.mark.parametrize("overlap", [True, False])
def test_scoring_starts_while_generation_goes_on(overlap):
    cluster = Cluster(1, limits=RoutingLimits(64, None, overlap))
    cluster.step(1)
    assert ("advance" in cluster.events[cluster.events.index("score") :]) == overlap


@pytest.mark.parametrize("seed", range(4))
def test_the_cache_wakes_only_once_the_trainer_has_sent_and_made_room(seed):
    cluster = Cluster(1, replicas=1, seed=seed)
    cluster.step(1)
    events = [each for each in cluster.events if not each.startswith(("advance", "score"))]
    assert events[:4] == ["wake_weights", "wake_weights done", "send", "update_weights"]
    assert events[6:] == ["wake_cache", "wake_cache done", "sleep", "sleep done"]


def test_a_stop_abandons_the_step():
    cluster = Cluster(1)
    cluster.network.is_abandoning = True
    with pytest.raises(StopRequested):
        cluster.step(1)


def test_every_seed_step_group_and_sample_has_a_seed_of_its_own():
    seeds = [
        seed_of(a, b, c, d)
        for a in range(3)
        for b in range(12)
        for c in range(12)
        for d in range(8)
    ]
    assert len(set(seeds)) == len(seeds) and max(seeds) < 2**63
