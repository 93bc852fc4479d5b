"""Verifiers, and the pool of processes in which they and a user's reward functions run."""

from hybridrl.rewards.pool import RewardPool
from hybridrl.rewards.score import Score
from hybridrl.rewards.scorer import Scorer
from hybridrl.rewards.watch import ErrorWatch

__all__ = ["ErrorWatch", "RewardPool", "Score", "Scorer"]
