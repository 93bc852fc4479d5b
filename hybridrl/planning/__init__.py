"""Checks and a memory plan, from the recipe and the models' configs alone."""

from hybridrl.planning.hardware import Hardware, local_hardware
from hybridrl.planning.plan import Choices, Plan
from hybridrl.planning.planner import make_plan

__all__ = ["Choices", "Hardware", "Plan", "local_hardware", "make_plan"]
