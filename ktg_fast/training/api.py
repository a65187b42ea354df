"""`train` and `distill`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..data import DataLike
from ..errors import InputError, unknown
from ..files import PathLike
from ..graph import ENSEMBLE, LABEL
from ..graph.lookup import GraphLike, located
from ..graph.presets import TEMPERATURE
from ..jobs import read_job
from ..models.weights import fitted, read_tensors
from ..resolving.checked import all_nodes, check_graph
from ..resolving.inheritance import inherited
from ..resolving.job import resolve_job
from ..resolving.node_models import CustomModels
from ..resolving.settings import SettingsLike, settings_from
from .events import Callback
from .records import TrainResult, finished_run, weights_path
from .runtime import Runtime
from .scheduler import drive_one
from .stages import train_graph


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
    (chosen, origin), folder = located(graph), Path(out)
    nodes, given = all_nodes(chosen), dict(models or {})
    known = {key for name, node in nodes for key in (name, node.model) if key}
    for key in given.keys() - known:
        raise InputError("models: " + unknown("node or model", key, sorted(known)))
    data, settings = inherited(origin, data, settings)
    job = resolve_job(data, settings_from(settings, overrides), nodes, folder, models=given, allow_code=allow_code)
    checked = check_graph(job, chosen, origin)
    runtime = Runtime(job, callbacks, alone=checked.plans[""])
    with runtime.running():
        result = drive_one(lambda: train_graph(job, runtime, checked, folder, job.settings.seed, "train"), runtime.stop)
    for name in given.keys() & set(chosen.trained):
        if (module := job.models.blueprints.instance(name, chosen.nodes[name])) is not None:
            path = weights_path(folder, name)
            module.load_state_dict(fitted(read_tensors(path)[0], module.state_dict(), path))
    return result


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
