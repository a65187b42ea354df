"""Edge losses and node penalties that run through autograd, beside the fused terms."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, first_line, imported, naming, unknown
from ..graph import Edge, Graph
from .gating import Gating, needs_correct, weighted_gates


@dataclass(frozen=True)
class NodeView:
    """What a term sees of a node. All of a source is detached, so it has `parameters` but no `module`."""

    logits: Tensor
    features: Tensor | None = None  # of the node's `layer`
    layers: Mapping[str, Tensor] = field(default_factory=dict)  # of the layers that the edge or the term names
    module: nn.Module | None = None
    _owner: nn.Module | None = None

    @property
    def parameters(self) -> dict[str, Tensor]:
        if self._owner is None:
            raise InputError('a loss reads parameters; give GraphLoss `modules=`, or add "weights" to its `inputs`')
        return {name: p if self.module is not None else p.detach() for name, p in self._owner.named_parameters()}

    def only(self, layers: Sequence[str]) -> "NodeView":
        for name in set(layers) - set(self.layers):
            raise InputError(f'a loss reads the layer "{name}"; give it in a mapping under `features=`')
        return replace(self, layers={name: self.layers[name] for name in layers})

    def detached(self) -> "NodeView":
        features = None if self.features is None else self.features.detach()
        layers = {name: values.detach() for name, values in self.layers.items()}
        return NodeView(self.logits.detach(), features, layers, None, self._owner)


Definition = Callable[..., Any]  # a function, a module, or a class of modules
EDGE_LOSSES: dict[str, Definition] = {}
PENALTIES: dict[str, Definition] = {}


def register_edge_loss(name: str, loss: Definition) -> None:
    """Let edges say `loss: name`. `loss(source, destination, labels)` gives [B] or one number."""
    EDGE_LOSSES[name] = loss


def register_penalty(name: str, penalty: Definition) -> None:
    """Let nodes say `penalty: name`. `penalty(node, labels)` gives [B] or one number."""
    PENALTIES[name] = penalty


def edge_loss(name: str, allow_code: bool) -> Definition:
    return _definition("loss", name, EDGE_LOSSES, allow_code)


def _definition(kind: str, name: str, registry: Mapping[str, Definition], allow_code: bool) -> Definition:
    if name in registry:
        return registry[name]
    if ":" in name:
        return imported(kind, name, allow_code)
    raise InputError(unknown(f"registered {kind}", name, registry))


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters


def _taken(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in offered.items() if name in _parameters(function)}


def takes_temperature(definition: Definition) -> bool:
    return "temperature" in _parameters(definition)


def declared(definition: Definition, attribute: str) -> tuple[str, ...] | None:
    """Its `inputs` or its `layers`. A module may have submodules of those names instead."""
    names = getattr(definition, attribute, None)
    return tuple(names) if isinstance(names, tuple | list) and all(isinstance(name, str) for name in names) else None


@dataclass(frozen=True, eq=False)
class Term:
    """One use of a definition: on an edge, or as a node's penalty."""

    place: str  # for messages
    key: str  # the same in every graph that has it, for its seed and its weights
    definition: Definition
    nodes: tuple[int, ...]  # the source, if it has one, and the destination
    layers: tuple[tuple[str, ...], ...]  # for each of those
    edge: Edge | None = None
    row: int | None = None  # the edge's place in the file

    def views(self, every: Sequence[NodeView] | Mapping[int, NodeView]) -> list[NodeView]:
        *source, destination = (every[n].only(layers) for n, layers in zip(self.nodes, self.layers, strict=True))
        return [*map(NodeView.detached, source), destination]

    def build(self, examples: Sequence[NodeView] | Mapping[int, NodeView] | None, copies: bool) -> "BuiltTerm":
        """A class is built with the edge's numbers, and a function or a module is called with them."""
        definition: Any = self.definition
        numbers = {} if self.edge is None else dict(self.edge.options or {})
        accepted = _parameters(definition)
        if self.edge is not None and takes_temperature(definition):
            has_one = "temperature" in numbers or accepted["temperature"].default is not inspect.Parameter.empty
            if "temperature" in self.edge.model_fields_set or not has_one:
                numbers["temperature"] = self.edge.temperature
        elif self.edge is not None and self.edge.temperature != 1:
            raise InputError(f"{self.place}: the loss has no parameter `temperature`; add one, or remove the edge's")
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
            for name in numbers.keys() - accepted.keys():
                known = accepted.keys() - {"source", "destination", "labels", "indices"}
                raise InputError(f"{self.place}: options: " + unknown("option", name, sorted(known)))
        if not inspect.isclass(self.definition):
            copies &= isinstance(definition, nn.Module)
            return BuiltTerm(self, copy.deepcopy(definition) if copies else definition, numbers)
        roles = ("source", "destination") if self.edge else ("node",)
        if examples is None and accepted.keys() & set(roles):
            raise InputError(f"{self.place}: the loss is built for its nodes' sizes; pass `examples=` to GraphLoss")
        views = {} if examples is None else dict(zip(roles, self.views(examples), strict=True))
        try:
            return BuiltTerm(self, definition(**_taken(definition, views), **numbers), {})
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.place}: {first_line(error)}") from error


