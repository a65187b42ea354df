"""One host thread drives many graphs. A task is a generator that yields each event it has to wait for."""

import logging
import signal
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ..engine import Event
from ..errors import InputError, Interrupted

log = logging.getLogger(__name__)
T = TypeVar("T")
Task = Generator[Event, None, T]
_POLL = 1e-4  # seconds between looks at CUDA events, which cannot wake a thread


def waited(event: Event) -> Task[Any]:
    yield event
    return event.result()


def pause(seconds: float) -> Task[None]:
    future: Future[None] = Future()
    threading.Timer(seconds, future.set_result, (None,)).start()
    yield future


@dataclass
class Limit:
    """How many tasks run at once."""

    now: int = 1
    on_memory: Callable[[], None] = lambda: None
    failures_alone: int = 0

    def lower(self, others: int) -> None:
        """A task ran out of memory. If it was alone, it gets one more try, with the idle slots freed."""
        self.failures_alone = 0 if others else self.failures_alone + 1
        if self.failures_alone > 1:
            raise InputError("one graph does not fit the device; lower --batch-size or --image-size") from None
        self.now = max(1, min(others, self.now - 1))
        log.warning("out of device memory; running %d at a time from here on", self.now)


def drive(job: Callable[[], Task[bool]], limit: Limit, stop: threading.Event) -> None:
    """Keep `limit` copies of `job` going, until one returns False for "no work left".

    A job that runs out of memory must put its work back. After any other error `stop` is set, so that the rest save
    and end, and then the error is raised.
    """
    running: dict[Task[bool], Event | None] = {}
    failure: BaseException | None = None
    more, woken, freeing = True, threading.Event(), False
    try:
        while running or (more and not stop.is_set()):
            if freeing:  # not inside the handler, where the traceback still holds the memory
                limit.on_memory()
                freeing = False
            while more and not stop.is_set() and len(running) < limit.now:
                running[job()] = None
            woken.clear()
            ready = [task for task, event in running.items() if event is None or event.done()]
            for task in ready:
                try:
                    event = running[task] = next(task)
                    if isinstance(event, Future):
                        event.add_done_callback(lambda _: woken.set())
                    continue
                except StopIteration as end:
                    more, limit.failures_alone = more and end.value, 0
                except torch.OutOfMemoryError:
                    limit.lower(others=len(running) - 1)
                    more = freeing = True
                except (Exception, Interrupted) as error:
                    failure = failure or error
                    stop.set()
                del running[task]
            if not ready:
                woken.wait(0.1 if all(isinstance(event, Future) for event in running.values()) else _POLL)
    finally:
        for task in running:
            task.close()
    if failure is not None:
        raise failure
    if more:
        raise Interrupted


def drive_one(start: Callable[[], Task[T]], stop: threading.Event, limit: Limit | None = None) -> T:
    results: list[T] = []

    def job() -> Task[bool]:
        results.append((yield from start()))
        return False

    drive(job, limit or Limit(), stop)
    return results[0]


@contextmanager
def stopping_on_signals(stop: threading.Event) -> Iterator[None]:
    """The first Ctrl-C or SIGTERM asks tasks to save and stop. A second Ctrl-C stops at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    presses = 0

    def handle(number: int, frame: object) -> None:
        nonlocal presses
        stop.set()
        presses += number == signal.SIGINT
        if presses > 1:
            raise KeyboardInterrupt

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
