"""The eager baseline: how the papers' published implementations work.

Nodes run one after another. Each edge is its own small loss, read on the host at every step, and attention windows
are cropped sample by sample. Batches come from a DataLoader with per-image transforms. It shares no code with the
engine's loss, so in float64 it is also the reference that both back ends are tested against.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from ..data import Feed
from ..graph import ENSEMBLE, GATES, LABEL, Edge, Graph
from ..hardware import core_count
from .stock import StockNode, Workload

_EVALUATION_BATCH = 256


def _ensemble(graph: Graph, logits: Mapping[str, Tensor]) -> Tensor:
    members = torch.stack([logits[name] for name in graph.members])
    return members.mean(0) if graph.ensemble.combine == "logits" else members.softmax(-1).mean(0).log()


def _cropped(source: Tensor, destination: Tensor, size: int) -> tuple[Tensor, Tensor]:
    height, width = source.shape[1:]
    crops = []
    for sample, peak in enumerate(source.flatten(1).argmax(1)):
        top = min(max(int(peak) // width - size // 2, 0), height - size)
        left = min(max(int(peak) % width - size // 2, 0), width - size)
        crops.append([maps[sample, top : top + size, left : left + size] for maps in (source, destination)])
    return torch.stack([u for u, _ in crops]), torch.stack([v for _, v in crops])


def _attention(graph: Graph, edge: Edge, source: Tensor, destination: Tensor) -> Tensor:
    terms = []
    for size in graph.attention.windows or [0]:
        pair = _cropped(source, destination, size) if size else (source, destination)
        u, v = (F.normalize(maps.flatten(1), dim=1) for maps in pair)
        if graph.attention.metric == "l2":
            terms.append((u - v).norm(dim=1) * (1 if edge.attention == "closer" else -1))
        else:
            terms.append((u - v).square().mean(1) if edge.attention == "closer" else (u * v).sum(1))
    return torch.stack(terms).mean(0)


def eager_losses(
    graph: Graph,
    logits: Sequence[Tensor],
    labels: Tensor,
    maps: Sequence[Tensor | None] | None = None,
    progress: float = 1.0,
    aux: Sequence[Tensor | None] | None = None,
    smoothing: float = 0.0,
) -> tuple[list[Tensor], list[float]]:
    """Each node's loss, and each edge's as read on the host."""
    trained = graph.trained
    named = {name: z if name in trained else z.detach() for name, z in zip(graph.names, logits, strict=True)}
    if any(ENSEMBLE in (edge.source, edge.destination) for edge in graph.live_edges):
        named[ENSEMBLE] = _ensemble(graph, named)
    heads = dict(zip(graph.names, [] if aux is None else aux, strict=False))
    seen: dict[str, Any] = dict(zip(graph.names, [] if maps is None else maps, strict=False))
    if attending := graph.attending:
        size = min(seen[name].shape[1] for name in attending), min(seen[name].shape[2] for name in attending)
        seen = {
            name: seen[name] if seen[name].shape[1:] == size else F.adaptive_avg_pool2d(seen[name], size)
            for name in attending
        }

    per_node, per_edge = {name: logits[0].new_zeros(()) for name in graph.names}, []
    for edge in graph.edges:
        if not edge.live:
            per_edge.append(0.0)
            continue
        own, gate, temperature = named[edge.destination], GATES[edge.gate], edge.temperature
        if edge.source == LABEL:
            outputs = [own, *([head] if (head := heads.get(edge.destination)) is not None else [])]
            loss: Any = sum(F.cross_entropy(z, labels, reduction="none", label_smoothing=smoothing) for z in outputs)
        else:
            source, loss = named[edge.source].detach(), 0
            if edge.prob == "closer":
                log_q, p = F.log_softmax(own / temperature, 1), F.softmax(source / temperature, 1)
                loss = F.kl_div(log_q, p, reduction="none").sum(1) * temperature**2
            elif edge.prob == "apart":
                loss = (
                    F.cosine_similarity(F.softmax(source / temperature, 1), F.softmax(own / temperature, 1))
                    * temperature**2
                )
            if edge.attention != "none":
                loss = loss + edge.attention_weight * _attention(
                    graph, edge, seen[edge.source].detach(), seen[edge.destination]
                )
            if gate.needs_correct:
                loss = loss * (source.argmax(1) == labels)
        opening = float(gate.schedule(torch.tensor(progress))) if gate.schedule else gate.base + gate.slope * progress
        loss = (loss * (opening * edge.weight)).mean()
        per_edge.append(loss.item())
        bearers = (
            [name for name in graph.members if name in trained] if edge.destination == ENSEMBLE else [edge.destination]
        )
        for name in bearers:
            per_node[name] = per_node[name] + (loss if len(bearers) == 1 else loss / len(bearers))
    return list(per_node.values()), per_edge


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
            per_node, per_edge = eager_losses(self.work.graph, logits, labels, maps, progress, aux, self.work.smoothing)
        optimizers = [node.optimizer for node in self.nodes if node.optimizer]
        for optimizer in optimizers:
            optimizer.zero_grad()
        self.scaler.scale(torch.stack(per_node).sum()).backward()
        for optimizer in optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        return per_edge

    def epoch(self) -> list[float]:
        for node in self.nodes:
            node.train()
        for number, (images, labels) in enumerate(self.batches, 1):
            self.step(images, labels, number / len(self.batches))
        right = [0.0] * len(self.nodes)
        with torch.no_grad(), torch.autocast(self.device.type, torch.float16, enabled=self.half):
            for images, labels in self.held_out:
                images, labels = images.to(self.device), labels.to(self.device)
                for n, node in enumerate(self.nodes):
                    right[n] += (node.network.eval()(images).logits.argmax(1) == labels).sum().item()
        return [count / len(self.work.held_out.split) for count in right]
