"""The loss in plain torch: edge = weight · mean over the batch of (gate · per-sample loss)."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph import ENSEMBLE, GATES, LABEL, Edge, Graph
from . import terms
from .backend import LossInputs, ensemble_shares, needs_correct, uses_ensemble


class _Group(NamedTuple):
    """Edges that share one vectorised term."""

    rows: Tensor  # their places in the file
    source: Tensor
    destination: Tensor


class TorchBackend:
    def __init__(self, graph: Graph, smoothing: Sequence[float], device: torch.device) -> None:
        self.graph, self.device = graph, device
        self.dtype = torch.float32 if device.type == "mps" else torch.float64
        self.index = {name: i for i, name in enumerate([*graph.names, ENSEMBLE])} | {LABEL: 0}
        live = {row: edge for row, edge in enumerate(graph.edges) if edge.live and not edge.loss}

        self.trained = self._column([name in graph.trained for name in graph.names], torch.bool)[..., None]
        self.any_frozen = bool(graph.frozen)
        self.members = self._indices(self.index[name] for name in graph.members) if uses_ensemble(graph) else None
        self.smoothing = self._column(smoothing) if any(smoothing) else None

        self.from_label = self._group(
            {r: e for r, e in live.items() if e.source == LABEL and e.destination != ENSEMBLE}
        )
        self.to_ensemble = self._group({r: e for r, e in live.items() if e.destination == ENSEMBLE})
        by_term: dict[tuple[float, str], dict[int, Edge]] = defaultdict(dict)
        for row, edge in live.items():
            if edge.source != LABEL and edge.prob != "none":
                by_term[edge.temperature, edge.prob][row] = edge
        self.probs = [(temperature, prob, self._group(edges)) for (temperature, prob), edges in by_term.items()]
        attending = {row: edge for row, edge in live.items() if edge.attention != "none"}
        self.attending = self._group(attending)
        self.closer = self._column([edge.attention == "closer" for edge in attending.values()], torch.bool)
        self.attention_weight = self._column([edge.attention_weight for edge in attending.values()])
        looked_at = {edge.destination for edge in attending.values()}
        self.map_trained = self._column([name in looked_at for name in graph.names], torch.bool)[..., None, None]

        gates = [(edge.weight, GATES[edge.gate]) for edge in graph.edges]
        self.base = self._column([weight * gate.base for weight, gate in gates])[:, 0]
        self.slope = self._column([weight * gate.slope for weight, gate in gates])[:, 0]
        self.schedules = [
            (self._indices([row]), edge.weight, schedule)
            for row, edge in live.items()
            if (schedule := GATES[edge.gate].schedule)
        ]
        # Row N + 1 of the hits is all ones, for the gates that let every sample pass.
        open_row = len(graph.nodes) + 1
        self.judge = self._indices(self.index[e.source] if needs_correct(e) else open_row for e in graph.edges)
        self.bearer = self._indices(self.index[edge.destination] for edge in graph.edges)
        shares = ensemble_shares(graph)
        self.shares = self._column([shares.get(i, 0) for i in range(len(graph.nodes))])[:, 0] if shares else None

    def _indices(self, values: Iterable[int]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int64, device=self.device)

    def _column(self, values: Sequence[Any], dtype: torch.dtype | None = None) -> Tensor:
        return torch.tensor(values, dtype=dtype or self.dtype, device=self.device)[:, None]

    def _group(self, edges: dict[int, Edge]) -> _Group:
        sources = self._indices(self.index[edge.source] for edge in edges.values())
        return _Group(self._indices(edges), sources, self._indices(self.index[e.destination] for e in edges.values()))

    def losses(self, inputs: LossInputs) -> tuple[Tensor, Tensor]:
        nodes, batch, _ = inputs.logits.shape
        logits = inputs.logits.to(self.dtype)
        if self.any_frozen:
            logits = torch.where(self.trained, logits, logits.detach())
        per_sample = logits.new_zeros(len(self.graph.edges), batch)

        if self.members is not None:
            ensemble = terms.ensemble_logits(logits.index_select(0, self.members), self.graph.ensemble.combine)[None]
            logits = torch.cat([logits, ensemble.detach()])
            if self.shares is not None:
                smoothing = None if self.smoothing is None else self.smoothing[nodes:]
                entropy = terms.cross_entropy(ensemble.log_softmax(-1), inputs.labels, smoothing)
                per_sample = per_sample.index_add(0, self.to_ensemble.rows, entropy)

        log_p = {1.0: logits.log_softmax(-1)}
        per_sample = per_sample.index_add(0, self.from_label.rows, self._label_terms(log_p[1.0], inputs))
        for temperature, prob, group in self.probs:
            if temperature not in log_p:
                log_p[temperature] = (logits / temperature).log_softmax(-1)
            term = terms.divergence if prob == "closer" else terms.cosine
            values = term(log_p[temperature], group.source, group.destination)
            per_sample = per_sample.index_add(0, group.rows, values, alpha=temperature**2)
        if inputs.maps is not None:
            per_sample = per_sample.index_add(0, self.attending.rows, self._attention_terms(inputs.maps))

        hits = logits.new_zeros(nodes + 2, batch)
        hits[: len(logits)] = logits.detach().max(-1).indices == inputs.labels
        hits[-1] = 1
        per_edge = self._openings(inputs.progress) * (per_sample * hits.index_select(0, self.judge)).mean(1)

        borne = per_edge.new_zeros(nodes + 1).index_add(0, self.bearer, per_edge)
        per_node = borne[:nodes]
        if self.shares is not None:
            per_node = per_node + torch.where(self.shares > 0, self.shares * borne[nodes], 0.0)
        return per_node.float(), torch.cat([per_edge.detach(), hits[:-1].mean(1)]).float()

    def _label_terms(self, log_p: Tensor, inputs: LossInputs) -> Tensor:
        smoothing = None if self.smoothing is None else self.smoothing[: len(log_p)]
        entropy = terms.cross_entropy(log_p, inputs.labels, smoothing)
        if inputs.aux is not None:
            rows = list(entropy)
            for node in inputs.aux_nodes:
                log_aux = inputs.aux[node : node + 1].to(self.dtype).log_softmax(-1)
                own = None if smoothing is None else smoothing[node : node + 1]
                rows[node] = rows[node] + terms.cross_entropy(log_aux, inputs.labels, own)[0]
            entropy = torch.stack(rows)
        return entropy.index_select(0, self.from_label.destination)

    def _attention_terms(self, maps: Tensor) -> Tensor:
        maps = maps.to(self.dtype)
        maps = torch.where(self.map_trained, maps, maps.detach())
        group, options = self.attending, self.graph.attention
        term = terms.attention_term(maps, group.source, group.destination, self.closer, options.windows, options.metric)
        return self.attention_weight * term

    def _openings(self, progress: Tensor) -> Tensor:
        """weight · gate, before `correct` has its say."""
        openings = torch.addcmul(self.base, self.slope, progress)
        for row, weight, schedule in self.schedules:
            openings = openings.index_add(0, row, openings.new_ones(1) * weight * schedule(progress))
        return openings

    def gradients(self, inputs: LossInputs) -> tuple[Sequence[Tensor | None], Tensor]:
        with torch.enable_grad():
            logits, aux, maps = (None if x is None else x.detach().requires_grad_() for x in inputs[:3])
            assert logits is not None
            per_node, readings = self.losses(inputs._replace(logits=logits, aux=aux, maps=maps))
            leaves = [leaf for leaf in (logits, aux, maps) if leaf is not None]
            found = iter(torch.autograd.grad(per_node.sum(), leaves, materialize_grads=True))
        return [None if leaf is None else next(found) for leaf in (logits, aux, maps)], readings
