"""For testing the fused convolutions: slots, guarded memory, and an interpreter that is more like a GPU."""

import copy
import random
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ktg_fast import build_model
from ktg_fast.engine import Batches, Slot
from ktg_fast.engine.cpu import CpuExecutor
from ktg_fast.engine.cuda import CudaExecutor
from ktg_fast.engine.plan import AUX, LAYER, LOGITS, ProbedModel, SlotSpec
from ktg_fast.graph import Optimization
from ktg_fast.models import Network, probe
from ktg_fast.seeding import seeded

SGD = {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}


def spec_of(model, shape, options=SGD, taps=(), classes=5, normalize=None, **more):
    with seeded(0):
        network = Network(build_model(model, classes, shape[1]) if isinstance(model, str) else model, normalize)
    example = torch.zeros(2, *shape[1:])
    probed = ProbedModel(str(model)[:20], probe(network, example), network, example, partial(copy.deepcopy, network))
    features = copy.deepcopy(network)(example, taps).features
    outputs = {LOGITS: (classes,)} | ({AUX: (classes,)} if probed.traits.aux and options else {})
    outputs |= {LAYER + name: tuple(x.shape[1:]) for name, x in features.items()}
    return SlotSpec(probed, options and Optimization.from_dict(options), tuple(outputs.items()), **more)


def executor_on(device):
    return CpuExecutor() if device == "cpu" else CudaExecutor(torch.device("cuda", 0))


def slot_of(model, tiling, shape, precision, device="cpu", captures=True, **more):
    spec, batches = spec_of(model, shape, tiling=tiling, **more), Batches(shape[1:], shape[0], shape[0], precision)
    slot = Slot(spec, batches, executor_on(device), captures=captures)
    slot.load(spec.model.template.module.state_dict())
    return slot


class Guarded(TorchDispatchMode):
    """Puts every new tensor between two runs of NaN, and fills an empty one with NaN, so that a stray read shows."""

    EDGE = 4096

    def __init__(self):
        super().__init__()
        self._wholes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        made = func(*args, **kwargs or {})
        if not isinstance(made, torch.Tensor) or func._schema.returns[0].alias_info or made.storage_offset():
            return made
        size = made.untyped_storage().nbytes() // made.itemsize
        whole = made.new_empty(size + 2 * self.EDGE)
        whole.view(torch.uint8).fill_(255)
        self._wholes.append(whole)
        inner = made.new_empty(0).set_(whole.untyped_storage(), self.EDGE, made.shape, made.stride())
        return inner if "empty" in func.name() else inner.copy_(made)

    def intact(self):
        edges = [torch.cat([x[: self.EDGE], x[-self.EDGE :]]).view(torch.uint8) for x in self._wholes]
        return len(edges) > 0 and all((edge == 255).all() for edge in edges)


@contextmanager
def shuffled(seed):
    """The interpreter runs a launch's programs in a random order."""
    from triton.runtime.interpreter import InterpreterBuilder

    real, chance, order = InterpreterBuilder.set_grid_idx, random.Random(seed), []

    def set_grid_idx(builder, x, y, z):
        if x == y == z == 0:
            order[:] = chance.sample(range(builder.grid_dim[0]), builder.grid_dim[0])
        real(builder, order[x], y, z)

    with patch.object(InterpreterBuilder, "set_grid_idx", set_grid_idx):
        yield


@contextmanager
def true_bfloat16():
    """The interpreter holds bf16 as integers, which it multiplies as such, and it truncates where a GPU rounds."""
    import triton.language as tl
    from triton.runtime import interpreter

    real_convert, real_dot = interpreter._convert_float, interpreter.InterpreterBuilder.create_dot

    def convert(data, source, target, rounding):
        if source == tl.bfloat16 and target == tl.float32:
            return data.view(np.uint16).astype(np.uint32) << 16
        if source == tl.float32 and target == tl.bfloat16:
            return torch.tensor(data).bfloat16().view(torch.uint16).numpy()
        return real_convert(data, source, target, rounding)

    def create_dot(builder, a, b, *rest):
        return real_dot(builder, builder.cast_impl(a, tl.float32), builder.cast_impl(b, tl.float32), *rest)

    with (
        patch.object(interpreter, "_convert_float", convert),
        patch.object(interpreter.InterpreterBuilder, "create_dot", create_dot),
    ):
        yield
