"""Attention maps: making them, and bringing them to one size."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..hardware import uses_triton


def attention_map(features: Tensor, power: float = 2.0) -> Tensor:
    """The mean over channels of |features|^power: [B, C, H, W] to float32 [B, H, W]."""
    if features.ndim != 4:
        raise InputError(f"a feature map is [B, C, H, W], not {list(features.shape)}")
    if uses_triton(features.device):
        from ..kernels.attention_map import attention_map as fused

        return fused(features, float(power))
    features = features.float()
    return (features.square() if power == 2 else features.abs().pow(power)).mean(1)


def common_size(windows: Sequence[int], sizes: Iterable[Sequence[int]]) -> tuple[int, int]:
    """The least height and width of the maps that attention edges touch. Every window must fit it."""
    heights, widths = zip(*sizes, strict=True)
    height, width = min(heights), min(widths)
    for window in windows:
        if window > min(height, width):
            raise InputError(
                f"attention: window {window} is larger than the {height}×{width} maps; "
                "use smaller windows, larger images or an earlier `layer`"
            )
    return height, width


def _averaging(size: int, to: int, device: torch.device) -> Tensor:
    cell, place = torch.arange(to, device=device)[:, None], torch.arange(size, device=device)
    inside = ((place >= cell * size // to) & (place * to < (cell + 1) * size)).float()
    return inside / inside.sum(1, keepdim=True)


def pooled(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Adaptive average pooling, as two matrices: the built-in's CUDA backward refuses deterministic mode."""
    if maps.shape[-2:] == size:
        return maps
    with torch.autocast(maps.device.type, enabled=False):
        down, across = (_averaging(n, to, maps.device) for n, to in zip(maps.shape[-2:], size, strict=True))
        return down @ maps.float() @ across.T


class FromHalf(torch.autograd.Function):
    """float16 to float32. A gradient that overflows becomes infinite, so that a GradScaler backs off.

    An all-zero map's is about 1e12, which no scale would mend, so that one saturates.
    """

    @staticmethod
    def forward(ctx: Any, maps: Tensor) -> Tensor:
        ctx.save_for_backward((maps == 0).all((-2, -1), keepdim=True))
        return maps.float()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        largest = torch.finfo(torch.float16).max
        return torch.where(ctx.saved_tensors[0], upstream.clamp(-largest, largest), upstream).half()
