"""The contenders for a whole search, set-up included.

The engine goes first. Each baseline then trains the very same graphs for the very same numbers of epochs, so it gets
the dropping of useless nodes for free. Pre-training teachers is left out for all, as the published search loads them.
"""

import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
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
from ..searching.plan import Plan
from ..training.scheduler import drive_one
from ..training.setup import Setup
from ..training.stages import teachers_for
from .contests import baseline, baseline_kinds
from .stock import Workload
from .timing import finished
from .tuned import Tuned

Trial = tuple[dict[str, Any], int]  # a graph, and the epochs that it lasted
_GPU_PROCESSES = 4
_OF_THIS_PROCESS: dict[str, Any] = {}


def _begin(plan: bytes, threads: int, everyone: Any) -> None:
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True
    _OF_THIS_PROCESS.update(setup=cloudpickle.loads(plan).prepare(None)[0], everyone=everyone)


def _meet(_: int) -> None:
    _OF_THIS_PROCESS["everyone"].wait()


def _run_trial(kind: str, trial: Trial) -> None:
    work = Workload.of(_OF_THIS_PROCESS["setup"], Graph.from_dict(trial[0]))
    contender = Tuned(work, True, compile_loss=False) if kind.endswith("compiled") else baseline(kind, work)
    for _ in range(trial[1]):
        finished(contender.epoch)


def _baseline_seconds(kind: str, processes: int, plan: Plan, trials: Sequence[Trial]) -> float:
    """Starting Python is not counted, as it is not for the engine. The longest trials go first."""
    context = multiprocessing.get_context("spawn")
    start_up = cloudpickle.dumps(plan), max(1, core_count() // processes), context.Barrier(processes)
    with ProcessPoolExecutor(processes, context, _begin, start_up) as pool:
        list(pool.map(_meet, range(processes)))
        start = time.perf_counter()
        list(pool.map(_run_trial, [kind] * len(trials), sorted(trials, key=lambda trial: -trial[1])))
        return time.perf_counter() - start


class SearchContest:
    def __init__(self, data: Data, **options: Any) -> None:
        """`options` are `search`'s settings and strategy. The space is the three-node ACCV one."""
        self.data = data
        self.options: dict[str, Any] = {**options, "reruns": 0, "workers": 1}
        self.plan = Plan(data, *divided_options(None, options))
        self._scratch = tempfile.TemporaryDirectory()
        self._teachers = Path(self._scratch.name, "teachers")
        self.trials: list[Trial] = []
        self.device = self._pretrain().device

    def _pretrain(self) -> Setup:
        setup, space, _ = self.plan.prepare(self._teachers)
        self._teachers.mkdir()
        draws, taken = Draws(space, setup.settings.seed), set[str]()
        with setup.running():
            while len(taken) != self.plan.strategy.trials and (draw := draws.next(taken)):
                taken.add(draw.key)
                drive_one(lambda: teachers_for(setup, draw.graph, setup.settings.seed), setup.stop)
        return setup

    def ours(self, **changes: Any) -> None:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(self._teachers, Path(folder, "teachers"))
            result = search(self.data, folder, **self.options | changes)
        self.trials = [(trial["graph"], trial["epochs"]) for trial in result.trials]

    def baselines(self) -> dict[str, Callable[[], float]]:
        """Each returns its seconds for the trials that `ours` last ran."""
        *eager, tuned = (
            kind for kind in baseline_kinds(self.device, False) if kind != "tuned" or self.device.type == "cpu"
        )
        many = _GPU_PROCESSES if self.device.type == "cuda" else core_count()
        runs = {kind: (kind, 1) for kind in (*eager, tuned)} | {f"tuned, {many} processes": (tuned, many)}
        return {name: partial(_baseline_seconds, kind, n, self.plan, self.trials) for name, (kind, n) in runs.items()}
