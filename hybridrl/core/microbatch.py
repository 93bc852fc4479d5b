"""What a trainer and a loss exchange: a micro-batch, the model's output, and the objective."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from hybridrl.core.batch import Batch
from hybridrl.core.sampling import SamplingParams

LossUnit = Literal["token", "row", "group"]
CANDIDATES = "candidate_ids"
"""A field [tokens, k] of further ids that a language model scores in each loss token's place."""


@dataclass(frozen=True)
class Segments:
    """Which keys each run of queries attends to. Attention is causal from the bottom right."""

    query_lengths: list[int]
    key_lengths: list[int]
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    key_index: Tensor | None
    """Gathers a shared prefix's keys in front of each segment's own. None if nothing is shared."""
    parents: list[int]
    """The place of the token that comes before each segment in its sequence, or -1."""


@dataclass(frozen=True)
class MicroBatch:
    """The tokens of one forward pass. The loss tokens are those whose `loss_mask` is set."""

    inputs: dict[str, Tensor]
    """The model's arguments, [sequences, tokens, ...] each. Packed rows form one sequence."""
    segments: Segments
    logit_indices: Tensor
    """[loss tokens]: the place, in the flattened inputs, whose output predicts each."""
    labels: Tensor
    row_index: Tensor
    """[loss tokens]: the number of each one's row within the micro-batch."""
    counts: list[int]
    """The number of loss tokens in each row."""
    fields: dict[str, Tensor]
    """The inputs of the loss, [loss tokens, ...] each."""
    candidate_ids: Tensor | None = None
    """[loss tokens, k], if the batch has `CANDIDATES`."""


class ModelOutput(NamedTuple):
    """[loss tokens] each. A language model fills the first three, and a score head `values`."""

    logprobs: Tensor | None = None
    entropy: Tensor | None = None
    kept_log_mass: Tensor | None = None
    """The log of the probability that top-k and top-p keep. It has no gradient."""
    values: Tensor | None = None
    candidate_logprobs: Tensor | None = None
    """[loss tokens, k]: at the batch's `CANDIDATES`, or at `likeliest_ids`."""
    likeliest_ids: Tensor | None = None
    """[loss tokens, k], in no order, if the caller has asked for them."""

    @property
    def main(self) -> Tensor:
        """`logprobs` or `values`, whichever the model gives."""
        return next(each for each in self if each is not None)


class Objective(Protocol):
    """A loss, with what the driver and the trainer must know to compute it. It is pickled."""

    @property
    def fields(self) -> Sequence[str]:
        """The token fields that the loss reads. It gets those that the batch has."""

    @property
    def roles(self) -> Mapping[str, str]:
        """The roles that the loss cannot do without, each with the field that it adds."""

    @property
    def unit(self) -> LossUnit:
        """What must stay in one micro-batch. But for "token", a large tree takes two passes."""

    @property
    def sampling(self) -> SamplingParams:
        """The temperature and the filters under which the log-probabilities are computed."""

    def __call__(self, output: ModelOutput, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the micro-batch's share of the loss, and statistics to sum over the update."""

    def metrics(
        self, updates: Sequence[Mapping[str, float]], batches: Sequence[Batch], lr: float
    ) -> dict[str, Any]:
        """Turn the statistics of a step's `updates` into metrics. `batches` are one pass's."""
