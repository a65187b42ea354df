"""The CPU's form of streams: a worker thread for each, or the caller's own. PyTorch's operators release the GIL."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from ..hardware import core_count
from ..seeding import seeded
from .executor import Event, Replay, Stream, Work, run_marked

_SETTING_THREADS = threading.Lock()


def _use_threads(count: int) -> None:
    """Set the calling thread's count of intra-op threads, and leave the default for new threads as it is."""
    with _SETTING_THREADS:
        default = torch.get_num_threads()
        torch.set_num_threads(count)
        restore = threading.Thread(target=torch.set_num_threads, args=(default,))
        restore.start()
        restore.join()


class ThreadStream:
    def __init__(self, threads: int, idle: list["ThreadStream"]) -> None:
        self._idle = idle
        self._worker = ThreadPoolExecutor(1, "ktg-stream", _use_threads, (threads,))
        self._error: BaseException | None = None

    def _guarded(self, work: Callable[..., Any], *args: Any) -> None:
        if self._error is None:  # as on a GPU, an error ends the stream and shows at its next event
            try:
                work(*args)
            except BaseException as error:
                self._error = error

    def _report(self) -> None:
        if self._error is not None:
            raise self._error

    def run(self, name: str, work: Callable[..., None], *args: Any) -> None:
        self._worker.submit(self._guarded, run_marked, name, work, *args)

    def record(self) -> Future[None]:
        return self._worker.submit(self._report)

    def wait(self, event: Event) -> None:
        self._worker.submit(self._guarded, event.result)

    def follow_caller(self) -> None:
        """The caller's operators have run by the time that they return."""

    def close(self) -> None:
        """A thread keeps oneDNN's caches, so it is used again. It ends with its executor."""
        if self._error is None:
            self._idle.append(self)
        else:
            self._worker.shutdown()


class CallerStream:
    """Runs work at once. In another thread it would need a second OpenMP team, and then neither team spins."""

    def run(self, name: str, work: Callable[..., None], *args: Any) -> None:
        with torch.autocast("cpu", enabled=False):  # the caller's autocast must not reach the loss
            run_marked(name, work, *args)

    def record(self) -> Future[None]:
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def wait(self, event: Event) -> None:
        event.result()

    def follow_caller(self) -> None:
        """It is the caller."""

    def close(self) -> None:
        """It holds nothing."""


class CpuExecutor:
    captures, compiles, loss_backend = False, False, "auto"

    def __init__(self, threads_per_node: int | None = 1) -> None:
        """With None, nodes take turns, each with every core."""
        self.device, self.threads_per_node = torch.device("cpu"), threads_per_node
        self._idle: dict[bool, list[ThreadStream]] = {True: [], False: []}  # by `for_lane`

    def __del__(self) -> None:
        for streams in self._idle.values():
            streams.clear()

    def stream(self, for_lane: bool = False) -> Stream:
        if self.threads_per_node is None:
            return CallerStream()
        idle = self._idle[for_lane]
        return idle.pop() if idle else ThreadStream(1 if for_lane else self.threads_per_node, idle)

    def most_lanes(self, nodes: int) -> int:
        return math.ceil(core_count() / max(1, nodes - 1)) + 1

    def release_memory(self) -> None:
        """The host's allocator does that by itself."""

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        return seeded(seed)  # one global generator, so forward passes that draw from it take turns

    def compile(self, blocks: Sequence[nn.Module]) -> None:
        raise NotImplementedError("compiled blocks are slower than PyTorch's own kernels here")

    def capture(self, passes: Sequence[Work]) -> list[Replay]:
        raise NotImplementedError("a CPU has no graphs to replay")
