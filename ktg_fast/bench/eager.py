"""The eager baseline: how the papers' published implementations work.

Nodes run one after another. Each edge is its own small loss, read on the host at every step, and attention windows
are cropped sample by sample. Batches come from a DataLoader with per-image transforms.
"""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from ..data import Feed
from ..engine.optimizer import OPTIMIZERS, optimizer_arguments
from ..hardware import core_count
from ..loss.reference import reference_losses
from .stock import StockNode, Workload

_EVALUATION_BATCH = 256


class _Pictures(Dataset):
    def __init__(self, feed: Feed, size: Sequence[int], training: bool) -> None:
        self.split, augmentation = feed.split, feed.augmentation
        steps: list[Any] = [transforms.RandomHorizontalFlip()] if training and augmentation.flip else []
        stored = self.split.images.shape[1:3]
        if augmentation.kind == "crop":
            steps.append(
                transforms.RandomResizedCrop(size, ratio=(1, 1.3)) if training else transforms.CenterCrop(size)
            )
        elif augmentation.kind == "shift" and training:
            mode = "reflect" if augmentation.padding == "reflection" else "constant"
            steps.append(transforms.RandomCrop(stored, min(4, min(stored) // 8), padding_mode=mode))
        if augmentation.kind != "crop" and tuple(size) != stored:
            steps.append(transforms.Resize(size))
        self.transform = transforms.Compose([*steps, transforms.ToTensor()])

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        row = self.split.rows[index]
        return self.transform(Image.fromarray(self.split.images[row].squeeze())), self.split.labels[row]


class Eager:
    def __init__(self, work: Workload, half: bool = False) -> None:
        """`half` is fp16 autocast with a GradScaler, for CUDA."""
        self.work, self.half, self.device = work, half, work.device
        self.nodes = [StockNode(work, name) for name in work.graph.names]
        self.optimizers = [
            OPTIMIZERS[options.optimizer](node.network.parameters(), lr=options.base_lr, **optimizer_arguments(options))
            for node, options in zip(self.nodes, work.options.values(), strict=True)
            if node.trained
        ]
        self.scaler = torch.amp.GradScaler(self.device.type, init_scale=1024, enabled=half)
        # On a CPU, loader processes would only take cores from the model.
        workers = min(8, core_count()) if self.device.type == "cuda" else 0
        options: dict[str, Any] = {
            "num_workers": workers,
            "persistent_workers": workers > 0,
            "pin_memory": workers > 0,
        }
        training, held_out = _Pictures(work.train, work.size, True), _Pictures(work.held_out, work.size, False)
        self.batches = DataLoader(training, work.train.batch_size, shuffle=True, drop_last=True, **options)
        self.held_out = DataLoader(held_out, max(2, min(_EVALUATION_BATCH, work.held_out.batch_size * 2)), **options)

    def step(self, images: Tensor, labels: Tensor, progress: float) -> list[float]:
        images, labels = images.to(self.device), labels.to(self.device)
        with torch.autocast(self.device.type, torch.float16, enabled=self.half):
            logits, aux, maps = zip(*(node(images) for node in self.nodes), strict=True)
            per_node, per_edge = reference_losses(
                self.work.graph, logits, labels, maps, progress, aux, self.work.smoothing
            )
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        self.scaler.scale(torch.stack(per_node).sum()).backward()
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        return per_edge

    def epoch(self, evaluated: Sequence[str] | None = None) -> list[float]:
        """Train, and then measure the accuracy of the `evaluated` nodes, by default all."""
        for number, (images, labels) in enumerate(self.batches, 1):
            self.step(images, labels, number / len(self.batches))
        names = self.work.graph.names
        right = {names.index(name): 0.0 for name in (names if evaluated is None else evaluated)}
        with torch.autocast(self.device.type, torch.float16, enabled=self.half):
            for images, labels in self.held_out if right else ():
                images, labels = images.to(self.device), labels.to(self.device)
                for n in right:
                    right[n] += (self.nodes[n].evaluate(images) == labels).sum().item()
        return [count / len(self.work.held_out.split) for count in right.values()]
