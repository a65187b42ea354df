"""Measure the `auto` recipe against the ACCV paper's and a hand sweep, and rewrite the table of docs/recipes.md.

Each finished run is added to the results file and is not run again. Delete that file to measure afresh.
"""

import argparse
import json
import os
import statistics
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from torch import nn

import ktg_fast
from ktg_fast.resolving.recipes import RECIPES, scaled

ROOT = Path(__file__).parents[1]
PAGE, RESULTS = ROOT / "docs/recipes.md", ROOT / "benchmarks/sweeps/recipes.jsonl"
# The hand sweep picks on one seed and is measured on others, so that its best is not just its luckiest.
PICKING_SEED, SEEDS = 0, (2, 3)
HAND = [(8, 0.01), (8, 0.04), (16, 0.025), (16, 0.1), (32, 0.05), (64, 0.2)]  # batch, rate
TEST_IMAGES = 2000
# CIFAR-100's superclass of each class.
SUPERCLASS = np.array([
    4, 1, 14, 8, 0, 6, 7, 7, 18, 3, 3, 14, 9, 18, 7, 11, 3, 9, 7, 11, 6, 11, 5, 10, 7,
    6, 13, 15, 3, 15, 0, 11, 1, 10, 12, 14, 16, 9, 11, 5, 5, 19, 8, 8, 15, 13, 14, 17, 18, 10,
    16, 4, 17, 4, 2, 0, 17, 4, 18, 17, 10, 3, 2, 12, 12, 16, 12, 1, 9, 19, 2, 10, 0, 1, 16,
    12, 9, 13, 15, 13, 16, 19, 2, 4, 6, 19, 5, 5, 8, 19, 18, 1, 2, 15, 6, 0, 17, 8, 14, 13,
])  # fmt: skip


class Case(NamedTuple):
    data: str
    images: int
    classes: int
    epochs: int
    graph: str
    models: str
    side: int


TUNED_ON = [
    Case("cifar", 500, 5, 15, "mutual", "resnet20", 32),
    Case("cifar", 5000, 100, 4, "independent", "resnet8", 16),
    Case("cifar-super", 100, 5, 3, "mutual", "resnet20", 16),
    Case("cifar-super", 200, 2, 10, "independent", "resnet20", 16),
    Case("cifar-super", 500, 5, 15, "mutual", "resnet8", 16),
    Case("digits", 300, 10, 5, "mutual", "resnet20", 8),
    Case("digits", 1000, 10, 2, "distillation", "resnet8 resnet20", 8),
    Case("fashion-mnist", 100, 10, 100, "independent", "resnet8", 14),
    Case("fashion-mnist", 200, 10, 1, "independent", "resnet8", 14),
    Case("fashion-mnist", 1000, 10, 5, "distillation", "resnet8 wrn10_1", 14),
    Case("fashion-mnist", 2000, 10, 1, "independent", "resnet20", 14),
    Case("fashion-mnist", 20000, 10, 1, "independent", "resnet8", 14),
    Case("digits", 300, 10, 10, "independent", "mlp", 8),
    Case("fashion-mnist", 200, 4, 2, "independent", "lenet", 14),
]
HELD_OUT = [
    Case("cifar", 200, 10, 10, "independent", "resnet8", 32),
    Case("cifar", 1000, 100, 10, "mutual", "resnet8", 16),
    Case("cifar", 2000, 100, 3, "distillation", "resnet8", 16),
    Case("cifar", 10000, 100, 3, "independent", "wrn10_1", 16),
    Case("cifar-super", 100, 5, 200, "independent", "resnet8", 16),
    Case("cifar-super", 400, 20, 20, "distillation", "resnet8", 16),
    Case("cifar-super", 600, 3, 5, "mutual", "resnet20", 16),
    Case("cifar-super", 4000, 20, 2, "mutual", "wrn10_1", 16),
    Case("digits", 100, 10, 200, "mutual", "resnet8", 8),
    Case("digits", 200, 2, 3, "distillation", "resnet8", 8),
    Case("digits", 1000, 10, 1, "independent", "resnet32", 8),
    Case("fashion-mnist", 100, 2, 1, "mutual", "resnet8", 14),
    Case("fashion-mnist", 150, 10, 50, "mutual", "wrn10_1", 14),
    Case("fashion-mnist", 300, 3, 20, "distillation", "resnet8 resnet14", 14),
    Case("fashion-mnist", 1000, 10, 2, "independent", "resnet56", 14),
    Case("fashion-mnist", 5000, 5, 1, "mutual", "resnet14", 14),
    Case("fashion-mnist", 10000, 10, 2, "mutual", "resnet8", 14),
    Case("fashion-mnist", 50000, 10, 1, "independent", "resnet8", 14),
    Case("digits", 500, 10, 3, "distillation", "mlp", 8),
    Case("fashion-mnist", 3000, 10, 4, "mutual", "lenet", 14),
]


def mlp(num_classes):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(64), nn.ReLU(), nn.Linear(64, num_classes))


