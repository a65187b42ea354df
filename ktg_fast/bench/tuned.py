"""The tuned baseline: the best of stock PyTorch.

Data on the device, bf16, channels_last, folded teachers, one vectorised loss, fused SGD and no host reads. On a GPU the
whole step is one CUDA graph, in which the nodes fork onto streams. torch.compile may get each whole network.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import Feed
from ..data.augment import cut_with_torch
from ..engine.cuda import capture, warm_up
from ..engine.optimizer import NodeOptimizer
from ..models.folding import Folding
from ..models.weights import State
from .stock import StockNode, Workload
from .tuned_loss import TunedLoss


def compiled(function: Any, mode: str = "default") -> Any:
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, 64)
    return torch.compile(function, mode=mode, dynamic=False)


def _replayed(work: Callable[[], None], capturable: bool) -> Callable[[], None]:
    """The warm-up really runs."""
    if not capturable:
        return work
    stream = torch.cuda.Stream()
    warm_up([work], stream)
    return capture([work], stream)[0].replay


class _Batch:
    """Fixed buffers, so that cutting a batch is part of the graph."""

    def __init__(self, work: Workload, feed: Feed, training: bool, layout: torch.memory_format) -> None:
        size, device = feed.batch_size, work.device
        self.feed, self.border, self.stored = feed, feed.augmentation.border(training), feed.stored.images.to(device)
        self.rows, self.boxes = torch.zeros(size, dtype=torch.int64, device=device), torch.ones(size, 5, device=device)
        shape = size, self.stored.shape[3], *work.size
        self.images = torch.empty(shape, device=device, memory_format=layout)

    def cut(self) -> tuple[Tensor, Tensor]:
        cut_with_torch(self.stored, self.rows, self.boxes, self.border, self.images)
        return self.images, self.feed.stored.labels[self.rows]

    def each(self, plan: Sequence[Any]) -> Iterator[None]:
        for rows, boxes in zip(*(torch.from_numpy(part).to(self.rows.device) for part in plan), strict=True):
            self.rows.copy_(rows)
            self.boxes.copy_(boxes)
            yield


class TunedNode(StockNode):
    def __init__(self, work: Workload, name: str, compiles: bool) -> None:
        super().__init__(work, name)
        traits, on_cuda = work.traits[name], work.device.type == "cuda"
        self._folding = Folding(self.network.module, () if self.trained else traits.foldable)
        self.network.to(work.device).arrange(traits.layout)
        self._module, self._layout = self.network.module, traits.layout
        self.optimizer = NodeOptimizer(list(self.network.parameters()), work.options[name]) if self.trained else None
        self.capturable = on_cuda and not traits.obstacle and (self.optimizer is None or self.optimizer.replayable)
        self.stream = torch.cuda.Stream() if on_cuda else None
        if compiles:
            self.network = compiled(self.network)
        self._reduced, self._batch = work.precision != torch.float32, _Batch(work, work.held_out, False, traits.layout)
        self._hits = torch.zeros(work.held_out.batch_size, dtype=torch.bool, device=work.device)
        self._measure = _replayed(self._measure_batch, self.capturable)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._hits.device.type, torch.bfloat16, enabled=self._reduced, cache_enabled=False)

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        with self._autocast():
            return super().__call__(images.contiguous(memory_format=self._layout))

    def load(self, start: State, lr: float) -> None:
        self._module.load_state_dict(self._folding(start), strict=False)  # a folded BatchNorm is gone
        if self.optimizer:
            self.optimizer.load(None)
            self.optimizer.set_lr(lr)

    def _measure_batch(self) -> None:
        images, labels = self._batch.cut()
        with self._autocast():
            torch.eq(self.evaluate(images), labels, out=self._hits)

    def accuracy(self) -> Tensor:
        feed, hits = self._batch.feed, []
        for _ in self._batch.each(feed.evaluation_plan()):
            self._measure()
            hits.append(self._hits.clone())
        return torch.cat(hits)[: len(feed.split)].float().mean()


class Tuned:
    def __init__(self, work: Workload, compiles: bool = False, kept: dict[Any, TunedNode] | None = None) -> None:
        """A search has the networks of its earlier trials in `kept`. Each trial has another loss, so compiles none."""
        self.work, self.device, self.epochs = work, work.device, 0
        self.loss: Any = TunedLoss(work.graph, self.device, work.smoothing)
        if compiles and kept is None:
            self.loss = compiled(self.loss)
        self.nodes, seen, kept = [], Counter[Any](), {} if kept is None else kept
        for name, template in work.templates.items():
            seen[kind := (template, name in work.graph.trained, name in work.graph.attending)] += 1
            if (kind, seen[kind]) not in kept:
                kept[kind, seen[kind]] = TunedNode(work, name, compiles)
            self.nodes.append(kept[kind, seen[kind]])
        self.progress, self.total = torch.zeros((), device=self.device), torch.zeros((), device=self.device)
        self.batch = _Batch(work, work.train, True, next(iter(work.traits.values())).layout)
        self._forks = all(node.capturable for node in self.nodes)
        self._step = _replayed(self._whole_step, self._forks)
        for node, name in zip(self.nodes, work.graph.names, strict=True):
            node.load(work.starts[name], work.options[name].base_lr)

    def _side_by_side(self, work: Callable[[TunedNode], Any]) -> list[Any]:
        if not self._forks:
            return list(map(work, self.nodes))
        main, results = torch.cuda.current_stream(), []
        streams: list[Any] = [node.stream for node in self.nodes]
        for node, stream in zip(self.nodes, streams, strict=True):
            stream.wait_stream(main)
            with stream:
                results.append(work(node))
        for stream in streams:
            main.wait_stream(stream)
        return results

    def _whole_step(self) -> None:
        images, labels = self.batch.cut()
        logits, aux, maps = zip(*self._side_by_side(lambda node: node(images)), strict=True)
        stacked = None
        if seen := [m for m in maps if m is not None]:
            size = min(m.shape[1] for m in seen), min(m.shape[2] for m in seen)
            sized = [seen[0].detach() if m is None else m for m in maps]
            stacked = torch.stack(
                [m.float() if m.shape[1:] == size else F.adaptive_avg_pool2d(m.float(), size) for m in sized]
            )
        total = self.loss(torch.stack(logits), labels, stacked, self.progress, aux)
        total.backward()  # each node's part runs on the stream of its forward pass
        self._side_by_side(_update)
        self.total.copy_(total.detach())

    def steps(self, plan: Sequence[Any], progress: Sequence[float]) -> Iterator[Tensor]:
        """A step for each batch of a feed's plan. It yields the total loss."""
        for _, at in zip(self.batch.each(plan), progress, strict=True):
            self.progress.fill_(at)
            self._step()
            yield self.total

    def epoch(self, evaluated: Sequence[str] | None = None) -> list[float]:
        """Train, and then measure the accuracy of the `evaluated` nodes, by default all."""
        self.epochs += 1
        feed, names = self.work.train, self.work.graph.names
        for _ in self.steps(feed.training_plan(0, self.epochs), [(k + 1) / feed.steps for k in range(feed.steps)]):
            pass
        found = [self.nodes[names.index(name)].accuracy() for name in (names if evaluated is None else evaluated)]
        return list(map(float, found))


def _update(node: TunedNode) -> None:
    if node.optimizer:
        node.optimizer.step()
        node.optimizer.zero_grad()
