"""One launch for all of a network's casts to bf16, one for their gradients', and one for its BatchNorm counters."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_CAST, _INCREMENT = "cast", "increment"


def _cast(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    if copies:
        torch._foreach_copy_(copies, list(tensors))
    return copies


class _ToBfloat16(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        copies = _cast(weights, torch.bfloat16)
        ctx.mark_non_differentiable(*(c for c, weight in zip(copies, weights, strict=True) if not weight.requires_grad))
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        copies = iter(_cast([gradient for gradient in gradients if gradient is not None], torch.float32))
        return tuple(None if gradient is None else next(copies) for gradient in gradients)


class _Uses(TorchDispatchMode):
    """What each tensor is used for."""

    def __init__(self) -> None:
        super().__init__()
        self.of: dict[int, list[str | None]] = defaultdict(list)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, use = kwargs or {}, None
        if func is torch.ops.aten._to_copy.default and kwargs.get("dtype") == torch.bfloat16:
            use = _CAST
        elif func is torch.ops.aten.add_.Tensor and isinstance(args[1], int) and args[1] == 1:
            use = _INCREMENT
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, Tensor):
                self.of[id(leaf)].append(use)
        return func(*args, **kwargs)


def batched(network: nn.Module, run: Callable[[], object]) -> Callable[..., Any]:
    """`network` as a function with the same bits, in the mode in which `run` calls it once.

    It takes over only the weights that autocast casts once and nothing else reads, and likewise the counters.
    """
    with _Uses() as uses:
        run()
    weights = {n: p for n, p in network.named_parameters() if uses.of[id(p)] == [_CAST] and p.dtype == torch.float32}
    counters = {
        f"{name}.num_batches_tracked": layer.num_batches_tracked
        for name, layer in network.named_modules()
        if type(layer).forward is nn.modules.batchnorm._BatchNorm.forward
        and uses.of[id(layer.num_batches_tracked)] == [_INCREMENT]
    }

    def call(*arguments: Any) -> Any:
        replaced: dict[str, Any] = dict.fromkeys(counters)
        if counters:
            torch._foreach_add_(list(counters.values()), 1)
        if weights:
            replaced |= zip(weights, _ToBfloat16.apply(*weights.values()), strict=True)
        return functional_call(network, replaced, arguments)

    return call
