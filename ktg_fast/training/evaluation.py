"""A graph's predictions for the held-out images, in memory that does not grow with their number."""

import itertools
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from ..data import Feed
from ..data.feed import Fill
from ..graph import ENSEMBLE, Graph
from ..loss.closed_forms import ensemble_logits
from .step_metrics import diverged

_MOST_LOGITS = 1 << 24  # that a graph holds at once
Batch = tuple[Fill, dict[int, Tensor]]  # its images, and where each node's logits go


def evaluated_nodes(graph: Graph, epoch: int, last_epoch: int, rungs: Collection[int] | None) -> tuple[str, ...]:
    """With `rungs`, only those epochs before the last are measured, and only what the target needs."""
    if rungs is None or epoch == last_epoch:
        return graph.names
    if epoch not in rungs:
        return ()
    return graph.members if graph.target == ENSEMBLE else (graph.target,)


class Evaluation:
    def __init__(self, graph: Graph, feed: Feed, classes: int) -> None:
        self._graph, self._feed = graph, feed
        self._batches = max(1, _MOST_LOGITS // (len(graph.nodes) * feed.batch_size * classes))  # in a chunk
        self._rows = min(len(feed.split), self._batches * feed.batch_size)
        self._logits = {name: torch.empty(self._rows, classes, device=feed.stored.device) for name in graph.names}
        self._kept: set[str] = set()  # the frozen nodes whose logits are all still here
        self.labels = torch.from_numpy(feed.split.labels[feed.split.rows])
        self.predictions: dict[str, Tensor] = {}

    def chunks(self, watched: tuple[str, ...], epoch: int) -> Iterator[Iterator[Batch]]:
        """The caller evaluates each chunk's batches, and waits for them before it asks for the next."""
        graph, size, fills = self._graph, self._feed.batch_size, self._feed.evaluation()
        nodes = {graph.names.index(name): name for name in watched if name not in self._kept}
        found = []
        for start in range(0, len(self.labels), self._rows):
            logits = {name: self._logits[name][: len(self.labels) - start] for name in watched}
            outs = [
                {n: logits[name][k * size : (k + 1) * size] for n, name in nodes.items()}
                for k in range(-(-self._rows // size))
            ]
            yield zip(itertools.islice(fills, self._batches), outs, strict=False)
            for name, values in logits.items():
                if not values.isfinite().all():
                    raise diverged(name, epoch, "outputs are")
            if logits.keys() >= set(graph.members) and (len(graph.nodes) > 1 or graph.target == ENSEMBLE):
                members = torch.stack([logits[name] for name in graph.members])
                logits[ENSEMBLE] = ensemble_logits(members, graph.ensemble.combine)
            found.append({name: values.argmax(1).cpu() for name, values in logits.items()})
        self.predictions = {name: torch.cat([chunk[name] for chunk in found]) for name in found[0]}
        self._kept |= set(watched) & set(graph.frozen) if len(found) == 1 else set()

    def accuracy(self) -> dict[str, float]:
        return {name: int((top == self.labels).sum()) / len(top) for name, top in self.predictions.items()}
