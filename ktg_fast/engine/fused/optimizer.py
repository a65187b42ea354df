"""The optimizer of a fused network, whose gradients lie in its workspace."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ...graph import Optimization
from ...kernels.update import SGD, Update
from ..optimizer import NodeOptimizer
from .network import FusedNetwork


class FusedOptimizer(NodeOptimizer):
    """SGD is one launch. Any other optimizer steps after a launch that adds up its gradients."""

    def __init__(self, network: FusedNetwork, options: Optimization) -> None:
        super().__init__(list(network.module.parameters()), options)
        self._workspace, self._is_sgd = network.workspace, self.replayable and options.optimizer == "sgd"
        self._update: Update | None = None
        self._gradients: dict[Tensor, Tensor] = {}

    def _bound(self) -> Update:
        """After the first backward pass, which shows what the kernels cover."""
        parts = {layer.get_parameter(name): x for (layer, name), x in self._workspace.gradients.items()}
        if not self._is_sgd:
            self._gradients = {parameter: torch.empty_like(parameter) for parameter in parts}
            return Update(list(parts.values()), list(self._gradients.values()), (), None)
        self._gradients = {p: torch.empty_like(p) for p in self.parameters if p.grad is not None}
        parts |= {p: x.as_strided((1, x.numel()), (x.numel(), 1)) for p, x in self._gradients.items()}  # type: ignore[misc]
        group, momenta = self.inner.param_groups[0], [self.inner.state[p]["momentum_buffer"] for p in parts]
        sgd = SGD(self._lr, float(group["momentum"]), float(group["weight_decay"]), tl.constexpr(group["nesterov"]))
        return Update(list(parts.values()), list(parts), momenta, sgd)

    @torch.no_grad()
    def step(self) -> None:
        self._update = self._update or self._bound()
        if self._is_sgd:
            stock: Any = [parameter.grad for parameter in self._gradients]
            torch._foreach_copy_(list(self._gradients.values()), stock)
            return self._update()
        self._update()
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient
        super().step()
