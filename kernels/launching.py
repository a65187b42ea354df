import gc
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor


def on_device_of(tensor: Tensor) -> AbstractContextManager[None]:
    """Triton launches on the current device, whichever one its arguments are on."""
    return torch.cuda.device(tensor.device.index if tensor.is_cuda else -1)


class Launch:
    """A kernel with its grid and last arguments, for the current stream. Triton's slow dispatch runs only once.

    Any arguments that come before those are given at each call, and must not be specialised on.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        self._first, self._grid, self._options = kernel[grid], (*grid, 1, 1)[:3], options
        self._arguments = arguments
        self._constants = [options[name] for name in kernel.arg_names if name in options]
        self._again: Callable[..., None] | None = None

    def __call__(self, *leading: Any) -> None:
        if self._again:
            self._again(*leading, *self._arguments, *self._constants)
        elif compiled := self._first(*leading, *self._arguments, **self._options):  # the interpreter returns nothing
            self._again = compiled[self._grid]


_ONLY_COMPILING = ContextVar("only_compiling", default=False)
_ONE_AT_A_TIME = threading.Lock()  # on a CPU each node has a thread, and the interpreter has global state


def launch(kernel: Any, programs: int, beside: Tensor, *arguments: Any, **options: Any) -> None:
    """On the device of `beside`, through Triton's dispatch: for work that a CUDA graph will replay."""
    with on_device_of(beside), _ONE_AT_A_TIME:
        kernel.run(*arguments, grid=(programs,), warmup=_ONLY_COMPILING.get(), **options)


@contextmanager
def no_collection() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def compiling_on(threads: int) -> Iterator[None]:
    """Inside, `launch` launches nothing. On leaving, all that it was asked for has been compiled."""
    import triton

    token = _ONLY_COMPILING.set(True)
    try:
        with (
            no_collection(),  # in Python 3.11, a collection lets another thread break into ast.parse
            ThreadPoolExecutor(threads) as pool,
            # An error here would leave Triton 3.6 in this mode. It comes again when that kernel is launched.
            triton.AsyncCompileMode(pool, ignore_errors=True),
            torch.autograd.set_multithreading_enabled(False),  # so that a backward pass is inside too
        ):
            yield
    finally:
        _ONLY_COMPILING.reset(token)
