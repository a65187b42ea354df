"""An objective for the caller's own Optuna study."""

import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import optuna

from ..data import DataLike
from ..errors import DivergedError, InputError
from ..graph import Graph
from ..training.events import Callback, Epoch
from ..training.fitting import Fitted, Run, fit
from ..training.scheduler import Task, drive_one
from ..training.settings import SettingsLike, settings_from
from ..training.stages import teachers_for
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
        request = SearchRequest(data, settings_from(settings, overrides), strategy, space, nodes, target, models, (), allow_code)
        self._setup, self.space, _ = request.prepare(None, callbacks)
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
        return self.score(graph, trial)

    def score(self, graph: Graph, trial: optuna.Trial | None = None) -> float:
        """Any graph's validation accuracy, or NaN if it diverges. Each epoch is reported to `trial`."""
        _check_study(trial)
        setup = self._setup

        def report(history: list[Epoch]) -> Task[bool]:
            yield from ()
            if trial is None:
                return True
            trial.report(history[-1].accuracy or 0.0, len(history))
            return len(history) == setup.settings.epochs or not trial.should_prune()

        def train(folder: Path) -> Task[Fitted]:
            teachers = yield from teachers_for(setup, graph, setup.settings.seed)
            name = "graph" if trial is None else f"trial {trial.number}"
            return (yield from fit(setup, Run(name, graph, setup.settings.seed, folder, teachers, None, report)))

        with self._one_at_a_time, tempfile.TemporaryDirectory() as folder, setup.running(keep_slots=True):
            setup.check(graph)
            try:
                fitted = drive_one(lambda: train(Path(folder)), setup.stop)
            except DivergedError:
                return float("nan")
        if not fitted.weights:
            raise optuna.TrialPruned
        return fitted.history[-1].accuracy or 0.0
