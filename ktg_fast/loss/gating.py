"""The gate formula, for torch. kernels/table.py has it for Triton."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..graph import GATES, LABEL, Edge, Gate


def needs_correct(edge: Edge) -> bool:
    return GATES[edge.gate].needs_correct and edge.source != LABEL


def weighted_gates(edges: Sequence[Edge]) -> tuple[tuple[float, Gate], ...]:
    return tuple((edge.weight, GATES[edge.gate]) for edge in edges)


class Gating:
    """weight · gate for each of some edges, before `correct` has its say."""

    def __init__(self, gates: Sequence[tuple[float, Gate]], device: torch.device | str) -> None:
        options: dict[str, Any] = {"dtype": torch.float32, "device": device}
        self.base = torch.tensor([weight * gate.base for weight, gate in gates], **options)
        self.slope = torch.tensor([weight * gate.slope for weight, gate in gates], **options)
        self.schedules = [(row, weight, gate.schedule) for row, (weight, gate) in enumerate(gates) if gate.schedule]

    def __call__(self, progress: Tensor) -> Tensor:
        values = torch.addcmul(self.base, self.slope, progress)
        for row, weight, schedule in self.schedules:
            values[row] += values.new_ones(()) * weight * schedule(progress)
        return values
