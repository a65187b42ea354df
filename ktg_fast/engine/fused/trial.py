"""Trying a network on one kind of kernels: whether a step is right, and how long it takes."""

import copy
import time
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ...agreement import relative_error, require_close
from ...graph import Optimization
from ...hardware import core_count, exact_fp32
from ...kernels.launching import compiling_on
from ...models import Network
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
            count, channels = max(batches.size, batches.evaluation_size), batches.sample[0]
            colours, contrasts = torch.rand(2, count, channels, 1, 1) / 2  # so that the images' logits differ
            images = colours + contrasts * torch.rand(count, *batches.sample)
            self._images = images.to(executor.device)
            # Each ReLU that rounding flips changes all the gradients before it, so those are compared under weights
            # that keep ReLUs far from zero. Under these the outputs hardly follow the image, so they get others.
            self._start = _weights(model.build(), images[:16], gain=0.3, offset=1.4)
            self._lively = _weights(model.build(), images[:16], gain=0.6, offset=0.1)
            self._gradients = {name: torch.randn(batches.size, *shape) / batches.size for name, shape in spec.outputs}

    def slot(self, tiling: str | None) -> Slot:
        if tiling:
            with compiling_on(core_count()):
                self._results(self._uncaptured(tiling, self._batches.precision))
            self._executor.release_memory()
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
        slot.load(self._lively)
        logits = torch.empty_like(slot.evaluation_logits)
        slot.evaluate(self._images[: len(logits)], logits)
        self._step(slot, 0.0)
        found = {name: x.to("cpu", copy=True) for name, x in ({"the evaluation": logits} | slot.outputs).items()}
        if slot.trained:
            slot.load(self._start)
            for name, gradient in slot.gradients.items():
                gradient.copy_(self._gradients[name])
            self._step(slot, 0.1)
            found |= {_CHANGE + key: x.cpu() - self._start[key] for key, x in slot.weights().items()}
        return found

    @cached_property
    def _bounds(self) -> dict[str, tuple[Tensor, float]]:
        precision = self._batches.precision
        with exact_fp32(torch.float32):
            exact = self._results(self._uncaptured(None, torch.float32))
        self._executor.release_memory()
        stock = self._results(self._uncaptured(None, precision))
        learned = {_CHANGE + key for key, _ in self._spec.model.template.module.named_parameters()}
        return {
            name: (x, _TIMES * relative_error(stock[name], x) + TOLERANCES[precision][name in learned])
            for name, x in exact.items()
            if x.numel() >= _FEWEST_VALUES or not x.is_floating_point() or not name.startswith(_CHANGE)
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
def _weights(network: Network, images: Tensor, gain: float, offset: float) -> dict[str, Tensor]:
    """With BatchNorm's weights near `gain`, its biases near ± `offset`, and its statistics near those of `images`."""
    norms: Any = [
        x for x in network.cpu().modules() if type(x) is nn.BatchNorm2d and x.affine and x.track_running_stats
    ]
    for norm in norms:
        norm.weight.uniform_(0.7 * gain, 1.3 * gain)
        norm.bias.uniform_(0.8 * offset, 1.2 * offset)[1::4] *= -1
        norm.momentum = 1.0
    network.train()(images)
    for norm in norms:
        norm.running_mean += 0.2 * norm.running_var.sqrt()
        norm.running_var *= 1.5
    return network.module.state_dict()
