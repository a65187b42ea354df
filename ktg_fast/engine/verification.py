"""Choosing the fastest CUDA path that gives plain PyTorch's numbers on this machine."""

import ctypes
import importlib
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import __version__
from ..errors import DeviceError, InputError, StorageError, first_line
from ..files import cache_folder, digest, read_record, write_record
from ..hardware import HAS_TRITON, TRITON_FAILED, memory_errors_alike, uses_triton
from .checks import check_dropout, check_kernels, check_steps
from .cpu import CpuExecutor
from .cuda import CudaExecutor
from .executor import Executor

log = logging.getLogger(__name__)
KERNELS, COMPILED, CAPTURED, UNCAPTURED = "the Triton kernels", "compiled steps", "captured steps", "uncaptured steps"
_DRIVER = Path("/proc/driver/nvidia/version")


def _check_path(make: Callable[[], Executor], precision: torch.dtype) -> None:
    for dtype in dict.fromkeys([torch.float32, precision]):
        check_steps(make(), dtype)
    check_dropout(make())


def checks(device: torch.device, precision: torch.dtype) -> dict[str, Callable[[], None]]:
    """Each raises if its part cannot be built, or gives other numbers than plain PyTorch on the CPU."""
    if device.type != "cuda":
        return {"the loss": partial(check_kernels, device), "steps": partial(_check_path, CpuExecutor, precision)}
    paths = {name: partial(_check_path, partial(_executor, device, name), precision) for name in (CAPTURED, UNCAPTURED)}
    if not uses_triton(device):
        return dict(paths)
    compiled = partial(_check_path, partial(_executor, device, COMPILED), precision)
    return {KERNELS: partial(check_kernels, device), COMPILED: compiled, **paths}


def _executor(device: torch.device, path: str) -> CudaExecutor:
    return CudaExecutor(device, captures=path != UNCAPTURED, compiles=path == COMPILED)


def _machine(device: torch.device) -> object:
    gpu, driver = torch.cuda.get_device_properties(device), ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    triton = importlib.import_module("triton").__version__ if HAS_TRITON else None
    versions = __version__, torch.__version__, torch.backends.cudnn.version(), triton
    return gpu.name, gpu.uuid, driver.value, _DRIVER.read_text() if _DRIVER.exists() else None, versions


class Outcome(NamedTuple):
    fault: str | None
    value: Any = None


def _crashed(device: torch.device) -> bool:
    """After an illegal address, say, every CUDA call of this process fails."""
    try:
        torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False


def _attempt(work: Callable[[], Any]) -> Outcome:
    try:
        # The caller may have set other modes.
        with torch.device("cpu"), torch.inference_mode(False), torch.enable_grad(), memory_errors_alike():
            return Outcome(None, work())
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # whatever a driver or a compiler raises is the finding
        return Outcome(first_line(error))


def remembered(
    device: torch.device,
    precision: torch.dtype,
    name: str,
    work: Callable[[], Any],
    key: Any = (),
    afresh: bool = False,
) -> Outcome:
    """The outcome of `work`. A pass or a crash is kept for this GPU, driver and set of versions."""
    record = cache_folder() / "verified" / digest(_machine(device), precision, name, uses_triton(device), key)
    with suppress(InputError):
        if record.exists() and not afresh:
            return Outcome(*read_record(record)["outcome"])
    outcome = _attempt(work)
    crashed = outcome.fault is not None and _crashed(device)
    with suppress(StorageError, OSError):  # a cache that cannot be written costs only time
        record.unlink(missing_ok=True) if outcome.fault and not crashed else write_record(record, {"outcome": outcome})
    if crashed:
        raise DeviceError(f"{name} crashed {device} ({outcome.fault}); run the job again, and it will do without them")
    return outcome


def fault_of(device: torch.device, precision: torch.dtype, name: str, afresh: bool = True) -> str | None:
    def work() -> None:
        if not afresh:
            log.info("checking %s against plain PyTorch, once for this GPU", name)
        checks(device, precision)[name]()

    return (remembered(device, precision, name, work, afresh=afresh) if device.type == "cuda" else _attempt(work)).fault


def _paths(device: torch.device, compiles: bool) -> Iterator[str]:
    """From the fastest down. The kernels may fail in a step though they pass alone, so the last path does without."""
    yield from [COMPILED] * (compiles and uses_triton(device)) + [CAPTURED, UNCAPTURED]
    if uses_triton(device):
        TRITON_FAILED.add(device)
        yield UNCAPTURED


def verified_executor(device: torch.device, precision: torch.dtype, compiles: bool) -> CudaExecutor:
    faults = []

    def passes(name: str) -> bool:
        if fault := fault_of(device, precision, name, afresh=False):
            faults.append(f"{name} failed ({fault})")
        return not fault

    if uses_triton(device) and not passes(KERNELS):
        TRITON_FAILED.add(device)
    if (path := next(filter(passes, _paths(device, compiles)), None)) is None:
        TRITON_FAILED.discard(device)
        found = "; ".join(dict.fromkeys(faults))
        raise DeviceError(f"{device} does not train as plain PyTorch does: {found}. Try `ktg-fast doctor`")
    if faults:
        loss = "the Triton kernels" if uses_triton(device) else "the torch loss"
        log.warning("on %s, %s; going on, more slowly, with %s and %s", device, "; ".join(faults), path, loss)
    return _executor(device, path)
