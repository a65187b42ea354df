"""The real CUDA path, on the stand-in. It shows that the path runs and what it launches, and nothing of its values."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import zipfile

import pytest

from benchmarks import gpu_check, wheels

from . import cuda_stand_in
from .parts import ROOT

pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs a CUDA build of PyTorch")


def on_stand_in(*arguments, code=0, **options):
    done = cuda_stand_in.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("which", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_jobs(which):
    assert " passed" in on_stand_in("-m", "pytest", "tests/cuda_stand_in/check_jobs.py", "-m", which, devices=2)


@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        ("x.sum().item()", "a sync of a capturing stream"),
        ("torch.cuda.synchronize()", "a device sync"),
        ("other.wait_stream(torch.cuda.current_stream())\n            with other: x.add_(1)", "has not joined"),
    ],
)
@pytest.mark.slow
def test_a_broken_rule_fails_even_if_the_program_hides_it(fault, rule):
    program = f"""import contextlib, torch
x, other = torch.ones(3, device="cuda"), torch.cuda.Stream()
with contextlib.suppress(Exception):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            {fault}"""
    with pytest.raises(AssertionError, match=f"CUDA error .*{rule}"):
        on_stand_in("-c", program)


@pytest.mark.slow
def test_doctor_runs_every_check_and_believes_none_of_the_stand_ins_values():
    assert on_stand_in("-m", "ktg_fast", "doctor", code=1).count("away from the reference") == 4


@pytest.mark.slow
@pytest.mark.parametrize("part", gpu_check.PARTS)
def test_every_part_of_gpu_check_runs(part, tmp_path):
    environment = {"QUICK": "1", "OUT": str(tmp_path), "PYTEST_PLUGINS": "tests.cuda_stand_in.without_values"}
    environment |= {"WHEELS": str(tmp_path / "none"), "LIMIT": "1500"}
    # NVIDIA's sanitizer needs a real driver. This one drops its two options, and runs the program.
    (sanitizer := tmp_path / "compute-sanitizer").write_text('#!/bin/sh\nshift 2\nexec "$@"\n')
    sanitizer.chmod(0o755)
    environment["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    output = on_stand_in("-m", "benchmarks.gpu_check", part, agreeing=True, environment=environment)
    assert f"{part}: passed" in output and re.search("[0-9] x?(passed|failed)", (tmp_path / "log.txt").read_text())
    for results in tmp_path.glob("*.json"):
        assert json.loads(results.read_text())["results"]


@pytest.mark.parametrize(("first", "outcome"), [("True", "ran out of time"), ("False", "failed")])
def test_a_part_that_is_stopped_keeps_what_it_had(tmp_path, monkeypatch, first, outcome):
    (tmp_path / "test_two.py").write_text(f"import time\ndef test_a(): assert {first}\ndef test_b(): time.sleep(99)")
    monkeypatch.setattr(gpu_check, "PARTS", {"part": f"--rootdir {tmp_path} {tmp_path}"})
    monkeypatch.setattr(gpu_check, "LIMIT", 4)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    assert gpu_check.run("part", tmp_path) == outcome and "test_a" in (tmp_path / "log.txt").read_text()


@pytest.mark.slow
def test_missing_packages_come_from_wheels_and_leave_the_python_as_it_was(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "absent-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("absent.py", "print('here')")
        wheel.writestr("absent-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: absent\nVersion: 1\n")
        wheel.writestr("absent-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("absent-1.dist-info/RECORD", "")
    needed = wheels.requirements()
    monkeypatch.setattr(wheels, "FOLDER", tmp_path)
    monkeypatch.setattr(wheels, "requirements", lambda: [*needed, "absent"])
    environment = os.environ | {"PYTHONPATH": str(wheels.install())}
    assert subprocess.check_output([sys.executable, "-c", "import absent"], env=environment) == b"here\n"
    assert importlib.util.find_spec("absent") is None and not (tmp_path / "site/torch").exists()
    monkeypatch.setattr(wheels, "requirements", lambda: ["another-absent"])
    with pytest.raises(SystemExit, match="lacks a package"):
        wheels.install()
