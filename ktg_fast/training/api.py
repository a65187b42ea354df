"""`train` and `distill`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..data import DataLike
from ..errors import InputError, unknown
from ..files import PathLike
from ..graph import ENSEMBLE, LABEL, Graph
from ..graph.lookup import GraphLike, graph_from
from ..graph.presets import TEMPERATURE
from ..jobs import read_job
from ..models.weights import read_tensors
from .events import Callback
from .inheritance import inherited
from .node_models import CustomModels
from .records import TrainResult, finished_run, weights_path
from .scheduler import drive_one
from .settings import SettingsLike, settings_from
from .setup import Setup
from .stages import all_nodes, graph_identity, train_graph


def train(
    graph: GraphLike,
    data: DataLike | None = None,
    out: PathLike = "runs/train",
    settings: SettingsLike = None,
    *,
    models: CustomModels | None = None,
    callbacks: Sequence[Callback] = (),
    allow_code: bool = False,
    **overrides: Any,
) -> TrainResult:
    """Train a graph on all the training data, and measure it on the test split. Calling it again resumes it.

    The data defaults to digits. If `graph` is a job's folder, the data and settings default to that job's.

    `overrides` are fields of `Settings`. `models` maps a node's name, or a `model` name, to a factory or a module.
    A module under a node's name ends up holding that node's trained weights; if the node is frozen it teaches as it is.
    """
    chosen, folder = graph_from(graph), Path(out)
    nodes = all_nodes(chosen)
    data, settings = inherited(graph, data, settings)
    known = {key for name, node in nodes for key in (name, node.model) if key}
    for key in (models or {}).keys() - known:
        raise InputError("models: " + unknown("node or model", key, sorted(known)))
    setup = Setup(
        data,
        settings_from(settings, overrides),
        nodes,
        models=models,
        allow_code=allow_code,
        alone=chosen,
        callbacks=callbacks,
    )
    check_graph(setup, chosen, graph)
    with setup.running():
        result = drive_one(lambda: train_graph(setup, chosen, folder, setup.settings.seed, "train"), setup.stop)
    for name in chosen.trained:
        if (
            name in (models or {})
            and (module := setup.models.blueprints.instance(name, chosen.nodes[name])) is not None
        ):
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
    result = finished_run(Path(run))
    folder = result.folder
    ensemble = result.ensemble or {"members": [result.target], "combine": "logits"}
    members = {
        name: {"model": result.nodes[name]["model"], "weights": weights_path(folder, name)}
        for name in ensemble["members"]
    }
    student = "student"
    while student in {name.casefold() for name in members}:
        student += "_"
    graph = {
        "nodes": {student: {"model": model or next(iter(members.values()))["model"]}, **members},
        "edges": [{"from": LABEL, "to": student}, {"from": ENSEMBLE, "to": student, "temperature": temperature}],
        "ensemble": {"members": list(members), "combine": ensemble["combine"]},
    }
    data, settings = inherited(folder, data, settings)
    _, height, width = read_job(folder)["shape"]
    sized = {"image_size": height} if height == width else {}  # the size that the teachers know
    return train(graph, data, out, settings, **sized | options)
