"""Users' own edge losses and node penalties. They run in torch, beside the built-in terms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..errors import InputError, unknown
from ..graph import GATES, Graph
from .backend import needs_correct


@dataclass(frozen=True)
class NodeView:
    """What an own loss sees of a node. All of a source is detached, so it has `parameters` but no `module`."""

    logits: Tensor
    features: Tensor | None
    module: nn.Module | None
    _owner: nn.Module | None

    @property
    def parameters(self) -> dict[str, Tensor]:
        if self._owner is None:
            raise InputError("this loss reads parameters; pass `modules=` to GraphLoss")
        return {name: p if self.module is not None else p.detach() for name, p in self._owner.named_parameters()}

    def detached(self) -> "NodeView":
        features = None if self.features is None else self.features.detach()
        return replace(self, logits=self.logits.detach(), features=features, module=None)


EdgeLoss = Callable[[NodeView, NodeView, Tensor], Tensor]
Penalty = Callable[[NodeView, Tensor], Tensor]
EDGE_LOSSES: dict[str, EdgeLoss] = {}
PENALTIES: dict[str, Penalty] = {}


def register_edge_loss(name: str, loss: EdgeLoss) -> None:
    """Let edges say `loss: name`. `loss(source, destination, labels)` gives [B] or one number."""
    EDGE_LOSSES[name] = loss


def register_penalty(name: str, penalty: Penalty) -> None:
    """Let nodes say `penalty: name`. `penalty(node, labels)` gives [B] or one number."""
    PENALTIES[name] = penalty


class OwnLosses:
    def __init__(self, graph: Graph) -> None:
        self.edges = [
            (
                row,
                edge,
                graph.names.index(edge.source),
                graph.names.index(edge.destination),
                EDGE_LOSSES.get(edge.loss),
            )
            for row, edge in enumerate(graph.edges)
            if edge.live and edge.loss
        ]
        for row, edge, _, _, loss in self.edges:
            if loss is None:
                raise InputError(f"edge {row + 1} ({edge}): " + unknown("registered loss", edge.loss, EDGE_LOSSES))
        self.penalties = []
        for index, (name, node) in enumerate(graph.nodes.items()):
            if node.penalty:
                if node.penalty not in PENALTIES:
                    raise InputError(f'node "{name}": ' + unknown("registered penalty", node.penalty, PENALTIES))
                self.penalties.append((index, node.penalty, PENALTIES[node.penalty]))

    def added(
        self, per_node: Tensor, readings: Tensor, views: Sequence[NodeView], labels: Tensor, progress: Tensor
    ) -> tuple[Tensor, Tensor]:
        losses, readings = list(per_node), readings.clone()
        for row, edge, source, destination, loss in self.edges:
            assert loss is not None
            gate = GATES[edge.gate]
            values = _per_sample(loss(views[source].detached(), views[destination], labels), labels, edge.loss)
            if needs_correct(edge):
                values = values * (views[source].logits.argmax(-1) == labels)
            opening = gate.schedule(progress) if gate.schedule else gate.base + gate.slope * progress
            value = edge.weight * opening * values.mean()
            losses[destination] = losses[destination] + value
            readings[row] = value.detach()
        for node, name, penalty in self.penalties:
            losses[node] = losses[node] + _per_sample(penalty(views[node], labels), labels, name).mean()
        return torch.stack(losses), readings


def _per_sample(values: Tensor, labels: Tensor, name: str | None) -> Tensor:
    if not isinstance(values, Tensor) or values.shape not in ((), labels.shape):
        raise InputError(f'the loss "{name}" must return a tensor of one number, or of one for each sample')
    return values.float()
