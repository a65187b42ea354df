"""Count a step's kernels, syncs and host time: `python -m tests.cuda_stand_in python -m benchmarks.counts`."""

import importlib.metadata
import json
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import ktg_fast
from ktg_fast.bench.contests import EpochCase, baseline, random_images
from ktg_fast.bench.timing import finished
from ktg_fast.resolving.job import resolve_job
from tests.cuda_stand_in import count

from .cases import dense
from .traffic import network_counts

RESULTS = Path(__file__).parent / "counts.json"
STEPS = 20, 120  # of two epochs, whose difference leaves out the work at each end
ROUNDS = 5
COUNTED = "kernels", "launches", "syncs"


def with_dropout(num_classes):
    model = ktg_fast.build_model("resnet32", num_classes)
    model.fc = nn.Sequential(nn.Dropout(0.1), model.fc)
    return model


def epochs(kind, graph):
    """A shorter and a longer epoch."""
    options = {"recipe": "accv", "epochs": 1, "batch_size": 64, "verify": False, "compile": kind.endswith("compiled")}
    options["kernels"] = "fused" if kind.endswith("fused") else "stock"
    for steps in STEPS:
        job = resolve_job(random_images(64 * steps, 2), ktg_fast.Settings.from_dict(options), graph.nodes.items())
        case = EpochCase.of(job, graph)
        yield case.our_epoch if kind.startswith("ours") else baseline(kind, case.work).epoch


def spent(epoch):
    """The time is that of the whole process, and so of autograd's thread too, but not of a DataLoader's workers."""
    before = [*map(count, COUNTED), time.process_time()]
    finished(epoch)
    return np.array([*map(count, COUNTED), time.process_time()]) - before


def a_step(kinds, graph):
    pairs = {kind: list(epochs(kind, graph)) for kind in kinds}
    turns = [{kind: list(map(spent, pair)) for kind, pair in pairs.items()} for _ in range(ROUNDS)]
    found = {}
    for kind in kinds:
        short, long = np.min([turn[kind] for turn in turns], 0)
        values = (long - short) / (STEPS[1] - STEPS[0])
        found[kind] = dict(zip(COUNTED, values.round().astype(int).tolist(), strict=False))
        found[kind]["host seconds"] = float(f"{values[-1]:.3g}")
    return found


def main():
    ktg_fast.register_model("resnet32 with dropout", with_dropout)
    results = {
        "Three ResNet-32s": a_step(
            ["ours, fused", "ours, compiled", "ours", "eager", "tuned", "tuned, compiled"], dense(["resnet32"] * 3)
        ),
        "The same, with dropout": a_step(["ours", "eager"], dense(["resnet32 with dropout"] * 3)),
    }
    networks = {
        model: {tiling or "stock": network_counts(model, tiling) for tiling in (None, "64x64", "64x64-split")}
        for model in ("resnet32", "wrn28_2", "abn_resnet20")
    }
    versions = {"torch": str(torch.__version__), "triton": importlib.metadata.version("triton")}
    RESULTS.write_text(json.dumps({"versions": versions, "results": results, "networks": networks}, indent=1) + "\n")
    print(RESULTS.read_text())


if __name__ == "__main__":
    main()
