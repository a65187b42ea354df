"""Stages: one graph's result is a later one's frozen teacher. Pre-training a teacher is such a stage."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from .. import __version__
from ..errors import DivergedError, InputError, Interrupted
from ..files import digest, write_file, write_record
from ..graph import LABEL, Graph, Node
from ..jobs import DIVERGED, RESULT, acquired, enter, exclusive, lock_in
from ..lease import LEASE, Lease
from ..models.weights import DamagedFile, State
from ..seeding import derive_seed
from .checkpoint import Checkpoint
from .events import Epoch
from .fitting import Run, fit
from .records import Metrics, TrainResult, weights_path
from .results import write_result, write_weights
from .scheduler import Task, pause, waited
from .setup import Setup

log = logging.getLogger(__name__)


def _with_nodes(graph: Graph, nodes: dict[str, Node]) -> Graph:
    return graph.model_copy(update={"nodes": nodes, "stages": {}})


def in_order(graph: Graph, folder: Path | None = None) -> Iterator[tuple[str, Graph]]:
    """Each stage and then the graph itself, named "". A node from a stage takes on that node's model.

    Given the run's `folder`, it also takes that node's weights file, which exists once the stage has run.
    """
    graph.check_stages()
    done: dict[str, Graph] = {}
    for title, stage in [*graph.stages.items(), ("", graph)]:
        nodes = dict(stage.nodes)
        for name, node in stage.nodes.items():
            if node.stage:
                earlier, source = graph.origin(node)
                origin = done[earlier].nodes[source]
                inherited: dict[str, Any] = {key: getattr(origin, key) for key in ("pretrained", "normalize")}
                inherited["model"] = node.model or origin.model
                if folder is not None:
                    inherited["weights"] = weights_path(folder / "stages" / earlier, source).resolve()
                nodes[name] = node.model_copy(update=inherited)
        done[title] = _with_nodes(stage, nodes)
        yield title, done[title]


def all_nodes(graph: Graph) -> list[tuple[str, Node]]:
    return [item for _, stage in in_order(graph) for item in stage.nodes.items()]


def graph_identity(setup: Setup, graph: Graph) -> dict[str, Any]:
    """Also checks the whole graph, stages included."""
    described: dict[str, Any] = {}
    for title, stage in in_order(graph):
        try:
            setup.check(stage)
        except InputError as error:
            raise InputError(f'stage "{title}": {error}' if title else str(error)) from error
        nodes = {name: setup.node_identity(name, node) for name, node in stage.nodes.items()}
        for name, node in stage.nodes.items():
            if node.stage:
                earlier, source = graph.origin(node)
                own, trained = nodes[name]["model"], described[earlier]["nodes"][source]["model"]
                if own != trained:
                    raise InputError(f'node "{name}": its model is "{own}", but stage "{earlier}" trains "{trained}"')
        described[title] = stage.model_dump(mode="json", by_alias=True, exclude={"nodes", "stages"})
        described[title] |= {"order": stage.names, "nodes": nodes}
    return described.pop("") | {"stages": described}


def train_graph(setup: Setup, graph: Graph, folder: Path, seed: int, name: str) -> Task[TrainResult]:
    """Train the stages and then the graph, into `folder`. Whatever has finished there is not run again."""
    identity = setup.identity() | {"graph": graph_identity(setup, graph)}
    identity["settings"]["seed"] = seed
    with exclusive(folder):
        enter(folder, "train", identity, setup.about | {"graph": graph.in_full()})
        if not (folder / RESULT).exists():
            (folder / DIVERGED).unlink(missing_ok=True)
            graph.save(folder / "graph.yaml")
            setup.settings.model_copy(update={"seed": seed, "device": "auto"}).save(folder / "settings.yaml")
            for title, stage in in_order(graph, folder):
                place = folder / "stages" / title if title else folder
                if title and (place / RESULT).exists():
                    continue
                if title:
                    enter(place, "train", {"stage": title}, setup.about | {"graph": stage.in_full()})
                stage_seed = derive_seed(seed, "stage", title) if title else seed
                try:
                    yield from _train_stage(setup, stage, place, stage_seed, f"{name}: {title}" if title else name)
                except DivergedError as error:
                    write_record(folder / DIVERGED, {"reason": str(error), "accuracy": 1 / len(setup.data.classes)})
                    raise
        Checkpoint(folder).remove()
        return TrainResult.read(folder)


def _train_stage(setup: Setup, graph: Graph, folder: Path, seed: int, name: str) -> Task[None]:
    metrics = Metrics(folder)

    def record(history: list[Epoch]) -> Task[bool]:
        yield from waited(setup.background(metrics.write, history))
        return True

    teachers = yield from teachers_for(setup, graph, seed)
    fitted = yield from fit(setup, Run(name, graph, seed, folder, teachers, on_history=record))
    yield from waited(setup.background(write_result, setup, graph, seed, fitted, folder))
    Checkpoint(folder).remove()


def teachers_for(setup: Setup, graph: Graph, seed: int, lease: float = LEASE) -> Task[dict[str, State]]:
    """Weights for each frozen node that brings none. Two of one model are two teachers, with their own seeds."""
    teachers, seen = {}, Counter[str]()
    for name in graph.frozen:
        node = graph.nodes[name]
        if setup.needs_teaching(name, node):
            model = setup.models.blueprints.of(name, node).name
            own_seed = derive_seed(seed, "teacher", model, seen[model])
            teachers[name] = yield from _teacher(setup, name, node, own_seed, lease)
            seen[model] += 1
    return teachers


def _teacher(setup: Setup, name: str, node: Node, seed: int, seconds: float) -> Task[State]:
    """Train the node alone on the labels, once for all that goes into it, however many runs and processes ask."""
    model = setup.models.of(name, node)
    alone = node.model_copy(update={"layer": None, "batch_stats": False})
    job = setup.identity()
    made_from = job["settings"] | {"seed": seed, "precision": setup.batches.precision}
    key = digest(
        __version__, job["data"]["train"], made_from, setup.node_identity(name, alone), model.traits.fingerprint
    )
    folder = setup.teachers / key
    path = folder / "teacher.safetensors"

    def still_ours(history: list[Epoch]) -> Task[bool]:
        yield from ()
        return _trainer(folder) == lease.worker

    while True:
        if path.exists():
            try:
                return setup.models.stored(model, path)
            except DamagedFile as error:
                log.warning("%s; training that teacher again", error)
                path.unlink(missing_ok=True)
        with closing(Lease(folder, seconds)) as lease:
            while not path.exists() and not _takes_over(folder, lease):
                if setup.stop.is_set():
                    raise Interrupted
                yield from pause(0.1)
            if not path.exists():
                graph = Graph.from_dict({"nodes": {name: alone}, "edges": [{"from": LABEL, "to": name}]})
                run = Run(f"teacher {model.blueprint.name}", graph, seed, folder, {}, frozenset(), still_ours)
                if weights := (yield from fit(setup, run)).weights:
                    yield from waited(setup.background(write_weights, setup, path, name, alone, weights[name]))
                    Checkpoint(folder).remove()


def _trainer(folder: Path) -> str:
    return (folder / "trainer").read_text("ascii", "replace") if (folder / "trainer").exists() else ""


def _takes_over(folder: Path, lease: Lease) -> bool:
    """Become the teacher's trainer, unless it has one that is neither dead nor silent."""
    if lease.is_working(_trainer(folder)) or not acquired(lock := lock_in(folder)):
        return False
    try:
        if vacant := not lease.is_working(_trainer(folder)):
            write_file(folder / "trainer", lease.worker)
        return vacant
    finally:
        lock.release()
