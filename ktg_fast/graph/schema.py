"""`Graph`: the typed, validated, immutable form of a graph file."""

import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from ..errors import InputError, unknown
from .document_model import AnyCase, DocumentModel, Frozen, FrozenDict, Listed, Text
from .gates import gate_name
from .optimization import Optimization

LABEL = "label"
ENSEMBLE = "ensemble"
MAX_NODES = 60
MAX_STAGES = 100


def _composed(name: str) -> str:
    name = unicodedata.normalize("NFC", name.strip())
    return name.lower() if name.lower() in (LABEL, ENSEMBLE) else name


def _file_name(name: str) -> str:
    if name in (LABEL, ENSEMBLE):
        raise ValueError(f'"{name}" is reserved; choose another name')
    if not name.isprintable() or name in ("", ".", "..") or set(name) & set("/\\") or len(name.encode()) > 150:
        raise ValueError("a name is also a file's name: use 1 to 150 bytes of printable text, without / or \\")
    return name


def _odd(size: int) -> int:
    if size < 1 or size % 2 == 0 or size > 9999:
        raise ValueError(f"a window is centred on a peak, so its size is odd, from 1 to 9999, not {size}")
    return size


Reference = Annotated[str, AfterValidator(_composed)]
Name = Annotated[Reference, AfterValidator(_file_name)]
GateName = Annotated[str, AfterValidator(gate_name)]
Temperature = Annotated[float, Field(ge=1e-3, le=1e3)]
Weight = Annotated[float, Field(ge=0, le=1e9)]
Option = bool | int | float | str | tuple[int | float | str, ...]
Options = Annotated[dict[str, Option], Frozen]
Layers = Annotated[tuple[Text, ...], Listed]
Direction = Annotated[
    Literal["closer", "apart", "none"], AnyCase, BeforeValidator(lambda value: "none" if value is None else value)
]


class Normalize(DocumentModel):
    """For each channel, of pixels in [0, 1]."""

    mean: Annotated[tuple[float, ...], Listed] = Field(min_length=1)
    std: Annotated[tuple[Annotated[float, Field(gt=0)], ...], Listed] = Field(min_length=1)


class Node(DocumentModel):
    model: Text | None = None
    weights: Path | None = None
    stage: Reference | None = None
    pretrained: bool | None = None
    batch_stats: bool = False
    layer: Text | None = None
    normalize: Normalize | None = None
    training: Optimization = Optimization()
    penalty: Text | None = None
    classes: Annotated[tuple[Text, ...], Listed] | None = None  # in the order of its logits
    trusted: bool | None = None

    @field_validator("weights")
    @classmethod
    def _beside_the_file(cls, path: Path | None, info: ValidationInfo) -> Path | None:
        if path is None:
            return None
        try:
            return ((info.context or {}).get("folder", Path()) / path.expanduser()).resolve()
        except (OSError, RuntimeError) as error:
            raise ValueError(f"is not a usable path ({error})") from None

    @field_serializer("training")
    def _only_overrides(self, training: Optimization) -> dict[str, Any]:
        return training.to_dict()

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.weights and self.stage:
            raise ValueError("has both `weights` and `stage`; keep one")
        return self


class Edge(DocumentModel):
    source: Reference = Field(alias="from")
    destination: Reference = Field(alias="to")
    gate: GateName = "through"
    prob: Direction = "closer"
    attention: Direction = "none"
    temperature: Temperature = 1.0
    weight: Weight = 1.0
    attention_weight: Weight = 1.0
    loss: Text | None = None
    options: Options | None = None
    layers: Layers | None = None
    source_layers: Layers | None = None  # where they differ from the destination's

    @property
    def live(self) -> bool:
        return self.gate != "cutoff"

    def __str__(self) -> str:
        return f"{self.source} → {self.destination}"

    @model_validator(mode="after")
    def _has_a_meaning(self) -> Self:
        built_in_terms = (self.prob, self.attention, self.temperature) != ("closer", "none", 1)
        if self.source == self.destination:
            raise ValueError("a node cannot teach itself; remove the edge")
        if self.destination == LABEL:
            raise ValueError("the label is only ever a source; swap `from` and `to`")
        if self.destination == ENSEMBLE and self.source != LABEL:
            raise ValueError("only the label can teach the ensemble; point the edge at its members")
        if self.source == ENSEMBLE and self.attention != "none":
            raise ValueError("the ensemble has no attention map; remove `attention`")
        if self.source == LABEL and built_in_terms:
            raise ValueError("a label edge is cross-entropy; remove `prob`, `attention` and `temperature`")
        if self.loss and ((self.prob, self.attention) != ("closer", "none") or self.source in (LABEL, ENSEMBLE)):
            raise ValueError("a custom `loss` joins two nodes, and takes no `prob` or `attention`")
        if not self.loss and (self.options or self.layers or self.source_layers):
            raise ValueError("`options` and `layers` belong to a custom `loss`; name one, or remove them")
        if self.live and self.prob == self.attention == "none":
            raise ValueError("has no loss; set `prob` or `attention`, or `gate: cutoff`")
        return self


class Attention(DocumentModel):
    windows: Annotated[tuple[Annotated[int, AfterValidator(_odd)], ...], Listed] = Field((), max_length=16)
    metric: Annotated[Literal["mse", "l2"], AnyCase] = "mse"
    power: float = Field(2.0, ge=1, le=8)


class Ensemble(DocumentModel):
    members: Annotated[tuple[Reference, ...], Listed] | None = Field(None, min_length=1)
    combine: Annotated[Literal["logits", "probabilities"], AnyCase] = "logits"


