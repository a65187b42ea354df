"""What the machine offers, and which path it gets."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from .errors import InputError

HAS_TRITON = importlib.util.find_spec("triton") is not None
TRITON_FAILED: set[torch.device] = set()  # the devices on which its kernels have failed their check


def uses_triton(device: torch.device) -> bool:
    return device.type == "cuda" and HAS_TRITON and device not in TRITON_FAILED


def interprets(device: torch.device) -> bool:
    """Whether Triton's interpreter runs the kernels there, for whoever asks for them by name."""
    return device.type == "cpu" and HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1"


def pick_device(name: str | torch.device = "auto") -> torch.device:
    # CUDA reads this once, when it starts. Its default lets only 8 streams overlap.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(name).lower().partition(":")
    if kind == "cpu" and not index:
        return torch.device("cpu")
    if kind != "cuda" or (index and not index.isdecimal()):
        raise InputError(f'no device "{name}"; use auto, cpu, cuda or cuda:N')
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f'no device "{name}": PyTorch sees {count} CUDA devices here; use --device cpu or auto')
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def pick_precision(name: str, device: torch.device) -> torch.dtype:
    return torch.bfloat16 if name == "bf16" or (name == "auto" and has_native_bf16(device)) else torch.float32


@contextmanager
def exact_fp32(precision: torch.dtype) -> Iterator[None]:
    """By default cuDNN rounds float32 to TF32's ten bits, and a caller may have let cuBLAS do the same."""
    if precision != torch.float32:
        yield
        return
    # torch has two sets of switches, and refuses to read the older while they disagree. Setting the older sets both.
    backends: Any = torch.backends
    owners = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul
    convolutions, _, on_cuda, on_cpu = newer = [owner.fp32_precision for owner in owners]
    backends.cudnn.allow_tf32 = False
    backends.cudnn.conv.fp32_precision = backends.cudnn.rnn.fp32_precision = "ieee"  # or they follow the global one
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        backends.cudnn.allow_tf32 = convolutions == "tf32"
        torch.set_float32_matmul_precision("medium" if on_cpu == "bf16" else "high" if on_cuda == "tf32" else "highest")
        for owner, value in zip(owners, newer, strict=True):
            owner.fp32_precision = value


@contextmanager
def memory_errors_alike() -> Iterator[None]:
    """Make the host's running out of memory, and cuDNN's, the same error as a GPU's."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # cuDNN's front end swallows the error of each plan whose workspace does not fit.
        no_workspace = "unable to find an engine" in str(error) and torch.cuda.memory_stats().get("num_ooms")
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error) or no_workspace:
            raise torch.OutOfMemoryError(str(error)) from None
        raise


def core_count() -> int:
    """The cores that PyTorch may use, which follows OMP_NUM_THREADS and `torch.set_num_threads`."""
    return torch.get_num_threads()


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def evaluation_pixels(device: torch.device) -> int:
    """In a batch. A CPU does best while a layer fits its cache."""
    return 1 << 20 if device.type == "cuda" else 1 << 17


def made_current(device: torch.device) -> AbstractContextManager[None]:
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor from which `device` can copy without making the host wait."""
    with made_current(device):
        return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    return pinned(tensor, device).to(device, non_blocking=True)
