"""`search`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..data import DataLike
from ..errors import InputError
from ..files import PathLike
from ..graph.lookup import GraphLike
from ..resolving.settings import Settings, SettingsLike, settings_from
from ..training.events import Callback
from .request import Models, SearchRequest, SpaceLike
from .scale_out import local_workers, on_device, run_on_dask, worker_devices
from .standings import SearchResult, status
from .storage import Storage
from .strategy import Strategy
from .worker import Worker


def divided_options(settings: SettingsLike, options: dict[str, Any]) -> tuple[Settings, Strategy]:
    of_strategy = {key: value for key, value in options.items() if key in Strategy.model_fields}
    rest = {key: value for key, value in options.items() if key not in of_strategy}
    return settings_from(settings, rest), Strategy.from_dict(of_strategy, place="search")


def _anchored(given: Any) -> Any:
    """Dask's workers have their own working directories."""
    return str(Path(given).resolve()) if isinstance(given, str | os.PathLike) and Path(given).exists() else given


def search(
    data: DataLike = "digits",
    out: PathLike = "runs/search",
    settings: SettingsLike = None,
    *,
    space: SpaceLike | None = None,
    nodes: int | None = None,
    target: str | None = None,
    models: Models | None = None,
    losses: Sequence[str] | None = None,
    first: Sequence[GraphLike] = (),
    storage: str | None = None,
    workers: int | None = None,
    dask: str | None = None,
    callbacks: Sequence[Callback] = (),
    allow_code: bool = False,
    **options: Any,
) -> SearchResult:
    """Find the graph with the best validation accuracy. Calling it again resumes it, or joins it as another worker.

    The space is `space`, or the papers' for `nodes` (3), `target` (a model, or "ensemble") and `models` (names, or
    names mapped to factories). `options` are fields of `Strategy` and `Settings`. `first` graphs are tried first.
    `losses` replaces the space's choices of loss.
    """
    folder = Path(out)
    chosen, strategy = divided_options(settings, options)
    if dask and workers:
        raise InputError("--dask runs one worker on each of the cluster's; leave --workers out")
    request = SearchRequest(data, chosen, strategy, space, nodes, target, models, first, allow_code, losses)
    store = Storage(folder, storage)
    devices = ["cpu"] if dask else worker_devices(chosen.device, workers)
    worker = Worker(on_device(request, devices[0]).resolve(folder), folder, store, callbacks)
    with worker.runtime.running():
        if dask:
            source = worker.job.splits.data.name if isinstance(data, str | os.PathLike) else data
            known = [_anchored(graph) for graph in first]
            run_on_dask(dask, replace(request, data=source, space=_anchored(space), first=known), worker, store)
        else:
            with local_workers(request, folder, store, devices[1:]):
                worker.run()
    result = status(folder)
    worker.runtime.emit(result.progress)
    return result
