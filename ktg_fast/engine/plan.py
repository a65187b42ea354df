"""A graph compiles to a step plan: what each node must put out, and which terms run beside the fused loss."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, unknown
from ..graph import ENSEMBLE, Graph, Optimization
from ..loss.custom import BuiltTerm, NodeView, Term, declared, terms_of
from ..loss.maps import common_size
from ..loss.module import smoothing_of
from ..models import Network, Traits
from ..models.probe import restoring
from ..seeding import seeded
from .optimizer import baked_in

LOGITS, AUX, MAP, LAYER = "logits", "aux", "map", "layers/"  # the names of a node's outputs
Shapes = dict[str, tuple[int, ...]]  # of one sample
_INPUTS = {"logits": "logits", "features": "features", "parameters": "weights", "module": "weights"}  # by attribute
_SOURCE_LOGITS = "source logits"


@dataclass(frozen=True, eq=False)
class ProbedModel:
    name: str
    traits: Traits
    template: Network  # for shapes and small jobs
    example: Tensor  # two samples, on the template's device
    build: Callable[[], Network]


@dataclass(frozen=True)
class SlotSpec:
    """All that a capture bakes in. Slots with equal specs can stand in for one another."""

    model: ProbedModel
    optimization: Optimization | None  # None for a frozen node
    outputs: tuple[tuple[str, tuple[int, ...]], ...]
    batch_stats: bool = False
    power: float = 2.0
    attached: bool = False  # a term reads weights, so autograd must reach them, and nothing is captured or folded
    compiled: bool = False
    tiling: str | None = None  # of the fused kernels, if it runs on them


@dataclass(frozen=True)
class StepPlan:
    graph: Graph
    slots: tuple[SlotSpec, ...]
    optimization: tuple[Optimization, ...]  # of each node, with its lr and schedule
    smoothing: tuple[float, ...]  # of each node, and then of the ensemble
    terms: tuple[Term, ...]
    logits_read: frozenset[str]  # the nodes whose logits those terms learn from

    @property
    def reads_weights(self) -> bool:
        return self.slots[0].attached

    def views(self, outputs: Sequence[Mapping[str, Tensor]], modules: Sequence[nn.Module] = ()) -> list[NodeView]:
        return [
            _view(named, spec.model.traits, modules[n] if modules else None)
            for n, (named, spec) in enumerate(zip(outputs, self.slots, strict=True))
        ]

    def examples(self, size: int, device: torch.device, modules: Sequence[nn.Module] = ()) -> list[NodeView]:
        """Views of the right shapes, with random values."""
        return self.views([_random(dict(spec.outputs), size, device) for spec in self.slots], modules)


def map_size(name: str, traits: Traits) -> tuple[int, int]:
    if traits.map_size is None:
        raise InputError(f'node "{name}": has an attention edge but no feature map; name a `layer` that gives one')
    return traits.map_size


def compile_plan(
    graph: Graph,
    models: Mapping[str, ProbedModel],
    optimization: Mapping[str, Optimization],
    batch_size: int,
    device: torch.device,
    *,
    compiled: Collection[str] = (),
    allow_code: bool = False,
) -> StepPlan:
    """`optimization` is for each node, and for the ensemble."""
    names, trained, terms = graph.names, graph.trained, terms_of(graph, allow_code)
    sizes = {name: map_size(name, models[name].traits) for name in graph.attending}
    common = common_size(graph.attention.windows, sizes.values()) if sizes else ()
    layers, inputs = _needs_of(terms, [models[name] for name in names], batch_size, device)
    slots = []
    for (name, node), wanted in zip(graph.nodes.items(), layers, strict=True):
        traits = models[name].traits
        outputs: Shapes = {LOGITS: (traits.classes,)}
        outputs |= {AUX: (traits.classes,)} if traits.aux and name in trained else {}
        outputs |= {MAP: common} if name in sizes else {}
        slots.append(
            SlotSpec(
                models[name],
                baked_in(optimization[name]) if name in trained else None,
                (*outputs.items(), *sorted(wanted.items())),
                batch_stats=node.batch_stats and name not in trained,
                power=graph.attention.power if name in sizes else 2.0,
                attached=any("weights" in read for read in inputs.values()),
                compiled=name in compiled,
            )
        )
    smoothing = smoothing_of(graph, {name: optimization[name].label_smoothing for name in (*names, ENSEMBLE)})
    sources = frozenset(term.edge.source for term in terms if term.edge and _SOURCE_LOGITS in inputs[term])
    return StepPlan(graph, tuple(slots), tuple(optimization[name] for name in names), tuple(smoothing), terms, sources)


def dry_run(built: BuiltTerm, views: Sequence[NodeView]) -> Tensor:
    """Call a term on its own nodes' `views`, with made-up labels."""
    size, classes = views[-1].logits.shape
    indices = torch.arange(size, device=views[-1].logits.device)
    with torch.enable_grad():
        return built(views, indices % classes, indices)


