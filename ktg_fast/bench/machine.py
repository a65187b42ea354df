"""The hardware and versions that a figure belongs to."""

import importlib.metadata
import platform
import re
from pathlib import Path

import torch

from .. import __version__
from ..hardware import HAS_TRITON, core_count, has_native_bf16, uses_triton


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


def describe(device: torch.device) -> dict[str, str]:
    on_cuda = device.type == "cuda"
    path = "a CUDA stream for each node, replayed from CUDA graphs" if on_cuda else "nodes on threads, or in turn"
    return {
        "device": torch.cuda.get_device_name(device) if on_cuda else f"{_processor()}, {core_count()} cores",
        "precision": "bf16 autocast" if has_native_bf16(device) else "fp32 (no native bf16)",
        "path": f"{path}; the loss and batches in {'Triton' if uses_triton(device) else 'torch'}",
        "ktg_fast": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": importlib.import_module("triton").__version__ if HAS_TRITON else "not installed",
        "optuna": importlib.metadata.version("optuna"),
    }
