"""The loss through the fused kernel: a graph becomes a table on the device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..graph import ENSEMBLE, GATES, LABEL, Graph
from ..kernels import table as t
from ..kernels.graph_loss import bound_graph_loss, graph_loss
from .backend import LossAndGradients, LossInputs, ensemble_shares, uses_ensemble
from .gating import Gating, needs_correct, weighted_gates

_DIRECTIONS = {"none": 0, "closer": t.CLOSER.value, "apart": t.APART.value}
_NODE_COLUMNS = t.SHARED_LOSS.value + 1  # beyond the sources, the metrics that make up a node's loss


class TritonBackend:
    def __init__(self, graph: Graph, smoothing: Sequence[float], device: torch.device) -> None:
        nodes, index = len(graph.nodes), {name: i for i, name in enumerate(graph.names)}
        width, fields = nodes + t.EXTRA_METRICS.value, t.FIELDS.value
        table = [0.0] * ((nodes + 1) ** 2 * fields)

        def put(destination: int, source: int, values: dict[Any, float]) -> None:
            for field, value in values.items():
                table[(destination * (nodes + 1) + source) * fields + field] = value

        places, scheduled = [], {}
        for edge in graph.edges:
            destination = index.get(edge.destination, nodes)
            source = {LABEL: nodes, ENSEMBLE: destination, **index}[edge.source]
            places.append(nodes + t.ENSEMBLE_LOSS.value if destination == nodes else destination * width + source)
            if not edge.live or edge.loss:
                continue
            gate = GATES[edge.gate]
            cell = {
                t.BASE.value: edge.weight * gate.base,
                t.SLOPE.value: edge.weight * gate.slope,
                t.NEEDS_CORRECT.value: needs_correct(edge),
                t.TEMPERATURE.value: edge.temperature,
                t.PROB.value: _DIRECTIONS[edge.prob],
                t.ATTENTION.value: _DIRECTIONS[edge.attention],
                t.ATTENTION_WEIGHT.value: edge.attention_weight,
                t.SMOOTHING.value: smoothing[destination],
            }
            put(destination, source, cell)
            if gate.schedule:
                scheduled[(destination * (nodes + 1) + source) * fields + t.BASE.value] = edge
        shares = ensemble_shares(graph)
        for name in graph.members if uses_ensemble(graph) else ():
            put(nodes, index[name], {t.MEMBER.value: 1, t.SHARE.value: shares.get(index[name], 0)})
        places += [node * width + nodes + t.OWN_HIT.value for node in range(nodes)] + [nodes + t.ENSEMBLE_HIT.value]

        self.table = torch.tensor(table, dtype=torch.float32, device=device)
        # A custom gate's value goes into the table anew at each step.
        self.scheduled = torch.tensor(list(scheduled), device=device) if scheduled else None
        self.gating = Gating(weighted_gates(list(scheduled.values())), device) if scheduled else None
        self.places = torch.tensor(places, device=device)
        self.windows = torch.tensor(graph.attention.windows or [0], dtype=torch.int32, device=device)
        self.shares = torch.tensor([shares.get(i, 0) for i in range(nodes)], dtype=torch.float32, device=device)
        self.flags = graph.ensemble.combine == "probabilities", graph.attention.metric == "l2", bool(shares)
        # A custom loss may join the same two nodes as a built-in one, whose metric is not its own.
        absent = [bool(edge.loss) for edge in graph.edges] + [False] * (nodes + 1)
        self.absent = torch.tensor(absent, device=device) if any(absent) else None

    def compute(self, inputs: LossInputs) -> LossAndGradients:
        per_sample, *gradients = graph_loss(*self._arguments(inputs, self._scheduled(inputs.progress)))
        sums = per_sample.sum(-1)
        per_node = sums[:, : len(sums) + _NODE_COLUMNS].sum(1)
        return LossAndGradients(per_node, self._metrics(sums), *_present(gradients), self.shares)

    def bind(self, inputs: LossInputs) -> Callable[[], LossAndGradients]:
        table = self.table.clone()
        launch, (per_sample, *gradients) = bound_graph_loss(*self._arguments(inputs, table))
        (logits, aux, maps, shared), per_node = _present(gradients), table.new_empty(0)

        def computed() -> LossAndGradients:
            if self.gating:
                table.copy_(self._scheduled(inputs.progress))
            if maps is not None:
                maps.zero_()
            launch()
            return LossAndGradients(per_node, self._metrics(per_sample.sum(-1)), logits, aux, maps, shared, self.shares)

        return computed

    def _scheduled(self, progress: Tensor) -> Tensor:
        if self.scheduled is None or self.gating is None:
            return self.table
        return self.table.index_copy(0, self.scheduled, self.gating(progress))

    def _arguments(self, inputs: LossInputs, table: Tensor) -> tuple[Any, ...]:
        aux_nodes = sum(1 << node for node in inputs.aux_nodes)
        return *inputs[:4], table, self.windows, inputs.progress, aux_nodes, *self.flags

    def _metrics(self, sums: Tensor) -> Tensor:
        metrics = sums.take(self.places)
        return metrics if self.absent is None else metrics.masked_fill(self.absent, 0)


def _present(gradients: Sequence[Tensor]) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    aux, maps, shared = (gradient if gradient.numel() else None for gradient in gradients[1:])
    return gradients[0], aux, maps, shared
