"""A graph from whatever a caller names it by."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from ..files import PathLike
from .presets import PRESETS, preset
from .schema import Graph


class Located(NamedTuple):
    """A graph that has been read, and the file or folder that it came from."""

    graph: Graph
    origin: Path | None


GraphLike = Graph | Mapping[str, Any] | PathLike | Located


def is_preset(graph: GraphLike) -> bool:
    """A bare word is a preset's name, unless a file has that name, or a folder and no preset does."""
    if not isinstance(graph, str) or os.sep in graph or "." in graph:
        return False
    return not Path(graph).is_file() and (graph in PRESETS or not Path(graph).is_dir())


def _file_of(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in ("best.yaml", "graph.yaml"):
        if (path / name).exists():
            return path / name
    raise InputError(f"{path}: is neither a run nor a finished search; give a graph file, or let the search finish")


def located(graph: GraphLike, models: Sequence[str] = (), nodes: int | None = None) -> Located:
    if isinstance(graph, Located):
        return graph
    on_disk = isinstance(graph, str | os.PathLike) and not is_preset(graph)
    return Located(graph_from(graph, models, nodes), Path(graph) if on_disk else None)  # type: ignore[arg-type]


def with_loss(graph: Graph, loss: str) -> Graph:
    """Each edge between two nodes gets `loss` in place of its own terms, and keeps its gate and weight."""
    document = graph.to_dict()
    for part in (document, *document.get("stages", {}).values()):
        part["edges"] = [
            {key: edge[key] for key in ("from", "to", "gate", "weight") if key in edge} | {"loss": loss}
            if edge["from"] in part["nodes"]
            else edge
            for edge in part["edges"]
        ]
    return Graph.from_dict(document)


def graph_from(graph: GraphLike, models: Sequence[str] = (), nodes: int | None = None) -> Graph:
    """A graph from an object, a mapping, a file or a preset's name. `models` replace a file's, the target's first."""
    if is_preset(graph):
        return preset(str(graph), models, nodes)
    if isinstance(graph, str | os.PathLike):
        graph = Graph.load(_file_of(Path(graph)))
    graph = Graph.from_dict(graph)
    if nodes not in (None, len(graph.nodes)):
        raise InputError(f"the graph has {len(graph.nodes)} nodes; --nodes is for presets")
    if not models:
        return graph
    if len(models) > len(graph.nodes) or graph.stages:
        raise InputError("--models takes at most one model for each node of a graph without stages")
    document = graph.to_dict()
    for place, name in enumerate(sorted(graph.names, key=lambda name: name != graph.target)):
        node, model = document["nodes"][name], models[min(place, len(models) - 1)]
        if node.get("model") != model:
            kept = {key: node[key] for key in ("batch_stats", "training", "penalty") if key in node}
            document["nodes"][name] = {"model": model, **kept}
    return Graph.from_dict(document)
