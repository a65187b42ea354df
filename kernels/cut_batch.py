"""Gather, flip, pad, crop, resize and convert a batch of uint8 images in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from .launching import Launch

BLOCK = 512
BORDERS = ("zeros", "border", "reflection")


@triton.jit
def _inward(index, size, BORDER: tl.constexpr):
    if BORDER == 2:
        index = size - 1 - tl.abs(size - 1 - tl.abs(index))
    inside = tl.minimum(tl.maximum(index, 0), size - 1)
    return inside.to(tl.int64), (inside == index) | (BORDER != 0)


@triton.jit
def _pixel(image, y, x, present, H, W, C, BORDER: tl.constexpr):
    y, y_counts = _inward(y, H, BORDER)
    x, x_counts = _inward(x, W, BORDER)
    return tl.load(image + (y * W + x) * C, mask=present & y_counts & x_counts, other=0).to(tl.float32)


@triton.jit(do_not_specialize=["step"])
def cut_batch_kernel(
    step, images, rows, boxes, out, H, W, C, OUT_H, OUT_W, out_b, out_c, out_y, out_x,
    BORDER: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sample = tl.program_id(0).to(tl.int64)
    values = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    present = values < OUT_H * OUT_W * C
    channel, column, line = values % C, values // C % OUT_W, values // (C * OUT_W)
    planned = (step + tl.zeros_like(sample)) * tl.num_programs(0) + sample
    box = boxes + planned * 5
    across = tl.where(tl.load(box + 4) != 0, OUT_W - 1 - column, column)
    y = tl.load(box) + (line + 0.5) * (tl.load(box + 2) / OUT_H) - 0.5
    x = tl.load(box + 1) + (across + 0.5) * (tl.load(box + 3) / OUT_W) - 0.5
    top, left = tl.floor(y), tl.floor(x)
    down, right = y - top, x - left
    top, left = top.to(tl.int32), left.to(tl.int32)

    image = images + tl.load(rows + planned) * H * W * C + channel
    upper = _pixel(image, top, left, present, H, W, C, BORDER) * (1 - right)
    upper += _pixel(image, top, left + 1, present, H, W, C, BORDER) * right
    lower = _pixel(image, top + 1, left, present, H, W, C, BORDER) * (1 - right)
    lower += _pixel(image, top + 1, left + 1, present, H, W, C, BORDER) * right
    place = sample * out_b + channel.to(tl.int64) * out_c + line.to(tl.int64) * out_y + column.to(tl.int64) * out_x
    tl.store(out + place, (upper * (1 - down) + lower * down) / 255, mask=present)


def bound_cut_batch(images: Tensor, rows: Tensor, boxes: Tensor, border: str, out: Tensor) -> Launch:
    """A launch that takes a step, and fills `out` [B, C, h, w] with values in [0, 1] from `images` [n, H, W, C].

    Sample b is the box (top, left, height, width, flip) `boxes[step, b]` of image `rows[step, b]`, bilinearly.
    """
    return Launch(
        cut_batch_kernel, (len(out), triton.cdiv(out.numel() // len(out), BLOCK)),
        images.contiguous(), rows.contiguous(), boxes.contiguous(), out,
        *images.shape[1:], *out.shape[2:], *out.stride(), BORDER=BORDERS.index(border), BLOCK=BLOCK,
    )  # fmt: skip
