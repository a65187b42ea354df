"""Writing a run's weights, sample attention maps and result, at its end."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..data.augment import CENTRE
from ..engine.slot import node_map
from ..engine.terms import TERM_WEIGHTS
from ..figures import guessing_bound, percent
from ..files import remove_scratch, write_record
from ..graph import ENSEMBLE
from ..jobs import RESULT
from ..models.weights import State, write_tensors
from ..resolving.job import Job
from ..resolving.node_models import NodeModel
from ..resolving.settings import OF_THE_MACHINE, Settings
from ..resolving.splits import TRAINED_ON, packed
from ..seeding import seeded
from .checkpoint import Checkpoint, RunState
from .fitting import Run
from .records import SAMPLES, weights_path

_SAMPLE_COUNT = 8
_MOST_CLASSES_NAMED = 5


def save_settings(job: Job, folder: Path, seed: int) -> None:
    defaults = {key: Settings.model_fields[key].default for key in sorted(OF_THE_MACHINE)}
    job.settings.having(seed=seed, **defaults).save(folder / "settings.yaml")


def write_weights(job: Job, path: Path, model: NodeModel, state: State) -> None:
    """The plain state dict, with all that is needed to use it in the file's metadata."""
    mean, std = model.normalize or ((0.0,), (1.0,))
    metadata = {
        "model": model.name,
        "classes": model.classes,
        "shape": job.batches.sample,
        "crop": CENTRE if job.settings.augment == "crop" else 1.0,
        "mean": mean,
        "std": std,
        TRAINED_ON: packed(job.splits.trained_on),
    }
    remove_scratch(path)
    write_tensors(path, state, metadata)


def write_result(job: Job, run: Run, state: RunState) -> None:
    graph, folder, accuracy = run.plan.graph, run.folder, state.history[-1].nodes
    models: list[Any] = [spec.model for spec in run.plan.slots]
    weights = [state.part(f"{n}/weights/") or start for n, start in enumerate(run.starts)]
    nodes, guesses = {}, [state.predictions[name] for name in graph.names]
    for name, model, own in zip(graph.names, models, weights, strict=True):
        write_weights(job, weights_path(folder, name), model, own)
        nodes[name] = {"accuracy": accuracy[name], "model": model.name, "frozen": name in graph.frozen}
    if terms := state.part(TERM_WEIGHTS):
        write_tensors(folder / "terms.safetensors", terms, {})
    _write_samples(job, models, weights, graph.attention.power, folder / SAMPLES)
    ensemble = {"accuracy": accuracy.get(ENSEMBLE), "members": graph.members, "combine": graph.ensemble.combine}
    record = {
        "target": graph.target,
        "accuracy": accuracy[graph.target],
        "split": job.splits.name,
        "images": len(job.splits.held_out),
        "measured_at": "last epoch",
        "epochs": job.settings.epochs,
        "seed": run.seed,
        "warnings": _warnings(job, graph.target, accuracy[graph.target], state.predictions[graph.target]),
        "nodes": nodes,
        "ensemble": ensemble if ENSEMBLE in accuracy else None,
        "disagreement": [[int((a != b).sum()) / len(a) for b in guesses] for a in guesses],
    }
    write_record(folder / RESULT, record)  # last: it marks the run as finished
    Checkpoint(folder).remove()


def _warnings(job: Job, target: str, accuracy: float, predictions: Tensor) -> list[str]:
    splits, found = job.splits, []
    if accuracy <= guessing_bound(splits.commonest_share, len(splits.held_out)):
        found.append(
            f'"{target}" is no better than guessing: always naming the commonest class gives '
            f"{percent(splits.commonest_share)}"
        )
    present = set(splits.held_out.labels[splits.held_out.rows].tolist())
    if missed := [splits.data.classes[label] for label in sorted(present - set(predictions.tolist()))]:
        more = f" and {len(missed) - _MOST_CLASSES_NAMED} more" if len(missed) > _MOST_CLASSES_NAMED else ""
        found.append(
            f'"{target}" never predicts the class ' + ", ".join(f'"{c}"' for c in missed[:_MOST_CLASSES_NAMED]) + more
        )
    return found


@torch.no_grad()
def _write_samples(job: Job, models: list[NodeModel], weights: list[State], power: float, path: Path) -> None:
    """A few held-out images and each node's attention map of them, so that a report needs no data or code."""
    split = job.splits.held_out
    rows = split.rows[:: max(1, len(split) // _SAMPLE_COUNT)][:_SAMPLE_COUNT]
    images = job.settings.augmentation.as_evaluated(split.images[rows], job.batches.sample)
    tensors = {"images": (images * 255).round().byte()}
    for index, (model, state) in enumerate(zip(models, weights, strict=True)):
        if model.traits.map_size:
            network = model.build().eval()  # not the template, which the thread that trains may be using
            filled = network.module.state_dict()  # which knows the layers' versions
            filled.update(state)
            network.module.load_state_dict(filled)
            with seeded(0):
                outputs = network(images, [model.traits.layer] if model.traits.layer else [])
            tensors[f"maps/{index}"] = node_map(outputs, model.traits, power)
    write_tensors(path, tensors, {"labels": [job.splits.data.classes[label] for label in split.labels[rows]]})
