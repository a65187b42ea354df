"""The per-sample losses and their gradients, in plain torch. The batch comes first: log_p is [B, N, C].

Every loss between two nodes is made of inner products, so one batched product serves all pairs, and memory does not
grow as N²·B·C. Sources are detached, so the gradients have closed forms, and a second product sums them.

A pair term takes `weights` [B, source, destination], zero where there is no edge. It returns the loss of every pair,
in that shape. The gradient is that of Σ weights · loss; the terms over classes add `scale` times it to `gradient`.
"""

import math

import torch
from torch import Tensor

from .backend import IGNORED_LABEL

LEAST_NORM = 1e-12
SAME_SQUARED = 1e-12  # closer than this, two unit vectors differ by rounding alone


def ensemble_logits(logits: Tensor, combine: str, dim: int = 0) -> Tensor:
    """Combine the members, which lie along `dim`."""
    if combine == "logits":
        return logits.mean(dim)
    return logits.log_softmax(-1).logsumexp(dim) - math.log(logits.shape[dim])


def _harmless(sources: Tensor) -> Tensor:
    """In a sum over sources, a NaN would cross even a cut edge. The losses still show it."""
    return sources.nan_to_num()


def usable_labels(labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Labels that are safe as indices, and a factor for each: 0 if it is ignored, NaN if it is out of range, else 1."""
    known = labels.clamp(0, classes - 1)
    return known, torch.where(known == labels, 1.0, math.nan).masked_fill_(labels == IGNORED_LABEL, 0)


def cross_entropy(
    log_p: Tensor, p: Tensor, labels: Tensor, weights: Tensor, smoothing: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The weighted loss [B, N, 1] and its gradient, weights · (p − wanted). `labels` is [B, 1, 1]."""
    shape = p.shape[0], p.shape[1], 1
    labels, minus = labels.expand(shape), weights.neg().expand(shape)
    wanted_log_p = log_p.gather(2, labels)
    if smoothing is None:
        return minus * wanted_log_p, (p * weights).scatter_add_(2, labels, minus)
    gradient = ((p - smoothing / p.shape[2]) * weights).scatter_add_(2, labels, minus * (1 - smoothing))
    return minus * torch.lerp(wanted_log_p, log_p.mean(2, keepdim=True), smoothing), gradient


def divergence(log_p: Tensor, p: Tensor, weights: Tensor, gradient: Tensor, scale: float) -> Tensor:
    """KL(p_s ‖ p_d) = ⟨p_s, log p_s⟩ − ⟨p_s, log p_d⟩. Its gradient is p_d − p_s."""
    gradient.addcmul_(p, weights.sum(1).unsqueeze(2), value=scale).baddbmm_(weights.mT, _harmless(p), alpha=-scale)
    products = p.bmm(log_p.mT)
    return products.diagonal(0, 1, 2).unsqueeze(2) - products


def cosine(log_p: Tensor, p: Tensor, weights: Tensor, gradient: Tensor, scale: float) -> Tensor:
    """⟨u_s, u_d⟩ with u = p / ‖p‖. Its gradient is u_d · (u_s − cosine · u_d)."""
    unit = p / torch.linalg.vector_norm(p, dim=2, keepdim=True)
    loss = unit.bmm(unit.mT)
    along = (weights * loss).nansum(1).unsqueeze(2)
    gradient.addcmul_(unit, weights.mT.bmm(_harmless(unit)).addcmul_(unit, along, value=-1), value=scale)
    return loss


def ensemble_gradient(members: Tensor, log_ensemble: Tensor, gradient: Tensor, combine: str) -> Tensor:
    """From the gradient [B, 1, C] of the ensemble's logits to that of each member's, [B, members, C]."""
    if combine == "logits":
        return gradient.expand_as(members) / members.shape[1]
    log_p = members.log_softmax(2)
    pulled = gradient * (log_p - log_ensemble).exp() / members.shape[1]
    return pulled - log_p.exp() * pulled.sum(2, keepdim=True)


def _window_masks(maps: Tensor, sizes: Tensor) -> Tensor:
    """[B, windows, N, H·W]: a square around each map's peak, shifted to lie inside it. `sizes` is [windows, 1, 1]."""
    height, width = maps.shape[2:]
    peak = maps.flatten(2).max(2, keepdim=True).indices[:, None]

    def span(centre: Tensor, length: int) -> Tensor:
        start = (centre - sizes // 2).clamp_min(0).minimum(length - sizes)
        spans = torch.arange(length, device=maps.device) - torch.arange(length, device=maps.device)[:, None]
        inside = ((spans >= 0) & (spans < sizes)).to(maps.dtype)  # [windows, start, place]
        return inside[torch.arange(len(sizes), device=maps.device)[:, None], start[..., 0]]

    return (span(peak // width, height)[..., None] * span(peak % width, width)[..., None, :]).flatten(3)


def attention(
    maps: Tensor, weights: Tensor, closer: Tensor, sizes: Tensor | None, metric: str
) -> tuple[Tensor, Tensor, Tensor]:
    """With u and v the source's and the destination's map in the source's window, each over its norm.

    `maps` is [B, N, H, W]. Also returns ‖u − v‖² [B, source, destination], averaged over the windows.
    """
    flat = maps.flatten(2)
    masks = torch.ones_like(flat)[:, None] if sizes is None else _window_masks(maps, sizes)
    area = flat.shape[2] if sizes is None else sizes * sizes
    cut, pairs = (masks * flat[:, None]).flatten(1, 2), masks.shape[1:3]
    masks = masks.flatten(1, 2)
    uv = cut.bmm(flat.mT).unflatten(1, pairs)  # [B, windows, source, destination], before the division
    vv = masks.bmm(flat.square().mT).unflatten(1, pairs)
    uu = vv.diagonal(0, 2, 3).unsqueeze(3)
    u_scale, v_scale = uu.clamp_min(LEAST_NORM**2).rsqrt(), vv.clamp_min(LEAST_NORM**2).rsqrt()
    dot, v_squared = uv * u_scale * v_scale, vv * v_scale * v_scale
    squared = (uu * u_scale * u_scale + v_squared).sub_(dot, alpha=2)

    # The gradient with respect to v is toward_u · u + toward_v · v.
    if metric == "mse":
        loss = torch.where(closer, squared / area, dot)
        toward_v = closer.to(maps.dtype) * 2 / area
        toward_u = torch.where(closer, -toward_v, 1.0)
    else:
        sign = torch.where(closer, 1.0, -1.0) * ~(squared < SAME_SQUARED)
        distance = squared.clamp_min(SAME_SQUARED).sqrt()
        loss, toward_v = sign * distance, sign / distance
        toward_u = -toward_v
    # Dividing by the norm takes away the part along v, unless the norm is at its floor.
    toward_v = torch.where(vv < LEAST_NORM**2, toward_v, -toward_u * dot)
    scale = weights[:, None] * v_scale / pairs[0]
    gradient = _harmless(scale * toward_u * u_scale).flatten(1, 2).mT.bmm(_harmless(cut))
    gradient.addcmul_(flat, _harmless(scale * toward_v * v_scale).flatten(1, 2).mT.bmm(masks))
    return loss.mean(1), gradient.unflatten(2, maps.shape[2:]), squared.mean(1)
