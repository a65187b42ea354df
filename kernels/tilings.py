"""The tilings of the fused convolutions, among which a GPU chooses. This file needs no Triton."""

from typing import NamedTuple

import torch


class Tiling(NamedTuple):
    rows: int  # pixels in a tile
    columns: int  # channels, at most
    depth: int  # terms of the sum in one step
    weight_depth: int  # (tap, channel) places in a tile of the weight's gradient
    warps: int
    stages: int  # with fewer than three, Triton overlaps no loads
    split: int = 2048  # the fewest pixels in a split of the weight's gradient. Fewer cost memory, and shorten a launch.
    registers: int | None = None  # a thread's. Left to itself, ptxas would rather spill than pass 128.
    dtype: torch.dtype = torch.bfloat16


INTERPRETER = "interpreter"
TILINGS = {
    "64x64": Tiling(64, 64, 64, 64, 4, 3, registers=168),
    "64x64-split": Tiling(64, 64, 64, 64, 4, 3, registers=168, split=512),
    "128x64": Tiling(128, 64, 32, 64, 8, 1),
    "32x32": Tiling(32, 32, 16, 32, 4, 1, dtype=torch.float32),  # exact float32 has no tensor cores
    # The interpreter's time goes by operators, whatever their size, and it cannot compute in bf16.
    INTERPRETER: Tiling(512, 64, 512, 512, 4, 1, dtype=torch.float32),
}


def tilings_for(precision: torch.dtype) -> list[str]:
    """On a GPU."""
    return [name for name, tiling in TILINGS.items() if tiling.dtype == precision and name != INTERPRETER]
