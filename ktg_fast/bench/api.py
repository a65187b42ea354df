"""Timing a user's own graph."""

import math
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from ..data import DataLike
from ..engine.plan import map_size
from ..files import replacing
from ..graph import Graph
from ..loss.maps import common_size
from ..resolving.checked import all_nodes
from ..resolving.job import resolve_job
from ..resolving.settings import SettingsLike, settings_from
from .contests import EpochCase, epoch_contenders, loss_contenders, random_images
from .machine import describe
from .timing import Contender, finished, race

_LOSS_REPEATS = 10


def profiled(contender: Contender) -> profile:
    """On a CPU the nodes run on threads of their own, which the profiler leaves out unless told."""
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if torch.cuda.is_initialized() else [])]
    every_thread = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
    with profile(activities=activities, experimental_config=every_thread) as recording:
        finished(contender)
    return recording


def bench(
    graph: Graph,
    data: DataLike | None,
    settings: SettingsLike,
    steps: int,
    rounds: int,
    trace: Path | None,
    allow_code: bool,
    overrides: dict[str, Any],
) -> dict[str, Any]:
    """With no `data`, an epoch is `steps` batches of random images, and a fifth as many to evaluate."""
    chosen = settings_from(settings, overrides | {"epochs": 1, "milestones": [2]})
    chosen = chosen.having(batch_size=chosen.batch_size)  # or `auto` would pick one for a run of a single epoch
    images = steps * chosen.batch_size

    source = random_images(images, max(2, images // 5), chosen.image_size or 32) if data is None else data
    if data is None:  # on which any teacher only guesses
        graph = graph.model_copy(
            update={
                "nodes": {n: x.model_copy(update={"trusted": True}) if x.weights else x for n, x in graph.nodes.items()}
            }
        )
    job = resolve_job(source, chosen, all_nodes(graph), allow_code=allow_code, runs=math.inf)
    # On a CPU, compiling a ResNet takes minutes, so it is tried only if asked for.
    compiles = job.device.type == "cuda" if chosen.compile is None else chosen.compile
    with epoch_contenders(EpochCase.of(job, graph), compiles) as contenders:
        timings = {"epoch with evaluation": race(contenders, rounds)}
        if trace:
            with replacing(trace) as scratch:
                profiled(contenders["ours"]).export_chrome_trace(str(scratch))
    sizes = [map_size(name, job.models.of(name, graph.nodes[name]).traits) for name in graph.attending]
    shape, side = (job.settings.batch_size, len(job.splits.data.classes)), min(common_size((), sizes or [(1, 1)]))
    with loss_contenders(graph, shape, side, job.device, _LOSS_REPEATS, compiles, chosen.verify) as contenders:
        timings["loss and gradient"] = race(contenders, 5 * rounds, _LOSS_REPEATS)
    return {"machine": describe(job.device), "graph": graph.to_dict(), "unit": "seconds", "timings": timings}
