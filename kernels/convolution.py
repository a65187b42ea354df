"""A convolution as an implicit GEMM: one launch forward, and one for both of its gradients.

BatchNorm, the residual and the ReLU before it are applied as it loads. The sums for the BatchNorm after it, or the
ReLU's mask and the sums for the one before it, are taken as it stores. Weights are [out, y, x, in].
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .batch_norm import Norm, NormGrad, running_coefficients, take_gradient, take_statistics, write_coefficients
from .launching import launch
from .operands import Operand, Window, load, load_patches, relu, tile_of, write_copy
from .tilings import Tiling

_LARGEST_INT32_TENSOR = 1 << 30  # in values, with room for a last tile that reaches past it
_MOST_WEIGHT_PROGRAMS = 256
_NO_NORM = Norm._make([None] * len(Norm._fields))  # Triton 3.6 cannot compare a tuple that holds None with None


class Tile(NamedTuple):
    """All fields are constexpr."""

    ROWS: int
    COLUMNS: int
    DEPTH: int
    INT64: bool


@triton.jit
def _program(tile):
    return tl.program_id(0).to(tl.int64) if tile.INT64 else tl.program_id(0)


@triton.jit
def _product(operand, weight, rows, pixels, columns, window, tile):
    taps: tl.constexpr = window.SIZE * window.SIZE
    total = tl.zeros([tile.ROWS, tile.COLUMNS], tl.float32)
    for start in range(0, taps * window.C, tile.DEPTH):
        depth = start + tl.arange(0, tile.DEPTH)
        if window.TRANSPOSED:
            offsets = ((depth % window.C * taps + depth // window.C) * window.OUT_C)[:, None] + columns[None, :]
        else:
            offsets = depth[:, None] + columns[None, :] * (taps * window.C)
        inside = (depth < taps * window.C)[:, None] & (columns < window.OUT_C)[None, :]
        patches = load_patches(operand, rows, pixels, depth, window, weight.dtype.element_ty)
        total = tl.dot(patches, tl.load(weight + offsets, mask=inside, other=0.0), total, input_precision="ieee")
    return total


@triton.jit
def _convolve(operand, weight, samples, program, window, tile):
    """A program's tile of the result, and where that lies."""
    across: tl.constexpr = (window.OUT_C + tile.COLUMNS - 1) // tile.COLUMNS
    pixels = samples * (window.OUT_H * window.OUT_W)
    programs = tl.cdiv(pixels, tile.ROWS) * across
    write_copy(operand, samples * (window.H * window.W), program, programs, window.C, tile.ROWS)
    row, column = program // across, (program % across).to(tl.int32)
    rows, channels = row * tile.ROWS + tl.arange(0, tile.ROWS), column * tile.COLUMNS + tl.arange(0, tile.COLUMNS)
    offsets, inside = tile_of(rows, pixels, channels, window.OUT_C)
    total = _product(operand, weight, rows, pixels, channels, window, tile)
    return total, offsets, inside, row, column, pixels, channels


@triton.jit(do_not_specialize=["samples"])
def convolution_kernel(operand, weight, addend, norm, out, samples, window, tile, RELU: tl.constexpr):
    total, offsets, inside, row, column, pixels, channels = _convolve(
        operand, weight, samples, _program(tile), window, tile
    )
    if norm.weight is not None and norm.parts is None:
        scale, shift = running_coefficients(norm, channels, window.OUT_C)
        if norm.table is None:
            total = total * scale[None, :] + shift[None, :]
        elif row == 0:
            write_coefficients(norm, scale, shift, channels, window.OUT_C)
    if addend is not None:
        total += tl.load(addend + offsets, mask=inside, other=0.0).to(tl.float32)
    if RELU:
        total = relu(total)
    stored = total.to(out.dtype.element_ty)
    tl.store(out + offsets, stored, mask=inside)
    if norm.parts is not None:
        take_statistics(norm, stored.to(tl.float32), inside, row, column, pixels, channels, window.OUT_C)


