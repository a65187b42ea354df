"""A search as its caller described it, and as one worker resolves it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from ..data import DataLike, open_data
from ..engine.plan import StepPlan, map_size
from ..errors import InputError, naming, unknown
from ..files import PathLike
from ..graph import ENSEMBLE, Graph
from ..graph.lookup import GraphLike, graph_from, is_preset
from ..loss.custom import EDGE_LOSSES, edge_loss, takes_temperature
from ..loss.maps import common_size
from ..models import Factory
from ..resolving.checked import check_graph, check_node
from ..resolving.identity import code_identity, job_identity, node_identity
from ..resolving.job import Job, resolve_job
from ..resolving.recipes import SMALL
from ..resolving.settings import Settings
from .space import LOSSES, PAPER_MODELS, Space, useful_part
from .strategy import PAPER_TRIALS, Strategy

SpaceLike = Space | Mapping[str, Any] | PathLike
Models = Sequence[str] | Mapping[str, Factory]


@dataclass(frozen=True)
class Search:
    """Resolved and checked."""

    job: Job
    space: Space
    first: tuple[Graph, ...]
    strategy: Strategy
    identity: dict[str, Any]


@dataclass(frozen=True)
class SearchRequest:
    """It is sent to other processes, so it holds descriptions and not device memory."""

    data: DataLike
    settings: Settings
    strategy: Strategy
    space: SpaceLike | None = None
    nodes: int | None = None
    target: str | None = None
    models: Models | None = None
    first: Sequence[GraphLike] = ()
    allow_code: bool = False
    losses: Sequence[str] | None = None

    def resolve(self, folder: Path | None = None) -> Search:
        """Load the data and check everything that a trial could ask for."""
        custom = dict(self.models) if isinstance(self.models, Mapping) else {}
        if any(isinstance(model, nn.Module) for model in custom.values()):
            raise InputError("models: every trial builds its own, so give factories, not modules")
        space, data, settings = self._given_space(), open_data(self.data), self.settings
        space = space or self._paper_space(small=(settings.image_size or min(data.size)) <= SMALL)
        space = Space.from_dict(space.to_dict() | {"losses": self.losses}) if self.losses else space
        paper = settings.recipe if settings.recipe != "auto" else "eccv" if space.target == ENSEMBLE else "accv"
        strategy = self.strategy.model_copy(update={"trials": self.strategy.trials or PAPER_TRIALS[paper]})
        first = tuple(self._known(graph, space) for graph in self.first)
        nodes = [*space.possible_nodes(), *(item for graph in first for item in graph.nodes.items())]
        options: dict[str, Any] = {"models": custom, "allow_code": self.allow_code, "validation": strategy.validation}
        job = resolve_job(data, settings, nodes, folder, runs=strategy.runs(settings.epochs), **options)
        known = [check_graph(job, graph).identity for graph in first]
        with naming(self.space if isinstance(self.space, str | Path) else None):
            space = _checked(space, job)
            plans = [job.plan(graph) for graph in space.custom_graphs()]  # this checks their options and layers
            for name, node in space.possible_nodes():
                frozen = space.nodes[name].is_frozen
                teaches = space.reads_logits(name) or any(name in plan.logits_read for plan in plans)
                check_node(job, name, node, frozen=frozen, trained=not frozen, teaches=teaches)
            described = {"space": _identity(space, job, plans), "first": known, "strategy": strategy.identity()}
        return Search(job, space, first, strategy, job_identity(job) | described)

    def _given_space(self) -> Space | None:
        if self.space is None:
            return None
        if self.nodes or self.target or (self.models and not isinstance(self.models, Mapping)):
            raise InputError("a space file names its own nodes, target and models; leave those options out")
        return Space.from_dict(self.space) if isinstance(self.space, Space | Mapping) else Space.load(self.space)

    def _paper_space(self, small: bool) -> Space:
        custom = isinstance(self.models, Mapping) and self.models
        target = self.target or (next(iter(custom)) if custom else PAPER_MODELS[0])
        usual = ("abn_resnet20" if small else "abn_resnet18",) if target.lower() == ENSEMBLE else PAPER_MODELS
        models = self.models.split(",") if isinstance(self.models, str) else list(self.models or usual)
        return Space.of_papers(3 if self.nodes is None else self.nodes, target, models)

    @staticmethod
    def _known(given: GraphLike, space: Space) -> Graph:
        """A preset is made of the space's own nodes, each with its first model."""
        graph = graph_from(given)
        if is_preset(given):
            names = sorted(space.nodes, key=lambda name: name != space.target)
            names = names[:1] if given in ("alone", "independent") and space.target != ENSEMBLE else names
            document = graph_from(given, [space.nodes[name].model[0] for name in names], len(names)).to_dict()
            document["nodes"] = {
                own: space.nodes[name].with_model(space.nodes[name].model[0], trained=False)
                for own, name in zip(document["nodes"], names, strict=True)
            }
            graph = Graph.from_dict(document | ({"target": ENSEMBLE} if space.target == ENSEMBLE else {}))
        useful = None if graph.stages else useful_part(graph)
        if useful is None or (graph.target == ENSEMBLE) != (space.target == ENSEMBLE):
            raise InputError("a first trial needs the search's kind of target, no stages, and a label or a teacher")
        return useful


def _checked(space: Space, job: Job) -> Space:
    """Also gives an ensemble search the authors' windows, those that fit the maps."""
    for loss in space.custom_losses():
        if loss not in EDGE_LOSSES and ":" not in loss:
            raise InputError(unknown("loss", loss, [*LOSSES, *EDGE_LOSSES]))
    tempered = [loss for loss in space.custom_losses() if takes_temperature(edge_loss(loss, job.allow_code))]
    attending = space.attending()
    sizes = [map_size(n, job.models.of(n, node).traits) for n, node in space.possible_nodes() if n in attending]
    changes: dict[str, Any] = {}
    side = min(common_size(space.attention.windows, sizes)) if sizes else 0
    if sizes and space.target == ENSEMBLE and "windows" not in space.attention.model_fields_set:
        windows = [size for size in ((3, 7, 11) if side >= 14 else (3, 5, 7)) if size <= side]
        changes["attention"] = space.attention.to_dict() | {"windows": windows}
    return Space.from_dict(space.to_dict() | changes).with_temperature_for(tempered if job.format > 1 else ())


def _identity(space: Space, job: Job, plans: Sequence[StepPlan]) -> dict[str, Any]:
    nodes: dict[str, dict[str, Any]] = {name: {} for name in space.nodes}
    for name, node in space.possible_nodes():
        nodes[name][str(node.model)] = node_identity(job, node, job.models.of(name, node))
    edges = {f"{source} → {destination}": options for (source, destination), options in space.options.items()}
    code = code_identity(job, plans, {gate for options in space.options.values() for gate in options["gate"]})
    shared = space.model_dump(mode="json", include={"target", "attention", "ensemble"})
    return {"picks": list(space.parameters.items()), "nodes": nodes, "edges": edges, "code": code, **shared}
