"""The scheduler, over stand-in generators and scorers that finish their work in a set order."""

import threading

import pytest

from hybridrl import Pending
from hybridrl.errors import StopRequested
from hybridrl.generation.engine import Completion, Request
from hybridrl.prompt import Prompt
from hybridrl.rewards import Score
from hybridrl.rollouts.sampler import seed_of
from hybridrl.rollouts.scheduler import Scheduler


class Service:
    """In each call, rank r finishes `speeds[r]` of its items."""

    def __init__(self, name, speeds, finish, events):
        self.name, self.speeds, self.finish, self.events = name, speeds, finish, events
        self.open = [[] for _ in speeds]

    def __len__(self):
        return len(self.speeds)

    def advance(self, rank, work):
        self.events += [(self.name, rank, item.id) for item in work]
        queue, count = self.open[rank] + list(work), self.speeds[rank]
        assert self.name == "score" or len(queue) <= 4
        self.open[rank] = queue[count:]
        return Pending.of([self.finish(item) for item in queue[:count]])


def run(overlap=True, stop=None):
    events = []
    generators = Service(
        "generate", [1, 3], lambda r: Completion(r.id, [r.seed], [0], "stop"), events
    )
    scorers = Service("score", [2, 2], lambda r: (r.id, Score(float(r.text))), events)
    groups = [
        (Prompt([]), [Request(f"{group}/{i}", [1], 1, 2 * group + i) for i in range(2)])
        for group in range(12)
    ]
    stop = stop or threading.Event()
    scheduler = Scheduler(generators, scorers, 4, lambda c: str(c.tokens[0]), stop, overlap)
    return scheduler.run(groups), events


def test_groups_go_whole_to_whichever_generator_has_room():
    samples, events = run()
    assert [sample.score.reward for sample in samples.values()] == list(range(24))
    ranks = {key: rank for name, rank, key in events if name == "generate"}
    assert all(ranks[f"{group}/0"] == ranks[f"{group}/1"] for group in range(12))
    assert list(ranks.values()).count(1) >= 2 * list(ranks.values()).count(0)
    assert {rank for name, rank, _ in events if name == "score"} == {0, 1}


@pytest.mark.parametrize("overlap", [True, False])
def test_scoring_starts_while_generation_goes_on(overlap):
    names = [name for name, *_ in run(overlap)[1]]
    assert ("generate" in names[names.index("score") :]) == overlap


def test_a_stop_abandons_the_step():
    (stop := threading.Event()).set()
    with pytest.raises(StopRequested):
        run(stop=stop)


def test_every_seed_step_group_and_sample_has_a_seed_of_its_own():
    seeds = [
        seed_of(a, b, c, d)
        for a in range(3)
        for b in range(12)
        for c in range(12)
        for d in range(8)
    ]
    assert len(set(seeds)) == len(seeds) and max(seeds) < 2**63
