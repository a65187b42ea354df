"""The tilings of the fused convolutions, among which a GPU chooses. This file needs no Triton."""

from typing import NamedTuple

import torch


class Tiling(NamedTuple):
    rows: int  # pixels in a tile
    columns: int  # channels, at most
    depth: int  # terms of the sum in one step
    weight_depth: int  # (tap, channel) places in a tile of the weight's gradient
    warps: int
    stages: int
    split: int = 2048  # the fewest pixels in a split of the weight's gradient. Fewer cost memory, and shorten a launch.


TILINGS = {
    torch.bfloat16: {
        "64x64": Tiling(64, 64, 64, 64, 4, 2),
        "64x64-split": Tiling(64, 64, 64, 64, 4, 2, split=512),
        "128x64": Tiling(128, 64, 32, 64, 8, 3),
    },
    torch.float32: {"32x32": Tiling(32, 32, 16, 32, 4, 1)},  # exact float32 has no tensor cores, and is for checking
}
