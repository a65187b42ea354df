"""From a node to its model for one data set: blueprint, normalisation, class order, traits and starting weights."""

import copy
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..engine import ProbedModel
from ..errors import InputError, naming, unknown
from ..graph import Node
from ..models import Blueprint, Factory, Network, blueprint_for, probe
from ..models.blueprint import Shape, Statistics
from ..models.weights import State, fitted, read_weights

log = logging.getLogger(__name__)
CustomModels = Mapping[str, Factory | nn.Module]
Classes = tuple[str, ...]
_KEPT_STATES = 32


class Blueprints:
    """`custom` models are looked up by the node's name, and then by its `model`."""

    def __init__(self, custom: CustomModels | None, allow_code: bool) -> None:
        self._given = dict(custom or {})
        self._named = functools.cache(functools.partial(blueprint_for, allow_code=allow_code))
        self._custom = {key: _custom_blueprint(key, model) for key, model in self._given.items()}
        self.metadata: Callable[[Path], dict[str, Any]] = functools.cache(lambda path: read_weights(path)[1])

    def _key(self, name: str, node: Node) -> str | None:
        return next((key for key in (name, node.model) if key in self._given), None)

    def instance(self, name: str, node: Node) -> nn.Module | None:
        model = self._given.get(self._key(name, node) or "")
        return model if isinstance(model, nn.Module) else None

    def of(self, name: str, node: Node) -> Blueprint:
        if key := self._key(name, node):
            return self._custom[key]
        with naming(f'node "{name}"'):
            if node.model is None:
                raise InputError("has no model; add one, such as `model: resnet32`")
            return self._named(node.model, node.pretrained)


def _custom_blueprint(key: str, model: Factory | nn.Module) -> Blueprint:
    return Blueprint(key, (lambda: copy.deepcopy(model).cpu()) if isinstance(model, nn.Module) else model, custom=True)


def class_order(of_module: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """For a `Network`."""
    place = {name: number for number, name in enumerate(of_module)}
    return None if tuple(of_module) == tuple(wanted) else [place[name] for name in wanted]


@dataclass(frozen=True, eq=False)
class NodeModel(ProbedModel):
    blueprint: Blueprint
    normalize: Statistics | None
    classes: Classes  # in the order of the module's logits


class NodeModels:
    def __init__(
        self,
        blueprints: Blueprints,
        classes: Classes,
        shape: Shape,
        statistics: Callable[[], Statistics],
        normalize: bool | str,
        device: torch.device,
    ) -> None:
        self.blueprints, self._classes, self._shape = blueprints, classes, shape
        self._statistics, self._normalize, self._device = functools.cache(statistics), normalize, device
        self._model = functools.cache(self._probed)
        self._stored_classes = functools.cache(self._classes_in)
        self.fresh = functools.lru_cache(_KEPT_STATES)(self._fresh)
        self.stored = functools.lru_cache(_KEPT_STATES)(self._stored)

    def of(self, name: str, node: Node) -> NodeModel:
        blueprint = self.blueprints.of(name, node)
        with naming(f'node "{name}"'):
            classes = self._stored_classes(node.weights) if node.weights and not node.classes else self._stated(node)
            return self._model(blueprint, self._normalization(node, blueprint), classes, node.layer)

    def _stated(self, node: Node) -> Classes:
        for stranger in set(node.classes or ()) - set(self._classes):
            raise InputError("classes: the data has " + unknown("class", stranger, self._classes))
        if node.classes and sorted(node.classes) != sorted(self._classes):
            raise InputError(f"classes: list each of the data's {len(self._classes)} classes once")
        return node.classes or self._classes

    def _classes_in(self, path: Path) -> Classes:
        """Classes match by name. One that the data does not have may have been renamed, if it has kept its place."""
        theirs, ours = tuple(self.blueprints.metadata(path).get("classes", self._classes)), set(self._classes)
        if len(theirs) != len(ours):  # the weights do not fit, which is said elsewhere
            return self._classes
        if set(theirs) == ours:
            return theirs
        differing = [(a, b) for a, b in zip(theirs, self._classes, strict=True) if a != b]
        if moved := [a for a, _ in differing if a in ours]:
            raise InputError(
                f'{path}: has the class "{moved[0]}" at another place than this data, and other names; give the node '
                "`classes`, this data's names in the order of its logits"
            )
        log.warning('%s: its class "%s" is taken to be this data\'s "%s"', path, *differing[0])
        return self._classes

    def _normalization(self, node: Node, blueprint: Blueprint) -> Statistics | None:
        """The node's own, else what its weights were trained with, else the job's."""
        metadata = self.blueprints.metadata(node.weights) if node.weights else {}
        # Supplied weights and the user's code may expect pixels as they are, so `auto` leaves those alone.
        by_the_job = not (node.weights or blueprint.custom) if self._normalize == "auto" else self._normalize
        if node.normalize:
            mean, std = node.normalize.mean, node.normalize.std
        elif "mean" in metadata:
            mean, std = tuple(metadata["mean"]), tuple(metadata["std"])
        else:
            mean, std = blueprint.normalize or (self._statistics() if by_the_job else ((0.0,), (1.0,)))
        channels = blueprint.input_shape(self._shape)[0]
        if not {len(mean), len(std)} <= {1, channels}:
            raise InputError(f"normalize: give 1 or {channels} values each for mean and std")
        return None if set(mean) == {0} and set(std) == {1} else (mean, std)

    def _probed(
        self, blueprint: Blueprint, normalize: Statistics | None, classes: Classes, layer: str | None
    ) -> NodeModel:
        def build() -> Network:
            module = blueprint.build(len(classes), self._shape, fetch=False)
            return Network(module, normalize, blueprint.colour, class_order(classes, self._classes))

        template, place = build(), f'model "{blueprint.name}"'
        if blueprint.custom and set(map(id, template.parameters())) & set(map(id, build().parameters())):
            raise InputError(f"{place}: the factory must build a new module each time it is called")
        example = torch.rand(2, *self._shape, generator=torch.Generator().manual_seed(0))
        try:
            with naming(place):
                traits = probe(template, example, layer)
                if self._device != example.device:  # only there does work on the host stand out
                    there = probe(build().moved_to(self._device), example.to(self._device), layer)
                    traits = replace(traits, obstacle=there.obstacle, stochastic=there.stochastic)
        except torch.OutOfMemoryError:
            raise InputError(f"{place}: does not fit the free memory of {self._device}") from None
        if traits.classes != len(classes):
            raise InputError(
                f"{place} gives {traits.classes} classes, and the data has {len(classes)}; "
                "let its factory take num_classes"
            )
        return NodeModel(blueprint.name, traits, template, example, build, blueprint, normalize, classes)

    def _on_device(self, state: State) -> State:
        state.update({key: value.to(self._device) for key, value in state.items()})  # it keeps the layers' versions
        return state

    def _fresh(self, model: NodeModel, seed: int) -> State:
        """The factory's own initialisation under `seed`, which reset_parameters() is not."""
        return self._on_device(model.blueprint.build(len(self._classes), self._shape, seed).state_dict())

    def _stored(self, model: NodeModel, path: Path) -> State:
        return self._on_device(fitted(read_weights(path)[0], model.template.module.state_dict(), path))
