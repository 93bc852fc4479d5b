"""The real manager, buffer and router, over calls that end in a seeded random order."""

import itertools
import random
from concurrent.futures import Future
from dataclasses import replace
from types import MappingProxyType, SimpleNamespace

from hybridrl import Pending
from hybridrl.cluster.object_store import Handle
from hybridrl.core.config.reward import RewardSettings
from hybridrl.core.episode import Episode
from hybridrl.core.errors import RunError, WorkerLostError
from hybridrl.core.prompt import Prompt
from hybridrl.core.sampling import SamplingParams
from hybridrl.outputs.monitoring.display import Display
from hybridrl.outputs.monitoring.profiling import Stopwatch
from hybridrl.rollout.buffer import Backlog, RolloutBuffer
from hybridrl.rollout.manager import RolloutManager
from hybridrl.rollout.router import Router, RoutingLimits
from hybridrl.rollout.scoring import Scoring
from hybridrl.rollout.source import Position
from hybridrl.tasks.rewards import Score, Scorer
from hybridrl.workers.generator import GeneratorReport, GeneratorWorker
from hybridrl.workers.rewards import OpenGroups


def length_of(index, number):
    """One response in seven is ten times as long as the rest."""
    return 20 if (index * 5 + number) % 7 == 0 else 2


class Network:
    """Stands in for the watchdog. A call runs when a wait happens to pick it."""

    def __init__(self, seed):
        self.random, self.open, self.is_abandoning = random.Random(seed), [], False

    def later(self, work):
        self.open.append((future := Future(), work))
        return Pending([SimpleNamespace(future=future)], self, future.result)

    def tick(self):
        future, work = self.open.pop(self.random.randrange(len(self.open)))
        try:
            future.set_result(work())
        except RunError as error:
            future.set_exception(error)

    def wait(self, calls, any_one=False, starting=False):
        while True:
            done = [call.future.result() for call in calls if call.future.done()]
            if len(done) == len(calls) or (done and any_one):
                return
            self.tick()


class Mortal(Handle):
    """Stored episodes, which are lost with their generator."""

    def __init__(self, generator, episodes):
        super().__init__(episodes)
        self.generator = generator

    def fetch(self):
        if self.generator not in (cluster := self.generator.cluster).generators.workers:
            cluster.events.append("lost")
            raise WorkerLostError("Tokens were lost.")
        return super().fetch()


class Generator:
    """Adds a token to each episode in a call: the version of the weights that it was sent."""

    def __init__(self, cluster):
        self.cluster, self.open, self.weights = cluster, {}, None

    def advance(self, tasks):
        assert self.weights is not None
        for request, _ in tasks:
            numbers = self.cluster.numbers.setdefault(request.tokens[0], {})
            length = length_of(request.tokens[0], numbers.setdefault(request.id, len(numbers)))
            self.open[request.id] = Episode.of(request.tokens), length
        self.cluster.engine_steps += bool(self.open)
        for episode, _ in self.open.values():
            episode.add_sampled([self.weights], [-1.0], self.version)
        ended = [key for key, (episode, length) in self.open.items() if episode.sampled == length]
        episodes = {key: self.open.pop(key)[0] for key in ended}
        headers = [(key, episode.header()) for key, episode in episodes.items()]
        return GeneratorReport(headers, Mortal(self, episodes), 0, 0)

    def sleep(self):
        self.weights = None

    def update_weights(self, endpoints, version):
        self.weights, self.version = self.cluster.weights, version

    def wake_weights(self):
        pass

    wake_cache = clear_cache = wake_weights


