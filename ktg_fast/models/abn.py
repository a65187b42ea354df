"""Attention branch networks (Fukui et al., CVPR 2019)."""

import itertools
from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from .blocks import BasicBlock, conv, initialise_convolutions, projection_shortcut, stage
from .outputs import Outputs


class AttentionBranchNetwork(nn.Module):
    """A ResNet with `counts` blocks a stage: three stages at CIFAR size, four at ImageNet size."""

    def __init__(self, counts: Sequence[int], num_classes: int, in_channels: int = 3) -> None:
        super().__init__()
        self.small = len(counts) == 3
        widths = (16, 32, 64) if self.small else (64, 128, 256, 512)
        block = partial(BasicBlock, shortcut=projection_shortcut)
        stem = conv(in_channels, 16) if self.small else conv(in_channels, 64, 7, 2)
        self.trunk = nn.Sequential(stem, nn.BatchNorm2d(widths[0]), nn.ReLU(inplace=True))
        if not self.small:
            self.trunk.append(nn.MaxPool2d(3, 2, 1))
        self.trunk.append(stage(block, widths[0], widths[0], counts[0], 1))
        for (inputs, outputs), count in zip(itertools.pairwise(widths[:-1]), counts[1:-1], strict=True):
            self.trunk.append(stage(block, inputs, outputs, count, 2))
        self.branch = nn.Sequential(
            stage(block, widths[-2], widths[-1], counts[-1], 1),
            nn.BatchNorm2d(widths[-1]),
            conv(widths[-1], num_classes, 1),
            nn.BatchNorm2d(num_classes),
            nn.ReLU(inplace=True),
        )
        self.aux_head = conv(num_classes, num_classes, 1)
        self.map_head = nn.Sequential(conv(num_classes, 1), nn.BatchNorm2d(1), nn.Sigmoid())
        self.last = stage(block, widths[-2], widths[-1], counts[-1], 2)
        self.fc = nn.Linear(widths[-1], num_classes)
        initialise_convolutions(self)

    def forward(self, x: Tensor) -> Outputs:
        x = self.trunk(x)
        branch = self.branch(x)
        # Pooling commutes with a 1×1 convolution, and is far cheaper first.
        aux = self.aux_head(branch.mean((2, 3), keepdim=True)).flatten(1)
        attention = self.map_head(branch)
        attended = x * (attention + 1 if self.small else attention)
        return Outputs(self.fc(self.last(attended).mean((2, 3))), aux, attention[:, 0])
