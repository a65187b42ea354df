"""A search as its caller described it, and as one worker prepares it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from ..data import DataLike, open_data
from ..engine.pool import map_size
from ..errors import InputError, unknown
from ..files import PathLike
from ..graph import ENSEMBLE, Graph
from ..graph.lookup import GraphLike, graph_from, is_preset
from ..loss.custom import EDGE_LOSSES, PENALTIES
from ..loss.maps import common_size
from ..models import Factory
from ..training.events import Callback
from ..training.recipes import SMALL
from ..training.settings import Settings
from ..training.setup import Setup
from ..training.stages import graph_identity
from .space import LOSSES, PAPER_MODELS, Space, useful_part
from .strategy import PAPER_TRIALS, Strategy

SpaceLike = Space | Mapping[str, Any] | PathLike
Models = Sequence[str] | Mapping[str, Factory]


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

    def prepare(self, teachers: Path | None, callbacks: Sequence[Callback] = ()) -> tuple[Setup, Space, list[Graph]]:
        """Load the data and check everything that a trial could ask for."""
        own = dict(self.models) if isinstance(self.models, Mapping) else {}
        if any(isinstance(model, nn.Module) for model in own.values()):
            raise InputError("models: every trial builds its own, so give factories, not modules")
        space = self._given_space()
        data = open_data(self.data)
        space = space or self._paper_space(small=(self.settings.image_size or min(data.size)) <= SMALL)
        settings = self.settings
        if space.target == ENSEMBLE and "recipe" not in settings.model_fields_set:
            settings = Settings.from_dict(settings.to_dict() | {"recipe": "eccv"})
        first = [self._known(graph, space) for graph in self.first]
        nodes = [*space.possible_nodes(), *(item for graph in first for item in graph.nodes.items())]
        setup = Setup(
            data,
            settings,
            nodes,
            models=own,
            allow_code=self.allow_code,
            validation=self.strategy.validation,
            runs=self._runs(settings),
            teachers=teachers,
            callbacks=callbacks,
        )
        for graph in first:
            setup.check(graph)
        try:
            return setup, _checked(space, setup), first
        except InputError as error:
            raise InputError(f"{self.space}: {error}" if isinstance(self.space, str | Path) else str(error)) from error

    def _runs(self, settings: Settings) -> float:
        """About how many whole runs the search comes to. Under a time budget, take a run to last a minute."""
        strategy, trials = self.strategy, self.strategy.trials or PAPER_TRIALS[settings.recipe]
        runs = trials * strategy.mean_epochs(settings.epochs) / settings.epochs
        return min(runs, strategy.minutes or runs) + strategy.leaders * strategy.reruns

    def _given_space(self) -> Space | None:
        if self.space is None:
            return None
        if self.nodes or self.target or (self.models and not isinstance(self.models, Mapping)):
            raise InputError("a space file names its own nodes, target and models; leave those options out")
        return Space.from_dict(self.space) if isinstance(self.space, Space | Mapping) else Space.load(self.space)

    def _paper_space(self, small: bool) -> Space:
        own = isinstance(self.models, Mapping) and self.models
        target = self.target or (next(iter(own)) if own else PAPER_MODELS[0])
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


def _checked(space: Space, setup: Setup) -> Space:
    """Also gives an ensemble search the authors' windows, those that fit the maps."""
    for name, node in space.possible_nodes():
        setup.check_node(name, node, trains=not space.nodes[name].is_frozen or node.weights is None)
        if node.penalty and node.penalty not in PENALTIES:
            raise InputError(f'node "{name}": ' + unknown("registered penalty", node.penalty, PENALTIES))
    for loss in {loss for options in space.options.values() for loss in options["loss"]} - {*LOSSES, *EDGE_LOSSES}:
        raise InputError(unknown("loss", loss, [*LOSSES, *EDGE_LOSSES]))
    attending = space.attending()
    sizes = [map_size(n, setup.models.of(n, node).traits) for n, node in space.possible_nodes() if n in attending]
    if not sizes:
        return space
    side = min(common_size(space.attention.windows, sizes))
    if space.target != ENSEMBLE or "windows" in space.attention.model_fields_set:
        return space
    windows = [size for size in ((3, 7, 11) if side >= 14 else (3, 5, 7)) if size <= side]
    return Space.from_dict(space.to_dict() | {"attention": space.attention.to_dict() | {"windows": windows}})


def search_identity(setup: Setup, space: Space, first: Sequence[Graph], strategy: Strategy) -> dict[str, Any]:
    nodes = {
        name: {model: setup.node_identity(name, node.with_model(model)) for model in node.model}
        for name, node in space.nodes.items()
    }
    edges = {f"{source} → {destination}": options for (source, destination), options in space.options.items()}
    shared = space.model_dump(mode="json", include={"target", "attention", "ensemble"})
    return setup.identity() | {
        "space": {"picks": list(space.parameters.items()), "nodes": nodes, "edges": edges, **shared},
        "first": [graph_identity(setup, graph) for graph in first],
        "strategy": strategy.identity(),
    }
