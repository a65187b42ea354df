"""`compare`: graphs beside the known methods, over several seeds."""

import logging
import os
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data import DataLike
from ..errors import DivergedError, InputError
from ..files import PathLike, write_record
from ..graph import ENSEMBLE, LABEL, Graph, preset
from ..graph.lookup import GraphLike, graph_from
from ..graph.presets import TEMPERATURE
from ..jobs import RESULT, enter, exclusive
from .api import check_graph
from .events import Callback, ComparisonProgress
from .gains import Comparison, has_ended, run_folder
from .inheritance import inherited
from .node_models import CustomModels
from .scheduler import Task, drive
from .settings import SettingsLike, settings_from
from .setup import Setup
from .stages import all_nodes, graph_identity, in_order, train_graph

log = logging.getLogger(__name__)
BASELINES = ("alone", "distillation", "mutual")
MAX_SEEDS = 1000


def baselines_for(graph: Graph) -> dict[str, Graph]:
    """Training alone, distillation and mutual learning with the graph's custom models. A lone node gets a twin."""
    last = dict(in_order(graph))[""]
    nodes = {name: node.model_copy(update={"stage": None, "penalty": None}) for name, node in last.nodes.items()}
    targets = list(graph.members) if graph.target == ENSEMBLE else [graph.target]
    others = {name: node for name, node in nodes.items() if name not in targets}
    twin = {"twin of " + targets[0]: nodes[targets[0]].model_copy(update={"weights": None})}
    common: dict[str, Any] = {
        "target": graph.target,
        "ensemble": {"members": targets, "combine": graph.ensemble.combine},
    }
    own = {name: nodes[name] for name in targets}
    labels = [{"from": LABEL, "to": name} for name in targets]
    teachers = others or twin
    lessons = [
        {"from": teacher, "to": name, "temperature": TEMPERATURE, "weight": 1 / len(teachers)}
        for teacher in teachers
        for name in targets
    ]
    peers = own | (others or (twin if len(targets) == 1 else {}))
    mutual = preset("mutual", nodes=len(peers))
    renamed = dict(zip(mutual.names, peers, strict=True)) | {LABEL: LABEL}
    talks = [edge.to_dict() | {"from": renamed[edge.source], "to": renamed[edge.destination]} for edge in mutual.edges]
    documents: list[tuple[Any, Any]] = [(own, labels), (own | teachers, labels + lessons), (peers, talks)]
    return {
        name: Graph.from_dict({"nodes": members, "edges": edges, **common})
        for name, (members, edges) in zip(BASELINES, documents, strict=True)
    }


def _named(graphs: GraphLike | Sequence[GraphLike] | Mapping[str, GraphLike]) -> dict[str, GraphLike]:
    if isinstance(graphs, Mapping) and "nodes" not in graphs:
        named = dict(graphs)
        for name in named:
            Graph.from_dict({"nodes": {name: {}}, "edges": [{"from": LABEL, "to": name}]}, place="compare")
        return named
    named = {}
    for graph in graphs if isinstance(graphs, Sequence) and not isinstance(graphs, str) else [graphs]:
        stem = Path(graph).resolve().stem if isinstance(graph, str | os.PathLike) else "graph"
        named[stem if stem not in named else f"{stem}-{len(named) + 1}"] = graph
    return named


def compare(
    graphs: GraphLike | Sequence[GraphLike] | Mapping[str, GraphLike],
    data: DataLike | None = None,
    out: PathLike = "runs/compare",
    settings: SettingsLike = None,
    *,
    seeds: int = 5,
    baselines: bool = True,
    parallel: int | None = None,
    models: CustomModels | None = None,
    callbacks: Sequence[Callback] = (),
    allow_code: bool = False,
    **overrides: Any,
) -> Comparison:
    """Train each graph, and the first one's baselines, on all the training data under `seeds` seeds.

    A search's folder stands for its winner, and if it comes first its data and settings are the defaults.
    """
    given, folder = _named(graphs), Path(out)
    if not 2 <= seeds <= MAX_SEEDS or not given:
        raise InputError(f"a comparison needs a graph and 2 to {MAX_SEEDS} seeds")
    data, settings = inherited(next(iter(given.values())), data, settings)
    chosen = {name: graph_from(graph) for name, graph in given.items()}
    for name, graph in baselines_for(next(iter(chosen.values()))).items() if baselines else ():
        chosen[name if name not in chosen else f"{name}-baseline"] = graph
    lead = next(iter(chosen.values()))
    own = dict(models or {})
    if any(isinstance(model, torch.nn.Module) for model in own.values()):
        raise InputError("models: each seed builds its own, so give factories, not modules")
    own |= {f"twin of {name}": own[name] for name in lead.nodes if name in own}
    nodes = [item for graph in chosen.values() for item in all_nodes(graph)]
    setup = Setup(
        data,
        settings_from(settings, overrides),
        nodes,
        models=own,
        allow_code=allow_code,
        callbacks=callbacks,
    )
    for name, graph in chosen.items():
        check_graph(setup, graph, given.get(name, graph))
    limit = setup.limit(parallel, nodes, len(lead.nodes))
    runs = [(name, setup.settings.seed + k) for k in range(seeds) for name in chosen]
    waiting, began = deque(run for run in runs if not has_ended(run_folder(folder, *run))), time.monotonic()
    done_before = len(runs) - len(waiting)

    def tell_progress() -> None:
        done = sum(has_ended(run_folder(folder, *run)) for run in runs)
        pace = (time.monotonic() - began) / (done - done_before) if done > done_before else None
        setup.emit(ComparisonProgress(done, len(runs), pace and pace * (len(runs) - done)))

    def job() -> Task[bool]:
        tell_progress()
        if not waiting:
            return False
        name, seed = waiting.popleft()
        try:
            yield from train_graph(setup, chosen[name], run_folder(folder, name, seed), seed, f"{name}, seed {seed}")
        except DivergedError as error:
            log.warning("%s, seed %d: %s", name, seed, error)
        except torch.OutOfMemoryError:
            waiting.appendleft((name, seed))
            raise
        return True

    identity = setup.identity() | {"graphs": {name: graph_identity(setup, graph) for name, graph in chosen.items()}}
    held_out = setup.held_out.split
    about = setup.about | {
        "guessing": int(np.bincount(held_out.labels[held_out.rows]).max()) / len(held_out),
        "split": setup.split_name,
        "graphs": {name: g.in_full() for name, g in chosen.items()},
        "given": len(given),
    }
    with exclusive(folder), setup.running():
        enter(folder, "compare", identity, about)
        drive(job, limit, setup.stop)
        comparison = Comparison.read(folder)
        assert comparison is not None
        record = {key: value for key, value in asdict(comparison).items() if key != "folder"}
        for name, gains in comparison.gains.items():
            for other, gain in gains.items():
                record["gains"][name][other]["within_noise"] = gain.within_noise
        write_record(folder / RESULT, {"measured_at": "last epoch", "confidence": 0.95, **record})
    return comparison
