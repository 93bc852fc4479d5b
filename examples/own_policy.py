"""A subclass of the built-in policy worker, which also logs the norm of the model's weights.

hybridrl train RECIPE.yaml roles.policy.worker=examples/own_policy.py:MeasuringPolicy
"""

from typing import Any

import hybridrl


class MeasuringPolicy(hybridrl.PolicyWorker):
    def update(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        stats = super().update(*args, **kwargs)
        # Every rank gathers each tensor in turn, whatever the back end and the layout.
        squares = sum(float(weight.square().sum()) for _, weight in self.weights())
        return {**stats, "weight_norm": squares**0.5}
