"""The fused convolution under autograd.

A BatchNorm's output is never written. Its input stands in for it, with the coefficients that turn one into the other,
and autograd carries the output's true gradient. The one convolution that reads it takes the sums for its backward pass.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor, nn

from ...kernels.batch_norm import OFFSET, SCALE, SHIFT, SLOPE, TABLE, Norm, NormGrad
from ...kernels.convolution import Convolution
from ...kernels.operands import Operand
from ...kernels.tilings import Tiling


@dataclass
class Workspace:
    """What outlives a step, for one network."""

    tiling: Tiling
    gradients: dict[tuple[nn.Module, str], Tensor] = field(default_factory=dict)  # [splits, size], by layer and name
    _tickets: dict[nn.Module, Tensor] = field(default_factory=dict)

    def gradient(self, layer: nn.Module, name: str, splits: int, like: Tensor) -> Tensor:
        if (layer, name) not in self.gradients:
            self.gradients[layer, name] = like.new_empty(splits, like.numel(), dtype=torch.float32)
        return self.gradients[layer, name]

    def sums(self, layer: Any, tiles: int) -> tuple[Tensor, Tensor]:
        """A BatchNorm's `parts` and `tickets`."""
        if layer not in self._tickets:
            self._tickets[layer] = torch.zeros_like(layer.weight, dtype=torch.int32)
        return layer.weight.new_empty(2, tiles, layer.num_features), self._tickets[layer]

    def empty(self, shape: torch.Size, device: torch.device) -> Tensor:
        return torch.empty(shape, dtype=self.tiling.dtype, device=device, memory_format=torch.channels_last)


class Term(NamedTuple):
    """A tensor, or what the BatchNorm `layer` makes of it."""

    tensor: Tensor
    layer: Any = None
    table: Any = None

    @property
    def fields(self) -> tuple[Any, ...]:
        """In an `Operand`."""
        return self.tensor, *((self.table[int(SCALE)], self.table[int(SHIFT)]) if self.layer else (None, None))


@dataclass
class Pending:
    """The sum of one or two terms, perhaps under a ReLU, that no launch has computed yet."""

    terms: tuple[Term, ...]
    relu: bool = False
    shared: bool = False  # it has several readers, so the first writes it out for the rest

    @property
    def is_written(self) -> bool:
        return len(self.terms) == 1 and not self.terms[0].layer and not self.relu

    def operand(self) -> Operand:
        return Operand(*(x for term in self.terms for x in term.fields))._replace(RELU=tl.constexpr(self.relu))


@dataclass(frozen=True)
class Fusion:
    """One launch: `weight` over `source`, and then, in this order, what else is given."""

    source: Pending
    weight: Tensor
    stride: int = 1
    learner: nn.Module | None = None  # the layer whose weight it is, unless that is a constant
    applied: Any = None  # a BatchNorm in evaluation mode
    addend: Tensor | None = None
    relu: bool = False  # only where nothing needs a gradient
    norm: Any = None  # a BatchNorm of the result, which is left to the next launch


def convolve(workspace: Workspace, fusion: Fusion) -> tuple[Pending, Pending | None]:
    """The result, and that of `fusion.norm`."""
    source, layer = fusion.source, fusion.norm
    table = layer and layer.weight.new_empty(len(TABLE), layer.num_features)
    inputs = fusion.weight, fusion.addend, *(term.tensor for term in source.terms)
    out, normalized, copy = _Convolve.apply(workspace, fusion, table, *inputs)
    if copy is not None:
        source.terms, source.relu = (Term(copy),), False
    return Pending((Term(out),)), layer and Pending((Term(normalized, layer, table),))


def _channels_last(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.detach().contiguous(memory_format=torch.channels_last)


def _norm(layer: Any, table: Tensor | None, workspace: Workspace, tiles: int) -> Norm:
    frozen = layer.training and not layer.track_running_stats
    mean, var, batches = (None,) * 3 if frozen else (layer.running_mean, layer.running_var, layer.num_batches_tracked)
    parts, tickets = workspace.sums(layer, tiles) if layer.training else (None, None)
    eps, momentum = float(layer.eps), float(layer.momentum)
    return Norm(layer.weight, layer.bias, eps, mean, var, batches, momentum, table, parts, tickets)


def _norm_grad(term: Term, workspace: Workspace, tiles: int) -> NormGrad:
    of_weight, of_bias = (workspace.gradient(term.layer, name, 1, term.layer.weight) for name in ("weight", "bias"))
    return NormGrad(term.tensor, term.table, of_weight, of_bias, *workspace.sums(term.layer, tiles))


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, workspace: Workspace, fusion: Fusion, table: Tensor | None, *inputs: Tensor) -> Any:
        weight, addend, *tensors = map(_channels_last, inputs)
        terms = tuple(term._replace(tensor=x) for term, x in zip(fusion.source.terms, tensors, strict=True))
        source = Pending(terms, fusion.source.relu)
        launches = Convolution(tensors[0].shape, weight.shape, fusion.stride, workspace.tiling)
        out, copy = workspace.empty(launches.output_shape, weight.device), None
        if fusion.source.shared and not source.is_written:
            copy = workspace.empty(launches.input_shape, weight.device)
        layer = fusion.applied or fusion.norm
        norm = layer and _norm(layer, table, workspace, launches.row_tiles(out.shape))
        launches.forward(source.operand()._replace(copy=copy), weight, addend, norm, fusion.relu, out)

        ctx.set_materialize_grads(False)
        operand: Operand | None = source.operand() if copy is None else Operand(copy.detach())
        operand = operand if fusion.learner or source.relu else None  # for the weight's gradient, and the mask
        normalized, kept = (None, None) if table is None else (out.detach(), out.detach())
        ctx.saved = workspace, launches, fusion.learner, source, operand, weight, kept, table
        return out, normalized, copy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        workspace, launches, learner, source, operand, weight, out, table = ctx.saved
        del ctx.saved
        of_out, of_normalized, of_copy = map(_channels_last, gradients)
        has_addend = ctx.needs_input_grad[4]
        if of_normalized is None:
            upstream, of_addend = Operand(of_out), of_out
        else:
            of_addend = workspace.empty(out.shape, out.device) if has_addend else None
            scale, slope, offset = (table[int(row)] for row in (SCALE, SLOPE, OFFSET))
            upstream = Operand(of_normalized, scale, None, out, slope, offset, of_out, copy=of_addend)
        wanted = any(ctx.needs_input_grad[4:])
        of_source = workspace.empty(launches.input_shape, weight.device) if wanted else None
        of_weight = learner and workspace.gradient(learner, "weight", launches.splits, weight)
        tiles = launches.row_tiles(launches.input_shape)
        norms = *(term.layer and _norm_grad(term, workspace, tiles) for term in source.terms), None
        launches.backward(upstream, operand, source.relu, weight, of_copy, norms[:2], of_source, of_weight)
        return None, None, None, None, of_addend if has_addend else None, *[of_source] * len(source.terms)
