"""What an epoch's metrics mean. A row is one step: each edge's loss, then each node's and the ensemble's accuracy."""

import torch
from torch import Tensor

from ..errors import DivergedError
from ..graph import ENSEMBLE, GATES, Graph
from ..loss.gating import Gating, needs_correct


def diverged(name: str, epoch: int, what: str) -> DivergedError:
    return DivergedError(
        f'node "{name}" diverged in epoch {epoch}: its {what} not finite; lower --lr or its edges\' weights'
    )


def check_finite(graph: Graph, metrics: Tensor, epoch: int) -> None:
    """NaN soon spreads along the edges, so blame the node that touches most of the edges that had it first."""
    broken = ~metrics[:, : len(graph.edges)].isfinite()
    if not broken.any():
        return
    first = broken[broken.any(1)][0].tolist()
    bad = [edge for edge, is_bad in zip(graph.edges, first, strict=True) if is_bad]
    suspects = [name for name in graph.names if any(name in (edge.source, edge.destination) for edge in bad)]

    def guilt(name: str) -> tuple[int, bool]:
        return sum(name in (e.source, e.destination) for e in bad), any(name == e.destination for e in bad)

    raise diverged(max(suspects, key=guilt, default=ENSEMBLE), epoch, "loss is")


def train_accuracy(graph: Graph, metrics: Tensor) -> dict[str, float]:
    return dict(zip(graph.names, metrics[:, len(graph.edges) : -1].mean(0).tolist(), strict=True))


def mean_gates(graph: Graph, metrics: Tensor, progress: Tensor) -> list[float]:
    hits = dict(zip((*graph.names, ENSEMBLE), metrics[:, len(graph.edges) :].T, strict=True))
    gating = Gating([(1, GATES[edge.gate]) for edge in graph.edges], "cpu")
    gates = torch.stack(list(map(gating, progress)), 1) if gating.schedules else gating(progress[:, None]).T
    return [
        float((values * hits[edge.source] if needs_correct(edge) else values).mean())
        for edge, values in zip(graph.edges, gates, strict=True)
    ]
