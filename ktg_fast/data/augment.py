"""Augmentation as boxes: (top, left, height, width, flip) in a stored image's pixels, one for each sample."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..hardware import uses_triton
from .dataset import Size

CENTRE = 224 / 256
_AREA = 0.08, 1.0
_ASPECT = 1.0, 1.3
_TRIES = 10


@dataclass(frozen=True)
class Augmentation:
    """`shift` pads and crops; `crop` is the random resized crop, and evaluates on the centre."""

    kind: Literal["shift", "crop", "none"]
    flip: bool
    padding: Literal["reflection", "zeros"] = "reflection"

    def stored_size(self, size: Size) -> Size:
        return (round(size[0] / CENTRE), round(size[1] / CENTRE)) if self.kind == "crop" else size

    def border(self, training: bool) -> str:
        return self.padding if training and self.kind == "shift" else "border"

    def evaluation_boxes(self, count: int, stored: Size) -> np.ndarray:
        height, width = (round(side * CENTRE) for side in stored) if self.kind == "crop" else stored
        box = [(stored[0] - height) // 2, (stored[1] - width) // 2, height, width, 0]
        return np.tile(np.array(box, np.float32), (count, 1))

    def as_evaluated(self, stored: np.ndarray, shape: tuple[int, ...]) -> Tensor:
        """A few stored images as a batch [n, *shape] on the host."""
        boxes, out = self.evaluation_boxes(len(stored), stored.shape[1:3]), torch.empty(len(stored), *shape)
        cut_with_torch(torch.from_numpy(stored), torch.arange(len(stored)), torch.from_numpy(boxes), "border", out)
        return out

    def training_boxes(self, count: int, stored: Size, random: np.random.Generator) -> np.ndarray:
        boxes = np.tile(np.array([0, 0, *stored, 0], np.float32), (count, 1))
        if self.kind == "shift":
            pad = min(4, min(stored) // 8)
            boxes[:, :2] = random.integers(-pad, pad + 1, (count, 2))
        elif self.kind == "crop":
            area = random.uniform(*_AREA, (_TRIES, count)) * stored[0] * stored[1]
            aspect = np.exp(random.uniform(math.log(_ASPECT[0]), math.log(_ASPECT[1]), (_TRIES, count)))
            sizes = np.maximum(1, np.rint(np.stack([np.sqrt(area / aspect), np.sqrt(area * aspect)], -1)))
            for size in sizes:  # the last that fits stands; if none does, the whole image
                fits = (size <= stored).all(1)
                boxes[fits, 2:4] = size[fits]
            boxes[:, :2] = np.floor(random.random((count, 2)) * (np.array(stored) - boxes[:, 2:4] + 1))
        if self.flip:
            boxes[:, 4] = random.random(count) < 0.5
        return boxes


def batch_cutter(images: Tensor, rows: Tensor, boxes: Tensor, border: str, out: Tensor) -> Callable[[int], None]:
    """For a step, fill `out` [B, C, h, w] with `boxes[step, b]` of image `rows[step, b]`, bilinearly, in [0, 1]."""
    if uses_triton(out.device):
        from ..kernels.cut_batch import bound_cut_batch

        return bound_cut_batch(images, rows, boxes, border, out)
    return lambda step: cut_with_torch(images, rows[step], boxes[step], border, out)


def cut_with_torch(images: Tensor, rows: Tensor, boxes: Tensor, border: str, out: Tensor) -> None:
    def coordinates(start: Tensor, length: Tensor, count: int, stored: int) -> Tensor:
        pixels = start + (torch.arange(count, device=out.device) + 0.5) * (length / count) - 0.5
        return pixels * (2 / max(1, stored - 1)) - 1

    top, left, height, width, flip = boxes[:, :, None].unbind(1)
    y = coordinates(top, height, out.shape[2], images.shape[1])
    x = coordinates(left, width, out.shape[3], images.shape[2])
    x = torch.where(flip != 0, x.flip(1), x)
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), -1)
    chosen = images.index_select(0, rows).permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    out.copy_(F.grid_sample(chosen, grid, padding_mode=border, align_corners=True).div_(255))
