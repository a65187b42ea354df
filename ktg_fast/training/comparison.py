"""`compare`: graphs beside the known methods, over several seeds."""

import logging
import os
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ..data import DataLike
from ..errors import DivergedError, InputError
from ..figures import guessing_bound
from ..files import FORMAT, PathLike, write_record
from ..graph import LABEL, Graph
from ..graph.lookup import GraphLike, located
from ..jobs import RESULT, enter, exclusive
from ..resolving.baselines import baselines_for
from ..resolving.checked import all_nodes, check_graph
from ..resolving.identity import job_identity
from ..resolving.inheritance import inherited, stored_job
from ..resolving.job import resolve_job
from ..resolving.node_models import CustomModels
from ..resolving.settings import SettingsLike, settings_from
from .events import Callback, ComparisonProgress
from .gains import Comparison, has_ended, run_folder
from .runtime import Runtime
from .scheduler import Task, drive
from .stages import train_graph

log = logging.getLogger(__name__)
MAX_SEEDS = 1000


def _named(graphs: GraphLike | Sequence[GraphLike] | Mapping[str, GraphLike]) -> dict[str, GraphLike]:
    if isinstance(graphs, Mapping) and "nodes" not in graphs:
        named = dict(graphs)
        for name in named:
            Graph.from_dict({"nodes": {name: {}}, "edges": [{"from": LABEL, "to": name}]}, place="compare")
        return named
    named = {}
    for graph in graphs if isinstance(graphs, Sequence) and not isinstance(graphs, str) else [graphs]:
        stem = Path(graph).resolve().stem if isinstance(graph, str | os.PathLike) else "graph"
        named[stem if stem not in named else f"{stem}-{len(named) + 1}"] = graph
    return named


def compare(
    graphs: GraphLike | Sequence[GraphLike] | Mapping[str, GraphLike],
    data: DataLike | None = None,
    out: PathLike = "runs/compare",
    settings: SettingsLike = None,
    *,
    seeds: int = 5,
    baselines: bool = True,
    parallel: int | None = None,
    models: CustomModels | None = None,
    callbacks: Sequence[Callback] = (),
    allow_code: bool = False,
    **overrides: Any,
) -> Comparison:
    """Train each graph, and the first one's baselines, on all the training data under `seeds` seeds.

    A search's folder stands for its winner, and if it comes first its data and settings are the defaults.
    """
    given, folder = _named(graphs), Path(out)
    if not 2 <= seeds <= MAX_SEEDS or not given:
        raise InputError(f"a comparison needs a graph and 2 to {MAX_SEEDS} seeds")
    if parallel is not None and parallel < 1:
        raise InputError(f"parallel: must be at least 1, not {parallel}")
    chosen = {name: located(graph) for name, graph in given.items()}
    lead, origin = next(iter(chosen.values()))
    format = (stored_job(folder) or {}).get("format", FORMAT)
    for name, graph in baselines_for(lead, format).items() if baselines else ():
        chosen[name if name not in chosen else f"{name}-baseline"] = located(graph)
    custom = dict(models or {})
    if any(isinstance(model, torch.nn.Module) for model in custom.values()):
        raise InputError("models: each seed builds its own, so give factories, not modules")
    custom |= {f"twin of {name}": custom[name] for name in lead.nodes if name in custom}
    nodes = [item for graph, _ in chosen.values() for item in all_nodes(graph)]
    data, settings = inherited(origin, data, settings)
    settings = settings_from(settings, overrides)
    job = resolve_job(data, settings, nodes, folder, models=custom, allow_code=allow_code, runs=seeds * len(chosen))
    checked = {name: check_graph(job, *where) for name, where in chosen.items()}
    runtime = Runtime(job, callbacks)
    runs = [(name, job.settings.seed + k) for k in range(seeds) for name in chosen]
    waiting, began = deque(run for run in runs if not has_ended(run_folder(folder, *run))), time.monotonic()
    done_before = len(runs) - len(waiting)

    def tell_progress() -> None:
        done = sum(has_ended(run_folder(folder, *run)) for run in runs)
        pace = (time.monotonic() - began) / (done - done_before) if done > done_before else None
        runtime.emit(ComparisonProgress(done, len(runs), pace and pace * (len(runs) - done)))

    def next_run() -> Task[bool]:
        tell_progress()
        if not waiting:
            return False
        name, seed = waiting.popleft()
        try:
            yield from train_graph(
                job, runtime, checked[name], run_folder(folder, name, seed), seed, f"{name}, seed {seed}"
            )
        except DivergedError as error:
            log.warning("%s, seed %d: %s", name, seed, error)
        except torch.OutOfMemoryError:
            waiting.appendleft((name, seed))
            raise
        return True

    identity = job_identity(job) | {"graphs": {name: graph.identity for name, graph in checked.items()}}
    metadata = job.metadata(folder) | {
        "guessing": guessing_bound(job.splits.commonest_share, len(job.splits.held_out)),
        "split": job.splits.name,
        "graphs": {name: graph.in_full() for name, (graph, _) in chosen.items()},
        "given": len(given),
    }
    with exclusive(folder), runtime.running():
        enter(folder, "compare", identity, metadata)
        drive(next_run, runtime.limit(parallel, len(lead.nodes)), runtime.stop)
        comparison = Comparison.read(folder)
        assert comparison is not None
        record = {key: value for key, value in asdict(comparison).items() if key != "folder"}
        for name, gains in comparison.gains.items():
            for other, gain in gains.items():
                record["gains"][name][other]["within_noise"] = gain.within_noise
        write_record(folder / RESULT, {"measured_at": "last epoch", "confidence": 0.95, **record})
    return comparison
