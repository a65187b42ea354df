"""Writing a run's weights, sample attention maps and result, at its end."""

from pathlib import Path

import torch

from ..data.augment import CENTRE, cut_with_torch
from ..engine.slot import node_map
from ..files import remove_scratch, write_record
from ..graph import ENSEMBLE, Graph, Node
from ..jobs import RESULT
from ..models.weights import State, write_tensors
from ..seeding import seeded
from .fitting import Fitted
from .records import SAMPLES, weights_path
from .setup import Setup

_SAMPLE_COUNT = 8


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


def write_result(setup: Setup, graph: Graph, seed: int, fitted: Fitted, folder: Path) -> None:
    for name, node in graph.nodes.items():
        write_weights(setup, weights_path(folder, name), name, node, fitted.weights[name])
    _write_samples(setup, graph, fitted, folder / SAMPLES)
    accuracy, guesses, frozen = fitted.history[-1].nodes, [fitted.predictions[n] for n in graph.names], graph.frozen
    nodes = {
        name: {
            "accuracy": accuracy[name],
            "model": setup.models.of(name, node).blueprint.name,
            "frozen": name in frozen,
        }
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
    cut_with_torch(torch.from_numpy(split.images[rows]), torch.arange(len(rows)), boxes, "border", images)
    tensors = {"images": (images * 255).round().byte()}
    for index, (name, node) in enumerate(graph.nodes.items()):
        model = setup.models.of(name, node)
        if model.traits.map_size:
            model.template.module.load_state_dict(fitted.weights[name])
            with seeded(0):
                outputs = model.template.eval()(images, model.traits.layer)
            tensors[f"maps/{index}"] = node_map(outputs, model.traits, graph.attention.power)
    write_tensors(path, tensors, {"labels": [setup.data.classes[label] for label in split.labels[rows]]})
