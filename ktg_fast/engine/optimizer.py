"""A node's optimizer, in a form that a CUDA graph can replay wherever torch offers one."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, first_line, unknown
from ..graph import Optimization

_NOT_FOR_US = ("Optimizer", "LBFGS", "SparseAdam")  # the base class; needs a closure; needs sparse gradients
OPTIMIZERS: dict[str, Any] = {
    name.lower(): kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and name not in _NOT_FOR_US
}
_OURS_TO_SET = {"params", "lr", "fused", "foreach", "capturable", "differentiable"}
_FUSED_STATE = {"sgd": ("momentum_buffer",), "adam": ("exp_avg", "exp_avg_sq"), "adamw": ("exp_avg", "exp_avg_sq")}


def baked_in(options: Optimization) -> Optimization:
    """The options that a capture fixes. The learning rate and its schedule are not among them."""
    fields = "optimizer", "optimizer_options", "momentum", "nesterov", "weight_decay"
    return Optimization.model_construct(**{name: getattr(options, name) for name in fields})


def optimizer_arguments(options: Optimization) -> dict[str, Any]:
    """All but the parameters and the rate."""
    name = options.optimizer
    if name not in OPTIMIZERS:
        raise InputError(unknown("optimizer", name, OPTIMIZERS))
    accepted = set(inspect.signature(OPTIMIZERS[name]).parameters) - _OURS_TO_SET
    for key in options.optimizer_options.keys() - accepted:
        raise InputError("optimizer_options: " + unknown(f"{name} option", key, sorted(accepted)))
    common = {"weight_decay": options.weight_decay}
    if name == "sgd":
        common |= {"momentum": options.momentum, "nesterov": options.nesterov and options.momentum > 0}
    return {key: value for key, value in common.items() if key in accepted} | options.optimizer_options


class NodeOptimizer:
    def __init__(self, parameters: Sequence[Tensor], options: Optimization) -> None:
        if not parameters:
            raise InputError("has no parameters that require gradients, so it cannot be trained")
        name = self._name = options.optimizer
        self.parameters, self._arguments = list(parameters), optimizer_arguments(options)
        self.replayable = name in _FUSED_STATE and set(options.optimizer_options) <= {"betas", "eps"}
        self._lr, self._last_lr = torch.zeros((), dtype=torch.float32, device=parameters[0].device), 0.0
        if self.replayable:
            # Only the fused forms read a tensor's rate on the device.
            capturable = {"capturable": True} if name != "sgd" and self._lr.is_cuda else {}
            self._arguments |= {"fused": True, "lr": self._lr, **capturable}
        self.inner = self._build()

    def _build(self) -> torch.optim.Optimizer:
        try:
            optimizer = OPTIMIZERS[self._name](self.parameters, **self._arguments)
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            raise InputError(f"optimizer {self._name}: {first_line(error)}") from error
        optimizer._warned_capturable_if_run_uncaptured = True  # the warm-up is uncaptured on purpose
        # Zero buffers first: capturing SGD's first step would drop momentum for good.
        for parameter in self.parameters if self.replayable else ():
            optimizer.state[parameter] = {key: torch.zeros_like(parameter) for key in _FUSED_STATE[self._name]}
            if self._name != "sgd":
                optimizer.state[parameter]["step"] = torch.zeros_like(self._lr)
        return optimizer

    def set_lr(self, lr: float) -> None:
        if not self.replayable:
            self.inner.param_groups[0]["lr"] = lr
        elif lr != self._last_lr:
            self._lr.fill_(lr)
            self._last_lr = lr

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def step(self) -> None:
        self.inner.step()

    def state(self) -> dict[str, Tensor]:
        states = (self.inner.state.get(parameter, {}) for parameter in self.parameters)
        return {
            f"{i}.{key}": value for i, state in enumerate(states) for key, value in state.items() if value is not None
        }

    def load(self, saved: Mapping[str, Tensor] | None) -> None:
        """Start afresh, or from a `state()`. A graph holds addresses, so replayable state is written in place."""
        if self.replayable:
            own = self.state()
            if saved is None:
                torch._foreach_zero_(list(own.values()))
            else:
                for key, value in own.items():
                    value.copy_(saved[key])
            return
        self.inner = self._build()
        if saved is not None:
            state: dict[int, dict[str, Tensor]] = {}
            for key, value in saved.items():
                index, _, name = key.partition(".")
                parameter = self.parameters[int(index)]
                like = torch.empty_like(parameter, dtype=value.dtype) if value.shape == parameter.shape else None
                state.setdefault(int(index), {})[name] = value if like is None else like.copy_(value)
            self.inner.load_state_dict({**self.inner.state_dict(), "state": state})
