"""All that differs between a GPU and a CPU: streams, events, randomness and capture."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import nn

try:
    import nvtx
except ImportError:  # it has no builds for macOS
    nvtx = None

Work = Callable[[], None]
Replay = Callable[[int | None], None]  # takes the seed of its random numbers, or None to go on from the last


class Event(Protocol):
    """A point in a stream's work. A concurrent.futures.Future is one."""

    def done(self) -> bool: ...

    def result(self) -> Any:
        """Block until the work before this point is done, and raise its error if it had one."""


class Stream(Protocol):
    """An ordered queue of work. Only waits order it against other streams and against the caller's own work."""

    def run(self, name: str, work: Callable[..., None], *args: Any) -> None: ...

    def record(self) -> Event: ...

    def wait(self, event: Event) -> None: ...

    def follow_caller(self) -> None:
        """Wait for the tensor work that the calling thread has issued outside any stream."""

    def close(self) -> None:
        """Give the stream back, once its work is done."""


class Executor(Protocol):
    device: torch.device
    captures: bool
    compiles: bool
    loss_backend: str

    def stream(self, for_lane: bool = False) -> Stream:
        """One that nobody else holds, while there is one."""

    def most_lanes(self, nodes: int) -> int:
        """How many graphs of this many nodes are worth running at once."""

    def release_memory(self) -> None: ...

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """Uncaptured work inside draws its random numbers from `seed` alone."""

    def compile(self, blocks: Sequence[nn.Module]) -> None: ...

    def capture(self, passes: Sequence[Work]) -> list[Replay]:
        """Warm `passes` up, in order, and return a replay of each. That really trains, so load the weights after."""


def run_marked(name: str, work: Callable[..., None], *args: Any) -> None:
    """As a range in Nsight Systems and, while it is on, in PyTorch's profiler."""
    if nvtx:
        nvtx.push_range(name, domain="ktg_fast")
    try:
        if torch.autograd.profiler._is_profiler_enabled:
            with torch.profiler.record_function(name):
                work(*args)
        else:
            work(*args)
    finally:
        if nvtx:
            nvtx.pop_range(domain="ktg_fast")