def _random(shapes: Shapes, size: int, device: torch.device) -> dict[str, Tensor]:
    return {name: torch.randn(size, *shape).to(device).requires_grad_() for name, shape in shapes.items()}


def _view(outputs: Mapping[str, Tensor], traits: Traits, module: nn.Module | None) -> NodeView:
    layers = {name.removeprefix(LAYER): values for name, values in outputs.items() if name.startswith(LAYER)}
    return NodeView(outputs[LOGITS], layers.get(traits.layer or ""), layers, module, module)


def _layer_shapes(term: Term, model: ProbedModel, layers: Sequence[str]) -> Shapes:
    known = dict(model.template.module.named_modules())
    for name in set(layers) - known.keys():
        raise InputError(f"{term.place}: {model.name} has " + unknown("layer", name, filter(None, known)))
    with restoring(model.template), torch.no_grad():
        found = model.template.train()(model.example, [*layers, *filter(None, [model.traits.layer])]).features
    for name in set(layers) - found.keys():
        raise InputError(f'{term.place}: the layer "{name}" of {model.name} gives no tensor; name one that does')
    return {LAYER + name: tuple(values.shape[1:]) for name, values in found.items()}


@seeded(0)
def _needs_of(
    terms: Sequence[Term], models: Sequence[ProbedModel], size: int, device: torch.device
) -> tuple[list[Shapes], dict[Term, set[str]]]:
    """The layers that the terms read of each node, and each term's inputs."""
    needs, every = [Shapes() for _ in models], {}
    for term in terms:
        shapes = {n: _layer_shapes(term, models[n], own) for n, own in zip(term.nodes, term.layers, strict=True)}
        outputs = {n: _random(shapes[n] | {LOGITS: (models[n].traits.classes,)}, size, device) for n in shapes}
        inputs = every[term] = _inputs_of(term, {n: _view(outputs[n], models[n].traits, None) for n in shapes}, device)
        for n, own in zip(term.nodes, term.layers, strict=True):
            needs[n] |= (
                shapes[n] if inputs & {"features", "weights"} else {LAYER + k: shapes[n][LAYER + k] for k in own}
            )
    return needs, every


def _inputs_of(term: Term, examples: Mapping[int, NodeView], device: torch.device) -> set[str]:
    """What the term declares, or else what it names or is seen to read."""
    stated = declared(term.definition, "inputs")
    for name in set(stated or ()) - set(_INPUTS.values()):
        raise InputError(f"{term.place}: inputs: " + unknown("input", name, dict.fromkeys(_INPUTS.values())))
    if stated and "weights" in stated:
        return {*stated, *[_SOURCE_LOGITS] * ("logits" in stated)}
    built, inputs = term.build(examples, copies=True).to(device), set(stated or ())
    if stated is None and inspect.isfunction(term.definition):
        inputs = {_INPUTS[name] for name in term.definition.__code__.co_names if name in _INPUTS}

    class Watched(NodeView):
        def __getattribute__(self, name: str) -> Any:
            inputs.update([_INPUTS[name]] if name in _INPUTS else ())
            inputs.update([_SOURCE_LOGITS] if name == "logits" and self is views[0] else ())
            return super().__getattribute__(name)

    views = [Watched(**vars(view)) for view in term.views(examples)]
    try:
        dry_run(built, views)
    except Exception:  # what else it reads is unknown, so it gets everything. A real fault shows at the first step.
        inputs |= {"weights", *[_SOURCE_LOGITS] * ("logits" in inputs)}
    return inputs
