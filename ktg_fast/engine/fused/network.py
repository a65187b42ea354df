"""Running a plain module's own forward pass, traced, with its convolutions and all around them on the fused kernels."""

import functools
import operator
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...kernels.tilings import Tiling
from ...models.blocks import PaddingShortcut
from .layers import Fusion, Pending, Term, Workspace, convolve

_ONE_TRACE = threading.Lock()


class _Tracer(fx.Tracer):
    def __init__(self, taps: Sequence[str]) -> None:
        super().__init__()
        self._taps, self._tapped, self._thread = taps, dict[str, Any](), threading.get_ident()

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return type(module) is PaddingShortcut or super().is_leaf_module(module, name)

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:  # tracing patches nn.Module for the whole process
            return forward(*args, **kwargs)
        output = super().call_module(module, forward, args, kwargs)
        if (name := self.path_of_module(module)) in self._taps:
            self._tapped[name] = output.clone().node  # an in-place operator may come next
        return output

    def graph_of(self, module: nn.Module) -> fx.Graph:
        """It returns the module's output and the tapped layers'."""
        with _ONE_TRACE:
            graph = self.trace(module)
        output = graph.output_node()
        output.args = ((output.args[0], self._tapped),)
        return graph


class FusedNetwork:
    """The module keeps its weights and its state dict. What the kernels do not cover runs as it would have."""

    def __init__(self, module: nn.Module, tiling: Tiling) -> None:
        self.module, self.workspace = module, Workspace(tiling)
        self._graph = functools.cache(lambda taps: _Tracer(taps).graph_of(module))
        self.selection = functools.cache(functools.partial(_selection, dtype=tiling.dtype))

    def __call__(self, x: Tensor, taps: Sequence[str]) -> tuple[Any, dict[str, Tensor]]:
        return _Pass(self, self._graph(tuple(taps))).run(x)


def _selection(inputs: int, extra: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The 1×1 convolution that only pads the channels with zeros."""
    weight = torch.zeros(inputs + 2 * extra, inputs, dtype=dtype, device=device)
    weight.diagonal(-extra).fill_(1)
    return weight[:, :, None, None]


def _kind(layer: Any) -> str | None:
    if type(layer) is nn.Conv2d and layer.bias is None and layer.out_channels % 16 == 0:
        size, stride = layer.kernel_size[0], layer.stride[0]
        found = layer.kernel_size, layer.stride, layer.padding, layer.padding_mode, layer.dilation, layer.groups
        wanted = (size, size), (stride, stride), (size // 2,) * 2, "zeros", (1, 1), 1
        return "convolution" if size % 2 and found == wanted else None
    if type(layer) is nn.BatchNorm2d and layer.affine and layer.running_mean is not None and layer.momentum is not None:
        return "norm"
    return {PaddingShortcut: "shortcut", nn.ReLU: "relu"}.get(type(layer))


class _Pass(fx.Interpreter):
    def __init__(self, network: FusedNetwork, graph: fx.Graph) -> None:
        super().__init__(network.module, graph=graph)
        self._network, self.extra_traceback = network, False
        self._ahead: dict[fx.Node, Pending | None] = {}  # the nodes that an earlier launch has taken on

    def _layer(self, node: fx.Node) -> Any:
        return self.submodules[node.target] if node.op == "call_module" else None

    def _is(self, node: fx.Node, kind: str) -> bool:
        return kind == (_kind(self._layer(node)) or {"relu_": "relu", operator.add: "add"}.get(node.target))

    def _only_reader(self, node: fx.Node, kind: str) -> fx.Node | None:
        return next((user for user in node.users if len(node.users) == 1 and self._is(user, kind)), None)

    def run_node(self, node: fx.Node) -> Any:
        if node in self._ahead:
            return self._ahead.pop(node)
        values = [self.env[source] for source in node.all_input_nodes]
        if self._is(node, "convolution") or self._is(node, "shortcut"):
            return self._convolution(node, _pending(values[0]))
        if values and all(isinstance(value, Pending) for value in values):
            if self._is(node, "relu"):
                return _at(node, Pending(self._terms(values[0], 2), relu=True))
            if self._is(node, "add") and len(values) == 2:
                return _at(node, Pending(self._terms(values[0], 1) + self._terms(values[1], 1)))
        arguments = fx.node.map_arg((node.args, node.kwargs), lambda source: self._written(self.env[source]))
        return getattr(self, node.op)(node.target, *arguments)

    def _terms(self, value: Pending, most: int) -> tuple:
        if value.relu or value.shared or len(value.terms) > most:
            self._written(value)
        return value.terms

    def _written(self, value: Any) -> Any:
        """A pending value that no convolution reads goes through one that changes nothing."""
        if not isinstance(value, Pending):
            return value
        if not value.is_written:
            x = value.terms[0].tensor
            identity = self._network.selection(x.shape[1], 0, x.device)
            written, _ = convolve(self._network.workspace, Fusion(replace(value, shared=False), identity))
            value.terms, value.relu = written.terms, False
        return value.terms[0].tensor

    def _convolution(self, node: fx.Node, source: Pending) -> Pending | None:
        """It takes on as much of what follows it as one launch can do."""
        layer, workspace, x = self._layer(node), self._network.workspace, source.terms[0].tensor
        if type(layer) is PaddingShortcut:
            fusion = Fusion(source, self._network.selection(x.shape[1], layer.extra, x.device), layer.stride)
        else:
            fusion = Fusion(source, layer.weight.to(workspace.tiling.dtype), layer.stride[0], layer)
        taken = [node]
        if (norm := self._only_reader(node, "norm")) and not self._layer(norm).training:
            fusion, taken = replace(fusion, applied=self._layer(norm)), [*taken, norm]
        if add := self._only_reader(taken[-1], "add"):
            others = [self.env.get(other) for other in add.all_input_nodes if other is not taken[-1]]
            if len(others) == 1 and isinstance(others[0], Pending) and others[0].is_written:
                fusion, taken = replace(fusion, addend=self._written(others[0])), [*taken, add]
        if (relu := self._only_reader(taken[-1], "relu")) and not torch.is_grad_enabled():
            fusion, taken = replace(fusion, relu=True), [*taken, relu]
        norm = None if fusion.applied else next((user for user in taken[-1].users if self._is(user, "norm")), None)
        result, normalized = convolve(workspace, replace(fusion, norm=norm and self._layer(norm)))
        self._ahead |= dict.fromkeys(taken) | {taken[-1]: result}
        if norm and normalized:
            self._ahead[norm] = _at(norm, normalized)
        return self._ahead.pop(node)


def _pending(value: Pending | Tensor) -> Pending:
    return value if isinstance(value, Pending) else Pending((Term(value),))


def _at(node: fx.Node, value: Pending) -> Pending:
    return replace(value, shared=len(node.users) > 1)
