"""A subclass of the built-in policy worker, which also logs the norm of the trained weights.

hybridrl train RECIPE.yaml roles.policy.worker=examples/own_policy.py:MeasuringPolicy
"""

from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor

import hybridrl


class MeasuringPolicy(hybridrl.PolicyWorker):
    def update(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        stats = super().update(*args, **kwargs)
        own = {}
        for name, weight in self.state()["model"].items():
            square = weight.square().sum()
            own[name] = float(square.full_tensor() if isinstance(square, DTensor) else square)
        self.rest()  # `state` brought back whatever was offloaded.
        # By name, since a rank of a pipeline has only its own stage's weights.
        ranks: list[Any] = [None] * self.world_size
        dist.all_gather_object(ranks, own)
        squares = {name: square for each in ranks for name, square in each.items()}
        return {**stats, "weight_norm": sum(squares.values()) ** 0.5}
