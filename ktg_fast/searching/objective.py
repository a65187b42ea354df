"""An objective for the caller's own Optuna study."""

import tempfile
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import optuna

from ..data import DataLike
from ..engine import StepPlan
from ..errors import DivergedError, InputError
from ..graph import Graph
from ..resolving.checked import check_graph
from ..resolving.job import Job
from ..resolving.settings import SettingsLike, settings_from
from ..resolving.splits import with_twins
from ..training.checkpoint import RunState
from ..training.events import Callback, Epoch
from ..training.fitting import Run, fit
from ..training.pretraining import starting_weights
from ..training.runtime import Runtime
from ..training.scheduler import Task, drive_one
from .request import Models, SearchRequest, SpaceLike
from .strategy import Strategy


def _check_study(trial: optuna.Trial | None) -> None:
    study = getattr(trial, "study", None)  # a frozen or fixed trial has none
    if study is not None and study.directions != [optuna.study.StudyDirection.MAXIMIZE]:
        raise InputError(
            'Objective gives one accuracy, and reports it to the pruner; use create_study(direction="maximize"). '
            "For other goals, call score(graph) without the trial"
        )


class Objective:
    """Maximise this: `study.optimize(Objective("digits", epochs=10))`. Data and slots are set up once.

    The arguments are `search`'s. Sampling, pruning and storage are the study's own.
    """

    def __init__(
        self,
        data: DataLike = "digits",
        settings: SettingsLike = None,
        *,
        space: SpaceLike | None = None,
        nodes: int | None = None,
        target: str | None = None,
        models: Models | None = None,
        validation: float = 0.1,
        callbacks: Sequence[Callback] = (),
        allow_code: bool = False,
        **overrides: Any,
    ) -> None:
        strategy = Strategy.from_dict({"validation": validation})
        request = SearchRequest(
            data, settings_from(settings, overrides), strategy, space, nodes, target, models, (), allow_code
        )
        search = request.resolve()
        self._job, self._runtime, self.space = search.job, Runtime(search.job, callbacks), search.space
        self._one_at_a_time = threading.Lock()

    def __call__(self, trial: optuna.Trial) -> float:
        """Suggest a graph of the space and score it. One that cannot learn is pruned at once."""
        _check_study(trial)
        graph = self.space.graph(
            {name: trial.suggest_categorical(name, v) for name, v in self.space.parameters.items()}
        )
        if graph is None:
            raise optuna.TrialPruned
        trial.set_user_attr("graph", graph.to_dict())
        return self._score(self._job, self._job.plan(graph), trial)

    def score(self, graph: Graph, trial: optuna.Trial | None = None) -> float:
        """Any graph's validation accuracy, or NaN if it diverges. Each epoch is reported to `trial`."""
        _check_study(trial)
        if graph.stages:
            raise InputError("score: takes a graph with no stages; a teacher with no `weights` is trained alone first")
        job, checked = self._job, {node.weights for _, node in self._job.nodes}
        files = {node.weights for node in graph.nodes.values() if not node.trusted} - checked
        supplied = {path: job.models.blueprints.metadata(path) for path in filter(None, files)}
        job = replace(job, splits=with_twins(job.splits, supplied))
        return self._score(job, check_graph(job, graph).plans[""], trial)

    def _score(self, job: Job, plan: StepPlan, trial: optuna.Trial | None) -> float:
        runtime, seed, epochs = self._runtime, job.settings.seed, job.settings.epochs

        def report(history: list[Epoch]) -> Task[bool]:
            yield from ()
            if trial is None:
                return True
            trial.report(history[-1].accuracy or 0.0, len(history))
            return len(history) == epochs or not trial.should_prune()

        def train(folder: Path) -> Task[RunState | None]:
            starts = yield from starting_weights(job, runtime, plan, seed, seed)
            name = "graph" if trial is None else f"trial {trial.number}"
            return (yield from fit(runtime, Run(name, plan, starts, seed, epochs, folder, None, report)))

        with self._one_at_a_time, tempfile.TemporaryDirectory() as folder, runtime.running(keep_slots=True):
            try:
                state = drive_one(lambda: train(Path(folder)), runtime.stop)
            except DivergedError:
                return float("nan")
        if state is None:
            raise optuna.TrialPruned
        return state.history[-1].accuracy or 0.0
