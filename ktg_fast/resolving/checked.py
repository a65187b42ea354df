"""A graph, checked once against a job: whatever training it would raise is raised here."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..engine import StepPlan
from ..engine.optimizer import NodeOptimizer
from ..errors import InputError, naming
from ..graph import Graph, Node
from .identity import code_identity, node_identity
from .job import Job
from .node_models import NodeModel
from .teachers import check_teacher, reads_logits


@dataclass(frozen=True)
class CheckedGraph:
    graph: Graph
    plans: dict[str, StepPlan]  # for each stage, and then for the graph itself, named ""
    identity: dict[str, Any]


def in_order(graph: Graph) -> Iterator[tuple[str, Graph]]:
    """Each stage and then the graph itself, named "". A node from a stage takes on that node's model."""
    graph.check_stages()
    done: dict[str, Graph] = {}
    for title, stage in [*graph.stages.items(), ("", graph)]:
        nodes = dict(stage.nodes)
        for name, node in stage.nodes.items():
            if node.stage:
                earlier, source = graph.origin(node)
                origin = done[earlier].nodes[source]
                inherited = {key: getattr(origin, key) for key in ("pretrained", "normalize")}
                nodes[name] = node.model_copy(update=inherited | {"model": node.model or origin.model})
        done[title] = stage.model_copy(update={"nodes": nodes, "stages": {}})
        yield title, done[title]


def all_nodes(graph: Graph) -> list[tuple[str, Node]]:
    return [item for _, stage in in_order(graph) for item in stage.nodes.items()]


def check_node(job: Job, name: str, node: Node, *, frozen: bool, trained: bool, teaches: bool = True) -> None:
    """For a node that may be `frozen`, `trained`, or in a search either. It `teaches` if its logits count."""
    model = job.models.of(name, node)
    with naming(f'node "{name}"'):
        if node.weights:
            job.models.stored(model, node.weights)
        if trained or job.needs_teaching(name, node):
            shapes = {(2,) * parameter.ndim for parameter in model.template.parameters() if parameter.requires_grad}
            NodeOptimizer(list(map(torch.zeros, shapes)), job.optimization(name, node))
        if frozen and teaches and not node.stage and not job.needs_teaching(name, node):
            check_teacher(job, name, node, model)


def check_graph(job: Job, graph: Graph, place: object = None) -> CheckedGraph:
    """Errors begin with `place`."""
    plans: dict[str, StepPlan] = {}
    described: dict[str, Any] = {}
    origins: dict[tuple[str, str], tuple[str, Node]] = {}  # for each stage's node, the one that first had its model
    with naming(place):
        for title, stage in in_order(graph):
            with naming(title and f'stage "{title}"'):
                _check_stage(job, stage)
                models: dict[str, NodeModel] = {}
                for name, node in stage.nodes.items():
                    first, origin = origins[title, name] = origins[graph.origin(node)] if node.stage else (name, node)
                    models[name] = job.models.of(first, origin.model_copy(update={"layer": node.layer}))
                    if (stated := job.models.blueprints.of(name, node).name) != models[name].name:
                        raise InputError(
                            f'node "{name}": its model is "{stated}", but stage "{graph.origin(node)[0]}" trains '
                            f'"{models[name].name}"'
                        )
                plans[title] = job.plan(stage, models)
                for name, node in stage.nodes.items():
                    trained = name in stage.trained
                    check_node(
                        job, name, node, frozen=not trained, trained=trained, teaches=reads_logits(plans[title], name)
                    )
            described[title] = stage.model_dump(mode="json", by_alias=True, exclude={"nodes", "stages"}) | {
                "order": stage.names,
                "nodes": {name: node_identity(job, node, models[name]) for name, node in stage.nodes.items()},
                "code": code_identity(job, [plans[title]], {edge.gate for edge in stage.edges}),
            }
    return CheckedGraph(graph, plans, described.pop("") | {"stages": described})


def _check_stage(job: Job, graph: Graph) -> None:
    given = {name: job.models.blueprints.instance(name, node) for name, node in graph.nodes.items()}
    given = {name: module for name, module in given.items() if module is not None}
    if len(set(map(id, given.values()))) < len(given):
        raise InputError("models: one module cannot be several nodes; give a factory, or a module for each node")
    if not graph.is_informed(tuple(given)):
        raise InputError(f'no label or teacher reaches the target "{graph.target}"; add an edge from `label`')
