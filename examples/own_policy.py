"""A subclass of the built-in policy worker, which also logs the norm of the trained weights.

hybridrl train RECIPE.yaml roles.policy.worker=examples/own_policy.py:MeasuringPolicy
"""

from typing import Any

import torch
import torch.distributed as dist

import hybridrl


class MeasuringPolicy(hybridrl.PolicyWorker):
    def update(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        stats = super().update(*args, **kwargs)
        shards = [weight.to_local() for weight in self.state()["model"].values()]
        squares = torch.stack([shard.square().sum() for shard in shards]).sum()
        self.rest()  # `state` brought back whatever was offloaded.
        dist.all_reduce(squares)
        return {**stats, "weight_norm": float(squares.sqrt())}
