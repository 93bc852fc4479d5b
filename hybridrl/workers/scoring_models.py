"""The models that score a batch beside the policy: reference, critic and reward model."""

import math

from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.hf.tokenizer import load_tokenizer
from hybridrl.cluster.group import Pending
from hybridrl.cluster.pool import ResourcePool
from hybridrl.core.batch import Batch, images_of
from hybridrl.core.episode import Episode
from hybridrl.core.errors import RunError
from hybridrl.core.images import as_inputs
from hybridrl.tasks.data.loss_mask import ReplyEncoder
from hybridrl.tasks.data.templates import ChatEncoder
from hybridrl.workers.context import Context
from hybridrl.workers.custody import stored
from hybridrl.workers.model import ModelWorker, TrainedGroup, TrainedWorker
from hybridrl.workers.role import Role

_KEY = "reward_model.path"


class ReferenceWorker(ModelWorker):
    def logprobs(self, batch: Batch) -> Batch:
        return stored(batch, reference_logprobs=self.score_tokens(batch))


class ReferenceGroup(Role[ReferenceWorker]):
    def annotate(self, batch: Batch) -> Pending[Batch]:
        return self.scatter(ReferenceWorker.logprobs, batch.only("tokens", "loss_mask"))


class CriticWorker(TrainedWorker):
    def values(self, batch: Batch) -> Batch:
        return batch.only().with_tokens(values=self.score_tokens(batch))


class CriticGroup(TrainedGroup[CriticWorker]):
    _metric_prefix = "critic/"

    def annotate(self, batch: Batch) -> Pending[Batch]:
        return self.scatter(CriticWorker.values, batch.only("tokens", "loss_mask"))


class RewardModelWorker(ModelWorker):
    """Reads the conversation through its own template and tokenizer, as it does in training."""

    def __init__(self, context: Context, source: ModelSource) -> None:
        super().__init__(context, source)
        self.tokenizer = load_tokenizer(source.tokenizer, source.trust_remote_code, _KEY)
        self._chat = ChatEncoder(self.tokenizer, None, {})
        self._chat.vision = source.vision or self._chat.vision
        self._encoder = ReplyEncoder(self._chat)
        self._max_tokens = getattr(source.config(), "max_position_embeddings", None) or math.inf

    def score(self, batch: Batch) -> Batch:
        """Return the head's output at the conversation's last token, whatever that token is."""
        rows = []
        for row, (turns, seen) in enumerate(zip(batch["turns"], images_of(batch), strict=True)):
            turns = list(turns) or [{"role": "assistant", "content": batch["response"][row]}]
            reply = self._encoder.scored(batch["prompt"][row], turns, _KEY, {})
            known = {span.image.mark: span.image for span in seen}
            spans = self._chat.spans(reply.tokens, [*batch["prompt"][row], *turns], known, _KEY)
            rows.append(Episode.of(reply.tokens, reply.loss_mask, model_inputs=as_inputs(spans)))
        if (longest := max((row.length - 1 for row in rows), default=0)) > self._max_tokens:
            raise RunError(
                f"A conversation has {longest} of the reward model's tokens, and its context holds "
                f"{self._max_tokens}. Lower rollout.max_new_tokens or data.max_prompt_tokens."
            )
        return batch.only().with_rows(score=self._forward(Batch.of(rows)).main)


class RewardModelGroup(Role[RewardModelWorker]):
    def __init__(
        self,
        pool: ResourcePool,
        worker: type[RewardModelWorker],
        context: Context,
        source: ModelSource,
        weight: float,
    ) -> None:
        super().__init__(pool, worker, context, source)
        self._weight = weight

    def annotate(self, batch: Batch) -> Pending[Batch]:
        def weigh(scored: Batch) -> Batch:
            score = scored["score"].double()
            if not score.isfinite().all():
                raise RunError("The reward model gave NaN or infinity. Try model.dtype=float32.")
            fields = {"extra_reward": self._weight * score, "metrics/reward/reward_model": score}
            return scored.only().with_rows(**fields)

        texts = batch.only("prompt", "response", "turns", "model_inputs")
        return self.scatter(RewardModelWorker.score, texts).then(weigh)
