"""The loss in plain torch: edge = weight · mean over the batch of (gate · per-sample loss)."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph import ENSEMBLE, LABEL, Edge, Gate, Graph
from . import closed_forms
from .backend import LossAndGradients, LossInputs, ensemble_shares, uses_ensemble
from .gating import Gating, needs_correct, weighted_gates

# A distance is a difference of inner products. Below this, float32 leaves it fewer than four digits.
_NEAR = 1e-2


class _Pairs(NamedTuple):
    """The edges that share a term, as [source, destination] tables."""

    rows: Tensor  # their places in the file, and one past the last where there is no edge
    ignores_correct: Tensor  # 0 where the gate needs the source to be right, else 1
    places: Tensor  # of the edges in the flattened table


class TorchBackend:
    def __init__(self, graph: Graph, smoothing: Sequence[float], device: torch.device) -> None:
        def tensor(values: Any, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        self.nodes, self.edges = len(graph.nodes), len(graph.edges)
        self.combine, self.metric = graph.ensemble.combine, graph.attention.metric
        names = [*graph.names, *([ENSEMBLE] if uses_ensemble(graph) else [])]
        live = {(e.source, e.destination): (row, e) for row, e in enumerate(graph.edges) if e.live and not e.loss}

        def table(
            edges: dict[tuple[str, str], tuple[int, Edge]],
            among: Sequence[str],
            value: Callable[[int, Edge], Any],
            absent: Any,
        ) -> list[list[Any]]:
            return [[value(*edges[s, d]) if (s, d) in edges else absent for d in among] for s in among]

        def pairs(edges: dict[tuple[str, str], tuple[int, Edge]], among: Sequence[str]) -> _Pairs:
            return _Pairs(
                tensor(table(edges, among, lambda row, _: row, self.edges), torch.int64),
                tensor(table(edges, among, lambda _, edge: not needs_correct(edge), 1)),
                tensor([among.index(s) * len(among) + among.index(d) for s, d in edges], torch.int64),
            )

        self.label_rows = tensor([[live.get((LABEL, name), [self.edges])[0]] for name in names], torch.int64)
        self.smoothing = tensor(smoothing[: len(names)])[:, None] if any(smoothing) else None
        by_term: dict[tuple[float, str], dict] = defaultdict(dict)
        for ends, (row, edge) in live.items():
            if edge.source != LABEL and edge.prob != "none":
                by_term[edge.temperature, edge.prob][ends] = row, edge
        self.probs = [(temperature, prob, pairs(edges, names)) for (temperature, prob), edges in by_term.items()]

        looking = {ends: item for ends, item in live.items() if item[1].attention != "none"}
        self.looking = pairs(looking, graph.names)
        self.closer = tensor(table(looking, graph.names, lambda _, edge: edge.attention == "closer", 0), torch.bool)
        self.attention_weight = tensor(table(looking, graph.names, lambda _, edge: edge.attention_weight, 0))
        self.windows = tensor(graph.attention.windows, torch.int64).view(-1, 1, 1) if graph.attention.windows else None
        self.unwatched = tensor([all(name != d for _, d in looking) for name in graph.names], torch.bool).view(
            -1, 1, 1, 1
        )

        self.gating = Gating([*weighted_gates(graph.edges), (0, Gate())], device)  # the last stands for no edge
        index = {name: i for i, name in enumerate([*graph.names, ENSEMBLE])}
        self.no_ensemble = tensor([] if ENSEMBLE in names else [0])  # its accuracy's place in the metrics
        self.destinations = tensor([index[edge.destination] * edge.live for edge in graph.edges], torch.int64)
        self.frozen = (
            tensor([name in graph.frozen for name in graph.names], torch.bool).view(-1, 1, 1) if graph.frozen else None
        )
        self.members = tensor([index[name] for name in graph.members], torch.int64) if ENSEMBLE in names else None
        shares = ensemble_shares(graph)
        self.shares = tensor([shares.get(i, 0) for i in range(self.nodes)]) if shares else None

    def compute(self, inputs: LossInputs) -> LossAndGradients:
        """In float32 first where looking at the result costs nothing, and in float64 if two nodes nearly agree."""
        device = inputs.logits.device.type
        exact_maps = inputs.maps is not None and self.metric == "l2"  # its gradient divides by each sample's distance
        if device == "mps" or (device == "cpu" and not exact_maps and not torch.compiler.is_compiling()):
            computed, distances = self._compute(inputs, torch.float32)
            least = _NEAR * len(inputs.labels)
            if device == "mps" or not any(d < least for sums, at in distances for d in sums.take(at).tolist()):
                return computed
        return self._compute(inputs, torch.float64)[0]

    def bind(self, inputs: LossInputs) -> Callable[[], LossAndGradients]:
        return partial(self.compute, inputs)

    def _compute(self, inputs: LossInputs, dtype: torch.dtype) -> tuple[LossAndGradients, list[tuple[Tensor, Tensor]]]:
        nodes, labels = self.nodes, inputs.labels.view(-1, 1, 1)
        logits = inputs.logits.transpose(0, 1).contiguous().to(dtype)  # [B, N, C]
        if self.members is not None:
            members = logits.index_select(1, self.members)
            logits = torch.cat([logits, closed_forms.ensemble_logits(members, self.combine, 1)[:, None]], 1)
        hits = (logits.max(2, keepdim=True).indices == labels).to(dtype)
        gates = self.gating(inputs.progress).to(dtype) / labels.shape[0]
        per_edge, distances = torch.zeros_like(gates), []

        def gated(pairs: _Pairs) -> Tensor:
            judges = hits if pairs is not self.looking else hits[:, :nodes]
            return judges.maximum(pairs.ignores_correct) * gates.take(pairs.rows)

        def count(rows: Tensor, weighted: Tensor, scale: float = 1) -> None:
            per_edge.index_add_(0, rows.view(-1), weighted.sum(0).view(-1), alpha=scale)

        softened = {1.0: _softmax(logits)}
        label_weights = gates.take(self.label_rows)
        smoothing = None if self.smoothing is None else self.smoothing.to(dtype)
        if not inputs.labels_in_range:
            labels, factor = closed_forms.usable_labels(labels, logits.shape[2])
            label_weights = label_weights * factor
        loss, gradient = closed_forms.cross_entropy(*softened[1.0], labels, label_weights, smoothing)
        count(self.label_rows, loss)
        for temperature, prob, pairs in self.probs:
            if temperature not in softened:
                softened[temperature] = _softmax(logits / temperature)
            weights = gated(pairs)
            term = closed_forms.divergence if prob == "closer" else closed_forms.cosine
            loss = term(*softened[temperature], weights, gradient, temperature)
            count(pairs.rows, loss * weights, temperature**2)
            distances += [(loss.sum(0), pairs.places)] if prob == "closer" else []

        grad_aux = grad_maps = grad_shared = None
        if inputs.aux is not None:
            grad_aux = torch.zeros_like(inputs.aux, dtype=torch.float32)
            for node in inputs.aux_nodes:
                own = slice(node, node + 1)
                head = _softmax(inputs.aux[own].to(dtype).transpose(0, 1))
                loss, slope = closed_forms.cross_entropy(
                    *head, labels, label_weights[..., own, :], None if smoothing is None else smoothing[own]
                )
                count(self.label_rows[own], loss)
                grad_aux[own] = slope.transpose(0, 1)
        if inputs.maps is not None:
            weights, maps = gated(self.looking) * self.attention_weight, inputs.maps.to(dtype).transpose(0, 1)
            loss, slope, squared = closed_forms.attention(maps, weights, self.closer, self.windows, self.metric)
            count(self.looking.rows, loss * weights)
            grad_maps = slope.float().transpose(0, 1).masked_fill_(self.unwatched, 0)
            distances.append((squared.sum(0), self.looking.places))

        per_edge = per_edge[:-1]
        per_node = per_edge.new_zeros(logits.shape[1]).index_add_(0, self.destinations, per_edge)
        if self.shares is not None and self.members is not None:
            per_node[:nodes] += torch.where(self.shares > 0, self.shares * per_node[nodes], 0.0)
            slope = closed_forms.ensemble_gradient(members, logits[:, nodes:], gradient[:, nodes:], self.combine)
            spread = torch.zeros_like(gradient[:, :nodes]).index_copy_(1, self.members, slope).transpose(0, 1)
            grad_shared = spread.float().masked_fill_(self.shares.view(-1, 1, 1) == 0, 0)
        if self.members is not None:
            per_node, gradient = per_node[:nodes], gradient[:, :nodes]
        grad_logits = gradient.float().transpose(0, 1)
        if self.frozen is not None:
            grad_logits.masked_fill_(self.frozen, 0)
        metrics = torch.cat([per_edge, hits.mean((0, 2)), self.no_ensemble])
        return LossAndGradients(
            per_node.float(), metrics.float(), grad_logits, grad_aux, grad_maps, grad_shared, self.shares
        ), distances


def _softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    log_p = logits.log_softmax(2)
    return log_p, log_p.exp()
