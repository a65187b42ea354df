"""Trying a network on one kind of kernels: whether a step is right, and how long it takes."""

import copy
import time
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from ...agreement import relative_error, require_close
from ...graph import Optimization
from ...hardware import core_count, exact_fp32
from ...kernels.launching import compiling_on
from ...seeding import seeded
from ..checks import TOLERANCES
from ..executor import Executor
from ..plan import SlotSpec
from ..slot import Batches, Slot

_SGD = {"momentum": 0.9, "nesterov": True, "weight_decay": 1e-3}
_ADAMW = {"optimizer": "adamw", "optimizer_options": {"eps": 10.0}}  # so large that a step follows the gradient
_TIMES = 3  # as far from stock float32 as the stock operators are at the job's precision, on top of TOLERANCES
_FEWEST_VALUES = 8  # the error of fewer is too much a matter of luck, and shows in the other tensors anyway
_ROUNDS, _STEPS = 3, 10
_CHANGE = "the change in "


class Trial:
    """`tiling` is None for the stock operators."""

    def __init__(self, spec: SlotSpec, batches: Batches, executor: Executor) -> None:
        options = spec.optimization and Optimization.from_dict(_SGD if spec.optimization.optimizer == "sgd" else _ADAMW)
        model = replace(spec.model, build=partial(copy.deepcopy, spec.model.template))
        self._spec = replace(spec, model=model, optimization=options, compiled=False)
        self._batches, self._executor = batches, executor
        with seeded(0):
            self._start = _steady_weights(model.build().module)
            self._images = torch.rand(max(batches.size, batches.evaluation_size), *batches.sample).to(executor.device)
            self._gradients = {name: torch.randn(batches.size, *shape) / batches.size for name, shape in spec.outputs}

    def slot(self, tiling: str | None) -> Slot:
        if tiling:
            with compiling_on(core_count()):
                self._results(self._uncaptured(tiling, self._batches.precision))
        slot = Slot(replace(self._spec, tiling=tiling), self._batches, self._executor)
        slot.load(self._start)
        return slot

    def _uncaptured(self, tiling: str | None, precision: torch.dtype) -> Slot:
        batches = replace(self._batches, precision=precision)
        return Slot(replace(self._spec, tiling=tiling), batches, self._executor, captures=False)

    def _step(self, slot: Slot, lr: float) -> None:
        slot.forward(self._images[: self._batches.size], 0)
        if slot.trained:
            slot.backward(lr)

    def _results(self, slot: Slot) -> dict[str, Tensor]:
        slot.load(self._start)
        logits = torch.empty_like(slot.evaluation_logits)
        slot.evaluate(self._images[: len(logits)], logits)
        for name, gradient in slot.gradients.items():
            gradient.copy_(self._gradients[name])
        self._step(slot, 0.1)
        after = slot.weights() if slot.trained else {}
        changes = {_CHANGE + key: x.cpu() - self._start[key] for key, x in after.items()}
        return {"the evaluation": logits.cpu()} | {name: x.cpu() for name, x in slot.outputs.items()} | changes

    @cached_property
    def _bounds(self) -> dict[str, tuple[Tensor, float]]:
        precision = self._batches.precision
        with exact_fp32(torch.float32):
            exact = self._results(self._uncaptured(None, torch.float32))
        stock = self._results(self._uncaptured(None, precision))
        learned = {_CHANGE + key for key, _ in self._spec.model.template.module.named_parameters()}
        return {
            name: (x, _TIMES * relative_error(stock[name], x) + TOLERANCES[precision][name in learned])
            for name, x in exact.items()
            if x.numel() >= _FEWEST_VALUES or not x.is_floating_point() or name in self._gradients
        }

    def check(self, slot: Slot) -> None:
        """The outputs in both modes, and the change in every weight and statistic."""
        found = self._results(slot)
        for name, (expected, tolerance) in self._bounds.items():
            require_close(name, found[name], expected, tolerance)

    def seconds(self, slot: Slot) -> float:
        """For one step."""
        times = []
        for _ in range(_ROUNDS + 1):  # the first also waits for earlier work
            start = time.perf_counter()
            for _ in range(_STEPS):
                self._step(slot, 0.0)
            slot.evaluation_logits[:1].cpu()
            times.append(time.perf_counter() - start)
        return min(times) / _STEPS


@torch.no_grad()
def _steady_weights(module: nn.Module) -> dict[str, Tensor]:
    """Weights under which few ReLUs are near zero. Each one that rounding flips changes all the gradients before it."""
    module.cpu()
    for layer in module.modules():
        if type(layer) is nn.BatchNorm2d and layer.affine and layer.running_mean is not None:
            assert layer.running_var is not None
            signs = torch.where(torch.arange(layer.num_features) % 4 == 1, -1.0, 1.0)
            layer.weight.uniform_(0.2, 0.4)
            layer.bias.uniform_(0.8, 1.2).mul_(signs)
            layer.running_mean.uniform_(-0.5, 0.5)
            layer.running_var.uniform_(1, 2)
    return module.state_dict()
