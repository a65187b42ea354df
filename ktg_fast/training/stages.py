"""A graph's runs, in order: its stages, the teachers that it lacks, and then the graph itself."""

from pathlib import Path

from ..engine import StepPlan
from ..errors import DivergedError
from ..files import write_record
from ..jobs import DIVERGED, RESULT, enter, exclusive
from ..models.weights import State
from ..resolving.checked import CheckedGraph
from ..resolving.identity import job_identity
from ..resolving.job import Job
from ..seeding import derive_seed
from .checkpoint import Checkpoint
from .events import Epoch
from .fitting import Run, fit
from .pretraining import starting_weights
from .records import MetricsFile, TrainResult, weights_path
from .results import save_settings, write_result
from .runtime import Runtime
from .scheduler import Task, waited


def train_graph(
    job: Job, runtime: Runtime, checked: CheckedGraph, folder: Path, seed: int, name: str
) -> Task[TrainResult]:
    """Train into `folder`. Whatever has finished there is not run again."""
    graph = checked.graph
    with exclusive(folder):
        identity = job_identity(job, seed) | {"graph": checked.identity}
        enter(folder, "train", identity, job.metadata(folder) | {"graph": graph.in_full()})
        if not (folder / RESULT).exists():
            (folder / DIVERGED).unlink(missing_ok=True)
            graph.save(folder / "graph.yaml")
            save_settings(job, folder, seed)
        for title, plan in checked.plans.items():
            place = folder / "stages" / title if title else folder
            if (place / RESULT).exists() or (folder / RESULT).exists():
                continue
            if title:
                enter(place, "train", {"stage": title}, job.metadata(place) | {"graph": plan.graph.in_full()})
            staged = {
                own: weights_path(folder / "stages" / graph.origin(node)[0], graph.origin(node)[1])
                for own, node in plan.graph.nodes.items()
                if node.stage
            }
            run_name, run_seed = (f"{name}: {title}", derive_seed(seed, "stage", title)) if title else (name, seed)
            try:
                starts = yield from starting_weights(job, runtime, plan, run_seed, run_seed, staged)
                yield from _train_stage(job, runtime, plan, starts, place, run_seed, run_name)
            except DivergedError as error:
                write_record(folder / DIVERGED, {"reason": str(error), "accuracy": 1 / len(job.splits.data.classes)})
                raise
        Checkpoint(folder).remove()
        return TrainResult.read(folder)


def _train_stage(
    job: Job, runtime: Runtime, plan: StepPlan, starts: list[State], folder: Path, seed: int, name: str
) -> Task[None]:
    metrics = MetricsFile(folder)

    def record(history: list[Epoch]) -> Task[bool]:
        yield from waited(runtime.background(metrics.write, history))
        return True

    run = Run(name, plan, starts, seed, job.settings.epochs if plan.graph.trained else 1, folder, on_history=record)
    yield from waited(runtime.background(write_result, job, run, (yield from fit(runtime, run))))
