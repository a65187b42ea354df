"""What the two back ends take and give."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..graph import ENSEMBLE, Graph

IGNORED_LABEL = -100


class LossInputs(NamedTuple):
    logits: Tensor  # [N, B, C]
    aux: Tensor | None  # [N, B, C]; only the rows in aux_nodes are read
    maps: Tensor | None  # [N, B, H, W]; only the rows that attention edges touch are read
    labels: Tensor  # [B]
    progress: Tensor  # float32, 0-d
    aux_nodes: tuple[int, ...] = ()
    labels_in_range: bool = False  # known to hold no ignored or bad label


class LossAndGradients(NamedTuple):
    """Losses, and the gradients of their total. All are float32 and outside autograd."""

    per_node: Tensor
    metrics: Tensor  # each edge's loss in file order, then each node's and the ensemble's accuracy
    logits: Tensor  # without the part that comes from the ensemble's label edge
    aux: Tensor | None
    maps: Tensor | None
    shared: Tensor | None  # that part
    shares: Tensor | None  # [N]: how the nodes share that edge's loss


class Backend(Protocol):
    def compute(self, inputs: LossInputs) -> LossAndGradients:
        """`inputs` must be detached."""

    def bind(self, inputs: LossInputs) -> Callable[[], LossAndGradients]:
        """`compute` for buffers that each step fills. It may reuse its outputs, and leave `per_node` empty."""


class WithGradients(torch.autograd.Function):
    """Ties a back end's gradients to its losses. Sources are detached, so node n's loss moves only row n."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, aux: Any, maps: Any, per_node: Tensor, *gradients: Any) -> Tensor:
        ctx.save_for_backward(*gradients)
        return per_node.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, aux, maps, shared, shares = ctx.saved_tensors
        scale = upstream.view(-1, 1, 1)
        logits = logits * scale if shared is None else logits * scale + shared * (shares * upstream).sum()
        scaled = logits, None if aux is None else aux * scale, None if maps is None else maps * scale[..., None]
        return (*scaled, None, None, None, None, None, None)


def uses_ensemble(graph: Graph) -> bool:
    return any(ENSEMBLE in (edge.source, edge.destination) for edge in graph.live_edges)


def ensemble_shares(graph: Graph) -> dict[int, float]:
    """The part of the ensemble's label loss that falls to each node."""
    if not any(edge.destination == ENSEMBLE for edge in graph.live_edges):
        return {}
    learners = [graph.names.index(name) for name in graph.trained if name in graph.members]
    return dict.fromkeys(learners, 1 / len(learners))
