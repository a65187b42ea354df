"""Printing. Users' names are shown as text, never as markup or terminal codes."""

import logging
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.table import Table

stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


def plain(text: object) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def say(text: str, style: str | None = None, to: Console = stdout) -> None:
    to.print(plain(text), style=style, soft_wrap=True)


def suggest(*words: object) -> None:
    say("  ktg-fast " + shlex.join(map(str, words)), "dim")


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    say(title, "bold")
    grid = Table(box=box.SIMPLE_HEAD)
    for heading in headings:
        grid.add_column(plain(heading), overflow="fold")
    for row in rows:
        grid.add_row(*map(plain, row))
    stdout.print(grid)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "dim", stderr)


@contextmanager
def showing_log() -> Iterator[None]:
    log = logging.getLogger("ktg_fast")
    level = log.level
    log.addHandler(handler := _Handler())
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
