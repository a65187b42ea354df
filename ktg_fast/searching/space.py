"""The search space: a choice of model for each node, and of gate, loss and temperature for each edge."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PrivateAttr, model_validator

from ..errors import InputError, unknown
from ..graph import ENSEMBLE, LABEL, Edge, Graph, Node
from ..graph.document_model import DocumentModel, Frozen, FrozenDict, Listed, Text
from ..graph.schema import Attention, Ensemble, GateName, Layers, Name, Reference, Temperature, Weight

MAX_SEARCH_NODES = 32
PAPER_GATES = ("through", "cutoff", "linear", "correct")
PAPER_MODELS = ("resnet32", "resnet110", "wrn28_2")
LOSSES = {
    f"{terms}-{direction}": {
        "prob": direction if terms != "attention" else "none",
        "attention": direction if terms != "prob" else "none",
    }
    for terms in ("prob", "attention", "both")
    for direction in ("closer", "apart")
}
Params = Mapping[str, Any]
_OPTION = "options."


def _loss_name(text: str) -> str:
    plain = text.strip().lower().replace("_", "-").replace(" ", "-")
    return plain if plain in LOSSES else text


def _distinct(values: tuple) -> tuple:
    if not values:
        raise ValueError("give at least one choice")
    return tuple(dict.fromkeys(values))


Choices = AfterValidator(_distinct)
Gates = Annotated[tuple[GateName, ...], Listed, Choices]
Losses = Annotated[tuple[Annotated[str, AfterValidator(_loss_name)], ...], Listed, Choices]
Temperatures = Annotated[tuple[Temperature, ...], Listed, Choices]
Weights = Annotated[tuple[Weight, ...], Listed, Choices]


class SpaceNode(Node):
    model: Annotated[tuple[Text, ...], Listed, Choices]  # type: ignore[assignment]
    frozen: bool | None = None  # no edge may lead to it. By default, a node with `weights` is.

    @property
    def is_frozen(self) -> bool:
        return self.weights is not None if self.frozen is None else self.frozen

    @model_validator(mode="after")
    def _searchable(self) -> Self:
        if self.stage or (self.weights and len(self.model) > 1):
            raise ValueError("a searched node has no `stage`, and `weights` fit only one model")
        return self

    def with_model(self, model: str, trained: bool = True) -> Node:
        left_out = {"model", "frozen"} if trained else {"model", "frozen", "penalty"}
        given = {key: getattr(self, key) for key in Node.model_fields if key in self.model_fields_set - left_out}
        return Node.model_construct(model=model, **given)


class SpaceEdge(DocumentModel):
    """Choices for one edge, in place of the space's."""

    source: Reference = Field(alias="from")
    destination: Reference = Field(alias="to")
    gate: Gates | None = None
    loss: Losses | None = None
    temperature: Temperatures | None = None
    weight: Weights = (1.0,)
    attention_weight: Weights = (1.0,)
    options: Annotated[dict[str, Annotated[tuple[bool | int | float | str, ...], Listed, Choices]], Frozen] = (
        FrozenDict()
    )
    layers: Layers | None = None  # these three are for a custom loss
    source_layers: Layers | None = None


@functools.lru_cache(4096)
def _edge(source: str, destination: str, picks: FrozenDict[str, Any], tempered: bool) -> Edge:
    """Without the values that make no difference, so that equal edges are equal."""
    gate, loss = picks["gate"], picks["loss"]
    values = {"gate": "through" if source == LABEL and gate == "correct" else gate, "weight": picks["weight"]}
    if source != LABEL:
        values |= LOSSES.get(loss, {"loss": loss})
        values["temperature"] = picks["temperature"] if values.get("prob", "none") != "none" else 1.0
        values["attention_weight"] = picks["attention_weight"] if values.get("attention", "none") != "none" else 1.0
    if "loss" in values:
        options = {key.removeprefix(_OPTION): value for key, value in picks.items() if key.startswith(_OPTION)}
        values |= {"options": options or None} | {key: picks.get(key) for key in ("layers", "source_layers")}
    changed = {key: value for key, value in values.items() if value != Edge.model_fields[key].default}
    changed |= {"temperature": picks["temperature"]} if tempered else {}  # even 1, in place of the loss's own default
    return Edge.from_dict({"from": source, "to": destination, **changed}, place=f"edge {source} → {destination}")


