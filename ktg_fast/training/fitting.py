"""The training loop for one run, as a task."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..engine import Lane, Slot, StepPlan
from ..errors import Interrupted
from ..graph import Graph
from ..hardware import memory_errors_alike
from ..models.weights import State
from ..seeding import derive_seed
from . import step_metrics
from .checkpoint import Checkpoint, RunState
from .evaluation import Evaluation, evaluated_nodes
from .events import Ended, Epoch, Step
from .runtime import Runtime
from .scheduler import Task, waited


@dataclass(frozen=True)
class Run:
    name: str
    plan: StepPlan
    starts: Sequence[State]  # each node's weights
    seed: int
    epochs: int
    folder: Path  # for its checkpoint
    rungs: frozenset[int] | None = None  # if set, only these epochs before the last are measured, and only the target
    on_history: Callable[[list[Epoch]], Task[bool]] | None = None  # after each epoch; False abandons the run


def node_seeds(graph: Graph, seed: int) -> list[int]:
    """By rank among the trained nodes, the target first, so that graphs under one seed share their starts."""
    trained = graph.trained
    order = sorted(graph.names, key=lambda name: (name != graph.target, name not in trained))
    return [derive_seed(seed, "node", order.index(name)) for name in graph.names]


def fit(runtime: Runtime, run: Run, state: RunState | None = None, until: int | None = None) -> Task[RunState | None]:
    """Advance from `state`, or from the run's checkpoint, to the end of epoch `until`. None if it was abandoned."""
    try:
        with memory_errors_alike(), runtime.pool.lane(run.plan, run.seed) as (lane, slots):
            fitting = _Fitting(runtime, run, lane, slots)  # named, so that its buffers outlive the lane's last work
            fitting.load(state or (yield from waited(runtime.background(fitting.checkpoint.read))))
            return fitting.state() if (yield from fitting.epochs(until or run.epochs)) else None
    finally:
        runtime.emit(Ended(run.name))


class _Fitting:
    def __init__(self, runtime: Runtime, run: Run, lane: Lane, slots: Sequence[Slot]) -> None:
        self.runtime, self.run, self.lane, self.slots, self.graph = runtime, run, lane, slots, run.plan.graph
        self.seeds, self.per_epoch = node_seeds(self.graph, run.seed), runtime.train.steps
        self.metrics = torch.zeros(self.per_epoch, lane.width, device=runtime.pool.executor.device)
        self.evaluation = Evaluation(self.graph, runtime.held_out, slots[0].traits.classes)
        trained = [start for slot, start in zip(slots, run.starts, strict=True) if slot.trained]
        self.checkpoint = Checkpoint(run.folder, sum(2 * x.nbytes for start in trained for x in start.values()))
        self.step, self.history = 0, list[Epoch]()

    def epochs(self, until: int) -> Task[bool]:
        while len(self.history) < until:
            epoch, started = len(self.history) + 1, time.monotonic()
            if self.graph.trained:
                yield from self._train(epoch)
            yield from self._join()
            step_metrics.check_finite(self.graph, self.metrics, epoch)
            if watched := evaluated_nodes(self.graph, epoch, self.run.epochs, self.run.rungs):
                yield from self._evaluate(watched, epoch)
            accuracy = self.evaluation.accuracy() if watched else {}
            self.history.append(self._summary(epoch, self.metrics.cpu(), accuracy, time.monotonic() - started))
            self.runtime.emit(self.history[-1])
            if self.run.on_history and not (yield from self.run.on_history(self.history)):
                return False
            if epoch < until and self.checkpoint.is_due():
                yield from self._save()
        return True

    def _lrs(self, step: int) -> list[float]:
        return [options.lr_at(step, self.per_epoch, self.run.epochs) for options in self.run.plan.optimization]

    def _train(self, epoch: int) -> Task[None]:
        steps, first = self.per_epoch * self.run.epochs, self.step - (epoch - 1) * self.per_epoch
        fills = self.runtime.train.training(self.run.seed, epoch, first, self.graph.bootstrap)
        self.lane.stream.follow_caller()
        for row, fill in enumerate(fills, first):
            yield from self._keep_pace()
            seeds = [seed + self.step for seed in self.seeds]
            self.lane.step(fill, (self.step + 1) / steps, self._lrs(self.step), seeds, self.metrics[row])
            self.step += 1
            self.runtime.emit(Step(self.run.name, self.step, steps))

    def _evaluate(self, watched: tuple[str, ...], epoch: int) -> Task[None]:
        for batches in self.evaluation.chunks(watched, epoch):
            self.lane.stream.follow_caller()
            for fill, outs in batches:
                yield from self._keep_pace()
                self.lane.evaluate(fill, outs)
            yield from self._join()

    def _keep_pace(self) -> Task[None]:
        if backlog := self.lane.backlog():
            yield from waited(backlog)
        if self.runtime.stop.is_set():
            yield from self._save()
            raise Interrupted

    def _join(self) -> Task[None]:
        yield from waited(self.lane.join())
        self.lane.renew_streams()

    def _summary(self, epoch: int, metrics: Tensor, accuracy: dict[str, float], seconds: float) -> Epoch:
        graph, steps = self.graph, torch.arange(self.per_epoch) + 1 + (epoch - 1) * self.per_epoch
        lrs = dict(zip(graph.names, self._lrs(max(0, self.step - 1)), strict=True))
        return Epoch(
            self.run.name,
            epoch,
            self.run.epochs,
            accuracy.get(graph.target),
            accuracy,
            step_metrics.train_accuracy(graph, metrics) if graph.trained else {},
            metrics[:, : len(graph.edges)].mean(0).tolist(),
            step_metrics.mean_gates(graph, metrics, steps / (self.per_epoch * self.run.epochs)),
            {name: lrs[name] for name in graph.trained},
            seconds,
        )

    def _save(self) -> Task[None]:
        yield from self._join()
        started = time.monotonic()
        yield from waited(self.runtime.background(self.checkpoint.write, self.state(), time.monotonic() - started))

    def state(self) -> RunState:
        """After a join."""
        parts = {"": {"readings": self.metrics}}
        for n, slot in enumerate(self.slots):
            if slot.optimizer:
                parts[f"{n}/weights/"] = slot.weights()
                parts[f"{n}/optimizer/"] = slot.optimizer.state() if len(self.history) < self.run.epochs else {}
        parts |= self.lane.terms.state() if self.lane.terms else {}
        return RunState.of(self.step, self.history, parts, self.evaluation.predictions)

    def load(self, state: RunState | None) -> None:
        for n, (slot, start) in enumerate(zip(self.slots, self.run.starts, strict=True)):
            if state and slot.trained:
                slot.load(state.part(f"{n}/weights/"), state.part(f"{n}/optimizer/"))
            else:
                slot.load(start)
        if state:
            self.step, self.history = state.step, list(state.history)
            self.metrics.copy_(state.tensors["readings"])
            if self.lane.terms:
                self.lane.terms.load(state.part)
