"""Checks, a layout, and a plan of memory and time, from the recipe and the models' configs."""

from hybridrl.driver.planning.hardware import Hardware, local_hardware
from hybridrl.driver.planning.plan import Plan
from hybridrl.driver.planning.planner import make_plan

__all__ = ["Hardware", "Plan", "local_hardware", "make_plan"]
