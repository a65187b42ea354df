"""The graph and the files that describe it. Nothing here imports torch."""

from .gates import GATES, Gate, register_gate
from .optimization import Optimization
from .presets import PRESETS, preset
from .schema import ENSEMBLE, LABEL, Edge, Graph, Node

__all__ = [
    "ENSEMBLE",
    "GATES",
    "LABEL",
    "PRESETS",
    "Edge",
    "Gate",
    "Graph",
    "Node",
    "Optimization",
    "preset",
    "register_gate",
]
