"""The tuned baseline's loss: vectorised, through autograd."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..graph import ENSEMBLE, GATES, LABEL, Edge, Graph
from ..loss.gating import Gating, weighted_gates


class TunedLoss:
    """Gathers each kind of edge into one [edges, B, C] operation, in float32."""

    def __init__(self, graph: Graph, device: torch.device, smoothing: float = 0.0) -> None:
        self.smoothing, self.options, self.combine = smoothing, graph.attention, graph.ensemble.combine
        index = {name: i for i, name in enumerate([*graph.names, ENSEMBLE])} | {LABEL: 0}
        live = graph.live_edges

        def gathered(edges: Sequence[Edge]) -> dict[str, Any] | None:
            gates = [GATES[edge.gate] for edge in edges]
            columns = {
                "source": [index[edge.source] for edge in edges],
                "destination": [index[edge.destination] for edge in edges],
                "ignores_correct": [[not gate.needs_correct] for gate in gates],
                "closer": [[edge.attention == "closer"] for edge in edges],
                "attention_weight": [[edge.attention_weight] for edge in edges],
            }
            tensors = {key: torch.tensor(values, device=device) for key, values in columns.items()}
            return tensors | {"gating": Gating(weighted_gates(edges), device)} if edges else None

        self.labelled = gathered([edge for edge in live if edge.source == LABEL])
        kinds = {(edge.temperature, edge.prob) for edge in live if edge.source != LABEL and edge.prob != "none"}
        self.probs = [
            (*kind, gathered([e for e in live if e.source != LABEL and (e.temperature, e.prob) == kind]))
            for kind in sorted(kinds)
        ]
        self.attending = gathered([edge for edge in live if edge.attention != "none"])
        used = any(ENSEMBLE in (edge.source, edge.destination) for edge in live)
        self.members = torch.tensor([index[name] for name in graph.members], device=device) if used else None
        self.judges = any(GATES[edge.gate].needs_correct for edge in live)

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        maps: Tensor | None,
        progress: Tensor,
        aux: Sequence[Tensor | None] = (),
    ) -> Tensor:
        logits = logits.float()
        if self.members is not None:
            members = logits[self.members]
            mean = members.mean(0) if self.combine == "logits" else members.log_softmax(-1).logsumexp(0)
            logits = torch.cat([logits, mean[None]])
        right = logits.detach().max(-1).indices == labels if self.judges else None

        def gated(edges: dict[str, Any], values: Tensor, judged: bool = True) -> Tensor:
            gate = edges["gating"](progress)[:, None]
            if judged and right is not None:
                gate = gate * (right[edges["source"]] | edges["ignores_correct"])
            return (gate * values).sum()

        def entropy(z: Tensor) -> Tensor:
            flat = F.cross_entropy(
                z.flatten(0, 1), labels.repeat(len(z)), reduction="none", label_smoothing=self.smoothing
            )
            return flat.view(len(z), -1)

        total = logits.new_zeros(())
        if self.labelled:
            values = entropy(logits)
            if any(head is not None for head in aux):
                extra = [
                    torch.zeros_like(values[0]) if head is None else entropy(head.float()[None])[0] for head in aux
                ]
                values = values + F.pad(torch.stack(extra), (0, 0, 0, len(values) - len(extra)))
            total = total + gated(self.labelled, values[self.labelled["destination"]], judged=False)
        for temperature, prob, edges in self.probs:
            assert edges is not None
            log_p = (logits / temperature).log_softmax(-1)
            if prob == "closer":
                fixed = log_p.detach()
                p = fixed.exp()
                cross = (p.index_select(0, edges["source"]) * log_p.index_select(0, edges["destination"])).sum(-1)
                values = (p * fixed).sum(-1)[edges["source"]] - cross
            else:
                unit = F.normalize(log_p.exp(), dim=-1)
                values = (
                    unit.detach().index_select(0, edges["source"]) * unit.index_select(0, edges["destination"])
                ).sum(-1)
            total = total + temperature**2 * gated(edges, values)
        if self.attending and maps is not None:
            total = total + gated(
                self.attending, self.attending["attention_weight"] * self._attention(self.attending, maps.float())
            )
        return total / len(labels)

    def _attention(self, edges: dict[str, Any], maps: Tensor) -> Tensor:
        height, width = maps.shape[2:]
        flat = maps.flatten(2)
        source, destination = flat.detach(), flat.index_select(0, edges["destination"])
        peak, terms = source.max(-1, keepdim=True).indices, []
        for size in self.options.windows or [0]:
            u, v = source, destination
            if size:
                span = torch.arange(size, device=maps.device)
                corner = (peak // width - size // 2).clamp(0, height - size) * width + (peak % width - size // 2).clamp(
                    0, width - size
                )
                places = corner + (span[:, None] * width + span).flatten()
                u, v = source.gather(2, places), destination.gather(2, places.index_select(0, edges["source"]))
            u, v = F.normalize(u, dim=-1).index_select(0, edges["source"]), F.normalize(v, dim=-1)
            if self.options.metric == "l2":
                distance = (u - v).norm(dim=-1)
                terms.append(torch.where(edges["closer"], distance, -distance))
            else:
                terms.append(torch.where(edges["closer"], (u - v).square().mean(-1), (u * v).sum(-1)))
        return torch.stack(terms).mean(0)
