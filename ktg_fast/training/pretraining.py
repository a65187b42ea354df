"""A run's starting weights. A teacher that brings none is trained alone first, once for all who ask."""

import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from ..engine import StepPlan
from ..errors import Interrupted
from ..files import cache_folder, write_file
from ..graph import LABEL, Graph, Node
from ..jobs import acquired, lock_in
from ..lease import LEASE, Lease
from ..models.weights import DamagedFile, State
from ..resolving.identity import teacher_key
from ..resolving.job import Job
from ..resolving.node_models import NodeModel
from ..seeding import derive_seed
from .checkpoint import Checkpoint
from .events import Epoch
from .fitting import Run, fit, node_seeds
from .results import write_weights
from .runtime import Runtime
from .scheduler import Task, pause, waited

log = logging.getLogger(__name__)


def starting_weights(
    job: Job,
    runtime: Runtime,
    plan: StepPlan,
    seed: int,
    teachers_seed: int,
    files: Mapping[str, Path] | None = None,
    teachers: Path | None = None,
    lease: float = LEASE,
) -> Task[list[State]]:
    """`files` has the weights from earlier stages. Teachers are kept under `teachers`, by default in the cache."""
    graph, starts, seen = plan.graph, [], Counter[str]()
    for (name, node), spec, own_seed in zip(graph.nodes.items(), plan.slots, node_seeds(graph, seed), strict=True):
        model: Any = spec.model
        path: Path | None
        if job.needs_teaching(name, node) and (node.weights or name in graph.frozen):
            own_seed = derive_seed(teachers_seed, "teacher", model.name, seen[model.name])  # two of a model differ
            seen[model.name] += 1
            path = yield from _teacher(
                job, runtime, name, node, model, own_seed, teachers or cache_folder() / "teachers", lease
            )
        else:
            path = node.weights or (files or {}).get(name)
        starts.append(job.models.stored(model, path) if path else job.models.fresh(model, own_seed))
    return starts


def _teacher(
    job: Job, runtime: Runtime, name: str, node: Node, model: NodeModel, seed: int, kept: Path, seconds: float
) -> Task[Path]:
    alone = node.model_copy(update={"layer": None, "batch_stats": False})
    plan = job.plan(Graph.from_dict({"nodes": {name: alone}, "edges": [{"from": LABEL, "to": name}]}))
    folder = kept / teacher_key(job, plan, model, seed)
    path = folder / "teacher.safetensors"

    def still_ours(history: list[Epoch]) -> Task[bool]:
        yield from ()
        return _trainer(folder) == lease.worker

    while True:
        if path.exists():
            try:
                job.models.stored(model, path)
                return path
            except DamagedFile as error:
                log.warning("%s; training that teacher again", error)
                path.unlink(missing_ok=True)
        with closing(Lease(folder, seconds)) as lease:
            while not path.exists() and not _takes_over(folder, lease):
                if runtime.stop.is_set():
                    raise Interrupted
                yield from pause(0.1)
            if not path.exists():
                starts = [job.models.fresh(model, node_seeds(plan.graph, seed)[0])]
                run = Run(
                    f"teacher {model.name}", plan, starts, seed, job.settings.epochs, folder, frozenset(), still_ours
                )
                if state := (yield from fit(runtime, run)):
                    yield from waited(runtime.background(write_weights, job, path, model, state.part("0/weights/")))
                    Checkpoint(folder).remove()


def _trainer(folder: Path) -> str:
    return (folder / "trainer").read_text("ascii", "replace") if (folder / "trainer").exists() else ""


def _takes_over(folder: Path, lease: Lease) -> bool:
    """Become the teacher's trainer, unless it has one that is neither dead nor silent."""
    if lease.is_working(_trainer(folder)) or not acquired(lock := lock_in(folder)):
        return False
    try:
        if vacant := not lease.is_working(_trainer(folder)):
            write_file(folder / "trainer", lease.worker)
        return vacant
    finally:
        lock.release()
