"""The `ktg-fast` command. It is the only part that prints, and it imports torch only once a command needs it."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import typer

from .. import __version__
from ..errors import Interrupted, KtgError
from . import inference, inspecting, jobs, machine
from .console import say, showing_log, stderr

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # its tracebacks can show local variables, and so a password
)


def _version(asked: bool) -> None:
    if asked:
        say(__version__)
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Train and search knowledge transfer graphs."""


def _without_tracebacks(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def guarded(**arguments: Any) -> None:
        try:
            with showing_log():
                command(**arguments)
        except KtgError as error:
            say(f"error: {error}", "red", stderr)
            raise typer.Exit(1) from None
        except Interrupted:
            say("stopped and saved; run the same command to continue", "yellow", stderr)
            raise typer.Exit(130) from None

    return guarded


for _panel, _commands in {
    "Train": (jobs.train, jobs.search, jobs.compare, jobs.distill),
    "Look": (inspecting.status, inspecting.report, inspecting.draw, inspecting.preset),
    "Use a finished run": (inference.evaluate, inference.predict, inference.export),
    "This machine": (machine.doctor, machine.bench),
}.items():
    for _command in _commands:
        app.command(rich_help_panel=_panel)(_without_tracebacks(_command))


def main() -> None:
    app(prog_name="ktg-fast")
