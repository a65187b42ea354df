"""The ACCV paper's networks for small images."""

from functools import partial

from torch import Tensor, nn

from .blocks import BasicBlock, PaddingShortcut, WideBlock, conv, initialise_convolutions, stage


class ResNet(nn.Module):
    """He et al.'s CIFAR ResNet, of depth 6n + 2."""

    def __init__(self, depth: int, num_classes: int, in_channels: int = 3) -> None:
        super().__init__()
        block, count = partial(BasicBlock, shortcut=PaddingShortcut), (depth - 2) // 6
        self.conv1, self.bn1 = conv(in_channels, 16), nn.BatchNorm2d(16)
        self.layer1 = stage(block, 16, 16, count, 1)
        self.layer2 = stage(block, 16, 32, count, 2)
        self.layer3 = stage(block, 32, 64, count, 2)
        self.fc = nn.Linear(64, num_classes)
        initialise_convolutions(self)
        nn.init.kaiming_normal_(self.fc.weight)
        nn.init.zeros_(self.fc.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x)).relu_()
        return self.fc(self.layer3(self.layer2(self.layer1(x))).mean((2, 3)))


class WideResNet(nn.Module):
    """Of depth 6n + 4."""

    def __init__(self, depth: int, width: int, num_classes: int, in_channels: int = 3) -> None:
        super().__init__()
        count = (depth - 4) // 6
        self.conv1 = conv(in_channels, 16)
        self.layer1 = stage(WideBlock, 16, 16 * width, count, 1)
        self.layer2 = stage(WideBlock, 16 * width, 32 * width, count, 2)
        self.layer3 = stage(WideBlock, 32 * width, 64 * width, count, 2)
        self.final = nn.Sequential(nn.BatchNorm2d(64 * width), nn.ReLU(inplace=True))
        self.fc = nn.Linear(64 * width, num_classes)
        initialise_convolutions(self)
        nn.init.zeros_(self.fc.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.final(self.layer3(self.layer2(self.layer1(self.conv1(x))))).mean((2, 3)))
