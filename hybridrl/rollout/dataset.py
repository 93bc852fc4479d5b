"""A data set's own replies as a batch source, for SFT, DPO and reward models."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch

from hybridrl.algorithms.supervised import CrossEntropyObjective, PairObjective
from hybridrl.core.batch import Batch
from hybridrl.core.episode import Episode
from hybridrl.core.errors import InputError
from hybridrl.core.images import as_inputs
from hybridrl.core.prompt import Prompt
from hybridrl.outputs.monitoring.display import Display
from hybridrl.outputs.monitoring.metrics import dataset_metrics, log_held_out
from hybridrl.rollout.reference_sums import ReferenceSums
from hybridrl.rollout.source import BatchSource, Position
from hybridrl.tasks.data import Prompts
from hybridrl.workers.model import row_sums
from hybridrl.workers.policy import PolicyGroup
from hybridrl.workers.role import Role

log = logging.getLogger(__name__)

_ROWS_EVALUATED_AT_ONCE = 256


class DatasetSource:
    """Gives each step the next rows of the data. It follows `BatchSource`.

    `generation` evaluates by sampling, if a reward is named. Otherwise no generator exists.
    """

    def __init__(
        self,
        prompts: Prompts,
        rows_per_step: int,
        steps: int,
        start: Position,
        objective: CrossEntropyObjective | PairObjective,
        references: ReferenceSums | None,
        generation: BatchSource | None,
        display: Display,
    ) -> None:
        self._prompts, self._steps, self.position = prompts, steps, start
        self._size = prompts.train.at_most_an_epoch(rows_per_step) if prompts.train else 1
        self._objective, self._references, self._generation = objective, references, generation
        self._display, self._step = display, 1

    def connect(self, policy: PolicyGroup, roles: Mapping[str, Role[Any]]) -> None:
        """Have the policy, which still has its initial weights, serve as the reference."""
        self._policy = policy
        if self._references:
            at, left = self.position.consumed, self._steps - self._step + 1
            end = at + left * self._size if self._prompts.train else 0
            starts = range(at % self._size, end, self._size)  # A branch may begin at any place.
            sets = [rows for name in self._prompts.eval for rows in self._held_out(name)]

            def batches(consumed: int) -> Iterator[Batch]:
                yield from (batch_of(self._rows_from(x)) for x in starts if x >= consumed)
                yield from map(batch_of, sets)

            model = roles.get("reference", policy)
            self._references.complete(batches(self.position.consumed), batches(0), model)
        if self._generation:
            self._generation.connect(policy, roles)

    def begin_step(self, step: int) -> None:
        self._step = step

    def publish(self) -> None:
        pass

    def check_loop(self) -> None:
        pass

    def next_batch(self) -> Batch:
        batch = batch_of(self._rows_from(self.position.consumed), self._step)
        self.position = Position(self.position.consumed + self._size)
        if isinstance(self._objective, PairObjective):
            return batch.with_tokens(reference_sum=batch.per_token(self._reference_sums(batch)))
        return batch

    def metrics(self, batch: Batch, stats: Mapping[str, Any]) -> dict[str, Any]:
        assert self._prompts.train
        epoch = self.position.consumed / self._prompts.train.epoch_size
        took = self._references.metrics() if self._references else {}
        return {**stats, **dataset_metrics(batch), "epoch": epoch, **took}

    def evaluate(self, step: int) -> Iterator[tuple[str, Batch | None, dict[str, Any]]]:
        """Give each set's held-out loss, and its accuracy too if a reward is named."""
        losses = {name: self._held_out_loss(name, step) for name in self._prompts.eval}
        for name, batch, found in self._generation.evaluate(step) if self._generation else ():
            yield name, batch, losses.pop(name) | found
        yield from ((name, None, found) for name, found in losses.items())

    def close(self) -> None:
        if self._generation:
            self._generation.close()

    def release_devices(self) -> None:
        if self._generation:
            self._generation.release_devices()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "This algorithm trains on the data's own replies, and this loop samples for itself. "
            "Set algorithm.name=grpo, or take each batch from run.rollouts.next_batch()."
        )

    next_prompts = sample = _refuse

    def _rows_from(self, start: int) -> list[Prompt]:
        assert self._prompts.train
        return [self._prompts.train[index] for index in range(start, start + self._size)]

    def _held_out(self, name: str) -> list[list[Prompt]]:
        """Divide a set into batches. A row with no reply can only be evaluated by sampling."""
        rows, size = [x for x in self._prompts.eval[name] if x.replies], _ROWS_EVALUATED_AT_ONCE
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def _reference_sums(self, batch: Batch) -> torch.Tensor:
        return self._references.of(batch) if self._references else torch.zeros(len(batch)).double()

    def _held_out_loss(self, name: str, step: int) -> dict[str, Any]:
        if not (parts := self._held_out(name)):
            return {}
        columns = []
        with self._display.activity("evaluate", len(parts)) as advance:
            for batch in map(batch_of, parts):
                sums = row_sums(self._policy, batch)
                columns.append((sums, self._reference_sums(batch), batch.sums("loss_mask")))
                advance(len(columns))
        found = self._objective.held_out(*map(torch.cat, zip(*columns, strict=True)))
        found["rows"] = sum(map(len, parts))
        log_held_out(f"eval {name} after step {step}", found)
        return found


def batch_of(rows: Sequence[Prompt], step: int = 0) -> Batch:
    """Make a group of each row's replies. In a pair, the chosen has reward 1 and the other 0."""
    episodes = [
        Episode.of(
            reply.tokens,
            reply.loss_mask,
            parents=reply.parents,
            model_inputs=as_inputs(reply.images),
            group=group,
            step=step,
            source=row.source,
            row_id=row.id,
            prompt=row.messages,
            response=reply.messages[-1]["content"],
            turns=reply.messages if len(reply.messages) > 1 else [],
            reward=float(not place) if len(row.replies) > 1 else None,
        )
        for group, row in enumerate(rows)
        for place, reply in enumerate(row.replies)
    ]
    return Batch.of(episodes)