class Graph(DocumentModel):
    """Classifiers, and the gated losses between them. `stages` are graphs that are trained first, in order."""

    nodes: Annotated[dict[Name, Node], Frozen] = Field(min_length=1, max_length=MAX_NODES)
    target: Reference = ""
    edges: tuple[Edge, ...]
    attention: Attention = Attention()
    ensemble: Ensemble = Ensemble()
    bootstrap: bool = False
    stages: Annotated[dict[Name, "Graph"], Frozen] = Field(FrozenDict(), max_length=MAX_STAGES)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.nodes)

    @property
    def members(self) -> tuple[str, ...]:
        return self.ensemble.members or self.names

    @property
    def live_edges(self) -> tuple[Edge, ...]:
        return tuple(edge for edge in self.edges if edge.live)

    @property
    def trained(self) -> tuple[str, ...]:
        taught = {edge.destination for edge in self.live_edges}
        return tuple(name for name in self.nodes if name in taught)

    @property
    def frozen(self) -> tuple[str, ...]:
        trained = self.trained
        return tuple(name for name in self.nodes if name not in trained)

    @property
    def attending(self) -> tuple[str, ...]:
        """The nodes that a live attention edge touches."""
        ends = {end for e in self.live_edges if e.attention != "none" for end in (e.source, e.destination)}
        return tuple(name for name in self.nodes if name in ends)

    @property
    def has_custom_losses(self) -> bool:
        return any(edge.loss for edge in self.live_edges) or any(node.penalty for node in self.nodes.values())

    def upstream(self, name: str) -> set[str]:
        """`name`, and everything with a path of live edges to it. That can include the label and the ensemble."""
        links = [(edge.source, edge.destination) for edge in self.live_edges]
        if (LABEL, ENSEMBLE) in links:
            links += [(ENSEMBLE, member) for member in self.trained if member in self.members]
        links += [(member, ENSEMBLE) for member in self.members]
        found = {name}
        while new := {source for source, destination in links if destination in found} - found:
            found |= new
        return found

    def is_informed(self, given: tuple[str, ...] = ()) -> bool:
        """Whether a label or a teacher reaches the target. `given` nodes bring weights of their own."""
        started = [name for name, node in self.nodes.items() if node.weights or node.stage or node.pretrained]
        return bool(self.upstream(self.target) & {LABEL, *self.frozen, *started, *given})

    def origin(self, node: Node) -> tuple[str, str]:
        """The stage, and the node in it, that `stage: NAME` or `stage: NAME/NODE` means."""
        stage, _, name = (node.stage or "").partition("/")
        return stage, name or self.stages[stage].target

    @model_validator(mode="before")
    @classmethod
    def _distinct_names(cls, data: Any) -> Any:
        for key in ("nodes", "stages"):
            if isinstance(data, Mapping) and isinstance(data.get(key), Mapping):
                seen: set[str] = set()
                for name in data[key]:
                    if (folded := _composed(str(name)).casefold()) in seen:
                        raise ValueError(f'{key}: "{name}" differs from another name only in case or form; rename it')
                    seen.add(folded)
        return data

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.target:
            object.__setattr__(self, "target", self.names[0])
            self.model_fields_set.add("target")  # so that it is saved, and survives a tool that sorts keys
        if self.target not in (*self.nodes, ENSEMBLE):
            raise ValueError("target: " + unknown("node", self.target, [*self.nodes, ENSEMBLE]))
        for index, member in enumerate(self.members):
            if member not in self.nodes:
                raise ValueError("ensemble: members: " + unknown("node", member, self.nodes))
            if member in self.members[:index]:
                raise ValueError(f'ensemble: members: "{member}" is listed twice; keep one')
        self._check_edges()
        self._check_frozen()
        return self

    def _check_edges(self) -> None:
        seen: dict[tuple[str, str, str | None], int] = {}
        known = [*self.nodes, LABEL, ENSEMBLE]
        for number, edge in enumerate(self.edges, 1):
            for end in (edge.source, edge.destination):
                if end not in known:
                    raise ValueError(f"edge {number} ({edge}): " + unknown("node", end, known))
            if (first := seen.setdefault((edge.source, edge.destination, edge.loss), number)) != number:
                raise ValueError(f"edge {number} ({edge}): repeats edge {first}; one edge can carry both terms")

    def _check_frozen(self) -> None:
        frozen = set(self.frozen)
        if self.target in frozen:
            raise ValueError(
                f'the target "{self.target}" is frozen: no live edge leads to it; add one, or set `target`'
            )
        taught = any(edge.destination == ENSEMBLE for edge in self.live_edges)
        combines_stages = all(self.nodes[member].stage for member in self.members)
        if frozen.issuperset(self.members) and (taught or (self.target == ENSEMBLE and not combines_stages)):
            raise ValueError("every member of the ensemble is frozen, so it cannot learn; add an edge to a member")
        for name, node in self.nodes.items():
            if node.penalty and name in frozen:
                raise ValueError(f'node "{name}": is frozen, so its penalty would do nothing; add an edge to it')

    def check_stages(self) -> None:
        """Each `stage:` must name a node of an earlier stage."""
        earlier: list[str] = []
        for title, graph in [*self.stages.items(), ("", self)]:
            if title and graph.stages:
                raise InputError(f'stage "{title}": has stages of its own; list them all at the top')
            for name, node in graph.nodes.items():
                if node.stage is None:
                    continue
                place = (f'stage "{title}": ' if title else "") + f'node "{name}": stage: '
                if (stage := node.stage.partition("/")[0]) not in earlier:
                    raise InputError(place + unknown("earlier stage", stage, earlier))
                if (origin := self.origin(node)[1]) not in self.stages[stage].nodes:
                    raise InputError(place + unknown("node", origin, self.stages[stage].nodes))
            earlier.append(title)
