"""A feature map's attention map, the mean over channels of |A|^power, and its gradient."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import on_device_of

TILE = {"PLACES": 16, "CHANNELS": 64}


@triton.jit
def _places(count, H, W, stride_b, stride_y, stride_x, PLACES: tl.constexpr):
    """This program's share of the B · H · W places, and where each lies under the strides."""
    places = tl.program_id(0).to(tl.int64) * PLACES + tl.arange(0, PLACES)
    return places, places < count, places // (H * W) * stride_b + places // W % H * stride_y + places % W * stride_x


@triton.jit
def _raised(size, POWER: tl.constexpr):
    if POWER == 0:
        return tl.where(size == 0, 0.0, 1.0)
    elif POWER == 1:
        return size
    elif POWER == 2:
        return size * size
    else:
        return tl.where(size == 0, 0.0, tl.exp(POWER * tl.log(size)))


@triton.jit
def attention_map_kernel(
    features, out, count, C, H, W, stride_b, stride_c, stride_y, stride_x,
    POWER: tl.constexpr, PLACES: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    places, present, offsets = _places(count, H, W, stride_b, stride_y, stride_x, PLACES)
    total = tl.zeros([PLACES, CHANNELS], tl.float32)
    start = 0
    while start < C:
        channels = (start + tl.arange(0, CHANNELS)).to(tl.int64)[None, :]
        a = tl.load(
            features + offsets[:, None] + channels * stride_c, mask=present[:, None] & (channels < C), other=0.0
        )
        total += _raised(tl.abs(a.to(tl.float32)), POWER)
        start += CHANNELS
    tl.store(out + places, tl.sum(total, 1) / C, mask=present)


@triton.jit
def attention_map_grad_kernel(
    features, upstream, out, count, C, H, W, stride_b, stride_c, stride_y, stride_x, out_b, out_c, out_y, out_x,
    POWER: tl.constexpr, PLACES: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    places, present, offsets = _places(count, H, W, stride_b, stride_y, stride_x, PLACES)
    _, _, out_offsets = _places(count, H, W, out_b, out_y, out_x, PLACES)
    channels = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)).to(tl.int64)[None, :]
    inside = present[:, None] & (channels < C)
    a = tl.load(features + offsets[:, None] + channels * stride_c, mask=inside, other=0.0).to(tl.float32)
    scale = tl.load(upstream + places, mask=present, other=0.0)[:, None] * POWER / C
    slope = tl.where(a < 0, -scale, scale) * _raised(tl.abs(a), POWER - 1)
    tl.store(out + out_offsets[:, None] + channels * out_c, slope, mask=inside)


def _empty_map(features: Tensor, power: float) -> Tensor:
    return features.new_empty((features.shape[0], *features.shape[2:]), dtype=torch.float32)


@torch.library.custom_op("ktg_fast::attention_map", mutates_args=())
def attention_map(features: Tensor, power: float) -> Tensor:
    """[B, C, H, W], with any strides, to float32 [B, H, W]."""
    out = _empty_map(features, power)
    with on_device_of(features):
        attention_map_kernel[(triton.cdiv(out.numel(), TILE["PLACES"]),)](
            features, out, out.numel(), *features.shape[1:], *features.stride(), POWER=power, **TILE
        )
    return out


@torch.library.custom_op("ktg_fast::attention_map_grad", mutates_args=())
def attention_map_grad(features: Tensor, upstream: Tensor, power: float) -> Tensor:
    out = torch.empty_like(features)
    grid = triton.cdiv(upstream.numel(), TILE["PLACES"]), triton.cdiv(features.shape[1], TILE["CHANNELS"])
    with on_device_of(features):
        attention_map_grad_kernel[grid](
            features, upstream.contiguous(), out, upstream.numel(), *features.shape[1:],
            *features.stride(), *out.stride(), POWER=power, **TILE,
        )  # fmt: skip
    return out


def _remember(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.power = inputs[1]


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
    return attention_map_grad(ctx.saved_tensors[0], upstream, ctx.power), None


attention_map.register_fake(_empty_map)
attention_map_grad.register_fake(lambda features, upstream, power: torch.empty_like(features))
attention_map.register_autograd(_backward, setup_context=_remember)
