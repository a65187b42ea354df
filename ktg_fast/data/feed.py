"""Batches for an epoch. The whole epoch is planned on the host at once, and then cut on the device."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..hardware import free_memory, pinned, upload
from ..seeding import derive_seed
from .augment import Augmentation, batch_cutter
from .dataset import Split

_PREFETCH = 4


class Batch(NamedTuple):
    """Buffers for a batch. Those that are None are not wanted."""

    images: Tensor
    labels: Tensor | None = None
    indices: Tensor | None = None  # each image's place in the data


Fill = Callable[[Batch], None]


class DeviceImages:
    """A split's arrays. They live on the device as uint8 if they fit in a third of it, and are streamed if not."""

    def __init__(self, split: Split, device: torch.device, stream: bool | None = None) -> None:
        self.device = device
        self.streamed = split.images.nbytes > free_memory(device) // 3 if stream is None else stream
        self.images = torch.from_numpy(split.images).to("cpu" if self.streamed else device)
        self.labels = torch.from_numpy(split.labels).to(device)
        self._readers = ThreadPoolExecutor(2, "ktg-prefetch") if self.streamed else None

    def batches(self, rows: np.ndarray, boxes: np.ndarray, border: str) -> Iterator[Fill]:
        """`rows` is [steps, B] and `boxes` [steps, B, 5]. The uploads are on the caller's stream."""
        on_host = torch.from_numpy(rows)
        chosen, places = upload(on_host, self.device), upload(torch.from_numpy(boxes), self.device)
        labels = self.labels[chosen]
        in_order = torch.arange(rows.shape[1], device=self.device)[None]
        cutter = cache(partial(batch_cutter, self.images, chosen, places, border))

        def fill(step: int, fetched: Future[Tensor] | None, out: Batch) -> None:
            if fetched is None:
                cutter(out.images)(step)
            else:
                batch = fetched.result().to(self.device, non_blocking=True)
                batch_cutter(batch, in_order, places[step, None], border, out.images)(0)
            if out.labels is not None:
                out.labels.copy_(labels[step])
            if out.indices is not None:
                out.indices.copy_(chosen[step])

        def fills() -> Iterator[Fill]:
            ahead: deque[Future[Tensor]] = deque()
            for step in range(len(rows)):
                while self._readers and len(ahead) < min(_PREFETCH, len(rows) - step):
                    ahead.append(self._readers.submit(self._fetch, on_host[step + len(ahead)]))
                yield partial(fill, step, ahead.popleft() if ahead else None)

        return fills()

    def _fetch(self, rows: Tensor) -> Tensor:
        return pinned(self.images.index_select(0, rows), self.device)


class Feed:
    """One split's batches. They depend on the seed and the epoch alone."""

    def __init__(self, split: Split, stored: DeviceImages, augmentation: Augmentation, batch_size: int) -> None:
        self.split, self.stored, self.augmentation, self.batch_size = split, stored, augmentation, batch_size
        self.steps = len(split) // batch_size
        self._size = split.images.shape[1], split.images.shape[2]

    def training_plan(self, seed: int, epoch: int, bootstrap: bool = False) -> tuple[np.ndarray, np.ndarray]:
        rows = self.split.rows
        if bootstrap:
            rows = np.random.default_rng(derive_seed(seed, "bootstrap")).choice(rows, len(rows))
        random = np.random.default_rng(derive_seed(seed, "epoch", epoch))
        rows = random.permutation(rows)[: self.steps * self.batch_size].reshape(self.steps, -1)
        return rows, self.augmentation.training_boxes(rows.size, self._size, random).reshape(*rows.shape, 5)

    def evaluation_plan(self) -> tuple[np.ndarray, np.ndarray]:
        """In order. The last batch is filled up with repeats, whose outputs are to be dropped."""
        rows = np.resize(self.split.rows, (-(-len(self.split) // self.batch_size), self.batch_size))
        return rows, self.augmentation.evaluation_boxes(rows.size, self._size).reshape(*rows.shape, 5)

    def training(self, seed: int, epoch: int, first_step: int = 0, bootstrap: bool = False) -> Iterator[Fill]:
        rows, boxes = self.training_plan(seed, epoch, bootstrap)
        return self.stored.batches(rows[first_step:], boxes[first_step:], self.augmentation.border(training=True))

    def evaluation(self) -> Iterator[Fill]:
        return self.stored.batches(*self.evaluation_plan(), self.augmentation.border(training=False))
