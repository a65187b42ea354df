"""`Engine`: the training step, for callers who bring their own modules and batches."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..data import Fill
from ..errors import InputError, naming, unknown
from ..graph import ENSEMBLE, Graph, Optimization
from ..hardware import exact_fp32, pick_device, pick_precision
from ..loss.module import check_label_range
from ..models import Network, probe
from ..seeding import derive_seed
from .devices import executor_for
from .executor import Executor
from .fused.choice import KERNELS, KernelChoice
from .lane import filling
from .plan import ProbedModel, compile_plan
from .pool import SlotPool
from .slot import Batches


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
        kernels: str = "auto",
        allow_code: bool = False,
        executor: Executor | None = None,
    ) -> None:
        modules = _by_name(graph, modules)
        if precision not in ("auto", "bf16", "fp32"):
            raise InputError(unknown("precision", precision, ["auto", "bf16", "fp32"]))
        if kernels not in KERNELS:
            raise InputError(unknown("kind of kernels", kernels, KERNELS))
        self.device = executor.device if executor else pick_device(device)
        self.graph, self._seed, self._steps = graph, seed, 0
        common = Optimization.from_dict(optimization)
        options = {name: common.overridden_by(node.training) for name, node in graph.nodes.items()} | {ENSEMBLE: common}
        size, chosen = len(example), pick_precision(precision, self.device)
        self._batches = Batches(tuple(example.shape[1:]), size, size, chosen, example.dtype)

        two = example[:2].to(self.device)
        models = {name: _probed(name, modules[name], node.layer, two) for name, node in graph.nodes.items()}
        counts = {name: model.traits.classes for name, model in models.items()}
        if len(set(counts.values())) > 1:
            raise InputError(f"the nodes' class counts differ: {counts}")
        self._classes = counts[graph.names[0]]
        plan = compile_plan(graph, models, options, size, self.device, allow_code=allow_code)
        executor = executor or executor_for(self.device, chosen, plan.slots, compiles=False, verify=verify)
        self._open = ExitStack()
        choice = KernelChoice(executor, self._batches, kernels, verify, torch.are_deterministic_algorithms_enabled())
        with exact_fp32(chosen):
            pool = SlotPool(executor, self._batches, choice, borrowed=True)
            self._lane = self._open.enter_context(pool.lane(plan, seed))[0]
        self.terms = self._lane.terms.losses if self._lane.terms else nn.ModuleList()
        self._metrics = torch.zeros(self._lane.width, device=self.device)

    def step(
        self,
        inputs: Tensor,
        labels: Tensor,
        progress: float = 1.0,
        lr_scale: float = 1.0,
        indices: Tensor | None = None,
    ) -> None:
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
        if indices is None and self._lane.terms and self._lane.terms.reads_indices:
            raise InputError("a loss takes each sample's place in the data; pass `indices=`")
        lrs = [options.base_lr * lr_scale for options in self._lane.plan.optimization]
        seeds = [derive_seed(self._seed, node, self._steps) for node in range(len(lrs))]
        self._steps += 1
        with exact_fp32(self._batches.precision):
            self._lane.step(self._staged(inputs, labels, indices), progress, lrs, seeds, self._metrics)

    def losses(self) -> Tensor:
        """The last step's loss on each edge, in file order."""
        self.wait()
        return self._metrics[: len(self.graph.edges)].clone()

    def predict(self, inputs: Tensor) -> Tensor:
        """Every node's logits in evaluation mode, [N, n, C], for any number n of samples."""
        if inputs.shape[1:] != self._batches.sample:
            raise InputError(f"samples have shape {list(self._batches.sample)}, not {list(inputs.shape[1:])}")
        logits = [torch.empty(len(inputs), self._classes, device=self.device) for _ in self.graph.nodes]
        for start in range(0, len(inputs), self._batches.size):
            part = slice(start, start + self._batches.size)
            with exact_fp32(self._batches.precision):
                self._lane.evaluate(self._staged(inputs[part]), {node: out[part] for node, out in enumerate(logits)})
        self.wait()
        return torch.stack(logits)

    def wait(self) -> None:
        self._lane.join().result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._open.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        with suppress(*((Exception,) if kind else ())):
            self.close()

    def _staged(self, *tensors: Tensor | None) -> Fill:
        """Take copies now, so that the caller may reuse its tensors at once."""
        if backlog := self._lane.backlog():
            backlog.result()
        copies: Any = [None if x is None else x.detach().to(self.device, copy=True) for x in tensors]
        self._lane.stream.follow_caller()
        return filling(*copies)


def _probed(name: str, module: nn.Module, layer: str | None, example: Tensor) -> ProbedModel:
    network = Network(module).moved_to(example.device)
    with naming(f'node "{name}"'):
        return ProbedModel(f'node "{name}"', probe(network, example, layer), network, example, lambda: network)


def _by_name(graph: Graph, modules: Mapping[str, nn.Module] | Sequence[nn.Module]) -> dict[str, nn.Module]:
    if not isinstance(modules, Mapping | nn.ModuleDict):
        modules = dict(zip(graph.names, modules, strict=False)) if len(modules) == len(graph.nodes) else {}
    if set(modules) != set(graph.nodes):
        raise InputError(f"give one module for each node: {', '.join(graph.nodes)}")
    owners = [id(p) for name in graph.nodes for p in modules[name].parameters()]
    if len(owners) != len(set(owners)):
        raise InputError("two nodes share parameters, which their streams would update at once; give each its own")
    return {name: modules[name] for name in graph.nodes}
