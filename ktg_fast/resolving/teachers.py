"""Measuring a supplied teacher on training images, before it teaches."""

import json
import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..figures import guessing_bound, percent
from ..graph import ENSEMBLE, Graph, Node
from ..hardware import evaluation_pixels
from ..loss.backend import uses_ensemble
from ..loss.gating import needs_correct
from ..models import Network
from ..models.blueprint import Statistics
from ..seeding import seeded
from .job import Job
from .node_models import NodeModel, class_order

log = logging.getLogger(__name__)
_FAR_BETTER = 0.1  # in accuracy, at the least
_VALUES, _LEAST_IMAGES, _MOST_IMAGES = 10**9, 96, 1024  # a pass writes about this many values
_USUAL: tuple[Statistics, ...] = (
    ((0.0,), (1.0,)),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet
    ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),  # CIFAR-100
    ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),  # CIFAR-10, as most code has it
    ((0.5,), (0.5,)),
    ((0.1307,), (0.3081,)),  # MNIST
    ((0.0,), (1 / 255,)),
)


def reads_logits(graph: Graph, name: str) -> bool:
    """Whether the node's predictions count, and not only its maps or features."""
    edges = [edge for edge in graph.live_edges if edge.source == name]
    combined = name in graph.members and (graph.target == ENSEMBLE or uses_ensemble(graph))
    return combined or any((edge.prob != "none" and not edge.loss) or needs_correct(edge) for edge in edges)


def _sample(job: Job, count: int) -> tuple[Tensor, np.ndarray]:
    """Training images, as evenly over the classes as they allow."""
    split = job.splits.train
    rows = np.random.default_rng(0).permutation(split.rows)
    rows = rows[np.argsort(split.labels[rows], kind="stable")]
    labels = split.labels[rows]
    rows = rows[np.argsort(np.arange(len(rows)) - np.searchsorted(labels, labels), kind="stable")[:count]]
    return job.settings.augmentation.as_evaluated(split.images[rows], job.batches.sample), split.labels[rows]


def _orders(classes: Sequence[str], top: np.ndarray, labels: np.ndarray) -> Iterator[tuple[list[str], np.ndarray]]:
    """Orders that the logits may have, each with the predictions that it would give."""
    from scipy.optimize import linear_sum_assignment

    for order in (list(classes), sorted(classes), sorted(classes, key=str.casefold)):
        yield order, np.array(class_order(classes, order) or range(len(order)))[top]
    if len(labels) >= 4 * len(classes):

        def matching(part: np.ndarray) -> np.ndarray:
            counts = np.zeros((len(classes),) * 2)
            np.add.at(counts, (top[part], labels[part]), 1)
            return linear_sum_assignment(counts, maximize=True)[1]

        half = np.random.default_rng(0).random(len(top)) < 0.5  # each half is scored by the other's matching
        yield [classes[k] for k in matching(half | ~half)], np.where(half, matching(~half)[top], matching(half)[top])


def check_teacher(job: Job, name: str, node: Node, model: NodeModel) -> None:
    """Show its accuracy. Stop if it only guesses, or does far better with other input or another class order."""
    if not job.settings.verify or job.format == 1:
        return
    classes, device = job.splits.data.classes, job.device
    images, labels = _sample(job, int(np.clip(_VALUES // max(1, model.traits.values), _LEAST_IMAGES, _MOST_IMAGES)))
    module = model.build().module
    module.load_state_dict(job.models.stored(model, node.weights) if node.weights else job.models.fresh(model, 0))
    per_batch = max(1, evaluation_pixels(device) // images[0, 0].numel())

    def top_classes(statistics: Statistics | None) -> np.ndarray:
        network = Network(module, statistics, model.blueprint.colour).moved_to(device).eval()
        with torch.no_grad(), seeded(0):
            return torch.cat([network(x.to(device)).logits.argmax(1) for x in images.split(per_batch)]).cpu().numpy()

    def accuracy_of(predicted: np.ndarray) -> float:
        counts = np.bincount(labels)
        return float((np.bincount(labels, predicted == labels)[counts > 0] / counts[counts > 0]).mean())

    top = top_classes(model.normalize)
    accuracy = accuracy_of(np.array(class_order(classes, model.classes) or range(len(classes)))[top])
    log.info('teacher "%s" (%s): %s on %d training images', name, model.name, percent(accuracy), len(labels))
    enough = accuracy + max(_FAR_BETTER, 1.5 / len(labels) ** 0.5)  # three standard errors, at their largest
    if node.trusted:
        return
    knows_its_input = node.weights and not node.normalize and "mean" in job.models.blueprints.metadata(node.weights)
    channels = model.blueprint.input_shape(model.example.shape[1:])[0]  # type: ignore[arg-type]
    others = () if knows_its_input else (*_USUAL, job.splits.train.statistics())
    best, lines = enough, ""
    for statistics in [None, *(usual for usual in others if len(usual[0]) in (1, channels))] if enough < 1 else ():
        found = top if statistics is None else top_classes(statistics)
        stated = np.array(class_order(classes, model.classes) or range(len(classes)))[found]
        for order, predicted in [(list(model.classes), stated), *_orders(classes, found, labels)]:
            keys = {"normalize": statistics and {"mean": statistics[0], "std": statistics[1]}}
            keys["classes"] = None if tuple(order) == model.classes else order  # type: ignore[assignment]
            if (score := accuracy_of(predicted)) > best and any(keys.values()):
                best = score + 0.02  # a later, less usual guess must be clearly better
                lines = " and ".join(
                    f"`{key}: {json.dumps(value, ensure_ascii=False)}`" for key, value in keys.items() if value
                )
                lines += f", with which it gets {percent(score)}"
    guesses = accuracy <= guessing_bound(1 / len(set(labels)), len(labels))
    if guesses or lines:
        raise InputError(
            f"this teacher {'only guesses' if guesses else 'does poorly'}, with {percent(accuracy)} of the training "
            f"images right; {f'give it {lines}' if lines else 'check its weights, normalisation and class order'}. "
            "If it is meant as it is, set trusted: true on the node, or pass --no-verify"
        )
