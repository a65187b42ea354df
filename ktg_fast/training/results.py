"""The files of a training run: metrics as it goes, and weights and the result at its end."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from ..data.augment import CENTRE, cut_batch
from ..engine.slot import node_map
from ..files import FORMAT, check_format, read_record, remove_scratch, storing, write_file, write_record
from ..graph import ENSEMBLE, Graph, Node
from ..models.weights import State, write_tensors
from ..seeding import seeded
from .events import Epoch
from .fitting import Fitted
from .setup import Setup

RESULT = "result.json"
METRICS = "metrics.jsonl"
SAMPLES = "samples.safetensors"
_SAMPLE_COUNT = 8


@dataclass(frozen=True)
class TrainResult:
    """Accuracies are fractions, at the last epoch, on `split`."""

    folder: Path
    target: str
    accuracy: float
    split: str
    nodes: dict[str, dict[str, Any]]  # each node's accuracy, model, and whether it was frozen
    ensemble: dict[str, Any] | None  # its accuracy, members and how they are combined
    disagreement: list[list[float]]  # the share of images on which two nodes name different classes
    epochs: int
    seed: int

    @classmethod
    def read(cls, folder: Path) -> "TrainResult":
        record = read_record(folder / RESULT)
        return cls(folder, **{key: record[key] for key in cls.__dataclass_fields__ if key != "folder"})


def weights_path(folder: Path, name: str) -> Path:
    return folder / "weights" / f"{name}.safetensors"


def write_weights(setup: Setup, path: Path, name: str, node: Node, state: State) -> None:
    """The plain state dict, with all that is needed to use it in the file's metadata."""
    model = setup.models.of(name, node)
    mean, std = model.normalize or ((0.0,), (1.0,))
    notes = {
        "model": model.blueprint.name,
        "classes": setup.data.classes,
        "shape": setup.shape,
        "crop": CENTRE if setup.settings.augment == "crop" else 1.0,
        "mean": mean,
        "std": std,
    }
    remove_scratch(path)
    write_tensors(path, state, notes)


class Metrics:
    """A line for each epoch. A resumed run first rewrites the file from its checkpoint."""

    def __init__(self, folder: Path) -> None:
        self._path, self._started = folder / METRICS, False

    def write(self, history: list[Epoch]) -> None:
        new = history[-1:] if self._started else history
        text = "".join(json.dumps({"format": FORMAT, **asdict(epoch)}, ensure_ascii=False) + "\n" for epoch in new)
        if self._started:
            with storing(self._path), self._path.open("ab") as file:
                file.write(text.encode())
        else:
            write_file(self._path, text)
            self._started = True


def read_metrics(folder: Path) -> list[Epoch]:
    path, history = folder / METRICS, []
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else []:  # a running job's last may be torn
        record = json.loads(line)
        check_format(record.pop("format", None), path)
        history.append(Epoch(**record))
    return history


def write_result(setup: Setup, graph: Graph, seed: int, fitted: Fitted, folder: Path) -> None:
    for name, node in graph.nodes.items():
        write_weights(setup, weights_path(folder, name), name, node, fitted.weights[name])
    _write_samples(setup, graph, fitted, folder / SAMPLES)
    accuracy, guesses, frozen = fitted.history[-1].nodes, list(fitted.predictions.values()), graph.frozen
    nodes = {
        name: {"accuracy": accuracy[name], "model": setup.models.of(name, node).blueprint.name, "frozen": name in frozen}
        for name, node in graph.nodes.items()
    }
    ensemble = {"accuracy": accuracy.get(ENSEMBLE), "members": graph.members, "combine": graph.ensemble.combine}
    record = {
        "target": graph.target,
        "accuracy": accuracy[graph.target],
        "split": setup.split_name,
        "measured_at": "last epoch",
        "epochs": setup.settings.epochs,
        "seed": seed,
        "nodes": nodes,
        "ensemble": ensemble if ENSEMBLE in accuracy else None,
        "disagreement": [[int((a != b).sum()) / len(a) for b in guesses] for a in guesses],
    }
    write_record(folder / RESULT, record)  # last: it marks the run as finished


@torch.no_grad()
def _write_samples(setup: Setup, graph: Graph, fitted: Fitted, path: Path) -> None:
    """A few held-out images and each node's attention map of them, so that a report needs no data or code."""
    split = setup.held_out.split
    rows = split.rows[:: max(1, len(split) // _SAMPLE_COUNT)][:_SAMPLE_COUNT]
    boxes = torch.from_numpy(setup.settings.augmentation.evaluation_boxes(len(rows), split.images.shape[1:3]))
    images = torch.empty(len(rows), *setup.shape)
    cut_batch(torch.from_numpy(split.images[rows]), torch.arange(len(rows)), boxes, "border", images)
    tensors = {"images": (images * 255).round().byte()}
    for index, (name, node) in enumerate(graph.nodes.items()):
        model = setup.models.of(name, node)
        if model.traits.map_size:
            model.template.module.load_state_dict(fitted.weights[name])
            with seeded(0):
                outputs = model.template.eval()(images, model.traits.layer)
            tensors[f"maps/{index}"] = node_map(outputs, model.traits, graph.attention.power)
    write_tensors(path, tensors, {"labels": [setup.data.classes[label] for label in split.labels[rows]]})
