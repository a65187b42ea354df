"""A stand-in for the CUDA runtime, the driver, cuDNN and cuBLAS, for machines with no GPU.

Everything above those libraries runs for real: PyTorch's allocator, graphs, generators and autograd threads, Inductor,
Triton's compiler and launcher, and the engine. The stand-in enforces CUDA's rules for a capture and counts kernels.
It computes nothing, and every value on its devices reads as zero.

    python -m tests.cuda_stand_in python -m ktg_fast train mutual --no-verify
"""

import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


@functools.cache
def built():
    """The folder of the library, which is compiled once for each state of its source and each torch."""
    sources = sorted([*HERE.glob("*.cpp"), *HERE.glob("*.h")])
    content = b"".join(map(Path.read_bytes, sources)) + importlib.metadata.version("torch").encode()
    folder = ROOT / "build" / f"cuda-stand-in-{hashlib.sha256(content).hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    # The runtime's own headers come first: an older Triton's lay a device's properties out otherwise.
    places = {"nvidia": "cu13/include", "triton": "backends/nvidia/include"}
    headers = [f"-I{importlib.util.find_spec(name).submodule_search_locations[0]}/{places[name]}" for name in places]
    with FileLock(folder / ".lock"):
        if not (folder / "libcuda.so").exists():
            flags = ["-std=c++20", "-O1", "-shared", "-fPIC", *headers, "-Wl,-soname,libcuda.so.1"]
            units = [source for source in sources if source.suffix == ".cpp"]
            subprocess.run(["g++", *flags, *units, "-o", folder / "libcuda.so.1"], check=True)
            (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return folder


def run(command, *, devices=1, agreeing=False, environment=(), **options):
    """Run a command on the stand-in, and fail if any of its processes broke one of CUDA's rules.

    If `agreeing`, every comparison of a device's values with a reference passes.
    """
    folder = built()
    with tempfile.TemporaryDirectory() as scratch:
        violations = Path(scratch, "violations")
        violations.touch()
        variables = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | {
            "LD_PRELOAD": str(folder / "libcuda.so.1"),
            "LD_LIBRARY_PATH": str(folder),
            "TRITON_LIBCUDA_PATH": str(folder),
            "PYTHONPATH": os.pathsep.join([str(HERE / "site"), os.environ.get("PYTHONPATH") or str(ROOT)]),
            # Nothing here is timed or checked, so no choice and no verdict may reach a real cache.
            "TRITON_CACHE_DIR": str(folder / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
            "KTG_FAST_CACHE": str(Path(scratch, "cache")),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "STAND_IN_VIOLATIONS": str(violations),
            "STAND_IN_DEVICES": str(devices),
            "STAND_IN_AGREEING": "1" if agreeing else "",
        }
        done = subprocess.run(command, env=variables | dict(environment), **options)
        assert not (broken := violations.read_text()), f"{broken}{done.stdout or ''}{done.stderr or ''}"
    return done


# For the programs that run on it.


@functools.cache
def _library():
    library = ctypes.CDLL("libcuda.so.1")
    library.stand_in_count.restype = ctypes.c_long
    return library


def count(name):
    """So far: "kernels", replayed ones included; "launches"; "replays"; "captures"; "syncs"."""
    return _library().stand_in_count(name.encode())


def set_memory(size):
    _library().stand_in_set_memory(ctypes.c_size_t(size))


def fail_captured_allocation(number):
    """Refuse the `number`th allocation that captures make from now on, and the rest of that capture's."""
    _library().stand_in_fail_captured_allocation(ctypes.c_long(number))
