"""`train` and `distill`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..data import DataLike
from ..errors import InputError, unknown
from ..files import PathLike
from ..graph import ENSEMBLE, LABEL, Graph, preset
from ..graph.presets import TEMPERATURE
from ..models.weights import read_tensors
from .events import Callback
from .folder import read_job
from .node_models import OwnModels
from .results import RESULT, TrainResult, weights_path
from .scheduler import drive_one
from .settings import SettingsLike, settings_from
from .setup import Setup
from .stages import all_nodes, graph_identity, train_graph

GraphLike = Graph | Mapping[str, Any] | PathLike


def graph_from(graph: GraphLike, models: Sequence[str] = (), nodes: int | None = None) -> Graph:
    """A graph from an object, a mapping, a file or a preset's name. `models` replace a file's, the target's first."""
    if isinstance(graph, str) and not Path(graph).is_file() and not Path(graph).suffix and os.sep not in graph:
        return preset(graph, models, nodes)
    if isinstance(graph, str | os.PathLike):
        graph = Graph.load(Path(graph) / "best.yaml" if (Path(graph) / "best.yaml").exists() else graph)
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


def train(
    graph: GraphLike,
    data: DataLike = "digits",
    out: PathLike = "runs/train",
    settings: SettingsLike = None,
    *,
    models: OwnModels | None = None,
    callbacks: Sequence[Callback] = (),
    allow_code: bool = False,
    **overrides: Any,
) -> TrainResult:
    """Train a graph on all the training data, and measure it on the test split. Calling it again resumes it.

    `overrides` are fields of `Settings`. `models` maps a node's name, or a `model` name, to a factory or a module.
    A module under a node's name ends up holding that node's trained weights; if the node is frozen it teaches as it is.
    """
    chosen, folder = graph_from(graph), Path(out)
    nodes = all_nodes(chosen)
    known = {key for name, node in nodes for key in (name, node.model) if key}
    for key in (models or {}).keys() - known:
        raise InputError("models: " + unknown("node or model", key, sorted(known)))
    setup = Setup(
        data,
        settings_from(settings, overrides),
        nodes,
        models=models,
        allow_code=allow_code,
        nodes_at_once=len(chosen.trained) or 1,
        callbacks=callbacks,
    )
    check_graph(setup, chosen, graph)
    with setup.running():
        result = drive_one(lambda: train_graph(setup, chosen, folder, setup.settings.seed, "train"), setup.stop)
    for name in chosen.trained:
        if name in (models or {}) and (module := setup.models.blueprints.instance(name, chosen.nodes[name])) is not None:
            module.load_state_dict(read_tensors(weights_path(folder, name))[0])
    return result


def check_graph(setup: Setup, graph: Graph, origin: GraphLike) -> None:
    """Check the whole graph, and name its file in any error."""
    try:
        graph_identity(setup, graph)
    except InputError as error:
        if isinstance(origin, str | os.PathLike):
            raise InputError(f"{origin}: {error}") from error
        raise


def finished_run(folder: Path) -> TrainResult:
    read_job(folder, "train")
    if not (folder / RESULT).exists():
        raise InputError(f"{folder}: has not finished; run its command again to continue it")
    return TrainResult.read(folder)


def distill(
    run: PathLike,
    model: str | None = None,
    data: DataLike | None = None,
    out: PathLike = "runs/distilled",
    settings: SettingsLike = None,
    *,
    temperature: float = TEMPERATURE,
    **options: Any,
) -> TrainResult:
    """Train one network from the labels and a finished run's frozen ensemble. `options` are `train`'s.

    The model, data and settings default to the run's own.
    """
    folder = Path(run)
    result = finished_run(folder)
    ensemble = result.ensemble or {"members": [result.target], "combine": "logits"}
    members = {name: {"model": result.nodes[name]["model"], "weights": weights_path(folder, name)} for name in ensemble["members"]}
    student = "student"
    while student in {name.casefold() for name in members}:
        student += "_"
    graph = {
        "nodes": {student: {"model": model or next(iter(members.values()))["model"]}, **members},
        "edges": [{"from": LABEL, "to": student}, {"from": ENSEMBLE, "to": student, "temperature": temperature}],
        "ensemble": {"members": list(members), "combine": ensemble["combine"]},
    }
    if settings is None:
        settings = inherited_settings(folder, options)
    return train(graph, read_job(folder)["data"] if data is None else data, out, settings, **options)


def inherited_settings(folder: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the job in `folder` used. If the epochs change, its milestones scale with them."""
    used = read_job(folder)["identity"].get("settings") or read_job(folder.parent.parent)["identity"]["settings"]
    settings = {key: value for key, value in used.items() if key != "shape"}
    if used["shape"][1] == used["shape"][2]:
        settings["image_size"] = used["shape"][1]
    epochs = settings_from(settings, {"epochs": overrides.get("epochs", used["epochs"])}).epochs
    return settings | {"milestones": [-(-at * epochs // used["epochs"]) for at in used["milestones"]]}
