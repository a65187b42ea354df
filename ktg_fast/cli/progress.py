"""Progress bars on a terminal, and a line now and then in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import BarColumn, Progress, TaskID, TextColumn

from ..figures import percent
from ..searching.standings import SearchProgress
from ..training.events import Callback, ComparisonProgress, Ended, Epoch, Step
from .console import plain, say, stderr

_LOG_EVERY = 15.0  # seconds
_REDRAW_EVERY = 0.2


def time_left(seconds: float | None) -> str:
    return "" if seconds is None else f"about {timedelta(seconds=round(seconds))} left"


def search_line(progress: SearchProgress) -> str:
    parts = [f"{progress.finished} of {progress.trials} trials"]
    parts += [f"{progress.reruns_finished} reruns"] if progress.reruns_finished else []
    parts += [f"best {percent(progress.best)}"] if progress.best is not None else []
    return ", ".join([*parts, *([time_left(progress.seconds_left)] if progress.seconds_left else [])])


class _Display:
    def __init__(self, bars: Progress) -> None:
        self._bars, self._tasks = bars, dict[str, TaskID]()
        self._starts: dict[str, tuple[float, int]] = {}
        self._notes: dict[str, str] = {}
        self._drawn: dict[str, float] = {}
        self._logged, self._searching = 0.0, False

    def __call__(self, event: object) -> None:
        if isinstance(event, Step):
            now = time.monotonic()
            since, first = self._starts.setdefault(event.run, (now, event.step))
            if now - self._drawn.get(event.run, 0) > _REDRAW_EVERY:
                self._drawn[event.run] = now
                left = (
                    (now - since) / (event.step - first) * (event.steps - event.step)
                    if event.step > first + 4
                    else None
                )
                note = ", ".join(filter(None, [self._notes.get(event.run), time_left(left)]))
                self._show(event.run, event.step, event.steps, note, not self._searching and event.run in self._notes)
        elif isinstance(event, Epoch):
            measured = "" if event.accuracy is None else f", {percent(event.accuracy)}"
            self._notes[event.run] = f"epoch {event.epoch} of {event.epochs}{measured}"
        elif isinstance(event, Ended):
            for known in (self._starts, self._notes, self._drawn):
                known.pop(event.run, None)
            if event.run in self._tasks:
                self._bars.remove_task(self._tasks.pop(event.run))
        elif isinstance(event, ComparisonProgress):
            note = ", ".join(filter(None, [f"{event.finished} of {event.runs} runs", time_left(event.seconds_left)]))
            self._show("comparison", event.finished, event.runs, note, worth_logging=True)
        elif isinstance(event, SearchProgress):
            self._searching = True
            self._show("search", event.finished, event.trials, search_line(event), event.seconds_left is not None)

    def _show(self, name: str, done: int, total: int, note: str, worth_logging: bool) -> None:
        if name not in self._tasks:
            self._tasks[name] = self._bars.add_task(plain(name), note="")
        self._bars.update(self._tasks[name], completed=done, total=total, note=note)
        if worth_logging and not stderr.is_terminal and time.monotonic() - self._logged > _LOG_EVERY:
            self._logged = time.monotonic()
            say(f"{name}: {note}", to=stderr)


@contextmanager
def showing_progress() -> Iterator[Callback]:
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(24),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(
        *columns, console=stderr, transient=True, refresh_per_second=4, disable=not stderr.is_terminal
    ) as bars:
        yield _Display(bars)
