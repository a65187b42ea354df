"""The contenders for a loss and for an epoch. Each is shown to compute what the others do before it is timed."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import Data
from ..engine.lane import filling
from ..errors import KtgError
from ..graph import Graph
from ..loss import GraphLoss
from ..training.fitting import Run, fit, open_lane
from ..training.scheduler import drive_one
from ..training.setup import Setup
from .eager import Eager, eager_losses
from .stock import Workload
from .timing import Contender, finished, in_own_process
from .tuned import Tuned, TunedLoss, compile_for

_PROGRESS = 0.5


class Disagreement(KtgError):
    """Two contenders do not compute the same thing, so their times would mean nothing."""


def require_close(name: str, found: Any, expected: Any, tolerance: float) -> None:
    found, expected = (torch.as_tensor(values).double().cpu() for values in (found, expected))
    error = float((found - expected).norm() / expected.norm().clamp_min(1e-12))
    if not error <= tolerance:
        raise Disagreement(f"{name} is {error:.1e} away from its reference, and {tolerance:.0e} is allowed")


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
            return torch.stack(eager_losses(graph, own[0], labels, own[-1], _PROGRESS)[0]).sum()

    else:
        ours = GraphLoss(graph)
        function: Any = TunedLoss(graph, device) if kind.startswith("tuned") else lambda *inputs: ours(*inputs).total
        if kind.endswith("compiled"):
            function = (
                compile_for(device, function) if kind.startswith("tuned") else torch.compile(function, dynamic=False)
            )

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
    graph: Graph, shape: Sequence[int], side: int, device: torch.device, repeats: int, compiled: bool = True
) -> Iterator[dict[str, Contender]]:
    """Each call takes the loss and its gradient `repeats` times, for logits of `shape` and `side`×`side` maps."""
    kinds = ["ours", "eager", "tuned", *(["ours, compiled", "tuned, compiled"] if compiled else [])]
    expected = _answer(_loss_runner("eager", graph, shape, side, device, 1))

    def checked(kind: str) -> Contender:
        runner = _loss_runner(kind, graph, shape, side, device, repeats)
        for found, wanted in zip(_answer(runner), expected, strict=True):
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
    next(feed.training(0, 1))(images, labels)
    return images, labels


def two_totals(step: Callable[[Tensor, Tensor, float], Any], work: Workload) -> list[float]:
    """The second loss on one batch shows that the update is the same too."""
    return [float(torch.as_tensor(step(*_example(work), _PROGRESS)).sum()) for _ in range(2)]


def engine_totals(setup: Setup, work: Workload) -> list[float]:
    with open_lane(setup, work.graph) as lane:
        for slot, network in zip(lane.slots, work.networks.values(), strict=True):
            slot.load(network.module.state_dict())
        readings, rates = torch.zeros(lane.width, device=work.device), [o.base_rate for o in work.options.values()]

        def step(images: Tensor, labels: Tensor, progress: float) -> Tensor:
            lane.stream.follow_caller()
            lane.step(filling(images, labels), progress, rates, [0] * len(rates), readings)
            lane.join().result()
            return readings[: len(work.graph.edges)]

        return two_totals(step, work)


def our_epoch(setup: Setup, graph: Graph) -> Contender:
    """The real training loop, from loading the slots to handing the weights back. `setup` is for one epoch."""
    start = Workload.of(setup, graph).networks
    teachers = {
        name: {k: v.to(setup.device) for k, v in start[name].module.state_dict().items()} for name in graph.frozen
    }

    def run() -> Any:
        with tempfile.TemporaryDirectory() as folder:
            return drive_one(
                lambda: fit(setup, Run("bench", graph, setup.settings.seed, Path(folder), teachers)), setup.stop
            )

    return run


def baseline_kinds(device: torch.device, compiled: bool) -> list[str]:
    """On a CPU, compiling a ResNet takes minutes, so it is tried only if asked for."""
    on_cuda = device.type == "cuda"
    return [
        "eager",
        *(["eager, fp16"] if on_cuda else []),
        "tuned",
        *(["tuned, compiled"] if compiled or on_cuda else []),
    ]


def baseline(kind: str, work: Workload) -> Eager | Tuned:
    return (
        Eager(work, half=kind.endswith("fp16")) if kind.startswith("eager") else Tuned(work, kind.endswith("compiled"))
    )


def _checked_epoch(expected: list[float], tolerance: float, kind: str, work: Workload) -> Contender:
    torch.backends.cudnn.benchmark = True
    contender = baseline(kind, work)
    require_close(f"the step of {kind}", two_totals(contender.step, work), expected, tolerance)
    return contender.epoch


@contextmanager
def epoch_contenders(
    prepare: Callable[[], Setup], graph: Graph, compiled: bool = False
) -> Iterator[dict[str, Contender]]:
    """Each call trains for an epoch and evaluates. `prepare` gives a setup for one epoch, in any process."""
    setup = prepare()
    setup.check(graph)
    work = Workload.of(setup, graph)
    # Dropout draws differently in each, and reduced precision moves a fresh network's second loss by a few percent.
    tolerance = 0.25 if any(traits.stochastic for traits in work.traits.values()) else 0.05
    with setup.running(), ExitStack() as processes:
        expected = two_totals(Eager(work).step, work)
        require_close("the engine's step", engine_totals(setup, work), expected, tolerance)

        checked = partial(_checked_epoch, expected, tolerance)

        def remote() -> Contender:
            return checked("tuned, compiled", Workload.of(prepare(), graph))

        contenders = {"ours": our_epoch(setup, graph)}
        for kind in baseline_kinds(setup.device, compiled):
            contenders[kind] = (
                processes.enter_context(in_own_process(remote)) if kind.endswith("compiled") else checked(kind, work)
            )
        for contender in list(contenders.values()) * (2 if setup.device.type == "cuda" else 1):
            finished(contender)
        yield contenders
