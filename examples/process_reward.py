"""A process reward model, as a role of your own. It scores each step of a response as it ends.

    roles:
      process:
        group: examples/process_reward.py:ProcessRewardGroup
        settings: {path: MODEL, weight: 0.1}

MODEL is a sequence classifier with one output and the policy's tokenizer.
"""

from typing import Any

import pydantic
import torch
import torch.distributed as dist
import transformers

import hybridrl


class ProcessSettings(pydantic.BaseModel, extra="forbid"):
    path: str
    weight: float = 0.1
    separator: str = "\n"
    """A token that contains it ends a step."""


class ProcessRewardWorker(hybridrl.ModelWorker):
    def __init__(self, context: hybridrl.Context, settings: ProcessSettings) -> None:
        super().__init__(context, settings.path, head="score")
        tokenizer = transformers.AutoTokenizer.from_pretrained(settings.path)
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        self.separators = torch.tensor(
            [i for i, text in enumerate(texts) if settings.separator in text]
        )
        self.weight = settings.weight
        self.seen = torch.zeros(2, dtype=torch.float64)  # The sum of all scores, and their count.

    def score(self, batch: hybridrl.Batch) -> hybridrl.Batch:
        ends = torch.isin(batch["tokens"], self.separators) & batch["loss_mask"]
        scores = self.score_tokens(batch, after=True).sigmoid() * ends
        here = torch.stack([scores.double().sum(), ends.sum()])
        dist.all_reduce(here)
        self.seen += here
        # Against the mean so far, so that writing more steps earns nothing by itself.
        centred = (scores - self.seen[0] / self.seen[1].clamp(min=1)) * ends
        rewarded = batch.only().with_tokens(token_rewards=self.weight * centred)
        return rewarded.with_rows(**{"metrics/process/steps": batch.per_row(ends)})

    def state(self) -> dict[str, Any]:
        return {"seen": self.seen}


class ProcessRewardGroup(hybridrl.Role[ProcessRewardWorker]):
    Settings = ProcessSettings

    def __init__(
        self, pool: hybridrl.ResourcePool, context: hybridrl.Context, settings: ProcessSettings
    ) -> None:
        super().__init__(pool, ProcessRewardWorker, context, settings)

    @classmethod
    def memory_bytes(cls, settings: ProcessSettings, devices: int) -> int:
        with torch.device("meta"):
            config = transformers.AutoConfig.from_pretrained(settings.path)
            return 4 * transformers.AutoModel.from_config(config).num_parameters() // devices

    def annotate(self, batch: hybridrl.Batch) -> hybridrl.Pending[hybridrl.Batch]:
        return self.scatter(ProcessRewardWorker.score, batch.only("tokens", "loss_mask"))