@triton.jit
def _weight_gradient(upstream, operand, out, samples, program, window, tile, STEPS: tl.constexpr, DTYPE: tl.constexpr):
    """A tile of the gradient from one split of the batch, `out[split]`."""
    size: tl.constexpr = window.SIZE * window.SIZE * window.C
    across: tl.constexpr = (window.OUT_C + tile.COLUMNS - 1) // tile.COLUMNS
    down: tl.constexpr = (size + tile.DEPTH - 1) // tile.DEPTH
    split, pixels = program // (down * across), samples * (window.OUT_H * window.OUT_W)
    depth = (program // across % down).to(tl.int32) * tile.DEPTH + tl.arange(0, tile.DEPTH)
    channels = (program % across).to(tl.int32) * tile.COLUMNS + tl.arange(0, tile.COLUMNS)
    total = tl.zeros([tile.DEPTH, tile.COLUMNS], tl.float32)
    for step in range(STEPS):
        rows = (split * STEPS + step) * tile.ROWS + tl.arange(0, tile.ROWS)
        offsets, inside = tile_of(rows, pixels, channels, window.OUT_C)
        gradient = load(upstream, offsets, inside, channels, window.OUT_C, DTYPE)
        patches = load_patches(operand, rows, pixels, depth, window, DTYPE)
        total = tl.dot(tl.trans(patches), gradient, total, input_precision="ieee")
    places = out + (split * window.OUT_C + channels)[None, :] * size + depth[:, None]
    tl.store(places, total, mask=(depth < size)[:, None] & (channels < window.OUT_C)[None, :])


@triton.jit(do_not_specialize=["samples"])
def convolution_grad_kernel(
    upstream, operand, weight, addend, x_norm, y_norm, out, weight_out, samples, window, back, tile, weight_tile,
    WEIGHT_PROGRAMS: tl.constexpr, STEPS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """The first programs take the weight's gradient, and the rest the operand's, from before its ReLU."""
    program = _program(tile)
    dtype: tl.constexpr = weight.dtype.element_ty
    if program < WEIGHT_PROGRAMS:
        if weight_out is not None:
            _weight_gradient(upstream, operand, weight_out, samples, program, window, weight_tile, STEPS, dtype)
    elif out is not None:
        total, offsets, inside, row, column, pixels, channels = _convolve(
            upstream, weight, samples, program - WEIGHT_PROGRAMS, back, tile
        )
        if addend is not None:
            total += tl.load(addend + offsets, mask=inside, other=0.0).to(tl.float32)
        if MASKED:
            total = tl.where(load(operand, offsets, inside, channels, window.C, tl.float32) <= 0, 0.0, total)
        stored = total.to(out.dtype.element_ty)
        tl.store(out + offsets, stored, mask=inside)
        gradient = tl.where(inside, stored.to(tl.float32), 0.0)
        take_gradient(x_norm, gradient, offsets, inside, row, column, pixels, channels, window.C)
        take_gradient(y_norm, gradient, offsets, inside, row, column, pixels, channels, window.C)


def _constants(values: Any) -> Any:
    return type(values)(*map(tl.constexpr, values))


class Convolution:
    """The launches for one input shape, weight shape and stride. The padding keeps the size, but for the stride."""

    def __init__(self, inputs: torch.Size, weight: torch.Size, stride: int, tiling: Tiling) -> None:
        self._samples, channels, height, width = inputs
        outputs, size, self._tiling = weight[0], weight[2], tiling
        high, wide = triton.cdiv(height, stride), triton.cdiv(width, stride)
        self.input_shape, self.output_shape = inputs, torch.Size((self._samples, outputs, high, wide))
        self._window = _constants(Window(height, width, channels, high, wide, outputs, size, stride, False))
        self._back = _constants(Window(high, wide, outputs, height, width, channels, size, stride, True))
        self._options = {"num_warps": tiling.warps, "num_stages": tiling.stages, "maxnreg": tiling.registers}
        self._int64 = max(inputs.numel(), self.output_shape.numel()) > _LARGEST_INT32_TENSOR

        # The weight's gradient sums over the batch. Splitting that fills the device, and the update adds the splits.
        depth, pixels = size * size * channels, self._samples * high * wide
        self._weight_tile = self._tile(tiling.depth, outputs, tiling.weight_depth, depth)
        tiles = triton.cdiv(depth, self._weight_tile.DEPTH) * triton.cdiv(outputs, self._weight_tile.COLUMNS)
        splits = max(1, min(pixels // tiling.split, _MOST_WEIGHT_PROGRAMS // tiles))
        self._steps = triton.cdiv(pixels, splits * tiling.depth)
        self.splits = triton.cdiv(pixels, self._steps * tiling.depth)
        self._weight_programs = self.splits * tiles

    def _tile(self, rows: int, columns: int, most_depth: int, depth: int) -> Tile:
        def fitted(size: int, most: int) -> int:
            return min(max(16, triton.next_power_of_2(size)), most)

        return Tile(rows, fitted(columns, self._tiling.columns), fitted(depth, most_depth), self._int64)

    def row_tiles(self, shape: torch.Size) -> int:
        return triton.cdiv(shape.numel() // shape[1], self._tiling.rows)

    def _programs(self, operand: torch.Size, result: torch.Size) -> tuple[int, Tile]:
        depth = int(self._window.SIZE) ** 2 * operand[1]
        tile = self._tile(self._tiling.rows, result[1], self._tiling.depth, depth)
        return self.row_tiles(result) * triton.cdiv(result[1], tile.COLUMNS), _constants(tile)

    def forward(
        self, operand: Operand, weight: Tensor, addend: Tensor | None, norm: Norm | None, relu: bool, out: Tensor
    ) -> None:
        programs, tile = self._programs(self.input_shape, self.output_shape)
        arguments = operand, weight, addend, norm or _NO_NORM, out, self._samples, self._window, tile, relu
        launch(convolution_kernel, programs, weight, *arguments, **self._options)

    def backward(
        self,
        upstream: Operand,
        operand: Operand | None,
        masked: bool,
        weight: Tensor,
        addend: Tensor | None,
        norms: tuple[NormGrad | None, ...],
        out: Tensor | None,
        weight_out: Tensor | None,
    ) -> None:
        """`addend` is the operand's gradient from its other readers, and `norms` are those of its two terms."""
        programs, tile = self._programs(self.output_shape, self.input_shape)
        for_weight = 0 if weight_out is None else self._weight_programs
        launch(
            convolution_grad_kernel, for_weight + (0 if out is None else programs), weight,
            upstream, operand, weight, addend, *norms, out, weight_out, self._samples, self._window, self._back, tile,
            _constants(self._weight_tile), for_weight, self._steps, masked, **self._options,
        )  # fmt: skip
