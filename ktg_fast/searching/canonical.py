"""A key that two graphs share exactly when they differ only in their nodes' names and order."""

import functools
from collections import Counter
from pathlib import Path

from ..files import digest, file_digest
from ..graph import ENSEMBLE, LABEL, Edge, Graph, Node

Links = list[list[str]]  # [source][destination]: what joins them, or ""


def _described(usual: tuple, *rare: object) -> str:
    return repr((*usual, *rare) if any(rare) else usual)  # stored studies hold these keys


def _describe_edge(edge: Edge) -> str:
    gate = "through" if edge.source == LABEL and edge.gate == "correct" else edge.gate
    usual = gate, edge.prob, edge.attention, edge.temperature, edge.weight, edge.attention_weight, edge.loss
    return _described(usual, edge.options and sorted(edge.options.items()), edge.layers, edge.source_layers)


@functools.lru_cache(256)
def _content(path: Path, changed_at: int) -> str:
    return file_digest(path)


def _describe_node(node: Node) -> str:
    weights = node.weights and _content(node.weights, node.weights.stat().st_ctime_ns)
    training = sorted((key, repr(getattr(node.training, key))) for key in node.training.model_fields_set)
    usual = node.model, weights, node.pretrained, node.batch_stats, node.layer, node.normalize, training, node.penalty
    return _described(usual, node.classes)


def graph_key(graph: Graph) -> str:
    names = [LABEL, ENSEMBLE, *graph.nodes]
    index = {name: i for i, name in enumerate(names)}
    links = [[""] * len(names) for _ in names]
    for edge in graph.live_edges:
        links[index[edge.source]][index[edge.destination]] += _describe_edge(edge)
    uses_ensemble = graph.target == ENSEMBLE or any(links[1]) or links[0][1]
    for member in graph.members if uses_ensemble else ():
        links[index[member]][1] = graph.ensemble.combine
    kinds = [LABEL, ENSEMBLE, *map(_describe_node, graph.nodes.values())]
    kinds[index[graph.target]] += " target"
    attention = repr(graph.attention) if graph.attending else None
    return digest(_least_form(kinds, _ranks(kinds), links), attention, graph.bootstrap)


def _ranks(values: list) -> list[int]:
    order = {value: rank for rank, value in enumerate(sorted(set(values)))}
    return [order[value] for value in values]


def _refined(colours: list[int], links: Links) -> list[int]:
    """Split nodes of one colour by the colours and edges around them, until nothing more splits."""
    everyone = range(len(colours))
    while len(set(colours)) < len(colours):
        views = [(colours[a], *sorted((colours[b], links[a][b], links[b][a]) for b in everyone)) for a in everyone]
        if len(set(views)) == len(set(colours)):
            break
        colours = _ranks(views)
    return colours


def _twins(a: int, b: int, links: Links) -> bool:
    others = (c for c in range(len(links)) if c not in (a, b))
    return links[a][b] == links[b][a] and all((links[a][c], links[c][a]) == (links[b][c], links[c][b]) for c in others)


def _least_form(kinds: list[str], colours: list[int], links: Links) -> tuple:
    """Where refinement leaves a tie, try each node first and keep the least result. Twins need only one try."""
    colours = _refined(colours, links)
    tied = min((colour for colour, count in Counter(colours).items() if count > 1), default=None)
    if tied is None:
        order = sorted(range(len(colours)), key=colours.__getitem__)
        return [kinds[a] for a in order], [links[a][b] for a in order for b in order]
    tries: list[int] = []
    for node, colour in enumerate(colours):
        if colour == tied and not any(_twins(node, other, links) for other in tries):
            tries.append(node)
    return min(_least_form(kinds, _ranks([(c, n != first) for n, c in enumerate(colours)]), links) for first in tries)
