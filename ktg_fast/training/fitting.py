"""The training loop for one graph, as a task."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from ..data.feed import Fill
from ..engine import Event, Lane, Slot
from ..engine.engine import STEPS_AHEAD
from ..errors import Interrupted
from ..graph import ENSEMBLE, Graph
from ..hardware import memory_errors_alike
from ..models.weights import State
from ..seeding import derive_seed
from . import readings as meaning
from .checkpoint import Checkpoint, Snapshot
from .evaluation import Evaluation, evaluated_nodes
from .events import Ended, Epoch, Step
from .scheduler import Task, waited
from .setup import Setup


@dataclass(frozen=True)
class Run:
    name: str
    graph: Graph
    seed: int
    folder: Path  # for its checkpoint
    teachers: Mapping[str, State] = field(default_factory=dict)  # of the frozen nodes that name no weights
    rungs: frozenset[int] | None = None  # if set, only these epochs before the last are measured, and only the target
    on_history: Callable[[list[Epoch]], Task[bool]] | None = None  # after each epoch; False ends the run


@dataclass(frozen=True)
class Fitted:
    history: list[Epoch]
    weights: dict[str, State]  # empty if the run was ended early
    predictions: dict[str, Tensor]  # of each node, and of the ensemble


def node_seeds(graph: Graph, seed: int) -> list[int]:
    """By rank among the trained nodes, the target first, so that graphs under one seed share their starts."""
    trained = graph.trained
    order = sorted(graph.names, key=lambda name: (name != graph.target, name not in trained))
    return [derive_seed(seed, "node", order.index(name)) for name in graph.names]


def fit(setup: Setup, run: Run) -> Task[Fitted]:
    try:
        with memory_errors_alike(), open_lane(setup, run.graph) as lane:
            fitting = _Fitting(setup, run, lane)  # named, so that its buffers outlive the lane's last work
            return (yield from fitting.epochs())
    finally:
        setup.emit(Ended(run.name))


@contextmanager
def open_lane(setup: Setup, graph: Graph) -> Iterator[Lane]:
    slots: list[Slot] = []
    lane, sound = None, True
    try:
        for model, spec in zip(*setup.specs(graph), strict=True):
            slots.append(setup.pool.take(spec, model.build))
        smoothing = {name: setup.optimization(name, node).label_smoothing for name, node in graph.nodes.items()}
        lane = Lane(graph, slots, setup.pool.executor, smoothing | {ENSEMBLE: setup.settings.label_smoothing})
        yield lane
    finally:
        if lane is not None:
            try:
                lane.join().result()
            except Exception:  # already on its way up; here it only says that the streams are spent
                sound = False
            lane.close()
        for slot in slots if sound else ():
            setup.pool.give_back(slot)


class _Fitting:
    def __init__(self, setup: Setup, run: Run, lane: Lane) -> None:
        self.setup, self.run, self.lane, self.graph = setup, run, lane, run.graph
        self.options = [setup.optimization(name, node) for name, node in self.graph.nodes.items()]
        self.seeds = node_seeds(self.graph, run.seed)
        self.per_epoch, self.last_epoch = setup.train.steps, setup.settings.epochs if self.graph.trained else 1
        self.readings = torch.zeros(self.per_epoch, lane.width, device=setup.device)
        self.in_flight: deque[tuple[Event, Fill]] = deque()
        self.checkpoint = Checkpoint(run.folder)
        self.step, self.history = 0, list[Epoch]()

        self.evaluation = Evaluation(self.graph, setup.held_out, len(setup.data.classes))
        self.starts = self._starts()
        self.size = sum(
            2 * v.nbytes for s, w in zip(lane.slots, self.starts, strict=True) if s.trained for v in w.values()
        )

    def _starts(self) -> list[State]:
        models, starts = self.setup.models, []
        for (name, node), seed in zip(self.graph.nodes.items(), self.seeds, strict=True):
            model = models.of(name, node)
            if node.weights:
                starts.append(models.stored(model, node.weights))
            else:
                starts.append(self.run.teachers[name] if name in self.run.teachers else models.fresh(model, seed))
        return starts

    def epochs(self) -> Task[Fitted]:
        self._load((yield from waited(self.setup.background(self.checkpoint.read))))
        while len(self.history) < self.last_epoch:
            epoch, started = len(self.history) + 1, time.monotonic()
            if self.graph.trained:
                yield from self._train(epoch)
            yield from self._join()
            meaning.check_finite(self.graph, self.readings.cpu(), epoch)
            watched = evaluated_nodes(self.graph, epoch, self.last_epoch, self.run.rungs)
            if watched:
                yield from self._evaluate(watched, epoch)
            self.history.append(self._summary(epoch, watched, time.monotonic() - started))
            self.setup.emit(self.history[-1])
            if self.run.on_history and not (yield from self.run.on_history(self.history)):
                return Fitted(self.history, {}, {})
            if epoch < self.last_epoch and self.checkpoint.due(self.size):
                yield from self._save()
        weights = {
            name: _copied(slot.weights() if slot.trained else start)
            for name, slot, start in zip(self.graph.names, self.lane.slots, self.starts, strict=True)
        }
        return Fitted(self.history, weights, self.evaluation.predictions)

    def _rates(self, step: int) -> list[float]:
        return [options.lr_at(step, self.per_epoch, self.last_epoch) for options in self.options]

    def _train(self, epoch: int) -> Task[None]:
        steps = self.per_epoch * self.last_epoch
        first = self.step - (epoch - 1) * self.per_epoch
        fills = self.setup.train.training(self.run.seed, epoch, first, self.graph.bootstrap)
        self.lane.stream.follow_caller()
        for row, fill in enumerate(fills, first):
            yield from self._stop_if_asked()
            seeds = [seed + self.step for seed in self.seeds]
            done = self.lane.step(fill, (self.step + 1) / steps, self._rates(self.step), seeds, self.readings[row])
            self.step += 1
            self.setup.emit(Step(self.run.name, self.step, steps))
            yield from self._bounded(done, fill)

    def _evaluate(self, watched: tuple[str, ...], epoch: int) -> Task[None]:
        for batches in self.evaluation.chunks(watched, epoch):
            self.lane.stream.follow_caller()
            for fill, outs in batches:
                yield from self._stop_if_asked()
                yield from self._bounded(self.lane.evaluate(fill, outs), fill)
            yield from self._join()

    def _stop_if_asked(self) -> Task[None]:
        if self.setup.stop.is_set():
            yield from self._save()
            raise Interrupted

    def _bounded(self, done: Event, fill: Fill) -> Task[None]:
        """Stay a few steps ahead of the device. Holding `fill` keeps the tensors that it reads alive."""
        self.in_flight.append((done, fill))
        if len(self.in_flight) > STEPS_AHEAD:
            yield from waited(self.in_flight[0][0])
            self.in_flight.popleft()

    def _join(self) -> Task[None]:
        yield from waited(self.lane.join())
        self.in_flight.clear()
        self.lane.renew_streams()

    def _summary(self, epoch: int, watched: tuple[str, ...], seconds: float) -> Epoch:
        graph, readings = self.graph, self.readings.cpu()
        accuracy = self.evaluation.accuracy() if watched else {}
        progress = (torch.arange(self.per_epoch) + 1 + (epoch - 1) * self.per_epoch) / (
            self.per_epoch * self.last_epoch
        )
        rates = dict(zip(graph.names, self._rates(max(0, self.step - 1)), strict=True))
        return Epoch(
            self.run.name,
            epoch,
            self.last_epoch,
            accuracy.get(graph.target),
            accuracy,
            meaning.train_accuracy(graph, readings) if graph.trained else {},
            readings[:, : len(graph.edges)].mean(0).tolist(),
            meaning.mean_gates(graph, readings, progress),
            {name: rates[name] for name in graph.trained},
            seconds,
        )

    def _save(self) -> Task[None]:
        yield from self._join()
        started, tensors = time.monotonic(), {"readings": self.readings}
        for n, slot in enumerate(self.lane.slots):
            if slot.optimizer:
                tensors |= {f"{n}/weights/{key}": value for key, value in slot.weights().items()}
                tensors |= {f"{n}/optimizer/{key}": value for key, value in slot.optimizer.state().items()}
        snapshot = Snapshot(self.step, [asdict(epoch) for epoch in self.history], _copied(tensors))
        yield from waited(self.setup.background(self.checkpoint.write, snapshot, time.monotonic() - started))

    def _load(self, snapshot: Snapshot | None) -> None:
        for n, (slot, start) in enumerate(zip(self.lane.slots, self.starts, strict=True)):
            if snapshot and slot.trained:
                slot.load(snapshot.part(f"{n}/weights/"), snapshot.part(f"{n}/optimizer/"))
            else:
                slot.load(start)
        if snapshot:
            self.step, self.history = snapshot.step, [Epoch(**epoch) for epoch in snapshot.history]
            self.readings.copy_(snapshot.tensors["readings"])


def _copied(state: Mapping[str, Tensor]) -> State:
    return {key: value.detach().to("cpu", copy=True) for key, value in state.items()}
