"""Measuring a supplied teacher on training images, before it teaches."""

import functools
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..engine import StepPlan
from ..errors import InputError
from ..figures import guessing_bound, percent
from ..graph import ENSEMBLE, Node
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


def reads_logits(plan: StepPlan, name: str) -> bool:
    """Whether the node's predictions count, and not only its maps or features."""
    graph = plan.graph
    edges = [edge for edge in graph.live_edges if edge.source == name]
    combined = name in graph.members and (graph.target == ENSEMBLE or uses_ensemble(graph))
    fused = any((edge.prob != "none" and not edge.loss) or needs_correct(edge) for edge in edges)
    return combined or fused or name in plan.logits_read


def _sample(job: Job, count: int) -> tuple[Tensor, np.ndarray]:
    """Training images, as evenly over the classes as they allow."""
    split = job.splits.train
    rows = np.random.default_rng(0).permutation(split.rows)
    rows = rows[np.argsort(split.labels[rows], kind="stable")]
    labels = split.labels[rows]
    rows = rows[np.argsort(np.arange(len(rows)) - np.searchsorted(labels, labels), kind="stable")[:count]]
    return job.settings.augmentation.as_evaluated(split.images[rows], job.batches.sample), split.labels[rows]


def _named(classes: Sequence[str], order: Sequence[str], top: np.ndarray) -> np.ndarray:
    """The classes that the `top` logits stand for, if the logits are in `order`."""
    return np.array(class_order(classes, order) or range(len(order)))[top]


def _accuracy(predicted: np.ndarray, labels: np.ndarray) -> float:
    """The mean over the classes."""
    counts = np.bincount(labels)
    return float((np.bincount(labels, predicted == labels)[counts > 0] / counts[counts > 0]).mean())


def _orders(
    classes: Sequence[str], stated: Sequence[str], top: np.ndarray, labels: np.ndarray
) -> Iterator[tuple[Sequence[str], np.ndarray]]:
    """Orders that the logits may have, each with the predictions that it would give."""
    from scipy.optimize import linear_sum_assignment

    for order in (stated, classes, sorted(classes), sorted(classes, key=str.casefold)):
        yield order, _named(classes, order, top)
    if len(labels) >= 4 * len(classes):

        def matching(part: np.ndarray) -> np.ndarray:
            counts = np.zeros((len(classes),) * 2)
            np.add.at(counts, (top[part], labels[part]), 1)
            return linear_sum_assignment(counts, maximize=True)[1]

        half = np.random.default_rng(0).random(len(top)) < 0.5  # each half is scored by the other's matching
        yield [classes[k] for k in matching(half | ~half)], np.where(half, matching(~half)[top], matching(half)[top])


def _mend(
    job: Job, model: NodeModel, run: Callable[[Statistics | None], np.ndarray], labels: np.ndarray, least: float
) -> str | None:
    """The node's keys with which the teacher does best, if that is above `least`. `run` gives its top logits."""
    classes, channels, found = job.splits.data.classes, 3 if model.blueprint.colour else job.batches.sample[0], None
    usual = [pair for pair in (*_USUAL, job.splits.train.statistics()) if len(pair[0]) in (1, channels)]
    for statistics in (model.normalize, *usual):
        top = run(statistics)
        for order, predicted in _orders(classes, model.classes, top, labels):
            if (score := _accuracy(predicted, labels)) > least:
                least = score + 0.02  # a later, less usual guess must be clearly better
                keys: dict[str, Any] = {} if tuple(order) == model.classes else {"classes": order}
                if statistics and statistics is not model.normalize:
                    keys["normalize"] = {"mean": statistics[0], "std": statistics[1]}
                lines = " and ".join(f"`{key}: {json.dumps(x, ensure_ascii=False)}`" for key, x in keys.items())
                found = f"give it {lines}, with which it gets {percent(score)}"
    return found


def check_teacher(job: Job, name: str, node: Node, model: NodeModel) -> None:
    """Show its accuracy. Stop if it only guesses, or does far better with other input or another class order."""
    if not job.settings.verify or job.format == 1:
        return
    images, labels = _sample(job, int(np.clip(_VALUES // max(1, model.traits.values), _LEAST_IMAGES, _MOST_IMAGES)))
    module, per_batch = model.build().module, max(1, evaluation_pixels(job.device) // images[0, 0].numel())
    module.load_state_dict(job.models.stored(model, node.weights) if node.weights else job.models.fresh(model, 0))

    @functools.cache
    def top_logits(statistics: Statistics | None) -> np.ndarray:
        network = Network(module, statistics, model.blueprint.colour).moved_to(job.device).eval()
        with torch.no_grad(), seeded(0):
            return (
                torch.cat([network(x.to(job.device)).logits.argmax(1) for x in images.split(per_batch)]).cpu().numpy()
            )

    accuracy = _accuracy(_named(job.splits.data.classes, model.classes, top_logits(model.normalize)), labels)
    log.info('teacher "%s" (%s): %s on %d training images', name, model.name, percent(accuracy), len(labels))
    if node.trusted:
        return
    least = accuracy + max(_FAR_BETTER, 1.5 / len(labels) ** 0.5)  # three standard errors, at their largest
    metadata = job.models.blueprints.metadata(node.weights) if node.weights else {}
    described = set(metadata.get("classes", ())) == set(model.classes) and not (node.normalize or node.classes)
    mend = None if described or least >= 1 else _mend(job, model, top_logits, labels, least)
    guesses = accuracy <= guessing_bound(1 / len(set(labels)), len(labels))
    if guesses or mend:
        raise InputError(
            f"this teacher {'only guesses' if guesses else 'does poorly'}, with {percent(accuracy)} of the training "
            f"images right; {mend or 'check its weights, normalisation and class order'}. "
            "If it is meant as it is, set trusted: true on the node, or pass --no-verify"
        )
