"""The per-sample losses in plain torch. Each gives [edges, B].

Every loss between two nodes is made of inner products, so one batched product serves all pairs, and memory does
not grow as N²·B·C. Callers pass float64, which keeps the differences of those products exact enough when two
nodes nearly agree.
"""

import math

import torch
from torch import Tensor

from .backend import IGNORED_LABEL

LEAST_NORM = 1e-12
SAME_SQUARED = 1e-12  # closer than this, two unit vectors differ by rounding alone


def ensemble_logits(logits: Tensor, combine: str) -> Tensor:
    """[members, B, C] to [B, C]."""
    if combine == "logits":
        return logits.mean(0)
    return logits.log_softmax(-1).logsumexp(0) - math.log(len(logits))


def cross_entropy(log_p: Tensor, labels: Tensor, smoothing: Tensor | None) -> Tensor:
    """`log_p` is [nodes, B, C] and `smoothing` [nodes, 1]. A label that is out of range gives NaN."""
    known = labels.clamp(0, log_p.shape[-1] - 1)
    wanted = log_p.gather(2, known[:, None].expand(len(log_p), -1, 1))[..., 0]
    if smoothing is not None:
        wanted = torch.lerp(wanted, log_p.mean(-1), smoothing)
    sign = torch.where(known == labels, -1.0, math.nan)
    return torch.where(labels == IGNORED_LABEL, 0.0, wanted * sign.masked_fill(labels == IGNORED_LABEL, 0))


def _inner(sources: Tensor, destinations: Tensor, source: Tensor, destination: Tensor) -> Tensor:
    """⟨sources[s], destinations[d]⟩ for each edge (s, d), as [..., edges, B].

    NaNs in a source are dropped, or they would reach every destination's gradient, over cut edges too. Callers
    bring them back into the losses of that source's own edges.
    """
    products = torch.einsum("...sbk,dbk->...sdb", sources.nan_to_num(0, 0, 0), destinations)
    return products.flatten(-3, -2).index_select(-2, source * len(destinations) + destination)


def divergence(log_p: Tensor, source: Tensor, destination: Tensor) -> Tensor:
    """KL(p_source ‖ p_destination) = ⟨p_s, log p_s⟩ − ⟨p_s, log p_d⟩."""
    fixed = log_p.detach()
    p = fixed.exp()
    return torch.linalg.vecdot(p, fixed).index_select(0, source) - _inner(p, log_p, source, destination)


def cosine(log_p: Tensor, source: Tensor, destination: Tensor) -> Tensor:
    p = log_p.exp()
    norms = p.norm(dim=-1)
    products = _inner(p.detach(), p, source, destination)
    return products / (norms.detach().index_select(0, source) * norms.index_select(0, destination))


def _window_masks(maps: Tensor, windows: tuple[int, ...]) -> Tensor:
    """[windows, N, B, H·W]: a square around each map's peak, shifted to lie inside it."""
    if not windows:
        return torch.ones_like(maps).flatten(2)[None]
    height, width = maps.shape[2:]
    peak = maps.flatten(2).max(2, keepdim=True).indices

    def span(centre: Tensor, length: int) -> Tensor:
        places = torch.arange(length, device=maps.device)
        offsets = [places - (centre - size // 2).clamp(0, length - size) for size in windows]
        inside = [(offset >= 0) & (offset < size) for offset, size in zip(offsets, windows, strict=True)]
        return torch.stack(inside).to(maps.dtype)

    return (span(peak // width, height)[..., None] * span(peak % width, width)[..., None, :]).flatten(3)


def attention_term(
    maps: Tensor, source: Tensor, destination: Tensor, closer: Tensor, windows: tuple[int, ...], metric: str
) -> Tensor:
    """`maps` is [N, B, H, W], and `closer` [edges, 1] is false for `apart`."""
    masks, flat = _window_masks(maps.detach(), windows), maps.flatten(2)
    cut = masks * flat.detach()
    uu = torch.linalg.vecdot(cut, cut).index_select(1, source)  # [windows, edges, B]
    uv = _inner(cut, flat, source, destination)
    vv = _inner(masks, flat.square(), source, destination)
    u_floor, v_floor = uu.clamp_min(LEAST_NORM**2), vv.clamp_min(LEAST_NORM**2)
    dot = uv * (u_floor * v_floor).rsqrt()
    squared = uu / u_floor + vv / v_floor - 2 * dot
    if metric == "mse":
        return torch.where(closer, squared / masks[:, :1, :1].sum(-1), dot).mean(0)
    distance = torch.where(squared < SAME_SQUARED, 0.0, squared.clamp_min(SAME_SQUARED).sqrt())
    return torch.where(closer, distance, -distance).mean(0)