def lenet(num_classes):
    """Four layers, with no BatchNorm."""
    stages = ((nn.LazyConv2d(width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for width in (16, 32))
    return nn.Sequential(*(layer for stage in stages for layer in stage), mlp(num_classes))


@cache
def source(name, side, per_class):
    """Training and test (images, labels), and whether to flip."""
    data, splits = ktg_fast.open_data(name), []
    for split, most in zip(data.train_and_test((side, side)), per_class, strict=True):
        labels = split.labels[split.rows]
        rows = np.concatenate([split.rows[labels == label][:most] for label in range(len(data.classes))])
        splits.append((split.images[rows], split.labels[rows]))
    return *splits, data.flip


@cache
def data_for(case, cifar):
    """The first classes, in equal shares. Training images that are left over join the test images."""
    name, per_class = (cifar, (100, 20)) if case.data.startswith("cifar") else (case.data, (None, None))
    (x, y), (x_test, y_test), flip = source(name, case.side, per_class)
    if case.data == "cifar-super":
        y, y_test = SUPERCLASS[y], SUPERCLASS[y_test]
    rng = np.random.default_rng(0)
    shuffled = [rng.permutation(np.flatnonzero(y == label)) for label in range(case.classes)]
    share = case.images // case.classes
    train, rest = np.concatenate([r[:share] for r in shuffled]), np.concatenate([r[share:] for r in shuffled])
    assert len(train) == case.images, case
    x_test, y_test = np.concatenate([x_test, x[rest]]), np.concatenate([y_test, y[rest]])
    test = rng.permutation(np.flatnonzero(y_test < case.classes))[:TEST_IMAGES]
    return ktg_fast.Data.from_arrays(x[train], y[train], x_test[test], y_test[test], flip=flip)


def accuracy(case, settings, seed, cifar):
    """The target's, after the last epoch. A run that diverges scores nothing."""
    data = data_for(case, cifar)
    # Measuring each epoch on the whole test split would cost more than training.
    brief = replace(data, read_test=lambda size: replace(data.read_test(size), rows=np.arange(2)))
    graph = ktg_fast.preset(case.graph, case.models.split())
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, KTG_FAST_CACHE=folder):
        try:
            ktg_fast.train(graph, brief, Path(folder, "run"), settings, seed=seed)
        except ktg_fast.DivergedError:
            return 0.0
        return ktg_fast.Classifier.load(Path(folder, "run"), precision="auto").evaluate(data)["accuracy"]


def recorded(results, cifar):
    """`accuracy`, for each run that the results file does not hold yet."""
    rows = map(json.loads, results.read_text().splitlines() if results.exists() else [])
    known = {json.dumps(run, sort_keys=True): value for *run, value in rows}

    def score(*run):
        if (key := json.dumps(run, sort_keys=True)) not in known:
            known[key] = round(accuracy(*run, cifar), 4)
            with results.open("a") as file:
                file.write(json.dumps([*run, known[key]]) + "\n")
            print(*run, known[key], flush=True)
        return known[key]

    return score


def contenders(case, score):
    """The settings of auto, of the paper, and of the hand sweep's best."""
    accv = RECIPES["accv"]
    paper = {"recipe": "accv", "epochs": case.epochs}
    paper["milestones"] = scaled(accv["milestones"], accv["epochs"], case.epochs)
    shared = {"recipe": "accv", "epochs": case.epochs, "schedule": "cosine", "warmup": case.epochs / 5}
    grid = [shared | {"normalize": True, "batch_size": batch, "lr": lr} for batch, lr in HAND]
    best = max(grid, key=lambda settings: score(case, settings, PICKING_SEED))
    return {"recipe": "auto", "epochs": case.epochs}, paper, best


def table(cases, score):
    lines = [
        "| Data | Images | Classes | Epochs | Graph | Side | Tuned on | `auto` | `accv` | Hand sweep | `auto` − hand |",
        "|---|--:|--:|--:|---|--:|---|--:|--:|--:|--:|",
    ]
    for case in cases:
        chosen = contenders(case, score)
        scores = [[100 * score(case, settings, seed) for seed in SEEDS] for settings in chosen]
        auto, paper, hand = (f"{statistics.mean(s):.1f} ± {statistics.stdev(s) / len(s) ** 0.5:.1f}" for s in scores)
        cells = (
            *(case.data, f"{case.images:,}", case.classes, case.epochs, f"{case.graph}: {case.models}", case.side),
            *("yes" if case in TUNED_ON else "no", auto, paper),
            f"{hand} ({chosen[2]['batch_size']}, {chosen[2]['lr']})",
            f"{statistics.mean(scores[0]) - statistics.mean(scores[2]):+.1f}",
        )
        lines.append("| " + " | ".join(map(str, cells)) + " |")
    return "\n".join(lines)


def main():
    for model in (mlp, lenet):
        ktg_fast.register_model(model.__name__, model)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", default="cifar100", help="CIFAR-100, or a sample of it in an .npz file")
    figures = table(TUNED_ON + HELD_OUT, recorded(RESULTS, parser.parse_args().cifar))
    before, rest = PAGE.read_text().split("<!-- figures -->")
    PAGE.write_text(f"{before}<!-- figures -->\n\n{figures}\n\n<!-- end -->{rest.split('<!-- end -->')[1]}")


if __name__ == "__main__":
    main()
