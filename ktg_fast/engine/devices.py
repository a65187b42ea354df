"""The executor for a device, and PyTorch's switches for it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ..hardware import core_count, exact_fp32
from .cpu import CpuExecutor
from .cuda import CudaExecutor
from .executor import Executor
from .plan import SlotSpec
from .verification import verified_executor

_BUSY_ENOUGH = 0.9  # about the share of two cores that one node's own threads put to use


def executor_for(
    device: torch.device, precision: torch.dtype, alone: Sequence[SlotSpec], *, compiles: bool, verify: bool
) -> Executor:
    """On a CPU, the nodes of a graph that runs `alone` share the cores, or take turns if sharing would leave some idle.

    The thread count decides the order of sums, so in a job that runs many graphs every node gets one thread.
    """
    if device.type == "cuda":
        return verified_executor(device, precision, compiles) if verify else CudaExecutor(device, compiles=compiles)
    if not alone:
        return CpuExecutor()
    costs = [max(1, spec.model.traits.values) * (3 if spec.optimization else 1) for spec in alone]
    threads = max(1, core_count() // len(costs))
    busy = sum(costs) / (len(costs) * max(costs)) * min(1, threads * len(costs) / core_count())
    side_by_side = len(costs) > 1 and busy >= _BUSY_ENOUGH and not alone[0].attached
    return CpuExecutor(threads if side_by_side else None)


@contextmanager
def switches_for(device: torch.device, precision: torch.dtype, deterministic: bool) -> Iterator[None]:
    """PyTorch's global switches belong to a job while it runs. A CPU needs none."""
    if device.type != "cuda":
        yield
        return
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, torch.are_deterministic_algorithms_enabled()
    cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with torch.cuda.device(device), exact_fp32(precision):
            yield
    finally:
        cudnn.benchmark = before[0]
        torch.use_deterministic_algorithms(before[1])
