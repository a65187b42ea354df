"""The study, as workers share it: who runs which trial, what it scored, and what comes next.

Every change happens under one OS lock on the folder, and only for the trial's present owner. That keeps the budget
exact, and makes a worker that wakes from a pause harmless.
"""

import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from ..errors import DivergedError, InputError
from ..files import write_record
from ..graph import Graph
from ..jobs import RESULT, lock_in
from .draws import Draws
from .lease import Lease
from .standings import STANDINGS, Record, SearchProgress, agreement, progress_of, ranked, status
from .storage import Storage
from .strategy import Strategy

_PUBLISH_EVERY = 1.0  # seconds, at the least
_PUBLISH_SHARE = 0.02


@dataclass(frozen=True)
class Claim:
    trial: optuna.Trial
    graph: Graph
    folder: Path
    rerun: tuple[int, int] | None  # the leader's number, and which of its reruns this is

    @property
    def name(self) -> str:
        return (
            f"trial {self.trial.number}" if self.rerun is None else f"trial {self.rerun[0]}, rerun {self.rerun[1] + 1}"
        )


class TakenOver(Exception):
    """This worker was silent for too long, and another has its trial."""


@contextmanager
def quiet_optuna() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(before, optuna.logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


def _pruner(strategy: Strategy, epochs: int) -> optuna.pruners.BasePruner:
    if strategy.pruner == "none" or strategy.first_rung >= epochs:
        return optuna.pruners.NopPruner()
    if strategy.pruner == "hyperband":
        return optuna.pruners.HyperbandPruner(strategy.first_rung, epochs, reduction_factor=2)
    return optuna.pruners.SuccessiveHalvingPruner(strategy.first_rung, reduction_factor=2)


class Ledger:
    def __init__(
        self, folder: Path, name: str, storage: Storage, draws: Draws, strategy: Strategy, epochs: int
    ) -> None:
        assert strategy.trials is not None
        self.folder, self.draws, self.strategy, self.epochs, self.budget = (
            folder,
            draws,
            strategy,
            epochs,
            strategy.trials,
        )
        self._storage, self._lock = storage, lock_in(folder)
        self._began = (
            time.monotonic() - status(folder).seconds_spent
        )  # the time budget is the search's, not a command's
        self._deadline = self._began + 60 * strategy.minutes if strategy.minutes else float("inf")
        self._keys: set[str] = set()
        self._counted = 0
        self._active: set[int] = set()  # ids of the trials that this worker is running now
        self._used_up = False
        self._publish_at = 0.0
        self._epoch_seconds: float | None = None
        with self._locked(), quiet_optuna():
            self._backend = storage.open()
            options: dict[str, Any] = {"storage": self._backend, "direction": "maximize", "load_if_exists": True}
            options["sampler"] = optuna.samplers.RandomSampler()  # never asked: `draws` picks the parameters
            self.study = optuna.create_study(study_name=name, pruner=_pruner(strategy, epochs), **options)
            self.reruns = optuna.create_study(study_name=f"{name}-reruns", **options)
        self.lease = Lease(folder, strategy.lease)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock, self._storage.reporting_errors():
            yield

    @contextmanager
    def _owning(self, claim: Claim) -> Iterator[FrozenTrial]:
        with self._locked():
            trial = self._backend.get_trial(claim.trial._trial_id)
            if trial.state != TrialState.RUNNING or trial.user_attrs["worker"] != self.lease.worker:
                raise TakenOver
            yield trial

    def _graph(self, trial: FrozenTrial) -> Graph:
        known = trial.user_attrs.get("known")
        graph = self.draws.space.graph(trial.params) if known is None else self.draws.known[known].graph
        assert graph is not None
        return graph

    def _leaders(self, trials: list[FrozenTrial]) -> list[FrozenTrial]:
        complete = (trial for trial in trials if trial.state == TrialState.COMPLETE)
        return sorted(complete, key=lambda trial: (-(trial.value or 0), trial.number))[: self.strategy.leaders]

    def _wanted_reruns(self, trials: list[FrozenTrial]) -> list[tuple[int, int]]:
        leaders = self._leaders(trials)
        return [(t.number, k) for k in range(self.strategy.reruns) for t in leaders] if len(leaders) > 1 else []

    # Starting work.

    def claim(self) -> Claim | bool:
        """The next thing to run. Else True if other work is still running and may bring more, and False at the end."""
        with self._locked():
            trials, reruns = self.study.get_trials(deepcopy=False), self.reruns.get_trials(deepcopy=False)
            if orphan := self._adopt(self.study, running := self._running(trials)):
                return self._claim(orphan, trials[orphan.number], None)
            if started := self._start_trial(trials):
                return self._claim(started, self._backend.get_trial(started._trial_id), None)
            if running:
                return True
            if orphan := self._adopt(self.reruns, running := self._running(reruns)):
                number, k = orphan.user_attrs["rerun"]
                return self._claim(orphan, trials[number], (number, k))
            begun = {tuple(rerun.user_attrs["rerun"]) for rerun in reruns}
            for number, k in self._wanted_reruns(trials):
                if (number, k) not in begun:
                    return self._claim(self._create(self.reruns, {"rerun": [number, k]}), trials[number], (number, k))
            if not running:
                self._conclude(trials)
            return bool(running)

    @staticmethod
    def _running(trials: list[FrozenTrial]) -> list[FrozenTrial]:
        return [trial for trial in trials if trial.state == TrialState.RUNNING]

    def _claim(self, trial: optuna.Trial, of: FrozenTrial, rerun: tuple[int, int] | None) -> Claim:
        self._active.add(trial._trial_id)
        name = str(of.number) if rerun is None else f"{rerun[0]}-rerun{rerun[1]}"
        return Claim(trial, self._graph(of), self.folder / "trials" / name, rerun)

    def _adopt(self, study: optuna.Study, running: list[FrozenTrial]) -> optuna.Trial | None:
        owners = {trial.user_attrs["worker"] for trial in running} - {self.lease.worker}
        working = {owner for owner in owners if self.lease.is_working(owner)}
        for trial in running:
            if trial.user_attrs["worker"] not in working and trial._trial_id not in self._active:
                self._backend.set_trial_user_attr(trial._trial_id, "worker", self.lease.worker)
                return optuna.Trial(study, trial._trial_id)
        return None

    def _create(self, study: optuna.Study, attributes: Record, **picks: Any) -> optuna.Trial:
        """One write, so that a kill leaves a whole trial or none."""
        attributes = attributes | {"worker": self.lease.worker}
        template = optuna.trial.create_trial(state=TrialState.RUNNING, user_attrs=attributes, **picks)
        return optuna.Trial(study, self._backend.create_new_trial(study._study_id, template))

    def _start_trial(self, trials: list[FrozenTrial]) -> optuna.Trial | None:
        if len(trials) >= self.budget or (trials and time.monotonic() > self._deadline):
            return None
        self._keys.update(trial.user_attrs["key"] for trial in trials[self._counted :])
        self._counted = len(trials)
        # A fresh handle, because a study caches the trials that a sampler sees.
        learn_from = optuna.Study(self.study.study_name, self._backend) if self.strategy.sampler == "tpe" else None
        if (draw := self.draws.next(self._keys, learn_from, len(trials))) is None:
            self._used_up = True
            return None
        (self.folder / RESULT).unlink(missing_ok=True)  # the budget has been raised
        attributes = {"key": draw.key, "graph": draw.graph.to_dict(), "known": draw.known}
        distributions = {name: self.draws.distributions[name] for name in draw.params}
        return self._create(self.study, attributes, params=dict(draw.params), distributions=distributions)

    # Work in progress.

    def report(self, claim: Claim, epoch: int, value: float | None, seconds: float) -> bool:
        """Whether the trial goes on. A resumed trial passes again the rungs that it has already passed."""
        known = self._epoch_seconds
        self._epoch_seconds = seconds if known is None else 0.9 * known + 0.1 * seconds
        with self._owning(claim) as trial:
            if value is None or claim.rerun or epoch in trial.intermediate_values:
                return True
            claim.trial.report(value, epoch)
            if epoch == self.epochs or not claim.trial.should_prune():
                return True
            self._tell(claim, TrialState.PRUNED, value)
            return False

    def complete(self, claim: Claim, value: float, keep: Callable[[], None]) -> None:
        """`keep` writes the trial's weights, and is called if it is among the leaders."""
        with self._owning(claim):
            before = self._leaders(self.study.get_trials(deepcopy=False))
            worst = (before[-1].value or 0, -before[-1].number) if len(before) == self.strategy.leaders else (-1, 0)
            if leads := claim.rerun is None and (value, -claim.trial.number) > worst:
                keep()
            self._tell(claim, TrialState.COMPLETE, value, remove=not leads)
            if leads and len(before) == self.strategy.leaders:
                shutil.rmtree(self.folder / "trials" / str(before[-1].number), ignore_errors=True)

    def fail(self, claim: Claim, reason: str, epochs: int) -> None:
        with self._owning(claim):
            claim.trial.set_user_attr("failure", {"reason": reason, "epochs": epochs})
            self._tell(claim, TrialState.FAIL, None)

    def _tell(self, claim: Claim, state: TrialState, value: float | None, remove: bool = True) -> None:
        self._backend.set_trial_state_values(claim.trial._trial_id, state, None if value is None else [value])
        if remove:
            shutil.rmtree(claim.folder, ignore_errors=True)

    def release(self, claim: Claim) -> None:
        """If the trial is unfinished and still this worker's, the next claim takes it up again."""
        self._active.discard(claim.trial._trial_id)

    # Standings.

    def is_due(self) -> bool:
        """True once for each turn to publish."""
        due = time.monotonic() >= self._publish_at
        if due:
            self._publish_at = float("inf")
        return due

    def publish(self) -> SearchProgress:
        started = time.monotonic()
        with self._locked():
            record = self._standings(self.study.get_trials(deepcopy=False))
            write_record(self.folder / STANDINGS, record, compact=True)
        now = time.monotonic()
        self._publish_at = now + max(_PUBLISH_EVERY, (now - started) / _PUBLISH_SHARE)
        return progress_of(record)

    def _standings(self, trials: list[FrozenTrial]) -> Record:
        records = [_trial_record(trial) for trial in trials]
        reruns = [
            {"trial": number, "rerun": k, "state": rerun.state.name, "value": rerun.value}
            for rerun in self.reruns.get_trials(deepcopy=False)
            for number, k in [rerun.user_attrs["rerun"]]
        ]
        return {
            "best": None,
            "split": "validation",
            "measured_at": "last epoch",
            "budget": self.budget,
            "used_up": self._used_up,
            "seconds_spent": time.monotonic() - self._began,
            "seconds_left": self._seconds_left(records, reruns),
            "leaders": ranked([records[trial.number] for trial in self._leaders(trials)], reruns),
            "reruns": reruns,
            "agreement": [],
            "trials": records,
        }

    def _seconds_left(self, trials: list[Record], reruns: list[Record]) -> float | None:
        if self._epoch_seconds is None:
            return None
        running = [record for record in (*trials, *reruns) if record["state"] == "RUNNING"]
        pace = self._epoch_seconds / max(1, len(running), len(self._active))
        unstarted = 0 if self._used_up else max(0, self.budget - len(trials))
        searching = min(
            unstarted * self.strategy.mean_epochs(self.epochs) * pace, max(0, self._deadline - time.monotonic())
        )
        to_rerun = max(0, self.strategy.leaders * self.strategy.reruns - len(reruns))
        return searching + (to_rerun + len(running) / 2) * self.epochs * pace

    def _conclude(self, trials: list[FrozenTrial]) -> None:
        record = self._standings(trials)
        if (self.folder / RESULT).exists():  # concluded before, and nothing has been started since
            record["seconds_spent"] = status(self.folder).seconds_spent
        if not trials:
            raise InputError("the space holds no graph in which a label or a teacher reaches the target")
        if not record["leaders"]:
            reason = next((trial["reason"] for trial in record["trials"] if "reason" in trial), "")
            raise DivergedError(f"no trial finished; {reason}")
        best = record["leaders"][0]
        kept = {str(leader["number"]) for leader in record["leaders"]}
        for folder in (self.folder / "trials").glob("*"):  # what killed workers left
            if folder.name not in kept and re.fullmatch(r"\d+(-rerun\d+)?", folder.name):
                shutil.rmtree(folder, ignore_errors=True)
        self._graph(trials[best["number"]]).save(self.folder / "best.yaml")
        marks = [*self.strategy.rungs(self.epochs), self.epochs]
        final = {"best": best, "seconds_left": 0.0, "agreement": agreement(record["trials"], marks)}
        write_record(self.folder / RESULT, record | final, compact=True)


def _trial_record(trial: FrozenTrial) -> Record:
    record = {
        "number": trial.number,
        "state": trial.state.name,
        "value": trial.value,
        "epochs": trial.last_step or 0,
        "rungs": {str(epoch): value for epoch, value in trial.intermediate_values.items()},
        "graph": trial.user_attrs["graph"],
    }
    return record | trial.user_attrs.get("failure", {})
