"""The frozen model that scores the student's own ids, in distillation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.cluster.group import Pending
from hybridrl.cluster.pool import ResourcePool
from hybridrl.core.batch import Batch
from hybridrl.core.episode import chain
from hybridrl.core.errors import RunError
from hybridrl.core.microbatch import CANDIDATES
from hybridrl.core.sampling import SamplingParams
from hybridrl.workers.context import Context
from hybridrl.workers.custody import stored
from hybridrl.workers.model import ModelWorker
from hybridrl.workers.role import Role

_UNSHARED_LOGPROB = -20.0
"""For an id that the teacher cannot write. Models give their own unused rows about this much."""


class TeacherWorker(ModelWorker):
    def logprobs(self, batch: Batch, unshared: Sequence[int], top_k: int) -> Batch:
        """Score the sampled tokens, and find the `top_k` likeliest ids in each one's place.

        `unshared` are the ids that only one of the two models has, or that they spell differently.
        """
        unshared_ids = torch.tensor(unshared, dtype=torch.long)
        is_unshared = torch.isin(batch["tokens"], unshared_ids)
        readable = _passing_over(batch, is_unshared) if is_unshared.any() else batch
        sampling = SamplingParams(self.context.sampling.temperature)
        try:
            output = self.trainer.forward(
                readable, sampling, should_stop=self.should_abandon_call, likeliest=top_k
            )
        finally:
            self.trainer.offload()
        logprobs = output.main.masked_fill(is_unshared[batch["loss_mask"]], _UNSHARED_LOGPROB)
        fields = {"teacher_logprobs": logprobs}
        if top_k:
            assert output.likeliest_ids is not None and output.candidate_logprobs is not None
            absent = torch.isin(output.likeliest_ids, unshared_ids)
            fields[CANDIDATES] = output.likeliest_ids.masked_fill(absent, 0).int()
            fields["teacher_top_logprobs"] = output.candidate_logprobs.where(~absent, -torch.inf)
        return stored(batch, **{name: batch.spread(values) for name, values in fields.items()})


class TeacherGroup(Role[TeacherWorker]):
    def __init__(
        self,
        pool: ResourcePool,
        worker: type[TeacherWorker],
        context: Context,
        source: ModelSource,
        unshared: Sequence[int],
        top_k: int,
    ) -> None:
        super().__init__(pool, worker, context, source)
        self._unshared, self._top_k = unshared, top_k

    def annotate(self, batch: Batch) -> Pending[Batch]:
        return self.score(batch, self._top_k)

    def score(self, batch: Batch, top_k: int = 0) -> Pending[Batch]:
        """Return `teacher_logprobs`, and with `top_k` the fields that the forward KL reads."""
        rows = batch.only("tokens", "loss_mask")

        def finite(scored: Batch) -> Batch:
            if not rows.merge(scored).sums("teacher_logprobs").isfinite().all():
                raise RunError("The teacher gave NaN or infinity. Try model.dtype=float32.")
            return scored

        return self.scatter(TeacherWorker.logprobs, rows, self._unshared, top_k).then(finite)


def _passing_over(batch: Batch, is_unshared: Tensor) -> Batch:
    """Make the marked tokens leaves of their trees, so that the model reads the text without them.

    Id 0 stands in for each. It is read only by a sampled token that has no other context at all.
    """
    trees = [torch.from_numpy(chain(length)) for length in batch["length"].tolist()]
    if "parents" in batch:
        trees = [parents.clone() for parents in batch.split("parents")]
    marks = is_unshared.split(batch["length"].tolist())
    for parents, marked, sampled in zip(trees, marks, batch.split("loss_mask"), strict=True):
        for place in marked.nonzero()[:, 0].tolist():
            above = int(parents[place])
            parents[(parents == place) & (~sampled | (above >= 0))] = above
    return batch.with_tokens(tokens=batch["tokens"].masked_fill(is_unshared, 0), parents=trees)
