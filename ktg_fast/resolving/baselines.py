"""The known methods that `compare` sets beside a graph."""

from typing import Any

from ..graph import ENSEMBLE, LABEL, Graph, preset
from ..graph.presets import TEMPERATURE
from .checked import in_order

BASELINES = ("alone", "distillation", "mutual")


def baselines_for(graph: Graph, format: int) -> dict[str, Graph]:
    """Training alone, distillation and mutual learning with the graph's own models. A lone node gets a twin."""
    last = dict(in_order(graph))[""]
    nodes = {name: node.model_copy(update={"stage": None, "penalty": None}) for name, node in last.nodes.items()}
    targets = list(graph.members) if graph.target == ENSEMBLE else [graph.target]
    others = {name: node for name, node in nodes.items() if name not in targets}
    twin = {"twin of " + targets[0]: nodes[targets[0]].model_copy(update={"weights": None, "classes": None})}
    common: dict[str, Any] = {
        "target": graph.target,
        "ensemble": {"members": targets, "combine": graph.ensemble.combine},
    }
    learners = {name: nodes[name] for name in targets}
    labels = [{"from": LABEL, "to": name} for name in targets]
    teachers = others or twin
    lessons = [
        {"from": teacher, "to": name, "temperature": TEMPERATURE, "weight": 1 / len(teachers)}
        for teacher in teachers
        for name in targets
    ]
    peers = learners | (others or (twin if len(targets) == 1 else {}))
    mutual = preset("mutual", nodes=len(peers))
    renamed = dict(zip(mutual.names, peers, strict=True)) | {LABEL: LABEL}
    talks = [edge.to_dict() | {"from": renamed[edge.source], "to": renamed[edge.destination]} for edge in mutual.edges]
    # The weights of a node that the graph trains are only a start, so it is trained alone before it teaches.
    started = [name for name in last.trained if name in others and nodes[name].weights and format > 1]
    stages = {name: {"nodes": {name: nodes[name]}, "edges": [{"from": LABEL, "to": name}]} for name in started}
    taught = learners | teachers | {name: {"stage": name} for name in started}
    documents: list[dict[str, Any]] = [
        {"nodes": learners, "edges": labels},
        {"nodes": taught, "edges": labels + lessons, **({"stages": stages} if stages else {})},
        {"nodes": peers, "edges": talks},
    ]
    return {name: Graph.from_dict(document | common) for name, document in zip(BASELINES, documents, strict=True)}
