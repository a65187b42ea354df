"""How the cost grows with the size of the job."""

import gc
import itertools
import re
import time
from functools import partial
from pathlib import Path

import pytest
from torch import nn

import ktg_fast
from ktg_fast.bench.contests import loss_contenders, random_images
from ktg_fast.bench.timing import finished, in_own_process, seconds

from .cases import QUICK, dense, prepared, search_contest

SIZES = [(n, 64, 100) for n in (2, 4, 8, 16, 32)]
SIZES += [(3, 64, c) for c in (10, 100, 1000, 32_768)] + [(3, b, 100) for b in (16, 256, 1024, 4096)]


@pytest.mark.parametrize(("nodes", "batch", "classes"), SIZES[:2] if QUICK else SIZES)
def test_loss_size(contest, device, nodes, batch, classes):
    repeats = max(1, min(20, 2_000_000 // (nodes * nodes * batch * classes)))
    with loss_contenders(dense(["m"] * nodes), (batch, classes), 1, device, repeats, compiles=False) as contenders:
        contest(contenders, rounds=9, repeats=repeats)


def warm_epoch(device, **changes):
    finished(epoch := prepared("three-resnet32", device, **changes).our_epoch)
    return epoch


def test_ten_times_the_data(contest, device):
    contest({f"{k}x the data": warm_epoch(device, scale=k / 3) for k in (1, 10)}, rounds=2)


def test_batch_size(contest, device):
    """The same images in each."""
    contest({f"batch {size}": warm_epoch(device, scale=0.8, batch_size=size) for size in (64, 16, 256)}, rounds=2)


def test_trials_at_once(contest, device):
    images, trials, counts = (3600, 24, (1, 2, 4, 8)) if device.type == "cuda" else (213, 8, (1, 2, 4))
    race = search_contest(images, trials=trials, epochs=1, compile=False)
    contest({f"{count} at once": race.search(parallel=count) for count in counts}, rounds=1)


def resident_megabytes(field="VmRSS"):
    """`VmHWM` is the peak. Unlike getrusage's, it does not start from the parent process's."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def many_trials(tmp_path):
    """With a trivial model, so that all of a trial's time is the search's own."""
    marks = []

    def mark(event):
        if isinstance(event, ktg_fast.Ended) and event.run in {f"trial {n}" for n in (100, 600, 5400, 5900)}:
            gc.collect()
            marks.append((time.perf_counter(), resident_megabytes()))

    models = {"linear": lambda num_classes: nn.Sequential(nn.Flatten(), nn.Linear(48, num_classes))}
    options = {
        "models": models,
        "nodes": 4,
        "epochs": 2,
        "batch_size": 32,
        "validation": 0.5,
        "parallel": 1,
        "reruns": 0,
    }
    data = random_images(64, 2, side=4, classes=4)
    ktg_fast.search(data, tmp_path, trials=6000, callbacks=[mark], **options)
    early, _, late = ((b[0] - a[0]) / 500 for a, b in itertools.pairwise(marks))
    return {
        "trial_early": early,
        "trial_late": late,
        "megabytes_early": marks[1][1],
        "megabytes_late": marks[3][1],
        "reopen_and_run_one_more": seconds(lambda: ktg_fast.search(data, tmp_path, trials=6001, **options)),
        "status": seconds(lambda: ktg_fast.status(tmp_path)),
        "report": seconds(lambda: ktg_fast.report(tmp_path)),
    }


def test_6000_trials(benchmark, keep, tmp_path):
    """In a fresh process, where memory that other benchmarks have freed cannot hide a leak."""
    with in_own_process(lambda: partial(many_trials, tmp_path)) as run:
        keep(**benchmark.pedantic(run))
