"""All that differs between a GPU and a CPU: streams, events, randomness and capture."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
from torch import nn

try:
    import nvtx
except ImportError:  # it has no builds for macOS
    nvtx = None

Work = Callable[[], None]
Seeded = Callable[[int], AbstractContextManager[None]]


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

    def close(self) -> None: ...


class Executor(Protocol):
    device: torch.device
    captures: bool
    loss_backend: str

    def stream(self, for_lane: bool = False) -> Stream: ...

    def randomness(self) -> Seeded:
        """A source of random numbers for one slot. Work inside `seeded(seed)` draws from it alone."""

    def compile(self, blocks: Sequence[nn.Module]) -> None: ...

    def capture(self, stream: Stream, passes: Sequence[Work], seeded: Seeded) -> list[Work]:
        """Warm `passes` up, in order, and return a replay of each. That really trains, so load the weights after."""


@contextmanager
def marked(name: str) -> Iterator[None]:
    """A range in Nsight Systems and, while it is on, in PyTorch's profiler."""
    if nvtx:
        nvtx.push_range(name, domain="ktg_fast")
    try:
        if torch.autograd.profiler._is_profiler_enabled:
            with torch.profiler.record_function(name):
                yield
        else:
            yield
    finally:
        if nvtx:
            nvtx.pop_range(domain="ktg_fast")
