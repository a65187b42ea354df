from collections.abc import Callable
from contextlib import AbstractContextManager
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
