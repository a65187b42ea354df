"""The contenders for a whole search, set-up included.

The engine goes first. Each baseline then trains the very same graphs for the very same numbers of epochs, and evaluates
the same nodes at the same epochs. So it gets pruning and the dropping of useless nodes for free. Pre-training teachers
is left out for all, as the published search loads them.
"""

import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from ..data import Data
from ..graph import Graph
from ..hardware import core_count
from ..searching.api import divided_options, search
from ..searching.draws import Draws
from ..searching.request import SearchRequest
from ..training.evaluation import evaluated_nodes
from ..training.pretraining import starting_weights
from ..training.runtime import Runtime
from ..training.scheduler import drive_one
from .contests import baseline
from .stock import Workload
from .timing import finished

Trial = tuple[dict[str, Any], int]  # a graph, and the epochs that it lasted
_GPU_PROCESSES = 4
_OF_THIS_PROCESS: dict[str, Any] = {}


@contextmanager
def _fresh_processes(count: int, **held: Any) -> Iterator[ProcessPoolExecutor]:
    """With empty caches for compiled code and verdicts. Starting Python is not counted, for anyone."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as caches:
        start_up = cloudpickle.dumps(held), max(1, core_count() // count), context.Barrier(count), caches
        with ProcessPoolExecutor(count, context, _begin, start_up) as pool:
            list(pool.map(_meet, range(count)))
            yield pool


def _begin(held: bytes, threads: int, everyone: Any, caches: str) -> None:
    for variable in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "KTG_FAST_CACHE"):
        os.environ[variable] = str(Path(caches, variable))
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True
    _OF_THIS_PROCESS.update(cloudpickle.loads(held), everyone=everyone)


def _meet(_: int) -> None:
    """Also forgets the last search's data and networks, as a new call of `search` has."""
    _OF_THIS_PROCESS.update(job=None, kept={})
    _OF_THIS_PROCESS["everyone"].wait()


def _run_trial(kind: str, trial: Trial) -> None:
    held = _OF_THIS_PROCESS
    if held["job"] is None:
        job = replace(held["request"], settings=held["request"].settings.having(verify=False)).resolve().job
        held.update(job=job, runtime=Runtime(job))
    graph, last = Graph.from_dict(trial[0]), held["job"].settings.epochs
    contender = baseline(kind, Workload.of(held["job"], held["runtime"], graph), held["kept"])
    for epoch in range(1, trial[1] + 1):
        finished(partial(contender.epoch, evaluated_nodes(graph, epoch, last, held["request"].strategy.rungs(last))))


def _run_search() -> list[Trial]:
    return _OF_THIS_PROCESS["search"]()


def _our_search(data: Data, teachers: Path, options: dict[str, Any]) -> list[Trial]:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(teachers, Path(folder, "teachers"))
        return [(trial["graph"], trial["epochs"]) for trial in search(data, folder, **options).trials]


class SearchContest:
    """A contender's times are "cold", from a fresh process and empty caches, and "warm", for the search after that."""

    def __init__(self, data: Data, **options: Any) -> None:
        """`options` are `search`'s. By default the space is the three-node ACCV one."""
        self.data = data
        self.options: dict[str, Any] = {**options, "reruns": 0, "workers": 1}
        space = {key: options.pop(key) for key in ("target", "models") if key in options}
        self.request = SearchRequest(data, *divided_options(None, options), **space)
        self._scratch = tempfile.TemporaryDirectory()
        self._teachers = Path(self._scratch.name, "teachers")
        self.trials: list[Trial] = []
        self.device = self._pretrain()

    def _pretrain(self) -> torch.device:
        search = replace(self.request, settings=self.request.settings.having(compile=False, kernels="stock")).resolve()
        job, runtime, seed = search.job, Runtime(search.job), search.job.settings.seed
        self._teachers.mkdir()
        draws, taken = Draws(search.space, seed), set[str]()
        with runtime.running():
            while len(taken) != search.strategy.trials and (draw := draws.next(taken)):
                taken.add(draw.key)
                teach = partial(starting_weights, job, runtime, job.plan(draw.graph), seed, seed, None, self._teachers)
                drive_one(teach, runtime.stop)
        return job.device

    def search(self, **changes: Any) -> Callable[[], list[Trial]]:
        return partial(_our_search, self.data, self._teachers, self.options | changes)

    def ours(self, **changes: Any) -> Iterator[tuple[str, float]]:
        with _fresh_processes(1, search=self.search(**changes)) as pool:
            for state in ("cold", "warm"):
                start = time.perf_counter()
                self.trials = pool.submit(_run_search).result()
                yield state, time.perf_counter() - start

    def baseline(self, kind: str, side_by_side: bool = False, every: int = 1) -> Iterator[tuple[str, float]]:
        """For `every`th of the trials that `ours` last ran, the longest first, in one process or in several."""
        count = (_GPU_PROCESSES if self.device.type == "cuda" else core_count()) if side_by_side else 1
        with _fresh_processes(count, request=self.request) as pool:
            for state in ("cold", "warm"):
                list(pool.map(_meet, range(count)))
                start = time.perf_counter()
                list(pool.map(partial(_run_trial, kind), self.sample(every)))
                yield state, time.perf_counter() - start

    def sample(self, every: int = 1) -> list[Trial]:
        return sorted(self.trials, key=lambda trial: -trial[1])[every // 2 :: every]