class Generators:
    ready = Pending.of(None)

    def __init__(self, cluster, count):
        self.cluster, self.workers = cluster, [Generator(cluster) for _ in range(count)]

    def __len__(self):
        return len(self.workers)

    def call(self, rank, method, *args):
        def work():
            if self.cluster.network.random.random() < self.cluster.death_rate:
                self.workers[rank] = None
            if self.workers[rank] is None:
                raise WorkerLostError(f"generator rank {rank} died.")
            result = getattr(self.workers[rank], method.__name__)(*args)
            self.cluster.events.append(f"{method.__name__} done")
            return result

        self.cluster.events.append(method.__name__)
        return self.cluster.network.later(work)

    def advance(self, rank, tasks):
        self.cluster.given += [(rank, request.tokens[0]) for request, _ in tasks]
        held = [len(each.held) for each in self.cluster.router.replicas]
        self.cluster.most_held = max(self.cluster.most_held, sum(held))
        return self.call(rank, GeneratorWorker.advance, tasks)

    def restart(self, rank):
        fresh = Generator(self.cluster)
        return self.cluster.network.later(lambda: self.workers.__setitem__(rank, fresh))


class Rewards:
    def __init__(self, cluster, reward):
        self.cluster, self.reward, self.open = cluster, reward, [[], []]
        self.groups = [OpenGroups() for _ in self.open]

    def __len__(self):
        return len(self.open)

    def advance(self, rank, arrivals):
        self.cluster.events += ["score" for each in arrivals for _ in each.keys]

        def work():
            responses, report = self.groups[rank].add(arrivals)
            self.cluster.network.random.shuffle(queue := self.open[rank] + responses)
            self.open[rank] = queue[3:]
            return report._replace(scores=[(x.id, Score(self.reward(x))) for x in queue[:3]])

        return self.cluster.network.later(work)


class TakingTurns(RolloutManager):
    """Works ahead for a seeded while, in place of a thread that works until it is stopped."""

    def _start_background(self):
        network = self._watchdog
        for _ in range(network.random.randrange(60) if self._generates_ahead else 0):
            self._router.collect()
            self._router.dispatch(self._version)
            if network.open:
                network.tick()


class Prompts:
    eval = MappingProxyType({"exam": [Prompt([], tokens=[1000]), Prompt([], tokens=[1001])]})
    too_long = unscorable = MappingProxyType({})

    def __getitem__(self, index):
        return Prompt([], tokens=[index])


class Cluster:
    def __init__(
        self,
        steps,
        *,
        seed=0,
        per_step=3,
        samples=2,
        staleness=0,
        replicas=2,
        dedicated=False,
        death_rate=0,
        limits=RoutingLimits(64),  # noqa: B008
        rounds=1,
        reward=lambda response: int(response.id, 16) / 2**63,
        start=Position(),  # noqa: B008
    ):
        self.network, self.death_rate = Network(seed), death_rate
        self.events, self.given, self.numbers = [], [], {}
        self.engine_steps = self.most_held = 0
        params, backlog = (
            SamplingParams(max_new_tokens=99, n=samples),
            Backlog(per_step, staleness, steps, start),
        )
        buffer = RolloutBuffer(Prompts(), backlog, params, seed, rounds, limits.max_concurrent)
        scoring = Scoring(Scorer([RewardSettings(name="format")]))
        limits = replace(limits, max_restarts=10**6 if dedicated else 0)
        self.generators = Generators(self, replicas)
        rewards, nodes = Rewards(self, reward), [rank % 2 for rank in range(replicas)]
        self.router = Router(self.generators, rewards, buffer, scoring, limits, nodes)
        sync = SimpleNamespace(is_colocated=not dedicated, connect=lambda _: [], send=self._send)
        surroundings = Display(live=False), Stopwatch(), self.network
        self.rollouts = TakingTurns(
            buffer, self.router, sync, None, Prompts(), params, *surroundings
        )
        self.pool = SimpleNamespace(processes=[], before_next_call=None)
        self.rollouts.connect(SimpleNamespace(ready=Pending.of(None), resource_pool=self.pool), {})

    def _send(self, policy, pids):
        self.events.append("send")
        return self.network.later(lambda: self.events.append("send done"))

    def step(self, step):
        self.weights = step - 1
        self.rollouts.begin_step(step)
        self.rollouts.publish()
        return self.rollouts.next_batch()


def prompts_of(batch):
    firsts = [int(tokens[0]) for tokens in batch.split("tokens")]
    return [index for index, _ in itertools.groupby(firsts)]
