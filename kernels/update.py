"""One launch for a whole network: add up the splits of each gradient, and step SGD or hand the sum on."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import launch

BLOCK = 512


class SGD(NamedTuple):
    lr: Tensor
    momentum: float
    weight_decay: float
    NESTEROV: object


@triton.jit
def update_kernel(table, sgd, BLOCK: tl.constexpr):
    row = table + tl.program_id(0) * 6
    places = tl.load(row) + tl.arange(0, BLOCK)
    size, splits = tl.load(row + 1), tl.load(row + 2)
    parts = tl.load(row + 3).to(tl.pointer_type(tl.float32)) + places
    out = tl.load(row + 4).to(tl.pointer_type(tl.float32)) + places
    inside = places < size
    gradient, start = tl.zeros([BLOCK], tl.float32), splits * 0
    while start < splits:
        for k in tl.static_range(8):  # so that eight loads are in flight
            gradient += tl.load(parts + (start + k) * size, mask=inside & (start + k < splits), other=0.0)
        start += 8
    if sgd is None:
        tl.store(out, gradient, mask=inside)
    else:
        momenta = tl.load(row + 5).to(tl.pointer_type(tl.float32)) + places
        weight = tl.load(out, mask=inside, other=0.0)
        gradient += sgd.weight_decay * weight
        step = sgd.momentum * tl.load(momenta, mask=inside, other=0.0) + gradient
        tl.store(momenta, step, mask=inside)
        if sgd.NESTEROV:
            step = gradient + sgd.momentum * step
        tl.store(out, weight - tl.load(sgd.lr) * step, mask=inside)


class Update:
    """`parts` are [splits, size], in the memory order of `outs`: the weights if there is `sgd`, or else the gradients.

    The table holds addresses, so none of these tensors may be replaced.
    """

    def __init__(
        self, parts: Sequence[Tensor], outs: Sequence[Tensor], momenta: Sequence[Tensor], sgd: SGD | None
    ) -> None:
        rows = [
            (start, out.numel(), len(split), split.data_ptr(), out.data_ptr(), momentum.data_ptr())
            for split, out, momentum in zip(parts, outs, momenta or outs, strict=True)
            for start in range(0, out.numel(), BLOCK)
        ]
        self._table, self._sgd = torch.tensor(rows, dtype=torch.int64).to(outs[0].device), sgd
        self.tensors = *parts, *outs, *momenta

    def __call__(self) -> None:
        launch(update_kernel, len(self._table), self._table, self._table, self._sgd, BLOCK)
