"""`Job`: all that a job's graphs share."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..data import DataLike, open_data
from ..engine import Batches, StepPlan, compile_plan
from ..engine.compiling import pays_to_compile
from ..errors import InputError, naming
from ..files import FORMAT
from ..graph import ENSEMBLE, Graph, Node, Optimization
from ..hardware import evaluation_pixels, pick_device, pick_precision
from ..models.blueprint import Blueprint, Shape
from .inheritance import data_places, split_as_format_1, stored_job
from .node_models import Blueprints, CustomModels, NodeModel, NodeModels
from .recipes import SMALL, scaled
from .settings import FINE_TUNING, Settings
from .splits import Splits, splits_for

log = logging.getLogger(__name__)
_FORMAT_1_LR = 1e-3  # the default of every optimizer but SGD


@dataclass(frozen=True, eq=False)
class Job:
    settings: Settings  # with every value filled in
    asked: Mapping[str, Any]  # those that the caller gave
    splits: Splits
    models: NodeModels
    nodes: tuple[tuple[str, Node], ...]  # every node that it may run
    batches: Batches
    device: torch.device
    steps: float  # about how many it will take
    allow_code: bool
    folder: Path | None = None
    format: int = FORMAT  # this and `version` are those that it began under
    version: str = __version__

    def describe(self) -> None:
        settings = self.settings
        pixels = {"auto": "normalised input for new built-in models", True: "normalised input", False: "raw pixels"}
        self.splits.describe()
        log.info(
            "recipe %s: %d epochs, batch %d, %s at lr %g, %s schedule, %g epochs of warm-up, %s",
            *(settings.recipe, settings.epochs, settings.batch_size, settings.optimizer, settings.base_lr),
            *(settings.schedule, settings.warmup, pixels[settings.normalize]),
        )

    def metadata(self, folder: Path) -> dict[str, Any]:
        """Kept in each of its folders, for the commands that start from there."""
        data = {**data_places(self.splits.data, folder), "by_position": self.splits.data.by_position}
        return {"format": self.format, "version": self.version, **data} | {
            "source": self.splits.train.source_digest,
            "shape": self.batches.sample,
            "asked": self.asked,
        }

    def optimization(self, name: str, node: Node) -> Optimization:
        options = self.settings.overridden_by(node.training)
        if self.settings.recipe == "auto" and node.training.implies_steps:
            options = options.model_copy(update={"schedule": "step"})
        default = _FORMAT_1_LR if self.format == 1 and options.optimizer != "sgd" else options.base_lr
        lr = options.lr or default
        if self.models.blueprints.of(name, node).pretrained and node.training.lr is None:
            same_optimizer = options.optimizer == self.settings.optimizer
            lr = (same_optimizer and self.settings.pretrained_lr) or options.lr or default * FINE_TUNING
        milestones, epochs = options.milestones or (), self.settings.epochs
        milestones = milestones if self.format == 1 else tuple(scaled(milestones, epochs, epochs))
        return options.model_copy(update={"lr": lr, "milestones": milestones})

    def compiles(self, model: NodeModel) -> bool:
        if self.settings.compile is not None:
            return self.settings.compile
        return pays_to_compile(model.template.module, model.traits.values * self.batches.size, self.steps)

    def needs_teaching(self, name: str, node: Node) -> bool:
        """Whether the node, if frozen, has to be trained alone first."""
        if node.weights:
            return node.weights in self.splits.retrained
        return not node.stage and self.models.blueprints.instance(name, node) is None

    def plan(self, graph: Graph, staged: Mapping[str, NodeModel] | None = None) -> StepPlan:
        """`staged` has the models of the nodes that come from earlier stages."""
        models = {name: (staged or {}).get(name) or self.models.of(name, node) for name, node in graph.nodes.items()}
        options = {name: self.optimization(name, node) for name, node in graph.nodes.items()}
        compiled = [name for name, model in models.items() if self.compiles(model)]
        options[ENSEMBLE] = self.settings
        return compile_plan(
            graph, models, options, self.batches.size, self.device, compiled=compiled, allow_code=self.allow_code
        )


def resolve_job(
    data: DataLike,
    given: Settings,
    nodes: Iterable[tuple[str, Node]],
    folder: Path | None = None,
    *,
    models: CustomModels | None = None,
    allow_code: bool = False,
    validation: float | None = None,
    runs: float = 1,
) -> Job:
    """`runs` is its work, in whole runs. A job that `folder` already holds keeps the settings that it began with."""
    device, blueprints, nodes = pick_device(given.device), Blueprints(models, allow_code), tuple(nodes)
    used, supplied = [blueprints.of(name, node) for name, node in nodes], {}
    for name, node in nodes:
        if node.weights:
            with naming(f'node "{name}"'):
                supplied[node.weights] = blueprints.metadata(node.weights)
    data, stored = open_data(data), stored_job(folder)
    began = {"format": stored["format"], "version": stored["version"]} if stored else {}
    data = data.as_format_1() if stored and split_as_format_1(stored) else data

    size = given.size_for(data, used)
    shape, settings = (data.channels, *size), given.with_augmentation(data, size)
    stored_size, unchecked = settings.augmentation.stored_size(size), began.get("format") == 1
    trusted = {node.weights for _, node in nodes if node.weights and node.trusted}
    splits = splits_for(data, stored_size, shape, validation, settings.seed, None if unchecked else supplied, trusted)
    images, held_out = len(splits.train), len(splits.held_out)
    if not (continued := stored and given.continuing(stored)):
        before = stored["identity"].get("settings", {}) if stored else {}
        settings = settings.having(recipe=given.asked.get("recipe", before.get("recipe", "auto")))
        depth = _depth(nodes, used, len(data.classes), shape) if settings.recipe == "auto" else math.inf
        settings = settings.with_recipe(images, min(*size, *data.size) <= SMALL, depth)
        if unchecked and given.milestones is None:  # format 1 did not put them off
            settings = settings.having(milestones=before.get("milestones"))
    settings = continued or settings
    if splits.name != "test" and images < settings.batch_size <= images + held_out:  # only our split made it too large
        settings = settings.having(batch_size=max(2, images))
    if images < settings.batch_size:
        raise InputError(
            f"{data.name}: has {images} training images, fewer than a batch of {settings.batch_size}; "
            "lower --batch-size"
        )

    evaluation_size = math.ceil(held_out / math.ceil(held_out / max(2, evaluation_pixels(device) // math.prod(size))))
    batches = Batches(shape, settings.batch_size, evaluation_size, pick_precision(settings.precision, device))
    probed = NodeModels(blueprints, splits.data.classes, shape, splits.train.statistics, settings.normalize, device)
    steps = runs * settings.epochs * (images // settings.batch_size)
    return Job(settings, given.asked, splits, probed, nodes, batches, device, steps, allow_code, folder, **began)


def _depth(nodes: Sequence[tuple[str, Node]], blueprints: Sequence[Blueprint], classes: int, shape: Shape) -> float:
    """The most weight layers in a network that brings no weights. Only custom models can have few."""
    new = {blueprint: name for (name, node), blueprint in zip(nodes, blueprints, strict=True) if not node.weights}
    if not new or not all(blueprint.custom for blueprint in new):
        return math.inf
    depths = [1]
    for blueprint, name in new.items():
        with naming(f'node "{name}"'):
            depths.append(sum(parameter.ndim > 1 for parameter in blueprint.build(classes, shape).parameters()))
    return max(depths)
