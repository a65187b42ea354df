"""Choosing, for each network, between the stock operators and a tiling of the fused kernels."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn

from ...errors import DeviceError, InputError, Interrupted
from ...files import read_record, write_record
from ...hardware import interprets, uses_triton
from ...jobs import holding, lock_in
from ...kernels.tilings import INTERPRETER, tilings_for
from ...models.abn import AttentionBranchNetwork
from ...models.cifar import ResNet, WideResNet
from ..executor import Executor
from ..plan import SlotSpec
from ..slot import Batches
from ..verification import Outcome, remembered
from .trial import Trial

log = logging.getLogger(__name__)
KERNELS = "auto", "fused", "stock"
STOCK, RECORD = "stock", "kernels.json"
_COMPILED_SHARE = 0.75  # of the stock operators' time that is left once they are compiled: an estimate


def _described(kernels: str) -> str:
    return "stock operators" if kernels == STOCK else f"fused {kernels} kernels"


def _is_plain(layer: nn.Module) -> bool:
    hooks = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    ours = type(layer).__module__.startswith(("torch.nn.modules.", "ktg_fast.models."))
    return ours and not any(getattr(layer, name) for name in hooks) and not {"forward", "train"} & vars(layer).keys()


def can_fuse(spec: SlotSpec) -> bool:
    """The built-in networks for small images, unless the caller has changed one in a way that a trace would miss."""
    module, traits = spec.model.template.module, spec.model.traits
    if not (type(module) in (ResNet, WideResNet) or (type(module) is AttentionBranchNetwork and module.small)):
        return False
    weights = [weight for _, weight in module.named_parameters(remove_duplicate=False)]
    hooked = any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in weights)
    learn = all(weight.dtype == torch.float32 and (weight.requires_grad or not spec.optimization) for weight in weights)
    plain = all(map(_is_plain, module.modules())) and len(set(weights)) == len(weights) and not hooked
    return plain and learn and traits.channels_last and not traits.obstacle and not spec.attached


@dataclass
class KernelChoice:
    """Gives a slot's spec its tiling. A job's choices are kept in its `folder`, so that it goes on as it began."""

    executor: Executor
    batches: Batches
    asked: str = "auto"
    verify: bool = True
    deterministic: bool = False
    folder: Path | None = None
    stop: threading.Event = field(default_factory=threading.Event)
    _specs: dict[SlotSpec, SlotSpec] = field(default_factory=dict)
    _chosen: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.asked == "fused" and not (uses_triton(device := self.executor.device) or interprets(device)):
            raise InputError(
                "kernels: fused needs Triton on a CUDA device, or a CPU under TRITON_INTERPRET=1; use auto"
            )

    def __call__(self, spec: SlotSpec) -> SlotSpec:
        if spec not in self._specs:
            kernels = self._choose(spec) if can_fuse(spec) else STOCK
            self._specs[spec] = spec if kernels == STOCK else replace(spec, tiling=kernels, compiled=False)
        return self._specs[spec]

    def _choose(self, spec: SlotSpec) -> str:
        if not uses_triton(self.executor.device):
            return INTERPRETER if self.asked == "fused" else STOCK
        role = "trained" if spec.optimization else "frozen, with batch statistics" if spec.batch_stats else "frozen"
        name, tilings = f"{spec.model.name} ({role})", tilings_for(self.batches.precision)
        outcome = cache(partial(self._outcome, name, spec, cache(partial(Trial, spec, self.batches, self.executor))))

        def right(kernels: str) -> bool:
            return kernels == STOCK or not (self.verify or self.asked == "auto") or not outcome(kernels).fault

        allowed = {"auto": [STOCK, *tilings], "fused": tilings, "stock": [STOCK]}[self.asked]
        if self.asked == "auto" and (self.deterministic or not self.executor.captures):
            allowed = [STOCK]
        chosen, timings = self._stored().get(name, self._chosen.get(name)), ""
        if chosen not in allowed or not right(chosen):
            if not (usable := list(filter(right, allowed[:1] if self.deterministic else allowed))):
                raise DeviceError(f"{name}: the fused kernels do not work on this GPU; use --kernels auto")
            best = usable[0]
            if len(usable) > 1:
                seconds = {kernels: outcome(kernels).value or 0.0 for kernels in usable}  # untimed stock stays
                shares = {STOCK: _COMPILED_SHARE} if spec.compiled and self.executor.compiles else {}
                best = min(usable, key=lambda kernels: seconds[kernels] * shares.get(kernels, 1))
                timings = " (a step: " + ", ".join(f"{k} {1e3 * s:.3g} ms" for k, s in seconds.items()) + ")"
            first = self._store(name, best, in_place_of=chosen)
            chosen = first if first in allowed and right(first) else best
        if chosen != self._chosen.get(name):
            log.info("%s runs on %s%s", name, _described(chosen), timings)
        self._chosen[name] = chosen
        return chosen

    def _outcome(self, name: str, spec: SlotSpec, trial: Callable[[], Trial], kernels: str) -> Outcome:
        """Its value is a step's seconds."""
        device, batches = self.executor.device, self.batches

        def work() -> float:
            log.info("trying %s on %s, once for this GPU", name, _described(kernels))
            try:
                slot = trial().slot(None if kernels == STOCK else kernels)
                if self.verify and kernels != STOCK:
                    trial().check(slot)
                return trial().seconds(slot)
            finally:
                slot = None  # type: ignore[assignment]
                self.executor.release_memory()

        if self.stop.is_set():
            raise Interrupted
        torch.get_device_module(device).synchronize(device)  # so that another run's crash is not put down to these
        shapes = batches.sample, batches.size, repr(spec.model.template.module), spec.outputs, spec.batch_stats
        key = *shapes, spec.optimization and spec.optimization.optimizer == "sgd", self.verify, self.deterministic
        try:
            outcome = remembered(device, batches.precision, _described(kernels), work, key)
        except torch.OutOfMemoryError:
            if self.asked != "auto":
                raise
            outcome = Outcome("there is not enough memory to try them")
        if outcome.fault and kernels != STOCK:
            log.warning("%s will not use %s: %s", name, _described(kernels), outcome.fault)
        return outcome

    def _stored(self) -> dict[str, str]:
        return read_record(self.folder / RECORD)["kernels"] if self.folder and (self.folder / RECORD).exists() else {}

    def _store(self, name: str, kernels: str, in_place_of: str | None) -> str:
        """Another worker may have chosen meanwhile. Then its choice stands, and is returned."""
        if self.folder is None:
            return kernels
        with holding(lock_in(self.folder, ".kernels.lock")):
            if (stored := self._stored()).get(name) == in_place_of:
                write_record(self.folder / RECORD, {"kernels": (stored := stored | {name: kernels})})
        return stored[name]
