"""Runs a graph's nodes side by side: a plan for each graph, a slot for each node, and a lane for each run."""

from .devices import executor_for
from .engine import Engine
from .executor import Event, Executor
from .lane import Lane
from .plan import ProbedModel, StepPlan, compile_plan
from .pool import SlotPool
from .slot import Batches, Slot

__all__ = [
    "Batches",
    "Engine",
    "Event",
    "Executor",
    "Lane",
    "ProbedModel",
    "Slot",
    "SlotPool",
    "StepPlan",
    "compile_plan",
    "executor_for",
]
