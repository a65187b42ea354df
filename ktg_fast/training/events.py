"""What callbacks are told. They run on the thread that called the job, and an exception from one ends the job."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Step:
    """A step has been enqueued. `run` names a run, stage, teacher or trial."""

    run: str
    step: int
    steps: int


@dataclass(frozen=True)
class Epoch:
    run: str
    epoch: int
    epochs: int
    accuracy: float | None  # the target's. A search measures it only at rungs.
    nodes: dict[str, float]  # accuracy of each node that was measured, and of `ensemble`
    train_accuracy: dict[str, float]
    losses: list[float]  # each edge's mean, in file order
    gates: list[float]  # each edge's mean gate
    lr: dict[str, float]  # at the epoch's last step
    seconds: float


@dataclass(frozen=True)
class Ended:
    """A run has finished, been pruned or stopped."""

    run: str


@dataclass(frozen=True)
class ComparisonProgress:
    finished: int  # runs, of `runs`
    runs: int
    seconds_left: float | None


Callback = Callable[[Any], None]
