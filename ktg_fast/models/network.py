"""A node's plain module, with its input normalisation before it and its feature tap inside it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .blueprint import Statistics
from .outputs import as_outputs


class NodeOutputs(NamedTuple):
    logits: Tensor
    aux: Tensor | None
    attention: Tensor | None  # the model's own map
    features: Tensor | None  # the tapped layer's output


class Network(nn.Module):
    mean: Tensor | None
    scale: Tensor | None

    def __init__(self, module: nn.Module, normalize: Statistics | None = None, colour: bool = False) -> None:
        super().__init__()
        self.module, self.colour = module, colour
        for name, values in zip(("mean", "scale"), normalize or (None, None), strict=True):
            value = None if values is None else torch.tensor(values)[:, None, None]
            self.register_buffer(name, value, persistent=False)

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

    def forward(self, x: Tensor, layer: str | None = None) -> NodeOutputs:
        if self.colour and x.shape[1] == 1:
            x = x.expand(-1, 3, -1, -1)
        if self.mean is not None and self.scale is not None:
            x = (x - self.mean) / self.scale
        if layer is None:
            return NodeOutputs(*as_outputs(self.module(x)), None)
        tapped: list[Tensor] = []

        def tap(module: nn.Module, inputs: Any, output: Any) -> None:
            # A copy, because an in-place operator may come next. A layer that runs twice keeps its last.
            tapped[:] = [(output[0] if isinstance(output, tuple) else output).clone()]

        with self.module.get_submodule(layer).register_forward_hook(tap):
            return NodeOutputs(*as_outputs(self.module(x)), tapped[0])
