"""What both baselines are given: a graph's networks, data and optimizers in plain PyTorch."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..data import Feed
from ..engine.updater import OPTIMIZERS, optimizer_arguments
from ..errors import InputError
from ..graph import Graph, Optimization
from ..models import Network, Traits
from ..models.network import as_grid
from ..training.fitting import node_seeds
from ..training.setup import Setup


@dataclass(frozen=True)
class Workload:
    graph: Graph
    networks: dict[str, Network]  # on the CPU, with the weights that the engine starts from
    traits: dict[str, Traits]
    options: dict[str, Optimization]
    train: Feed
    held_out: Feed
    size: tuple[int, ...]
    smoothing: float
    device: torch.device
    precision: torch.dtype

    @classmethod
    def of(cls, setup: Setup, graph: Graph) -> "Workload":
        """A teacher with no weights keeps random ones: they cost the same to run."""
        if graph.stages or graph.has_own_losses or any(node.batch_stats for node in graph.nodes.values()):
            raise InputError("the baselines have no stages, own losses, penalties or batch_stats; time a graph without")
        networks, traits = {}, {}
        for (name, node), seed in zip(graph.nodes.items(), node_seeds(graph, setup.settings.seed), strict=True):
            model = setup.models.of(name, node)
            networks[name], traits[name] = copy.deepcopy(model.template), model.traits
            start = setup.models.stored(model, node.weights) if node.weights else setup.models.fresh(model, seed)
            networks[name].module.load_state_dict(start)
        options = {name: setup.optimization(name, node) for name, node in graph.nodes.items()}
        shared = setup.train, setup.held_out, setup.shape[1:], setup.settings.label_smoothing
        return cls(graph, networks, traits, options, *shared, setup.device, setup.batches.precision)


class StockNode:
    def __init__(
        self, work: Workload, name: str, layout: torch.memory_format = torch.contiguous_format, fused: bool = False
    ) -> None:
        self.network: nn.Module = copy.deepcopy(work.networks[name]).to(work.device, memory_format=layout)  # type: ignore[call-overload]
        self.trained, self.attends = name in work.graph.trained, name in work.graph.attending
        traits, self.power = work.traits[name], work.graph.attention.power
        self.features: Tensor | None = None
        if self.attends and not traits.own_map:
            self.network.get_submodule(f"module.{traits.layer}").register_forward_hook(self._tap)
        self.optimizer, options = None, work.options[name]
        if self.trained:
            arguments = optimizer_arguments(options) | (
                {"fused": True} if fused and options.optimizer in ("sgd", "adamw") else {}
            )
            self.optimizer = OPTIMIZERS[options.optimizer](self.network.parameters(), lr=options.base_rate, **arguments)
        self.train()

    def _tap(self, module: nn.Module, inputs: object, output: Tensor) -> None:
        self.features = output.clone()

    def train(self) -> None:
        self.network.train(self.trained)

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        with torch.set_grad_enabled(self.trained):
            outputs = self.network(images)
            maps = outputs.attention if self.attends else None
            if self.features is not None and (grid := as_grid(self.features)) is not None:
                maps, self.features = grid.float().abs().pow(self.power).mean(1), None
        return outputs.logits, outputs.aux, maps
