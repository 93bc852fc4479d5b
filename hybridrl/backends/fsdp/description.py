"""The FSDP2 trainer, as the plan sees it."""

from typing import Any

from hybridrl.backends.trainer import Trainer
from hybridrl.backends.training.description import TrainerDescription


class FsdpDescription(TrainerDescription):
    name = "fsdp"

    def start(self, *arguments: Any, **options: Any) -> Trainer:
        from hybridrl.backends.fsdp.trainer import FsdpTrainer

        return FsdpTrainer(*arguments, **options)
