"""`Engine`: the training step, for callers who bring their own modules and batches."""

import logging
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..data.feed import Fill
from ..errors import InputError, unknown
from ..graph import Graph, Optimization
from ..hardware import exact_fp32, pick_device, pick_precision
from ..loss.module import check_label_range
from ..models import Network, probe
from ..seeding import derive_seed
from .devices import executor_for
from .executor import Event, Executor
from .lane import Lane, filling
from .pool import explain_slowness, slot_specs
from .slot import Batches, Slot

log = logging.getLogger(__name__)
STEPS_AHEAD = 4


class Engine:
    """Trains `modules` in place, each on its own stream. Every batch has the shape and dtype of `example`.

    `step` returns before the work is done. Read the modules only after `wait`, `losses`, `predict` or `close`.
    """

    def __init__(
        self,
        graph: Graph,
        modules: Mapping[str, nn.Module] | Sequence[nn.Module],
        example: Tensor,
        optimization: Optimization | Mapping[str, Any] | None = None,
        *,
        device: str | torch.device = "auto",
        precision: str = "auto",
        seed: int = 0,
        verify: bool = True,
        executor: Executor | None = None,
    ) -> None:
        modules = _by_name(graph, modules)
        if precision not in ("auto", "bf16", "fp32"):
            raise InputError(unknown("precision", precision, ["auto", "bf16", "fp32"]))
        self.device = executor.device if executor else pick_device(device)
        self.graph, self._seed, self._steps = graph, seed, 0
        common = Optimization.from_dict(optimization)
        self._options = {name: common.overridden_by(node.training) for name, node in graph.nodes.items()}
        size, chosen = len(example), pick_precision(precision, self.device)
        self._batches = Batches(tuple(example.shape[1:]), size, size, chosen, example.dtype)

        networks, models = {name: Network(module).moved_to(self.device) for name, module in modules.items()}, {}
        for name, node in graph.nodes.items():
            try:
                traits = probe(networks[name], example[:2].to(self.device), node.layer)
            except InputError as error:
                raise InputError(f'node "{name}": {error}') from error
            models[name] = f'node "{name}"', name, traits
        counts = {name: traits.classes for name, (_, _, traits) in models.items()}
        if len(set(counts.values())) > 1:
            raise InputError(f"the nodes' class counts differ: {counts}")
        self._classes = counts[graph.names[0]]
        specs = slot_specs(graph, models, self._options)
        executor = executor or executor_for(self.device, chosen, specs, compiles=False, verify=verify)
        with exact_fp32(chosen):
            slots = [
                Slot(s, networks[n], self._batches, executor, True) for n, s in zip(graph.names, specs, strict=True)
            ]
        for reason in filter(None, (explain_slowness(slot, executor) for slot in slots)):
            log.warning("%s", reason)
        self._lane = Lane(graph, slots, executor, common.label_smoothing)
        self._give_streams_back = weakref.finalize(self, self._lane.close)
        self._readings = torch.zeros(self._lane.width, device=self.device)
        self._in_flight: deque[tuple[Event, Fill]] = deque()  # each keeps its batch alive

    def step(self, inputs: Tensor, labels: Tensor, progress: float = 1.0, lr_scale: float = 1.0) -> None:
        """One update of every trained node. Each node's learning rate is its own times `lr_scale`."""
        size = self._batches.size
        if inputs.shape != (size, *self._batches.sample) or labels.shape != (size,) or labels.is_floating_point():
            raise InputError(
                f"a step takes inputs {[size, *self._batches.sample]} and {size} integer labels, not "
                f"{list(inputs.shape)} and {list(labels.shape)}; drop a last, smaller batch"
            )
        if not 0 <= progress <= 1:
            raise InputError(f"progress runs from 0 to 1, not {progress}")
        check_label_range(labels, self._classes)
        rates = [options.base_rate * lr_scale for options in self._options.values()]
        seeds = [derive_seed(self._seed, node, self._steps) for node in range(len(rates))]
        self._steps += 1
        fill = self._staged(inputs, labels)
        with exact_fp32(self._batches.precision):
            self._keep(self._lane.step(fill, progress, rates, seeds, self._readings), fill)

    def losses(self) -> Tensor:
        """The last step's loss on each edge, in file order."""
        self.wait()
        return self._readings[: len(self.graph.edges)].clone()

    def predict(self, inputs: Tensor) -> Tensor:
        """Every node's logits in evaluation mode, [N, n, C], for any number n of samples."""
        if inputs.shape[1:] != self._batches.sample:
            raise InputError(f"samples have shape {list(self._batches.sample)}, not {list(inputs.shape[1:])}")
        logits = [torch.empty(len(inputs), self._classes, device=self.device) for _ in self.graph.nodes]
        for start in range(0, len(inputs), self._batches.size):
            part = slice(start, start + self._batches.size)
            fill = self._staged(inputs[part], None)
            with exact_fp32(self._batches.precision):
                self._keep(self._lane.evaluate(fill, {node: out[part] for node, out in enumerate(logits)}), fill)
        self.wait()
        return torch.stack(logits)

    def wait(self) -> None:
        self._lane.join().result()
        self._in_flight.clear()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._give_streams_back()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        with suppress(*((Exception,) if kind else ())):
            self.close()

    def _staged(self, inputs: Tensor, labels: Tensor | None) -> Fill:
        """Take copies now, so that the caller may reuse its tensors at once."""
        inputs = inputs.detach().to(self.device, copy=True)
        labels = None if labels is None else labels.to(self.device, copy=True)
        self._lane.stream.follow_caller()
        return filling(inputs, labels)

    def _keep(self, event: Event, fill: Fill) -> None:
        self._in_flight.append((event, fill))
        if len(self._in_flight) > STEPS_AHEAD:
            self._in_flight[0][0].result()
            self._in_flight.popleft()


def _by_name(graph: Graph, modules: Mapping[str, nn.Module] | Sequence[nn.Module]) -> dict[str, nn.Module]:
    if not isinstance(modules, Mapping | nn.ModuleDict):
        modules = dict(zip(graph.names, modules, strict=False)) if len(modules) == len(graph.nodes) else {}
    if set(modules) != set(graph.nodes):
        raise InputError(f"give one module for each node: {', '.join(graph.nodes)}")
    owners = [id(p) for name in graph.nodes for p in modules[name].parameters()]
    if len(owners) != len(set(owners)):
        raise InputError("two nodes share parameters, which their streams would update at once; give each its own")
    return {name: modules[name] for name in graph.nodes}
