"""A node's plain module, with its input normalisation before it, its taps inside it and its class order after it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .blueprint import Statistics
from .outputs import as_outputs

Runner = Callable[[Tensor, Sequence[str]], tuple[Any, dict[str, Tensor]]]  # to the output, and the tapped layers'


class NodeOutputs(NamedTuple):
    logits: Tensor
    aux: Tensor | None
    attention: Tensor | None  # the model's own map
    features: dict[str, Tensor]  # the tapped layers' outputs


class Network(nn.Module):
    mean: Tensor | None
    scale: Tensor | None
    order: Tensor | None

    def __init__(
        self,
        module: nn.Module,
        normalize: Statistics | None = None,
        colour: bool = False,
        order: Sequence[int] | None = None,
    ) -> None:
        """`order` gives, for each of the job's classes, its place among the module's logits."""
        super().__init__()
        self.module, self.colour = module, colour
        for name, values in zip(("mean", "scale"), normalize or (None, None), strict=True):
            value = None if values is None else torch.tensor(values)[:, None, None]
            self.register_buffer(name, value, persistent=False)
        self.register_buffer("order", None if order is None else torch.tensor(order), persistent=False)

    def moved_to(self, device: torch.device) -> "Network":
        """Unlike .to(device), this also takes along the tensors that modules hold as plain attributes."""
        for module in self.to(device).modules():
            vars(module).update({name: x.to(device) for name, x in vars(module).items() if isinstance(x, Tensor)})
        return self

    def arrange(self, layout: torch.memory_format) -> None:
        """Unlike .to(memory_format=…), this leaves alone the weights of 3-d convolutions, which have no such layout."""
        for parameter in self.parameters():
            if parameter.ndim == 4:
                parameter.data = torch.empty_like(parameter.data, memory_format=layout).copy_(parameter.data)

    def forward(self, x: Tensor, layers: Sequence[str] = (), run: Runner | None = None) -> NodeOutputs:
        """`run` stands in for the module."""
        if self.colour and x.shape[1] == 1:
            x = x.expand(-1, 3, -1, -1)
        if self.mean is not None and self.scale is not None:
            x = (x - self.mean) / self.scale
        result, tapped = (run or self._tapped)(x, layers)
        logits, aux, attention = as_outputs(result)
        if self.order is not None:
            logits, aux = logits.index_select(1, self.order), None if aux is None else aux.index_select(1, self.order)
        return NodeOutputs(logits, aux, attention, tapped)

    def _tapped(self, x: Tensor, layers: Sequence[str]) -> tuple[Any, dict[str, Tensor]]:
        tapped: dict[str, Tensor] = {}

        def tap(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
            if isinstance(output := output[0] if isinstance(output, tuple) else output, Tensor):
                tapped[name] = output.clone()  # an in-place operator may come next

        hooks = [self.module.get_submodule(name).register_forward_hook(partial(tap, name)) for name in layers]
        try:
            return self.module(x), tapped
        finally:
            for hook in hooks:
                hook.remove()
