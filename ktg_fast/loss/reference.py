"""The loss edge by edge, in plain autograd. It shares no code with the back ends, which are checked against it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..graph import ENSEMBLE, GATES, LABEL, Edge, Graph


def _ensemble(graph: Graph, logits: Mapping[str, Tensor]) -> Tensor:
    members = torch.stack([logits[name] for name in graph.members])
    return members.mean(0) if graph.ensemble.combine == "logits" else members.softmax(-1).mean(0).log()


def _cropped(source: Tensor, destination: Tensor, size: int) -> tuple[Tensor, Tensor]:
    height, width = source.shape[1:]
    crops = []
    for sample, peak in enumerate(source.flatten(1).argmax(1)):
        top = min(max(int(peak) // width - size // 2, 0), height - size)
        left = min(max(int(peak) % width - size // 2, 0), width - size)
        crops.append([maps[sample, top : top + size, left : left + size] for maps in (source, destination)])
    return torch.stack([u for u, _ in crops]), torch.stack([v for _, v in crops])


def _attention(graph: Graph, edge: Edge, source: Tensor, destination: Tensor) -> Tensor:
    terms = []
    for size in graph.attention.windows or [0]:
        pair = _cropped(source, destination, size) if size else (source, destination)
        u, v = (F.normalize(maps.flatten(1), dim=1) for maps in pair)
        if graph.attention.metric == "l2":
            terms.append((u - v).norm(dim=1) * (1 if edge.attention == "closer" else -1))
        else:
            terms.append((u - v).square().mean(1) if edge.attention == "closer" else (u * v).sum(1))
    return torch.stack(terms).mean(0)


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
    trained = graph.trained
    named = {name: z if name in trained else z.detach() for name, z in zip(graph.names, logits, strict=True)}
    if any(ENSEMBLE in (edge.source, edge.destination) for edge in graph.live_edges):
        named[ENSEMBLE] = _ensemble(graph, named)
    heads = dict(zip(graph.names, [] if aux is None else aux, strict=False))
    seen: dict[str, Any] = dict(zip(graph.names, [] if maps is None else maps, strict=False))
    if attending := graph.attending:
        size = min(seen[name].shape[1] for name in attending), min(seen[name].shape[2] for name in attending)
        seen = {
            name: seen[name] if seen[name].shape[1:] == size else F.adaptive_avg_pool2d(seen[name], size)
            for name in attending
        }

    per_node, per_edge = {name: logits[0].new_zeros(()) for name in graph.names}, []
    for edge in graph.edges:
        if not edge.live:
            per_edge.append(0.0)
            continue
        own, gate, temperature = named[edge.destination], GATES[edge.gate], edge.temperature
        if edge.source == LABEL:
            outputs = [own, *([head] if (head := heads.get(edge.destination)) is not None else [])]
            loss: Any = sum(F.cross_entropy(z, labels, reduction="none", label_smoothing=smoothing) for z in outputs)
        else:
            source, loss = named[edge.source].detach(), 0
            if edge.prob == "closer":
                log_q, p = F.log_softmax(own / temperature, 1), F.softmax(source / temperature, 1)
                loss = F.kl_div(log_q, p, reduction="none").sum(1) * temperature**2
            elif edge.prob == "apart":
                loss = (
                    F.cosine_similarity(F.softmax(source / temperature, 1), F.softmax(own / temperature, 1))
                    * temperature**2
                )
            if edge.attention != "none":
                loss = loss + edge.attention_weight * _attention(
                    graph, edge, seen[edge.source].detach(), seen[edge.destination]
                )
            if gate.needs_correct:
                loss = loss * (source.argmax(1) == labels)
        opening = float(gate.schedule(torch.tensor(progress))) if gate.schedule else gate.base + gate.slope * progress
        loss = (loss * (opening * edge.weight)).mean()
        per_edge.append(loss.item())
        bearers = (
            [name for name in graph.members if name in trained] if edge.destination == ENSEMBLE else [edge.destination]
        )
        for name in bearers:
            per_node[name] = per_node[name] + (loss if len(bearers) == 1 else loss / len(bearers))
    return list(per_node.values()), per_edge
