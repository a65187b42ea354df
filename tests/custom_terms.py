"""Custom losses that files and commands name as tests.custom_terms:NAME."""

import torch
import torch.nn.functional as F
from torch import nn


def gap(source, destination, labels, temperature=1.0, power=2):
    return ((source.logits - destination.logits) / temperature).abs().pow(power).mean(1)


def feature_gap(source, destination, labels):
    return (source.features - destination.features).square().mean((1, 2, 3))


class Hint(nn.Module):
    """Regresses each of the source's layers from the destination's."""

    layers = ("0", "2")

    def __init__(self, source, destination, scale=1.0):
        super().__init__()
        pairs = zip(source.layers.values(), destination.layers.values(), strict=True)
        self.regressors, self.scale = nn.ModuleList(nn.Conv2d(v.shape[1], u.shape[1], 1) for u, v in pairs), scale

    def forward(self, source, destination, labels):
        triples = zip(self.regressors, source.layers.values(), destination.layers.values(), strict=True)
        return self.scale * sum(F.mse_loss(regressor(v), u) for regressor, u, v in triples)


class Memory(nn.Module):
    """Keeps a running mean of each image's logits, and has a lazy layer with dropout."""

    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Dropout(0.2), nn.LazyLinear(4))
        self.register_buffer("bank", torch.zeros(200, 4))

    def forward(self, source, destination, labels, indices):
        self.bank[indices] = torch.lerp(self.bank[indices], source.logits, 0.5)
        return F.mse_loss(self.head(destination.logits), self.bank[indices])
