"""Weight sync, as the driver starts it: the two ways to send weights, and a check of the result."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hybridrl.backends.engine import Request
from hybridrl.backends.weight_sync.protocol import Endpoint
from hybridrl.cluster.group import Pending
from hybridrl.core.batch import Batch
from hybridrl.core.episode import Episode
from hybridrl.core.sampling import SamplingParams, seed_of
from hybridrl.rollout.router import Router
from hybridrl.workers.generator import GeneratorWorker
from hybridrl.workers.policy import PolicyGroup, PolicyWorker
from hybridrl.workers.relay import RelayGroup, RelayWorker

_SHARE_OF_TIME = 0.008
_MOST_STEPS_APART = 4
_PROMPT_START, _PROMPT_END, _NEW_TOKENS = 4, 12, 4
_SAMPLES_A_REPLICA = 4
_SAMPLES_IN_HALF_PRECISION = 32
"""There single tokens differ a lot by rounding alone, and the mean must be steady."""


class WeightSync:
    """Sends the policy's weights to the generators' devices.

    If they are colocated, each trainer rank hands the weights to the engine on its own device.
    Otherwise the first ranks broadcast them to a relay on each dedicated device, which hands them
    on. Either way, a tensor-parallel engine rank gets only its own slices after its first update.
    """

    def __init__(self, receivers: int, relays: RelayGroup | None) -> None:
        self._receivers, self._relays, self.is_colocated = receivers, relays, relays is None

    def connect(self, policy: PolicyGroup) -> Sequence[Endpoint]:
        """Open the way, and return the endpoint from which each engine rank reads."""
        if (relays := self._relays) is None:
            return policy.endpoints().result()
        relays.ready.result()
        where = policy.resource_pool.open_rendezvous(relays.resource_pool)
        senders = relays.senders_among(len(policy))
        size = len(relays) + senders
        opened = policy.broadcast(PolicyWorker.open_broadcast, where, size, senders)
        joined = relays.broadcast(RelayWorker.join, where, senders)
        Pending.all([opened.then(lambda _: None), joined.then(lambda _: None)]).result()
        return joined.result()

    def send(self, policy: PolicyGroup, pids: Mapping[int, int]) -> Pending[Any]:
        """Start to send. `pids` has the process of each replica that will receive, by its rank."""
        if self._relays is None:
            return policy.send_weights(self._receivers)
        sent = policy.broadcast(PolicyWorker.broadcast_weights)
        return Pending.all([sent, self._relays.broadcast(RelayWorker.relay, pids)])


class GapProbe:
    """Compares engines and trainer in an off-policy run, whose batches may hold no current token.

    Each replica samples a few tokens with the weights that it has just taken, and the trainer
    computes their log-probabilities before its update. Nothing is trained on them.
    """

    def __init__(
        self, prompt: Sequence[int], params: SamplingParams, dtype: str, seed: int
    ) -> None:
        self._params, self._dtype, self._seed = params, dtype, seed
        # A model needs its usual first tokens, and the last ones open the response.
        tokens = [int(token) for token in prompt]
        self._prompt = tokens[:_PROMPT_START] + tokens[_PROMPT_START:][-_PROMPT_END:]
        self._sampled: list[Episode] = []
        self._sampling_s, self._due_at, self._last_step = 0.0, 0.0, 0

    def sample(self, router: Router, step: int) -> None:
        """Sample from the replicas, which hold the current weights, if a probe is due."""
        if not self._last_step:  # The first step after a start has no stale token.
            self._last_step = step
            return
        start = time.monotonic()
        if start < self._due_at and step < self._last_step + _MOST_STEPS_APART:
            return
        least = 0 if self._dtype == "float32" else _SAMPLES_IN_HALF_PRECISION
        count = max(_SAMPLES_A_REPLICA, least // len(router.replicas))
        new_tokens, calls = min(_NEW_TOKENS, self._params.max_new_tokens), {}
        for rank in [rank for rank in router.drain() if router.replicas[rank].has_weights]:
            seeds = (seed_of(self._seed, "probe", step, rank, number) for number in range(count))
            requests = [Request(f"{x:x}", self._prompt, new_tokens, x, self._params) for x in seeds]
            calls[rank] = router.generators.call(rank, GeneratorWorker.probe, requests)
        found = router.gather(calls)
        self._sampled = [replace(each, group=rank) for rank in found for each in found[rank]]
        if self._sampled:
            self._sampling_s, self._last_step = time.monotonic() - start, step

    def compare(self, policy: PolicyGroup) -> dict[str, float]:
        """Have the trainer score what `sample` drew, and return the step's metrics."""
        if not self._sampled:
            return {}
        start, batch, self._sampled = time.monotonic(), Batch.of(self._sampled), []
        scored = policy.scatter(_logprobs, batch.only("tokens", "loss_mask")).result()
        gaps = (scored["logprobs"] - batch["logprobs"])[batch["loss_mask"]].abs()
        cost_s = self._sampling_s + time.monotonic() - start
        self._due_at = time.monotonic() + cost_s / _SHARE_OF_TIME
        return {"logprob_gap": float(gaps.mean()), "tokens/probed": len(gaps), "time/probe": cost_s}


def _logprobs(worker: PolicyWorker, batch: Batch) -> Batch:
    return batch.only().with_tokens(logprobs=worker.score_tokens(batch))
