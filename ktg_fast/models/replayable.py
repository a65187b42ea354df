"""What a model does that a CUDA graph could not replay: work on the host, and state that lives in Python."""

import inspect
import pickle
import random
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_HOST_READS = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__float__", "__index__"}
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_DEPTH = 3  # of containers and objects within an attribute


class Operators(TorchDispatchMode):
    """Watches one pass on `device`. With None, it is a backward pass, which keeps some seeds on the host."""

    def __init__(self, device: torch.device | None) -> None:
        super().__init__()
        self.trace: list[str] = []
        self.obstacles: list[str] = []
        self.changed: list[str] = []  # the variables in Python that the pass changed
        self.stochastic = False
        self.read: set[int] = set()  # the ids of its operators' tensors
        self._off_host = device is not None and device.type != "cpu"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor | int | float | str)]
        self.trace.append(f"{func}{[tuple(x.shape) if isinstance(x, Tensor) else x for x in leaves]}")
        self.read.update(id(x) for x in leaves if isinstance(x, Tensor))
        self.stochastic |= torch.Tag.nondeterministic_seeded in func.tags
        if torch.Tag.data_dependent_output in func.tags:
            self.obstacles.append("it reads a tensor's value on the host")
        elif torch.Tag.dynamic_output_shape in func.tags:
            by_position = func is torch.ops.aten.index.Tensor and not any(
                index is not None and index.dtype == torch.bool for index in args[1]
            )
            if not by_position:
                self.obstacles.append(f"the shape of {func} depends on the data")
        elif func is torch.ops.aten.lift_fresh.default:
            self.obstacles.append("it builds a tensor from host data")
        elif self._off_host and any(isinstance(x, Tensor) and x.is_cpu and x.numel() for x in leaves):
            self.obstacles.append("it uses a tensor that is on the host")
        return func(*args, **(kwargs or {}))


class _HostReads(TorchFunctionMode):
    """On the CPU, .tolist() and .numpy() run no operator."""

    def __init__(self, obstacles: list[str]) -> None:
        super().__init__()
        self.obstacles = obstacles

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _HOST_READS:
            self.obstacles.append(f"it reads a tensor on the host ({func.__name__})")
        return func(*args, **(kwargs or {}))


def _leaves(name: str, value: Any, depth: int = _DEPTH) -> Iterator[tuple[str, Any, Any]]:
    """Each leaf's path, the leaf, and a value that changes when it does."""
    if isinstance(value, Tensor):
        yield name, value, (id(value), 0 if value.is_inference() else value._version)
    elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random | np.ndarray):
        yield name, None, pickle.dumps(value)
    elif value is None or isinstance(value, int | float | str | np.generic | Iterator | set):
        yield name, None, repr(value)
    elif depth and not (callable(value) or inspect.ismodule(value)):
        parts = dict(enumerate(value)) if isinstance(value, list | tuple | deque) else value
        for key, part in (parts if isinstance(parts, Mapping) else getattr(value, "__dict__", {})).items():
            yield from _leaves(f"{name}.{key}", part, depth - 1)


def _python_state(network: nn.Module) -> dict[str, tuple[Any, Any]]:
    """The modules' attributes and, outside torch itself, their classes' and the variables that `forward` names."""
    held: dict[str, Any] = {}
    for place, module in network.named_modules():
        held |= {f"{place}.{key}": value for key, value in vars(module).items() if key not in _OF_EVERY_MODULE}
    for kind in {type(module) for module in network.modules() if not type(module).__module__.startswith("torch.")}:
        named = dict(vars(kind))
        if inspect.isfunction(kind.forward):
            outer = inspect.getclosurevars(kind.forward)
            named |= {**outer.nonlocals, **outer.globals}
        held |= {f"{kind.__name__}.{key}": value for key, value in named.items() if not key.startswith("__")}
    return {path: (leaf, mark) for name, value in held.items() for path, leaf, mark in _leaves(name, value)}


def _host_generators() -> object:
    return random.getstate(), pickle.dumps(np.random.get_state())


@contextmanager
def watching(network: nn.Module, device: torch.device) -> Iterator[Operators]:
    """Watch one forward pass."""
    operators, generators = Operators(device), _host_generators()
    buffers, before = list(network.buffers()), _python_state(network)
    with operators, _HostReads(operators.obstacles):
        yield operators
    if _host_generators() != generators:
        operators.stochastic = True
        operators.obstacles.append("it draws random numbers in Python")
    if any(old is not new for old, new in zip(buffers, network.buffers(), strict=False)):
        operators.obstacles.append("it replaces a buffer instead of updating it in place")
    after = _python_state(network)
    for path, (tensor, mark) in before.items():
        # A tensor that is only kept, and replaced before anything reads it, decides nothing.
        if after.get(path, (None, None))[1] != mark and (tensor is None or id(tensor) in operators.read):
            operators.changed.append(path.removeprefix("module."))
    operators.changed += [path.removeprefix("module.") for path in after if path not in before]
