"""What the two back ends take and give."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from ..graph import ENSEMBLE, GATES, LABEL, Edge, Graph

IGNORED_LABEL = -100


class LossInputs(NamedTuple):
    logits: Tensor  # [N, B, C]
    aux: Tensor | None  # [N, B, C]; only the rows in aux_nodes are read
    maps: Tensor | None  # [N, B, H, W]; only the rows that attention edges touch are read
    labels: Tensor  # [B]
    progress: Tensor  # float32, 0-d
    aux_nodes: tuple[int, ...] = ()


class Backend(Protocol):
    """Readings are detached: each edge's loss in file order, then each node's and the ensemble's accuracy."""

    def losses(self, inputs: LossInputs) -> tuple[Tensor, Tensor]:
        """Return the differentiable loss of each node, and the readings."""

    def gradients(self, inputs: LossInputs) -> tuple[Sequence[Tensor | None], Tensor]:
        """Return the total's gradients with respect to (logits, aux, maps), and the readings."""


def needs_correct(edge: Edge) -> bool:
    return GATES[edge.gate].needs_correct and edge.source != LABEL


def uses_ensemble(graph: Graph) -> bool:
    return any(ENSEMBLE in (edge.source, edge.destination) for edge in graph.live_edges)


def ensemble_shares(graph: Graph) -> dict[int, float]:
    """The part of the ensemble's label loss that each node bears."""
    if not any(edge.destination == ENSEMBLE for edge in graph.live_edges):
        return {}
    bearers = [graph.names.index(name) for name in graph.trained if name in graph.members]
    return dict.fromkeys(bearers, 1 / len(bearers))
