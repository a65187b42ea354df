"""Choosing, for each network, between the stock operators and a tiling of the fused kernels."""

import logging
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import torch

from ...errors import InputError, KtgError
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


def can_fuse(spec: SlotSpec) -> bool:
    """The built-in networks for small images. A caller's own may have been changed."""
    module, traits = spec.model.template.module, spec.model.traits
    known = type(module) in (ResNet, WideResNet) or (type(module) is AttentionBranchNetwork and module.small)
    layers = [layer for _, layer in module.named_modules(remove_duplicate=False)]
    hooks = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    plain = len(set(layers)) == len(layers) and not any(getattr(layer, name) for layer in layers for name in hooks)
    learn = all(p.dtype == torch.float32 and (p.requires_grad or not spec.optimization) for p in module.parameters())
    return bool(known and plain and learn and traits.channels_last and not traits.obstacle and not spec.attached)


@dataclass
class KernelChoice:
    """Gives a slot's spec its tiling. A job's choices are kept in its `folder`, so that it goes on as it began."""

    executor: Executor
    batches: Batches
    asked: str = "auto"
    verify: bool = True
    deterministic: bool = False
    folder: Path | None = None
    _chosen: dict[tuple[str, str], str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.asked == "fused" and not (uses_triton(device := self.executor.device) or interprets(device)):
            raise InputError(
                "kernels: fused needs Triton on a CUDA device, or a CPU under TRITON_INTERPRET=1; use auto"
            )

    def __call__(self, spec: SlotSpec) -> SlotSpec:
        if not can_fuse(spec):
            return spec
        if not uses_triton(self.executor.device):
            return replace(spec, tiling=INTERPRETER) if self.asked == "fused" else spec
        role = "trained" if spec.optimization else "frozen, with batch statistics" if spec.batch_stats else "frozen"
        if (key := (spec.model.name, role)) not in self._chosen:
            self._chosen[key] = self._choose(spec, role)
        return spec if self._chosen[key] == STOCK else replace(spec, tiling=self._chosen[key], compiled=False)

    def _choose(self, spec: SlotSpec, role: str) -> str:
        name, tilings = f"{spec.model.name} ({role})", tilings_for(self.batches.precision)
        trial = cache(partial(Trial, spec, self.batches, self.executor))

        @cache
        def outcome(kernels: str) -> Outcome:
            def work() -> float:
                log.info("trying %s on the %s kernels, once for this GPU", name, kernels)
                slot = trial().slot(None if kernels == STOCK else kernels)
                if self.verify and kernels != STOCK:
                    trial().check(slot)
                return trial().seconds(slot)

            shape = self.batches.sample, self.batches.size, repr(spec.model.template.module), role
            key = kernels, *shape, self.verify, self.deterministic
            return remembered(self.executor.device, self.batches.precision, f"the {kernels} kernels", work, key)

        def right(kernels: str) -> bool:
            if kernels == STOCK or not (self.verify or self.asked == "auto") or not (fault := outcome(kernels).fault):
                return True
            log.warning("%s will not use the fused %s kernels: %s", name, kernels, fault)
            return False

        right = cache(right)
        allowed = {"auto": [STOCK, *tilings], "fused": tilings, "stock": [STOCK]}[self.asked]
        if self.asked == "auto" and (self.deterministic or not self.executor.captures):
            allowed = [STOCK]
        chosen, timings = self._stored().get(name), ""
        if chosen not in allowed or not right(chosen):
            usable = list(filter(right, allowed[:1] if self.deterministic else allowed))
            if not usable:
                raise KtgError(f"{name}: the fused kernels do not work on this GPU; use --kernels auto")
            best = usable[0]
            if len(usable) > 1:
                seconds = {kernels: outcome(kernels).value or float("inf") for kernels in usable}
                shares = {STOCK: _COMPILED_SHARE} if spec.compiled and self.executor.compiles else {}
                best = min(usable, key=lambda kernels: seconds[kernels] * shares.get(kernels, 1))
                timings = " (a step: " + ", ".join(f"{k} {1e3 * s:.3g} ms" for k, s in seconds.items()) + ")"
            first = self._store(name, best, in_place_of=chosen)
            chosen = first if first in allowed and right(first) else best
        if trial.cache_info().currsize:
            trial.cache_clear()
            self.executor.release_memory()
        log.info("%s runs on %s%s", name, "stock operators" if chosen == STOCK else f"fused {chosen} kernels", timings)
        return chosen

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
