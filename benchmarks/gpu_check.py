"""Run the GPU tests and benchmarks in parts: `python -m benchmarks.gpu_check [PART ...]`.

It needs no network. Each part is stopped at its time limit, a failure does not stop the next, and every result is
saved as it comes, under $OUT or gpu-check/.
"""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

LIMIT = 450  # seconds
TESTS = "-m 'gpu and not slow' --tb=short"
PARTS = {
    "kernels": f"{TESTS} tests/test_loss.py tests/test_kernels.py tests/test_loss_in_loops.py tests/test_data.py",
    "engine": f"{TESTS} tests/test_engine.py",
    "jobs": f"{TESTS} tests/test_training.py tests/test_search.py tests/test_faults.py tests/test_bench.py",
    "loss": "benchmarks/test_goals.py::test_loss",
    "step": "benchmarks/test_goals.py::test_epoch[three-resnet32]",
    "mixed": "benchmarks/test_goals.py::test_epoch[mixed]",
    "abn": "benchmarks/test_goals.py::test_epoch[three-abn18]",
    "search": "benchmarks/test_goals.py::test_search",
    "anatomy": "benchmarks/test_anatomy.py -k 'without or launches or three-resnet32'",
    "growth": "benchmarks/test_growth.py -k 'not 6000'",
}


def run(part, out):
    results = ["--results", out] if PARTS[part].startswith("benchmarks") else []
    command = [
        "timeout",
        "--kill-after=10",
        str(LIMIT),
        sys.executable,
        "-u",
        "-m",
        "pytest",
        "-v",
        *shlex.split(PARTS[part]),
        *results,
    ]
    with (
        (out / "log.txt").open("a") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as tests,
    ):
        for line in tests.stdout:
            print(line, end="", flush=True)
            print(line, end="", flush=True, file=log)
    return {0: "passed", 124: "ran out of time"}.get(tests.returncode, "failed")


def main(parts):
    if unknown := set(parts) - set(PARTS):
        sys.exit(f"no part {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    if subprocess.run(
        [sys.executable, "-c", "import torch; torch.zeros(1, device='cuda')"], capture_output=True
    ).returncode:
        sys.exit("PyTorch sees no CUDA device here, so there is nothing to check")
    out, outcomes = Path(os.environ.get("OUT", "gpu-check")), []
    out.mkdir(parents=True, exist_ok=True)
    for part in parts or PARTS:
        start = time.monotonic()
        outcomes.append(f"{part}: {run(part, out)} after {time.monotonic() - start:.0f} s")
        with (out / "summary.txt").open("a") as summary:
            print(outcomes[-1], file=summary)
    print(*outcomes, sep="\n")
    sys.exit(not all(": passed" in outcome for outcome in outcomes))


if __name__ == "__main__":
    main(sys.argv[1:])
