"""Timing contenders in turn, so that a busy machine slows them all alike."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

import cloudpickle
import torch

Contender = Callable[[], Any]
_HELD: list[Contender] = []


def finished(contender: Contender) -> Any:
    """Call it, and wait for the device."""
    result = contender()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result


def seconds(contender: Contender) -> float:
    start = time.perf_counter()
    finished(contender)
    return time.perf_counter() - start


def summary(times: Sequence[float]) -> dict[str, float]:
    """The spread is the interquartile range."""
    low, _, high = statistics.quantiles(times, method="inclusive") if len(times) > 1 else (0.0, 0.0, 0.0)
    return {"median": statistics.median(times), "spread": high - low, "rounds": len(times)}


def race(contenders: Mapping[str, Contender], rounds: int, repeats: int = 1) -> dict[str, dict[str, float]]:
    """Seconds for one of the `repeats` pieces of work that each call does. The contenders must be warm."""
    times = [{name: seconds(contender) / repeats for name, contender in contenders.items()} for _ in range(rounds)]
    return {name: summary([turn[name] for turn in times]) for name in contenders}


def _build(recipe: bytes) -> None:
    _HELD.append(cloudpickle.loads(recipe)())


def _call() -> Any:
    return finished(_HELD[0])


@contextmanager
def in_own_process(build: Callable[[], Contender]) -> Iterator[Contender]:
    """torch.compile's CUDA graphs cannot share a process with the engine's, and memory is measured by process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_build, cloudpickle.dumps(build)).result()
        yield lambda: process.submit(_call).result()
