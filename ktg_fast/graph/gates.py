"""Gates: how much of an edge's loss passes, for each sample and at each point of training."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationInfo

from ..errors import InputError, unknown


@dataclass(frozen=True)
class Gate:
    """A sample's value is base + slope · progress, or schedule(progress), where the source need not be right."""

    base: float = 0.0
    slope: float = 0.0
    needs_correct: bool = False
    schedule: Callable[[Any], Any] | None = None


_BUILT_IN = {
    "through": Gate(base=1),
    "cutoff": Gate(),
    "linear": Gate(slope=1),
    "correct": Gate(base=1, needs_correct=True),
    "falling": Gate(base=1, slope=-1),
}
GATES = dict(_BUILT_IN)


def _plain(name: str) -> str:
    return name.strip().lower().removesuffix("gate").rstrip("_- ")


def register_gate(name: str, schedule: Callable[[Any], Any], *, needs_correct: bool = False) -> None:
    """Add a gate whose value is `schedule(progress)`. Progress is a 0-d tensor between 0 and 1."""
    if _plain(name) in _BUILT_IN:
        raise InputError(f'"{name}" is a built-in gate; choose another name')
    GATES[_plain(name)] = Gate(needs_correct=needs_correct, schedule=schedule)


def gate_name(text: str, info: ValidationInfo) -> str:
    """The registered name for `through`, `Through` or `ThroughGate`."""
    if _plain(text) not in GATES and not (info.context or {}).get("to_show"):
        raise ValueError(unknown("gate", text, GATES))
    return _plain(text)
