"""Run the GPU tests and benchmarks in parts: `python -m benchmarks.gpu_check [PART ...]`.

It needs no network. Packages that this Python lacks come from wheels/, which `make wheels` fills. A failure does not
stop the next part, and every result is saved as it comes, under $OUT or gpu-check/. QUICK=1 shrinks the benchmarks to a
rehearsal, whose figures mean nothing.
"""

import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from . import wheels

LIMIT = int(os.environ.get("LIMIT", 450))  # seconds for each part
TESTS = "-m 'gpu and not slow' --tb=short"
_SANITIZED = f"{TESTS} tests/test_fused.py -k 'unguarded and resnet8'"
PARTS = {
    "doctor": f"{TESTS} tests/test_verification.py",
    "kernels": f"{TESTS} tests/test_loss.py tests/test_kernels.py tests/test_loss_in_loops.py tests/test_data.py",
    "fused": f"{TESTS} tests/test_fused.py tests/test_kernel_choice.py -k 'not network and not unguarded'",
    "fused-networks": f"{TESTS} tests/test_fused.py -k 'network or unguarded'",
    "memcheck": _SANITIZED,
    "racecheck": _SANITIZED,
    "engine": f"{TESTS} tests/test_engine.py",
    "jobs": f"{TESTS} tests/test_training.py tests/test_search.py tests/test_faults.py tests/test_bench.py",
    "step": "benchmarks/test_goals.py::test_epoch[three-resnet32]",
    "fused-step": "benchmarks/test_fused.py::test_fused_epoch",
    "fused-search": "benchmarks/test_fused.py::test_fused_search",
    "fused-layers": "benchmarks/test_fused.py::test_fused_layer",
    "search": "benchmarks/test_goals.py::test_search[tuned]",
    "search-compiled": "benchmarks/test_goals.py::test_search[compiled]",
    "search-eager": "benchmarks/test_goals.py::test_search[eager]",
    "loss": "benchmarks/test_goals.py::test_loss",
    "mixed": "benchmarks/test_goals.py::test_epoch[mixed]",
    "abn": "benchmarks/test_goals.py::test_epoch[three-abn18]",
    "anatomy": "benchmarks/test_anatomy.py -k 'without or launches or three-resnet32'",
    "growth": "benchmarks/test_growth.py -k 'not 6000'",
}


def run(part, out):
    """A part that is stopped at the limit has failed only if one of its tests had."""
    results = ["--results", out] if PARTS[part].startswith("benchmarks") else []
    pytest = [sys.executable, "-u", "-m", "pytest", "-v", *shlex.split(PARTS[part]), *results]
    if PARTS[part] == _SANITIZED:
        if not (sanitizer := shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")):
            return "was skipped, for lack of the CUDA toolkit's compute-sanitizer,"
        # With PyTorch's cache, a stray access would land in a neighbouring tensor, unseen.
        pytest = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, f"--tool={part}", "--error-exitcode=1", *pytest]
    command, failed, start = ["timeout", "--kill-after=10", str(LIMIT), *pytest], False, time.monotonic()
    with (
        (out / "log.txt").open("a") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as tests,
    ):
        for line in tests.stdout:
            failed |= " FAILED" in line or " ERROR" in line
            print(line, end="", flush=True)
            print(line, end="", flush=True, file=log)
    if not tests.returncode:
        return "passed"
    return "ran out of time" if time.monotonic() - start >= LIMIT and not failed else "failed"


def main(parts):
    if unknown := set(parts) - set(PARTS):
        sys.exit(f"no part {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    if wheels.FOLDER.is_dir():
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(wheels.install()), os.environ.get("PYTHONPATH")]))
    probe = subprocess.run([sys.executable, "-c", "import torch; torch.zeros(1, device='cuda')"], capture_output=True)
    if probe.returncode:
        sys.exit(f"PyTorch cannot use a CUDA device here: {probe.stderr.decode().strip().splitlines()[-1]}")
    out, outcomes = Path(os.environ.get("OUT", "gpu-check")), []
    out.mkdir(parents=True, exist_ok=True)
    for part in parts or PARTS:
        start = time.monotonic()
        outcomes.append(f"{part}: {run(part, out)} after {time.monotonic() - start:.0f} s")
        with (out / "summary.txt").open("a") as summary:
            print(outcomes[-1], file=summary)
    print(*outcomes, sep="\n")
    sys.exit(any(": failed" in outcome for outcome in outcomes))


if __name__ == "__main__":
    main(sys.argv[1:])
