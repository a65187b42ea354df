"""The graphs and data that the benchmarks share."""

import itertools
import math
import os

from ktg_fast import Graph, Settings
from ktg_fast.bench.contests import EpochCase, random_images
from ktg_fast.bench.search_contest import SearchContest
from ktg_fast.resolving.job import resolve_job

QUICK = bool(os.environ.get("QUICK"))  # a rehearsal: the smallest models, a few steps and one round
GATES = "through", "linear", "correct"


def dense(models, frozen=(), windows=None):
    """Every edge is live, with the gates in turn. With `windows`, edges between nodes carry attention too."""
    names = [f"n{k}" for k in range(len(models))]
    pairs = [(s, d) for d in names if d not in frozen for s in ("label", *names) if s != d]
    edges = [{"from": s, "to": d, "gate": gate} for (s, d), gate in zip(pairs, itertools.cycle(GATES))]
    for edge, way in zip((e for e in edges if windows and e["from"] != "label"), itertools.cycle(("closer", "apart"))):
        edge |= {"prob": way, "attention": way}
    if QUICK:
        models, windows = ["abn_resnet8" if model.startswith("abn") else "resnet8" for model in models], windows and [3]
    nodes = {name: {"model": model} for name, model in zip(names, models, strict=True)}
    return Graph.from_dict({"nodes": nodes, "edges": edges, "attention": {"windows": windows or []}})


# The graph, the side of its images, its batch size, and the steps in an epoch on a CPU and on a GPU.
EPOCHS = {
    "three-resnet32": (dense(["resnet32"] * 3), 32, 64, (15, 150)),
    "mixed": (dense(["resnet32", "wrn28_2", "resnet110"], frozen=["n2"]), 32, 64, (10, 150)),
    "three-abn18": (dense(["abn_resnet18"] * 3, windows=[3, 7, 11]), 224, 16, (5, 40)),
}
OTHER_GRAPHS = {
    "one ResNet-32": (dense(["resnet32"]), 32, 64, (8, 150)),
    "ResNet-20 taught by ResNet-56": (dense(["resnet20", "resnet56"], frozen=["n1"]), 32, 64, (8, 150)),
    "ResNet-8 with ResNet-56": (dense(["resnet8", "resnet56"]), 32, 64, (8, 150)),
    "seven ResNet-8s at 8 pixels": (dense(["resnet8"] * 7), 8, 64, (30, 150)),
    "two DenseNet-121s at 64 pixels": (dense(["densenet121"] * 2), 64, 32, (3, 40)),
}


def prepared(case, device, scale=1, executor=None, **changes):
    """An epoch of a long job. A fifth as many images are evaluated as trained on."""
    graph, side, batch, steps = (EPOCHS | OTHER_GRAPHS)[case]
    images = round(steps[device.type == "cuda"] * scale) * batch
    if QUICK:
        side, images = 16, max(min(images, 5 * batch), changes.get("batch_size", 0))
    values = {
        "recipe": "accv",
        "epochs": 1,
        "milestones": [2],
        "lr": 0.01,
        "batch_size": batch,
        "image_size": side,
    } | changes
    data = random_images(images, images // 5, 256 if side == 224 else side)
    job = resolve_job(data, Settings.from_dict(values), graph.nodes.items(), runs=math.inf)
    return EpochCase.of(job, graph, executor)


def search_contest(images, **options):
    small = {"trials": 3, "epochs": 2, "target": "resnet8", "models": ["resnet8"]} if QUICK else {}
    options = ({"kernels": "stock"} if QUICK else {}) | options  # each cold start would compile every tiling
    return SearchContest(random_images(150 if QUICK else images, 2), recipe="accv", lr=0.01, **options | small)
