"""Benchmarks run on the GPU if there is one. Each result is saved as soon as it exists."""

import json
import re
from pathlib import Path

import pytest

from ktg_fast.bench.machine import describe
from ktg_fast.bench.timing import finished, seconds, summary
from ktg_fast.files import write_file
from ktg_fast.hardware import pick_device

from .cases import QUICK


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="a folder to keep the results in, in a file for each machine")


@pytest.fixture(scope="session")
def device():
    return pick_device("auto")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KTG_FAST_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def keep(request, device):
    """Store this benchmark's figures under its name, in place of any earlier ones from this kind of machine."""

    def store(**figures):
        print(json.dumps({request.node.name: figures}), flush=True)
        if folder := request.config.getoption("--results"):
            machine = describe(device)
            kind = f"{machine['device']} {machine['precision'].split()[0]}"
            path = folder / (re.sub(r"\W+", "-", kind.lower()) + ".json")
            results = json.loads(path.read_text())["results"] if path.exists() else {}
            results[request.node.name.removeprefix("test_")] = figures
            lines = ",\n".join(
                f" {json.dumps(name)}: {json.dumps(rounded(row))}" for name, row in sorted(results.items())
            )
            write_file(path, f'{{"machine": {json.dumps(machine)}, "unit": "seconds", "results": {{\n{lines}\n}}}}\n')

    return store


def rounded(value):
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value


@pytest.fixture
def contest(benchmark, keep):
    """pytest-benchmark times the first contender. The others take their turns before each of its rounds."""

    def run(contenders, rounds, repeats=1, **figures):
        (first, ours), *others = contenders.items()
        times = {name: [] for name in contenders}

        def take_turns():
            for name, contender in others:
                times[name].append(seconds(contender))

        def save():
            times[first] = benchmark.stats.stats.data
            timings = {name: summary([time / repeats for time in values]) for name, values in times.items()}
            benchmark.extra_info.update(timings)
            keep(timings=timings, **figures)

        benchmark.pedantic(lambda: finished(ours), setup=take_turns, teardown=save, rounds=1 if QUICK else rounds)

    return run
