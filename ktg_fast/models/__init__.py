"""Classifiers: the built-in ones, other libraries' and the user's, behind one interface."""

from .blueprint import Blueprint, Factory
from .network import Network, NodeOutputs
from .outputs import Outputs
from .probe import Traits, probe
from .registry import blueprint_for, build_model, register_model

__all__ = [
    "Blueprint",
    "Factory",
    "Network",
    "NodeOutputs",
    "Outputs",
    "Traits",
    "blueprint_for",
    "build_model",
    "probe",
    "register_model",
]
