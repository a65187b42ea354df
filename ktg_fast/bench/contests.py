"""The contenders for a loss and for an epoch. Each is shown to compute what the others do before it is timed."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..agreement import require_close
from ..data import Batch, Data
from ..engine import Executor, StepPlan
from ..engine.lane import filling
from ..graph import Graph
from ..loss import GraphLoss
from ..loss.reference import reference_losses
from ..resolving.checked import check_graph
from ..resolving.job import Job
from ..training.fitting import Run, fit
from ..training.runtime import Runtime
from ..training.scheduler import drive_one
from .eager import Eager
from .stock import Workload
from .timing import Contender, finished, in_own_process
from .tuned import Tuned, compiled
from .tuned_loss import TunedLoss

_PROGRESS = 0.5


def random_images(train: int, test: int, side: int = 32, classes: int = 100) -> Data:
    random = np.random.default_rng(0)
    x = random.integers(0, 256, (train + test, side, side, 3), dtype=np.uint8)
    y = np.arange(train + test) % min(classes, train)
    data = Data.from_arrays(x[:train], y[:train], x[train:], y[train:])
    return replace(data, name="random images", classes=tuple(map(str, range(classes))))


def _loss_runner(
    kind: str, graph: Graph, shape: Sequence[int], side: int, device: torch.device, repeats: int
) -> Contender:
    generator = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(len(graph.nodes), *shape, generator=generator)).to(device).requires_grad_()
    maps = torch.rand(len(graph.nodes), shape[0], side, side, generator=generator).to(device).requires_grad_()
    labels = torch.where(torch.arange(shape[0], device=device) % 2 == 0, logits[0].argmax(1), 0)
    progress, seen = torch.tensor(_PROGRESS, device=device), maps if graph.attending else None
    leaves: list[Tensor] = [logits, maps] if graph.attending else [logits]
    total: Callable[[], Tensor]
    if kind == "eager":
        # As in the published loop, each node's logits and map are tensors of their own.
        own = [[row.detach().requires_grad_() for row in leaf] for leaf in leaves]
        leaves = [row for rows in own for row in rows]

        def total() -> Tensor:
            return torch.stack(reference_losses(graph, own[0], labels, own[-1], _PROGRESS)[0]).sum()

    else:
        ours = GraphLoss(graph)
        function: Any = TunedLoss(graph, device) if kind.startswith("tuned") else lambda *inputs: ours(*inputs).total
        if kind.endswith("compiled"):
            replays = kind.startswith("tuned") and device.type == "cuda"
            function = compiled(function, "reduce-overhead" if replays else "default")

        def total() -> Tensor:
            return function(logits, labels, seen, progress)

    def run() -> Any:
        for _ in range(repeats):
            value = total()
            gradients = torch.autograd.grad(value, leaves, materialize_grads=True)
        return value.detach(), gradients

    return run


def _answer(runner: Contender) -> tuple[float, np.ndarray]:
    value, gradients = runner()
    return float(value), torch.cat([gradient.flatten() for gradient in gradients]).cpu().numpy()


@contextmanager
def loss_contenders(
    graph: Graph,
    shape: Sequence[int],
    side: int,
    device: torch.device,
    repeats: int,
    compiles: bool = True,
    verify: bool = True,
) -> Iterator[dict[str, Contender]]:
    """Each call takes the loss and its gradient `repeats` times, for logits of `shape` and `side`×`side` maps."""
    kinds = ["ours", "eager", "tuned", *(["ours, compiled", "tuned, compiled"] if compiles else [])]
    expected = _answer(_loss_runner("eager", graph, shape, side, device, 1))

    def checked(kind: str) -> Contender:
        runner = _loss_runner(kind, graph, shape, side, device, repeats)
        for found, wanted in zip(_answer(runner), expected, strict=True):
            if verify:
                require_close(f"the loss of {kind}", found, wanted, 1e-3)

        def run() -> None:
            runner()

        return run

    with ExitStack() as processes:
        yield {
            kind: processes.enter_context(in_own_process(partial(checked, kind)))
            if kind == "tuned, compiled" and device.type == "cuda"
            else checked(kind)
            for kind in kinds
        }


def _example(work: Workload) -> tuple[Tensor, Tensor]:
    feed = work.train
    images = torch.empty(feed.batch_size, feed.split.images.shape[3], *work.size, device=work.device)
    labels = torch.empty(feed.batch_size, dtype=torch.int64, device=work.device)
    next(feed.training(0, 1))(Batch(images, labels))
    return images, labels


def two_totals(contender: Eager | Tuned) -> list[float]:
    """The second loss on one batch shows that the update is the same too."""
    work = contender.work
    if isinstance(contender, Tuned):
        return list(
            map(float, contender.steps([part[[0, 0]] for part in work.train.training_plan(0, 1)], [_PROGRESS] * 2))
        )
    return [sum(contender.step(*_example(work), _PROGRESS)) for _ in range(2)]


def engine_totals(runtime: Runtime, plan: StepPlan, work: Workload) -> list[float]:
    with runtime.pool.lane(plan, 0) as (lane, slots):
        for slot, start in zip(slots, work.starts.values(), strict=True):
            slot.load(start)
        metrics, lrs = torch.zeros(2, lane.width, device=work.device), [o.base_lr for o in work.options.values()]
        fill = filling(*_example(work))
        lane.stream.follow_caller()
        for row in metrics:
            lane.step(fill, _PROGRESS, lrs, [0] * len(lrs), row)
    return metrics[:, : len(work.graph.edges)].sum(1).tolist()


class EpochCase(NamedTuple):
    """One epoch of one graph, ready for any contender."""

    job: Job
    runtime: Runtime
    plan: StepPlan
    work: Workload

    @classmethod
    def of(cls, job: Job, graph: Graph, executor: Executor | None = None) -> "EpochCase":
        plan = check_graph(job, graph).plans[""]
        runtime = Runtime(job, alone=plan, executor=executor)
        return cls(job, runtime, plan, Workload.of(job, runtime, graph))

    def our_epoch(self) -> Any:
        """The real training loop, from loading the slots to handing the weights back."""
        with tempfile.TemporaryDirectory() as folder, self.runtime.running(keep_slots=True):
            run = Run("bench", self.plan, list(self.work.starts.values()), self.job.settings.seed, 1, Path(folder))
            return drive_one(lambda: fit(self.runtime, run), self.runtime.stop)


def baseline_kinds(device: torch.device, compiles: bool) -> list[str]:
    return ["eager", *["eager, fp16"] * (device.type == "cuda"), "tuned", *["tuned, compiled"] * compiles]


def baseline(kind: str, work: Workload, kept: dict[Any, Any] | None = None) -> Eager | Tuned:
    return Eager(work, kind.endswith("fp16")) if kind.startswith("eager") else Tuned(work, "compiled" in kind, kept)


@contextmanager
def epoch_contenders(case: EpochCase, compiles: bool) -> Iterator[dict[str, Contender]]:
    """Each call trains for an epoch and evaluates. `compiles` adds the compiled baseline."""
    job, runtime, plan, work = case
    # Dropout draws differently in each, and reduced precision moves a fresh network's second loss by a few percent.
    tolerance = 0.25 if any(traits.stochastic for traits in work.traits.values()) else 0.05
    with runtime.running():
        baselines = {kind: baseline(kind, work) for kind in baseline_kinds(job.device, compiles)}
        if job.settings.verify:
            totals = {"ours": engine_totals(runtime, plan, work)} | {
                kind: two_totals(it) for kind, it in baselines.items()
            }
            for kind, found in totals.items():
                require_close(f"the step of {kind}", found, totals["eager"], tolerance)
        contenders: dict[str, Contender] = {"ours": case.our_epoch}
        contenders |= {kind: contender.epoch for kind, contender in baselines.items()}
        for contender in contenders.values():
            finished(contender)
        yield contenders
