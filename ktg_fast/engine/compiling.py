"""Which blocks of a network torch.compile gets, and whether that will pay."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from ..errors import Interrupted

# The cost was measured. The gains are estimates for an H100: a few launches a BatchNorm, and passes over the values.
_SECONDS_A_SHAPE = 6.0
_SAVED_A_NORM = 15e-6
_SAVED_A_VALUE = 4e-12


def repeated_blocks(module: nn.Module, taps: Sequence[str] = ()) -> dict[str, nn.Module]:
    """The outermost composite modules whose class recurs. Those with `taps` stay eager, for the hooks."""
    containers = nn.Sequential, nn.ModuleList, nn.ModuleDict
    composite = {n: m for n, m in module.named_modules() if n and any(m.children()) and not isinstance(m, containers)}
    counts = Counter(map(type, composite.values()))
    chosen: list[str] = []
    for name, block in composite.items():
        tapped = any(f"{tap}.".startswith(f"{name}.") for tap in taps)
        if counts[type(block)] > 1 and not tapped and not name.startswith(tuple(chosen)):
            chosen.append(f"{name}.")
    return {name[:-1]: composite[name[:-1]] for name in chosen}


def pays_to_compile(module: nn.Module, values: int, steps: float) -> bool:
    """For a network whose layers write `values` in each of `steps`. No timing decides it, so a resumed job agrees."""
    blocks = repeated_blocks(module)
    norms = sum("Norm" in type(layer).__name__ for block in blocks.values() for layer in block.modules())
    saved = steps * (norms * _SAVED_A_NORM + values * _SAVED_A_VALUE)
    shapes = {(name.rpartition(".")[0], repr(block)) for name, block in blocks.items()}  # each stage has its own size
    return bool(blocks) and saved > len(shapes) * _SECONDS_A_SHAPE


@contextmanager
def interruptible(stop: threading.Event) -> Iterator[None]:
    """Compiling a network can take minutes, so look for a request to stop before each of its pieces."""

    def look(_: object) -> None:
        if stop.is_set():
            raise Interrupted

    callbacks = torch._dynamo.callback_handler
    callbacks.register_start_callback(look)
    try:
        yield
    finally:
        if look in callbacks.start_callbacks:  # torch.compiler.reset() clears them
            callbacks.remove_start_callback(look)
