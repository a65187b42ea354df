"""An edge's `attention` term."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph.schema import Attention


def _cropped(source: Tensor, destination: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The square round each of the source's peaks, shifted to lie inside the map."""
    height, width = source.shape[1:]
    crops = []
    for sample, peak in enumerate(source.flatten(1).argmax(1)):
        top = min(max(int(peak) // width - size // 2, 0), height - size)
        left = min(max(int(peak) % width - size // 2, 0), width - size)
        crops.append([maps[sample, top : top + size, left : left + size] for maps in (source, destination)])
    return torch.stack([u for u, _ in crops]), torch.stack([v for _, v in crops])


def attention_term(source: Tensor, destination: Tensor, direction: str, options: Attention) -> Tensor:
    """For each sample, from maps [B, H, W] of one size: the mean over the windows."""
    terms = []
    for size in options.windows or [0]:
        pair = _cropped(source, destination, size) if size else (source, destination)
        u, v = (F.normalize(maps.flatten(1), dim=1) for maps in pair)
        if options.metric == "l2":
            terms.append((u - v).norm(dim=1) * (1 if direction == "closer" else -1))
        else:
            terms.append((u - v).square().mean(1) if direction == "closer" else (u * v).sum(1))
    return torch.stack(terms).mean(0)