class BuiltTerm(nn.Module):
    def __init__(self, term: Term, function: Callable[..., Tensor], numbers: Mapping[str, Any]) -> None:
        super().__init__()
        self.term, self.function, self._numbers = term, function, numbers
        self.reads_indices = "indices" in _parameters(function)

    def forward(self, views: Sequence[NodeView], labels: Tensor, indices: Tensor | None) -> Tensor:
        """Its mean over the batch, with `correct` applied."""
        if self.reads_indices and indices is None:
            raise InputError(f"{self.term.place}: the loss takes each sample's place in the data; pass `indices=`")
        values = self.function(*views, labels, **self._numbers, **({"indices": indices} if self.reads_indices else {}))
        if not isinstance(values, Tensor) or values.shape not in ((), labels.shape):
            raise InputError(f"{self.term.place}: the loss must return a tensor of one number, or one for each sample")
        if self.term.edge is not None and needs_correct(self.term.edge):
            values = values * (views[0].logits.argmax(-1) == labels)
        return values.float().mean()


def terms_of(graph: Graph, allow_code: bool = False) -> tuple[Term, ...]:
    """The edges' terms in file order, and then the penalties."""
    found = []
    for row, edge in enumerate(graph.edges):
        if edge.live and edge.loss:
            with naming(place := f"edge {row + 1} ({edge})"):
                definition = edge_loss(edge.loss, allow_code)
            nodes = graph.names.index(edge.source), graph.names.index(edge.destination)
            layers = edge.layers or declared(definition, "layers") or ()
            key = f"{edge} ({edge.loss})"
            found.append(Term(place, key, definition, nodes, (edge.source_layers or layers, layers), edge, row))
    for index, (name, node) in enumerate(graph.nodes.items()):
        if node.penalty:
            with naming(place := f'node "{name}"'):
                definition = _definition("penalty", node.penalty, PENALTIES, allow_code)
            layers = declared(definition, "layers") or ()
            found.append(Term(place, f"{name} ({node.penalty})", definition, (index,), (layers,)))
    return tuple(found)


class CustomLosses(nn.ModuleList):
    """A graph's built terms, under their gates."""

    def __init__(self, terms: Collection[BuiltTerm]) -> None:
        super().__init__(terms)
        self.built = tuple(terms)
        self._gates = weighted_gates([built.term.edge for built in terms if built.term.edge is not None])
        self._gatings: dict[torch.device, Gating] = {}

    def forward(
        self, views: Sequence[NodeView], labels: Tensor, indices: Tensor | None, progress: Tensor
    ) -> list[Tensor]:
        if progress.device not in self._gatings:
            self._gatings[progress.device] = Gating(self._gates, progress.device)
        values = [built(built.term.views(views), labels, indices) for built in self.built]
        gates = self._gatings[progress.device](progress) if self._gates else ()
        return [gate * value for gate, value in zip(gates, values, strict=False)] + values[len(self._gates) :]
