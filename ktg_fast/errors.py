"""The package's exceptions."""

import difflib
import importlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any


class KtgError(Exception):
    """The root of every error that ktg_fast raises on purpose."""


class InputError(KtgError, ValueError):
    """A graph, setting, model, file or data set cannot be used as it is."""


class StorageError(KtgError):
    """A file or study could not be written or reached. What was stored before is intact."""


class DeviceError(KtgError):
    """A GPU has failed a check that leaves the job no way to go on."""


class DivergedError(KtgError):
    """A node's loss or output stopped being finite."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped a job after it saved. The same call continues it."""


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Say that there is no such `kind`, and name the nearest or all of the choices."""
    choices = list(known)
    text = str(name)[:100]
    nearest = difflib.get_close_matches(text.lower(), choices, n=1) or difflib.get_close_matches(text, choices, n=1)
    if nearest:
        return f'no {kind} "{text}"; did you mean "{nearest[0]}"?'
    listed = ", ".join(choices[:16]) + (", …" if len(choices) > 16 else "")
    return f'no {kind} "{text}"' + (f"; choose from {listed}" if choices else "")


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Begin input errors with `place`, if there is one."""
    try:
        yield
    except InputError as error:
        if not place:
            raise
        raise InputError(f"{place}: {error}") from error


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def imported(kind: str, name: str, allowed: bool) -> Callable[..., Any]:
    """The function or class that `package.module:name` means."""
    if not allowed:
        raise InputError(
            f'{kind} "{name}" would import and run Python code; if you trust it, pass --allow-code (allow_code=True)'
        )
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:
        raise InputError(f'{kind} "{name}": cannot be imported: {first_line(error)}') from error
    if not callable(found):
        raise InputError(f'{kind} "{name}": is not a function or a class')
    return found


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f'this needs the {extra} extra: run pip install ".[{extra}]" in the clone') from error
