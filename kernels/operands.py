"""Loading a convolution's operand, with what comes before it applied on the way. Tensors are channels-last.

Triton passes a named tuple field by field, and compiles away a field that is None or a constexpr.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Operand(NamedTuple):
    """A tensor that need not exist: x · x_scale + x_shift + y · y_scale + y_shift + z, and then perhaps a ReLU.

    Forward, that is BatchNorm and the residual. Backward, it is BatchNorm's gradient and the residual's.
    """

    x: Tensor
    x_scale: Tensor | None = None  # for each channel
    x_shift: Tensor | None = None
    y: Tensor | None = None
    y_scale: Tensor | None = None
    y_shift: Tensor | None = None
    z: Tensor | None = None
    RELU: Any = tl.constexpr(False)
    copy: Tensor | None = None  # where to write it, for its other readers


class Window(NamedTuple):
    """How an H × W × C operand lies under an OUT_H × OUT_W × OUT_C result. All fields are constexpr."""

    H: int
    W: int
    C: int
    OUT_H: int
    OUT_W: int
    OUT_C: int
    SIZE: int
    STRIDE: int
    TRANSPOSED: bool  # from a convolution's output back to its input


@triton.jit
def relu(values):
    return tl.maximum(values, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _term(tensor, scale, shift, offsets, inside, channels, C: tl.constexpr):
    values = tl.load(tensor + offsets, mask=inside, other=0.0).to(tl.float32)
    if scale is not None:
        values *= tl.load(scale + channels, mask=channels < C, other=0.0)[None, :]
    if shift is not None:
        values += tl.load(shift + channels, mask=channels < C, other=0.0)[None, :]
    return values


@triton.jit
def load(operand, offsets, inside, channels, C: tl.constexpr, DTYPE: tl.constexpr):
    """A tile of [pixels, channels], which is zero where it is not `inside`."""
    if operand.x_scale is None and operand.y is None and not operand.RELU:
        return tl.load(operand.x + offsets, mask=inside, other=0.0).to(DTYPE)
    else:
        values = _term(operand.x, operand.x_scale, operand.x_shift, offsets, inside, channels, C)
        if operand.y is not None:
            values += _term(operand.y, operand.y_scale, operand.y_shift, offsets, inside, channels, C)
        if operand.z is not None:
            values += _term(operand.z, None, None, offsets, inside, channels, C)
        if operand.RELU:
            values = relu(values)
        return tl.where(inside, values.to(DTYPE), tl.zeros(values.shape, DTYPE))


@triton.jit
def tile_of(rows, pixels, channels, C: tl.constexpr):
    """The offsets of these pixels and channels, and which of them exist."""
    return rows[:, None] * C + channels[None, :], (rows < pixels)[:, None] & (channels < C)[None, :]


@triton.jit
def load_patches(operand, rows, pixels, depth, window, DTYPE: tl.constexpr):
    """A tile of the im2col matrix: the result's pixels `rows`, by the places `depth` in (tap, channel) order."""
    tap, channels = depth // window.C, depth % window.C
    down, right = tap // window.SIZE, tap % window.SIZE
    sample, y, x = rows // (window.OUT_H * window.OUT_W), rows // window.OUT_W % window.OUT_H, rows % window.OUT_W
    inside = (rows < pixels)[:, None] & (down < window.SIZE)[None, :]
    if window.TRANSPOSED:
        y, x = y + window.SIZE // 2, x + window.SIZE // 2
        if window.STRIDE > 1:  # a tap reaches only every STRIDEth pixel
            inside &= (y % window.STRIDE)[:, None] == (down % window.STRIDE)[None, :]
            inside &= (x % window.STRIDE)[:, None] == (right % window.STRIDE)[None, :]
        y, x, down, right = y // window.STRIDE, x // window.STRIDE, -(down // window.STRIDE), -(right // window.STRIDE)
    else:
        y, x = y * window.STRIDE - window.SIZE // 2, x * window.STRIDE - window.SIZE // 2
    line, column = y[:, None] + down[None, :], x[:, None] + right[None, :]
    inside &= (line >= 0) & (line < window.H) & (column >= 0) & (column < window.W)
    corners, steps = ((sample * window.H + y) * window.W + x) * window.C, (down * window.W + right) * window.C
    return load(operand, corners[:, None] + (steps + channels)[None, :], inside, channels, window.C, DTYPE)


@triton.jit
def write_copy(operand, pixels, program, programs, C: tl.constexpr, ROWS: tl.constexpr):
    """This program's share of `operand.copy`."""
    if operand.copy is not None:
        across: tl.constexpr = (C + 15) // 16
        while program < tl.cdiv(pixels, ROWS) * across:
            rows, channels = program // across * ROWS + tl.arange(0, ROWS), program % across * 16 + tl.arange(0, 16)
            offsets, inside = tile_of(rows, pixels, channels, C)
            values = load(operand, offsets, inside, channels, C, operand.copy.dtype.element_ty)
            tl.store(operand.copy + offsets, values, mask=inside)
            program += programs