class Space(DocumentModel):
    nodes: Annotated[dict[Name, SpaceNode], Frozen] = Field(min_length=1, max_length=MAX_SEARCH_NODES)
    target: Reference = ""
    gates: Gates = PAPER_GATES
    losses: Losses | None = None
    temperatures: Temperatures = (1.0,)
    edges: tuple[SpaceEdge, ...] = ()
    attention: Attention = Attention()
    ensemble: Ensemble = Ensemble()
    _tempered: frozenset[str] = PrivateAttr(frozenset())

    def with_temperature_for(self, losses: Iterable[str]) -> Self:
        """The custom losses that take a temperature. For the others it makes no difference."""
        space = self.model_copy()
        space._tempered = frozenset(losses)
        return space

    @classmethod
    def of_papers(cls, nodes: int, target: str, models: Sequence[str]) -> "Space":
        """`target` is the target's model, or "ensemble"."""
        if not 1 <= nodes <= MAX_SEARCH_NODES:
            raise InputError(f"nodes: a search takes 1 to {MAX_SEARCH_NODES}, not {nodes}")
        if target.lower() == ENSEMBLE:
            return cls.from_dict(
                {"nodes": {f"net{i + 1}": {"model": models} for i in range(nodes)}, "target": ENSEMBLE}
            )
        return cls.from_dict(
            {"nodes": {"target": {"model": target}} | {f"aux{i}": {"model": models} for i in range(1, nodes)}}
        )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.target:
            object.__setattr__(self, "target", next(iter(self.nodes)))
        seen = set()
        for number, edge in enumerate(self.edges, 1):
            pair, place = (edge.source, edge.destination), f"edge {number} ({edge.source} → {edge.destination}): "
            for end in pair:
                if end not in (known := [*self.nodes, LABEL, ENSEMBLE]):
                    raise ValueError(place + unknown("node", end, known))
            if pair in seen:
                raise ValueError(place + "is listed twice; keep one")
            if edge.destination in self.nodes and self.nodes[edge.destination].is_frozen and edge.gate != ("cutoff",):
                raise ValueError(place + "leads to a frozen node; give that node `frozen: false`")
            if edge.source == LABEL and (edge.loss or edge.temperature):
                raise ValueError(place + "a label edge is cross-entropy; remove `loss` and `temperature`")
            seen.add(pair)
        # The fullest graph meets the graph file's own rules, and with it every other.
        edges = [self._open_edge(pair, loss) for pair, options in self.options.items() for loss in options["loss"]]
        fullest = {(edge.source, edge.destination): edge for edge in edges}
        nodes = {name: {} for name in self.nodes}  # type: ignore[var-annotated]
        document = {
            "nodes": nodes,
            "target": self.target,
            "edges": list(fullest.values()),
            "ensemble": self.ensemble,
        }
        try:
            Graph.from_dict(document)
        except InputError as error:
            raise ValueError(str(error).removeprefix("graph: ")) from None
        return self

    def _open_edge(self, pair: tuple[str, str], loss: str) -> Edge:
        picks = {key: values[0] for key, values in self.options[pair].items()} | {"gate": "through", "loss": loss}
        return self._picked_edge(pair, picks)

    def _picked_edge(self, pair: tuple[str, str], picks: Params) -> Edge:
        tempered = picks["loss"] in self._tempered and (
            "temperatures" in self.model_fields_set
            or any(edge.temperature for edge in self.edges if (edge.source, edge.destination) == pair)
        )
        return _edge(*pair, FrozenDict(picks), tempered)

    @functools.cached_property
    def options(self) -> FrozenDict[tuple[str, str], dict[str, tuple]]:
        """Each edge that can be live, and its choices."""
        pairs = [(s, d) for d, node in self.nodes.items() if not node.is_frozen for s in (LABEL, *self.nodes) if s != d]
        listed = {(edge.source, edge.destination): edge for edge in self.edges}
        losses = self.losses or (tuple(LOSSES) if self.target == ENSEMBLE else ("prob-closer",))
        found = {}
        for source, destination in dict.fromkeys([*pairs, *listed]):
            edge = listed.get((source, destination)) or SpaceEdge.model_construct(
                source=source, destination=destination
            )
            usual = {LABEL: ("prob-closer",), ENSEMBLE: ("prob-closer", "prob-apart")}.get(source, losses)
            found[source, destination] = {
                "gate": edge.gate or self.gates,
                "loss": edge.loss or tuple(loss for loss in losses if loss in usual) or usual[:1],
                "temperature": (1.0,) if source == LABEL else edge.temperature or self.temperatures,
                "weight": edge.weight,
                "attention_weight": edge.attention_weight,
                **{_OPTION + name: values for name, values in edge.options.items()},
                **{key: (getattr(edge, key),) for key in ("layers", "source_layers") if getattr(edge, key)},
            }
        return FrozenDict({pair: options for pair, options in found.items() if options["gate"] != ("cutoff",)})

    @functools.cached_property
    def parameters(self) -> dict[str, tuple]:
        """What a trial picks, by the name that Optuna knows it under."""
        every: dict[str, tuple] = {f"{name}/model": node.model for name, node in self.nodes.items()}
        for (source, destination), options in self.options.items():
            every |= {f"{source} → {destination}/{key}": values for key, values in options.items()}
        return {name: values for name, values in every.items() if len(values) > 1}

    def possible_nodes(self) -> list[tuple[str, Node]]:
        return [(name, node.with_model(model)) for name, node in self.nodes.items() for model in node.model]

    def attending(self) -> set[str]:
        """The nodes that an attention edge can touch."""
        looks = {name for name, terms in LOSSES.items() if terms["attention"] != "none"}
        return {end for pair, options in self.options.items() if looks & set(options["loss"]) for end in pair}

    def reads_logits(self, name: str) -> bool:
        losses = {loss for (source, _), options in self.options.items() if source == name for loss in options["loss"]}
        return self.target == ENSEMBLE or any(LOSSES[loss]["prob"] != "none" for loss in losses & LOSSES.keys())

    def custom_losses(self) -> set[str]:
        return {loss for options in self.options.values() for loss in options["loss"]} - LOSSES.keys()

    def custom_graphs(self) -> Iterator[Graph]:
        """The smallest graph for each use of a custom loss or penalty, with the nodes' first models."""
        uses = [
            self._open_edge(pair, loss) for pair, o in self.options.items() for loss in o["loss"] if loss not in LOSSES
        ]
        uses += [Edge.from_dict({"from": LABEL, "to": name}) for name, node in self.nodes.items() if node.penalty]
        for edge in uses:
            ends = [end for end in (edge.destination, edge.source) if end in self.nodes]
            nodes = {end: self.nodes[end].with_model(self.nodes[end].model[0], edge.source == LABEL) for end in ends}
            yield Graph.model_construct(nodes=nodes, target=edge.destination, edges=(edge,))

    def graph(self, params: Params) -> Graph | None:
        """The graph for a trial's picks, less the nodes with no path to the target. None if it cannot learn."""
        edges = []
        for (source, destination), options in self.options.items():
            picks = {key: params.get(f"{source} → {destination}/{key}", values[0]) for key, values in options.items()}
            if picks["gate"] != "cutoff":
                edges.append(self._picked_edge((source, destination), picks))
        taught = {edge.destination for edge in edges}
        nodes = {
            n: node.with_model(params.get(f"{n}/model", node.model[0]), n in taught) for n, node in self.nodes.items()
        }
        shared = {key: getattr(self, key) for key in ("attention", "ensemble") if key in self.model_fields_set}
        return useful_part(Graph.model_construct(nodes=nodes, target=self.target, edges=tuple(edges), **shared))


def useful_part(graph: Graph) -> Graph | None:
    kept = graph.upstream(graph.target)
    learners = graph.members if graph.target == ENSEMBLE else (graph.target,)
    if set(learners).isdisjoint(graph.trained) or not graph.is_informed():
        return None
    if ENSEMBLE in kept and set(graph.members).isdisjoint(graph.trained):
        kept_edges = [edge for edge in graph.live_edges if edge.destination != ENSEMBLE]
    else:
        kept_edges = list(graph.live_edges)
    values: dict[str, Any] = {key: getattr(graph, key) for key in graph.model_fields_set} | {
        "target": graph.target,
        "nodes": FrozenDict({name: node for name, node in graph.nodes.items() if name in kept}),
        "edges": tuple(edge for edge in kept_edges if edge.destination in kept),
    }
    if ENSEMBLE not in kept:
        values.pop("ensemble", None)
    return Graph.model_construct(**values)
