"""BatchNorm's sums over a batch, taken from the tiles that a convolution is about to store.

Each program writes its tile's sums and takes a ticket. The last to arrive adds all of them in a fixed order, so that
results repeat, and writes the coefficients that the next launch applies as it loads.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# The rows of a layer's table. Its output is SCALE · x + SHIFT, and x's gradient is SCALE · g + SLOPE · x + OFFSET.
SCALE, SHIFT, MEAN, INVERSE_STD, SLOPE, OFFSET = TABLE = tuple(map(tl.constexpr, range(6)))
_PARTS = tl.constexpr(2048)  # values that the last program reads at a time


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    eps: float
    running_mean: Tensor | None  # with `parts`, these are updated; without, they are applied
    running_var: Tensor | None
    batches: Tensor | None
    momentum: float
    table: Tensor | None  # [6, C]. Without one, the convolution applies the layer itself.
    parts: Tensor | None = None  # [2, tiles, C]
    tickets: Tensor | None = None  # zero between launches, one for each tile of channels


class NormGrad(NamedTuple):
    x: Tensor  # the layer's input
    table: Tensor
    weight_grad: Tensor
    bias_grad: Tensor
    parts: Tensor
    tickets: Any


@triton.jit
def _store(row, channels, values, C: tl.constexpr):
    tl.store(row + channels, values, mask=channels < C)


@triton.jit
def _load(row, channels, C: tl.constexpr):
    return tl.load(row + channels, mask=channels < C, other=0.0)


@triton.jit
def _coefficients(norm, mean, variance, channels, C: tl.constexpr):
    inverse_std = 1 / tl.sqrt(variance + norm.eps)
    scale = _load(norm.weight, channels, C) * inverse_std
    shift = _load(norm.bias, channels, C) - mean * scale
    return scale, shift, inverse_std


@triton.jit
def running_coefficients(norm, channels, C: tl.constexpr):
    mean, variance = _load(norm.running_mean, channels, C), _load(norm.running_var, channels, C)
    scale, shift, _ = _coefficients(norm, mean, variance, channels, C)
    return scale, shift


@triton.jit
def write_coefficients(norm, scale, shift, channels, C: tl.constexpr):
    _store(norm.table + SCALE * C, channels, scale, C)
    _store(norm.table + SHIFT * C, channels, shift, C)


@triton.jit
def _arrives_last(norm, first, second, tile, tiles, column, channels, C: tl.constexpr):
    """Publish this tile's two sums. The program that gets True may then read every tile's."""
    _store(norm.parts + tile * C, channels, first, C)
    _store(norm.parts + (tiles + tile) * C, channels, second, C)
    tl.debug_barrier()  # one thread takes the ticket, and its release must cover what the others have stored
    last = tl.atomic_add(norm.tickets + column, 1, sem="acq_rel", scope="gpu") == tiles - 1
    tl.debug_barrier()
    if last:
        tl.store(norm.tickets + column, 0)
    return last


@triton.jit
def _read_parts(norm, start, tiles, channels, C: tl.constexpr):
    """From L2: this multiprocessor's own cache does not see the others' stores."""
    some = start + tl.arange(0, _PARTS // channels.shape[0])
    places, inside = norm.parts + some[:, None] * C + channels[None, :], (some < tiles)[:, None] & (channels < C)
    first = tl.load(places, mask=inside, other=0.0, cache_modifier=".cg")
    return some, first, tl.load(places + tiles * C, mask=inside, other=0.0, cache_modifier=".cg")


@triton.jit
def take_statistics(norm, x, inside, tile, column, pixels, channels, C: tl.constexpr):
    """Tiles are merged by their means and squared deviations (Chan et al.), so a large mean costs no precision."""
    rows: tl.constexpr = x.shape[0]
    tiles = tl.cdiv(pixels, rows)
    own = tl.sum(tl.where(inside, x, 0.0), 0) / tl.minimum(pixels - tile * rows, rows)
    deviations = tl.where(inside, x - own[None, :], 0.0)
    if _arrives_last(norm, own, tl.sum(deviations * deviations, 0), tile, tiles, column, channels, C):
        origin = tl.load(norm.parts + channels, mask=channels < C, other=0.0, cache_modifier=".cg")  # tile 0's mean
        sums = tl.zeros([_PARTS // x.shape[1], x.shape[1]], tl.float32)
        squares, start = sums, tiles * 0
        while start < tiles:
            some, means, within = _read_parts(norm, start, tiles, channels, C)
            counts = tl.minimum(tl.maximum(pixels - some * rows, 0), rows).to(tl.float32)[:, None]
            apart = means - origin[None, :]
            sums += counts * apart
            squares += within + counts * apart * apart
            start += _PARTS // x.shape[1]
        moved = tl.sum(sums, 0) / pixels
        mean, variance = origin + moved, tl.abs(tl.sum(squares, 0) / pixels - moved * moved)
        scale, shift, inverse_std = _coefficients(norm, mean, variance, channels, C)
        write_coefficients(norm, scale, shift, channels, C)
        _store(norm.table + MEAN * C, channels, mean, C)
        _store(norm.table + INVERSE_STD * C, channels, inverse_std, C)
        if norm.running_mean is not None:
            old_mean, old_var = _load(norm.running_mean, channels, C), _load(norm.running_var, channels, C)
            new_mean = old_mean + norm.momentum * (mean - old_mean)
            new_var = old_var + norm.momentum * (variance * pixels / (pixels - 1) - old_var)
            tl.debug_barrier()  # several warps may hold one channel, and all must have read it
            _store(norm.running_mean, channels, new_mean, C)
            _store(norm.running_var, channels, new_var, C)
            if column == 0:
                tl.atomic_add(norm.batches, 1, sem="relaxed")


@triton.jit
def take_gradient(norm, gradient, offsets, inside, tile, column, pixels, channels, C: tl.constexpr):
    """`gradient` is that of the layer's output, and zero where it is not `inside`."""
    if norm is not None:
        tiles, mean = tl.cdiv(pixels, gradient.shape[0]), _load(norm.table + MEAN * C, channels, C)
        centred = tl.load(norm.x + offsets, mask=inside, other=0.0).to(tl.float32) - mean[None, :]
        if _arrives_last(norm, tl.sum(gradient, 0), tl.sum(gradient * centred, 0), tile, tiles, column, channels, C):
            sums = tl.zeros([_PARTS // gradient.shape[1], gradient.shape[1]], tl.float32)
            products, start = sums, tiles * 0
            while start < tiles:
                _, first, second = _read_parts(norm, start, tiles, channels, C)
                sums += first
                products += second
                start += _PARTS // gradient.shape[1]
            scale = _load(norm.table + SCALE * C, channels, C)
            inverse_std = _load(norm.table + INVERSE_STD * C, channels, C)
            bias_grad, weight_grad = tl.sum(sums, 0), tl.sum(products, 0) * inverse_std
            slope = -scale * inverse_std * weight_grad / pixels
            _store(norm.weight_grad, channels, weight_grad, C)
            _store(norm.bias_grad, channels, bias_grad, C)
            _store(norm.table + SLOPE * C, channels, slope, C)
            _store(norm.table + OFFSET * C, channels, -scale * bias_grad / pixels - slope * mean, C)
