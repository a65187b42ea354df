"""From a node to its model for one data set: blueprint, normalisation, traits and starting weights."""

import copy
import functools
import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import InputError
from ..graph import Node
from ..models import Blueprint, Factory, Network, Traits, blueprint_for, probe
from ..models.blueprint import Shape, Statistics
from ..models.weights import State, fitted, read_weights

log = logging.getLogger(__name__)
CustomModels = Mapping[str, Factory | nn.Module]
_KEPT_STATES = 32


@contextmanager
def about(name: str) -> Iterator[None]:
    """Begin errors with the node's name."""
    try:
        yield
    except InputError as error:
        raise InputError(f'node "{name}": {error}') from error


def state_digest(state: State) -> str:
    content = hashlib.sha256()
    for key, value in state.items():
        content.update(key.encode() + value.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return content.hexdigest()[:20]


class Blueprints:
    """`own` models are looked up by the node's name, and then by its `model`."""

    def __init__(self, own: CustomModels | None, allow_code: bool) -> None:
        self.own = dict(own or {})
        self._named = functools.cache(functools.partial(blueprint_for, allow_code=allow_code))
        self._own = {key: _own_blueprint(key, model) for key, model in self.own.items()}

    def _key(self, name: str, node: Node) -> str | None:
        return next((key for key in (name, node.model) if key in self.own), None)

    def instance(self, name: str, node: Node) -> nn.Module | None:
        model = self.own.get(self._key(name, node) or "")
        return model if isinstance(model, nn.Module) else None

    def of(self, name: str, node: Node) -> Blueprint:
        if key := self._key(name, node):
            return self._own[key]
        with about(name):
            if node.model is None:
                raise InputError("has no model; add one, such as `model: resnet32`")
            return self._named(node.model, node.pretrained)


def _own_blueprint(key: str, model: Factory | nn.Module) -> Blueprint:
    return Blueprint(key, (lambda: copy.deepcopy(model).cpu()) if isinstance(model, nn.Module) else model, custom=True)


@dataclass(frozen=True, eq=False)
class NodeModel:
    blueprint: Blueprint
    normalize: Statistics | None
    traits: Traits
    template: Network  # on the CPU, for shapes and for small jobs
    build: Callable[[], Network]


class NodeModels:
    def __init__(
        self,
        blueprints: Blueprints,
        classes: tuple[str, ...],
        shape: Shape,
        normalize: Statistics | None,
        device: torch.device,
    ) -> None:
        self.blueprints, self._classes, self._shape = blueprints, classes, shape
        self._normalize, self._device = normalize, device
        self._model = functools.cache(self._probed)
        self._notes = functools.cache(self._checked_notes)
        self.fresh = functools.lru_cache(_KEPT_STATES)(self._fresh)
        self.stored = functools.lru_cache(_KEPT_STATES)(self._stored)

    def of(self, name: str, node: Node) -> NodeModel:
        blueprint = self.blueprints.of(name, node)
        with about(name):
            notes = self._notes(node.weights) if node.weights else {}
            return self._model(blueprint, self._statistics(node, notes, blueprint), node.layer)

    def _checked_notes(self, path: Path) -> dict[str, Any]:
        notes = read_weights(path)[1]
        theirs = notes.get("classes", self._classes)
        if len(theirs) == len(self._classes):  # else the weights do not fit, which is said elsewhere
            differing, ours = [(a, b) for a, b in zip(theirs, self._classes, strict=True) if a != b], set(self._classes)
            if moved := [a for a, _ in differing if a in ours]:
                raise InputError(
                    f'{path}: has the class "{moved[0]}" at another place than this data; retrain it on this data'
                )
            if differing:
                log.warning('%s: its class "%s" is taken to be this data\'s "%s"', path, *differing[0])
        return notes

    def _statistics(self, node: Node, notes: dict[str, Any], blueprint: Blueprint) -> Statistics | None:
        """The node's own, else what its weights were trained with, else the job's."""
        if node.normalize:
            mean, std = node.normalize.mean, node.normalize.std
        elif "mean" in notes:
            mean, std = tuple(notes["mean"]), tuple(notes["std"])
        else:
            mean, std = blueprint.normalize or self._normalize or ((0.0,), (1.0,))
        channels = blueprint.input_shape(self._shape)[0]
        if not {len(mean), len(std)} <= {1, channels}:
            raise InputError(f"normalize: give 1 or {channels} values each for mean and std")
        return None if set(mean) == {0} and set(std) == {1} else (mean, std)

    def _probed(self, blueprint: Blueprint, normalize: Statistics | None, layer: str | None) -> NodeModel:
        def build() -> Network:
            return Network(blueprint.build(len(self._classes), self._shape, fetch=False), normalize, blueprint.colour)

        template = build()
        if blueprint.custom and set(map(id, template.parameters())) & set(map(id, build().parameters())):
            raise InputError(f'model "{blueprint.name}": the factory must build a new module each time it is called')
        example = torch.rand(2, *self._shape, generator=torch.Generator().manual_seed(0))
        try:
            traits = probe(template, example, layer)
            if self._device.type != "cpu":  # only there does work on the host stand out
                there = probe(build().moved_to(self._device), example.to(self._device), layer)
                traits = replace(traits, obstacle=there.obstacle, stochastic=there.stochastic)
        except torch.OutOfMemoryError:
            raise InputError(f'model "{blueprint.name}": does not fit the free memory of {self._device}') from None
        except InputError as error:
            raise InputError(f'model "{blueprint.name}": {error}') from error
        if traits.classes != len(self._classes):
            raise InputError(
                f'model "{blueprint.name}" gives {traits.classes} classes, and the data has {len(self._classes)}; '
                "let its factory take num_classes"
            )
        return NodeModel(blueprint, normalize, traits, template, build)

    def _on_device(self, state: State) -> State:
        return {key: value.to(self._device) for key, value in state.items()}

    def _fresh(self, model: NodeModel, seed: int) -> State:
        """The factory's own initialisation under `seed`, which reset_parameters() is not."""
        return self._on_device(model.blueprint.build(len(self._classes), self._shape, seed).state_dict())

    def _stored(self, model: NodeModel, path: Path) -> State:
        return self._on_device(fitted(read_weights(path)[0], model.template.module.state_dict(), path))
