"""Runs a graph's nodes side by side: a slot for each node, and a lane for each graph."""

from .devices import executor_for
from .executor import Event, Executor, Stream
from .front import Engine
from .lane import Lane
from .pool import SlotPool
from .slot import Batches, Slot, SlotSpec

__all__ = [
    "Batches",
    "Engine",
    "Event",
    "Executor",
    "Lane",
    "Slot",
    "SlotPool",
    "SlotSpec",
    "Stream",
    "executor_for",
]
