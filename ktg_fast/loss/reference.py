"""The loss edge by edge, from the terms' definitions. It is the eager baseline's, and the back ends' reference."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..graph import ENSEMBLE, LABEL, Graph
from .gating import Gating, needs_correct, weighted_gates
from .terms.attention import attention_term
from .terms.label import label_term
from .terms.prob import prob_term

_gating = functools.lru_cache(16)(Gating)


def _ensemble(graph: Graph, logits: Mapping[str, Tensor]) -> Tensor:
    members = torch.stack([logits[name] for name in graph.members])
    return members.mean(0) if graph.ensemble.combine == "logits" else members.softmax(-1).mean(0).log()


def _of_one_size(maps: Mapping[str, Any]) -> dict[str, Tensor]:
    size: Any = tuple(min(values.shape[axis] for values in maps.values()) for axis in (1, 2)) if maps else ()
    return {name: m if m.shape[1:] == size else F.adaptive_avg_pool2d(m, size) for name, m in maps.items()}


def reference_losses(
    graph: Graph,
    logits: Sequence[Tensor],
    labels: Tensor,
    maps: Sequence[Tensor | None] | None = None,
    progress: float = 1.0,
    aux: Sequence[Tensor | None] | None = None,
    smoothing: float = 0.0,
) -> tuple[list[Tensor], list[float]]:
    """Each node's loss, and each edge's as read on the host."""
    names, trained = graph.names, graph.trained
    named = {name: z if name in trained else z.detach() for name, z in zip(names, logits, strict=True)}
    if any(ENSEMBLE in (edge.source, edge.destination) for edge in graph.live_edges):
        named[ENSEMBLE] = _ensemble(graph, named)
    heads = {name: [head] for name, head in zip(names, () if aux is None else aux, strict=False) if head is not None}
    seen = {} if maps is None else _of_one_size({name: maps[names.index(name)] for name in graph.attending})
    gates = _gating(weighted_gates(graph.edges), "cpu")(torch.tensor(progress)).tolist()

    per_node, per_edge = {name: logits[0].new_zeros(()) for name in names}, []
    for edge, gate in zip(graph.edges, gates, strict=True):
        if not edge.live:
            per_edge.append(0.0)
            continue
        if edge.source == LABEL:
            loss = label_term([named[edge.destination], *heads.get(edge.destination, ())], labels, smoothing)
        else:
            source, loss = named[edge.source].detach(), 0
            if edge.prob != "none":
                loss = prob_term(source, named[edge.destination], edge.prob, edge.temperature)
            if edge.attention != "none":
                pair = seen[edge.source].detach(), seen[edge.destination]
                loss = loss + edge.attention_weight * attention_term(*pair, edge.attention, graph.attention)
            if needs_correct(edge):
                loss = loss * (source.argmax(1) == labels)
        loss = (loss * gate).mean()
        per_edge.append(loss.item())
        learners = [n for n in graph.members if n in trained] if edge.destination == ENSEMBLE else [edge.destination]
        for name in learners:
            per_node[name] = per_node[name] + (loss if len(learners) == 1 else loss / len(learners))
    return list(per_node.values()), per_edge
