"""What both baselines are given: a graph's networks, data and starting weights."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..data import Feed
from ..errors import InputError
from ..graph import Graph, Optimization
from ..models import Network, Traits
from ..models.weights import State
from ..resolving.job import Job
from ..training.fitting import node_seeds
from ..training.runtime import Runtime


@dataclass(frozen=True)
class Workload:
    graph: Graph
    templates: dict[str, Network]  # on the CPU
    starts: dict[str, State]  # the weights that the engine starts from
    traits: dict[str, Traits]
    options: dict[str, Optimization]
    train: Feed
    held_out: Feed
    size: tuple[int, ...]
    smoothing: float
    device: torch.device
    precision: torch.dtype

    @classmethod
    def of(cls, job: Job, runtime: Runtime, graph: Graph) -> "Workload":
        """A teacher with no weights keeps random ones: they cost the same to run."""
        if graph.stages or graph.has_custom_losses or any(node.batch_stats for node in graph.nodes.values()):
            raise InputError(
                "the baselines have no stages, custom losses, penalties or batch_stats; time another graph"
            )
        templates, starts, traits = {}, {}, {}
        for (name, node), seed in zip(graph.nodes.items(), node_seeds(graph, job.settings.seed), strict=True):
            model = job.models.of(name, node)
            templates[name], traits[name] = model.template, model.traits
            starts[name] = job.models.stored(model, node.weights) if node.weights else job.models.fresh(model, seed)
        options = {name: job.optimization(name, node) for name, node in graph.nodes.items()}
        shared = runtime.train, runtime.held_out, job.batches.sample[1:], job.settings.label_smoothing
        return cls(graph, templates, starts, traits, options, *shared, job.device, job.batches.precision)

    def network(self, name: str) -> Network:
        network = copy.deepcopy(self.templates[name])
        network.module.load_state_dict(self.starts[name])
        return network


class StockNode:
    def __init__(self, work: Workload, name: str) -> None:
        self.network = work.network(name).moved_to(work.device).train()
        self.trained, self.attends = name in work.graph.trained, name in work.graph.attending
        traits, self.power = work.traits[name], work.graph.attention.power
        self.grid = traits.grid
        self.features: Tensor | None = None
        if self.attends and not traits.returns_map:
            self.network.get_submodule(f"module.{traits.layer}").register_forward_hook(self._tap)

    def _tap(self, module: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        self.features = (output[0] if isinstance(output, tuple) else output).clone()

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if self.network.training != self.trained:
            self.network.train(self.trained)
        with torch.set_grad_enabled(self.trained):
            outputs = self.network(images)
            maps = outputs.attention if self.attends else None
            if self.features is not None and self.grid is not None:
                maps, self.features = self.grid(self.features).float().abs().pow(self.power).mean(1), None
        return outputs.logits, outputs.aux, maps

    @torch.no_grad()
    def evaluate(self, images: Tensor) -> Tensor:
        if self.network.training:
            self.network.eval()
        return self.network(images).logits.argmax(1)
