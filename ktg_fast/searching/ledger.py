"""The study, as workers share it: what comes next, and what each trial scored.

Every change happens under one OS lock on the folder, which keeps the budget exact.
"""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import optuna
from optuna.trial import FrozenTrial, TrialState

from ..errors import DivergedError, InputError
from ..files import write_record
from ..graph import Graph
from ..jobs import RESULT, holding, lock_in
from ..lease import Lease
from ..training.records import TrainResult
from .draws import Draws
from .pace import Pace
from .pruning import Pruner
from .standings import STANDINGS, Record, SearchProgress, agreement, leading, progress_of, standings, status
from .storage import Storage
from .strategy import Strategy
from .studies import OwnedTrials, open_studies
from .trial_folders import TrialFolders

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Claim:
    study: OwnedTrials
    number: int  # in that study
    graph: Graph
    trial: int  # the trial's number, or for a rerun its leader's
    rerun: int | None  # which of the leader's reruns this is
    resumed: bool = False  # whether it has reached a rung before

    @property
    def name(self) -> str:
        return f"trial {self.trial}" + ("" if self.rerun is None else f", rerun {self.rerun + 1}")


class GiveWay(Exception):
    """The trial's verdict waits for an earlier trial that nobody is running, so that one must be taken up first."""


def _locked(method: "Callable[Concatenate[Ledger, P], T]") -> "Callable[Concatenate[Ledger, P], T]":
    """The method may be cut off by a lost connection, and is then called again."""

    @functools.wraps(method)
    def call(self: "Ledger", /, *args: P.args, **kwargs: P.kwargs) -> T:
        def attempt() -> T:
            with holding(self._lock):
                return method(self, *args, **kwargs)

        return self._storage.patiently(attempt, self._stop)

    return call


class Ledger:
    def __init__(
        self, folder: Path, storage: Storage, draws: Draws, strategy: Strategy, epochs: int, stop: threading.Event
    ) -> None:
        assert strategy.trials is not None
        self.folder, self.draws, self.strategy, self.budget = folder, draws, strategy, strategy.trials
        self._storage, self._lock, self._stop = storage, lock_in(folder), stop
        self._marks, self._pruner = [*strategy.rungs(epochs), epochs], Pruner(strategy, epochs, draws.seed)
        self.pace, self.folders = Pace(strategy, epochs, status(folder).seconds_spent), TrialFolders(folder)
        self._used_up = False
        self._join()

    @_locked
    def _join(self) -> None:
        self._backend = self._storage.open()
        studies = open_studies(self._backend, self.folder, self.strategy.leaders, self._storage.is_database)
        for study, keys in zip(studies, ({"worker", "key", "graph"}, {"worker", "rerun"}), strict=True):
            if not all(trial.user_attrs.keys() >= keys for trial in study.get_trials(deepcopy=False)):
                raise self._storage.damage()
        self.lease = Lease(self.folder, self.strategy.lease)
        self.trials, self.reruns = (OwnedTrials(study, self._backend, self.lease) for study in studies)

    def _graph(self, trial: FrozenTrial) -> Graph:
        known = trial.user_attrs.get("known")
        graph = self.draws.space.graph(trial.params) if known is None else self.draws.known[known].graph
        assert graph is not None
        return graph

    # Starting work.

    @_locked
    def claim(self) -> Claim | bool:
        """The next thing to run. Else True if other work is still running and may bring more, and False at the end."""
        trials, reruns = self.trials.all(), self.reruns.all()
        if trial := self.trials.adopt(trials) or self._start_trial(trials):
            self.trials.active.add(trial.number)
            return Claim(self.trials, trial.number, self._graph(trial), trial.number, None, bool(trial.last_step))
        if any(trial.state == TrialState.RUNNING for trial in trials):
            return True
        if rerun := self.reruns.adopt(reruns) or self._start_rerun(trials, reruns):
            self.reruns.active.add(rerun.number)
            number, k = rerun.user_attrs["rerun"]
            return Claim(self.reruns, rerun.number, self._graph(trials[number]), number, k)
        if not (running := any(rerun.state == TrialState.RUNNING for rerun in reruns)):
            self._conclude(trials)
        return running

    def _start_trial(self, trials: list[FrozenTrial]) -> FrozenTrial | None:
        if len(trials) >= self.budget or (trials and not self.pace.allowed):
            return None
        # A fresh handle, because a study caches the trials that a sampler sees.
        learn_from = optuna.Study(self.trials.name, self._backend) if self.strategy.sampler == "tpe" else None
        if (draw := self.draws.next({trial.user_attrs["key"] for trial in trials}, learn_from, len(trials))) is None:
            self._used_up = True
            return None
        (self.folder / RESULT).unlink(missing_ok=True)  # the budget has been raised
        self.folders.remove(len(trials))  # a study that was cut back leaves another trial's checkpoint there
        attributes = {"key": draw.key, "graph": draw.graph.to_dict(), "known": draw.known}
        distributions = {name: self.draws.distributions[name] for name in draw.params}
        return self.trials.create(attributes, params=dict(draw.params), distributions=distributions)

    def _start_rerun(self, trials: list[FrozenTrial], reruns: list[FrozenTrial]) -> FrozenTrial | None:
        leaders, begun = leading(trials, self.strategy.leaders), [rerun.user_attrs["rerun"] for rerun in reruns]
        wanted = ([leader.number, k] for k in range(self.strategy.reruns) for leader in leaders if len(leaders) > 1)
        return next((self.reruns.create({"rerun": pair}) for pair in wanted if pair not in begun), None)

    # Work in progress.

    @_locked
    def report(self, claim: Claim, epoch: int, value: float | None) -> None:
        trial = claim.study.owned(claim.number)
        if value is not None and claim.rerun is None and epoch not in trial.intermediate_values:
            claim.study.report(claim.number, epoch, value)

    @_locked
    def judge(self, claim: Claim) -> bool | None:
        """Whether the trial goes on past its last rung. None until another of this worker's trials has got further."""
        if not self._pruner.judges(trial := claim.study.owned(claim.number)):
            return True
        orphans = set(self.trials.orphans(trials := self.trials.all()))
        running = {rival.number for rival in trials if rival.state == TrialState.RUNNING}
        verdict = self._pruner.verdict(trial, trials, orphans | (running & self.trials.active))
        if isinstance(verdict, set):
            if verdict & orphans:
                raise GiveWay
            return None
        if not verdict:
            self._end(claim, TrialState.PRUNED, trial.intermediate_values[trial.last_step or 0])
        return verdict

    @_locked
    def complete(self, claim: Claim, value: float, keep: Callable[[], None]) -> None:
        """`keep` writes the trial's weights, and is called if it is among the leaders."""
        claim.study.owned(claim.number)
        last = leading(self.trials.all(), self.strategy.leaders)[self.strategy.leaders - 1 :]
        if claim.rerun is not None or any((value, -claim.number) < (t.value or 0, -t.number) for t in last):
            return self._end(claim, TrialState.COMPLETE, value)
        keep()
        claim.study.end(claim.number, TrialState.COMPLETE, value)
        for dethroned in last:
            self.folders.remove(dethroned.number)

    @_locked
    def fail(self, claim: Claim, failure: Record) -> None:
        claim.study.owned(claim.number)
        claim.study.note(claim.number, "failure", failure)
        self._end(claim, TrialState.FAIL, None)

    def _end(self, claim: Claim, state: TrialState, value: float | None) -> None:
        claim.study.end(claim.number, state, value)
        self.folders.remove(claim.trial, claim.rerun)

    def release(self, claim: Claim) -> None:
        """If the trial is unfinished and still this worker's, the next claim takes it up again."""
        claim.study.active.discard(claim.number)

    # Standings.

    @_locked
    def publish(self) -> SearchProgress:
        write_record(self.folder / STANDINGS, record := self._standings(self.trials.all()), compact=True)
        return progress_of(record)

    def _standings(self, trials: list[FrozenTrial]) -> Record:
        reruns = self.reruns.all()
        running = sum(trial.state == TrialState.RUNNING for trial in (*trials, *reruns))
        unstarted = 0 if self._used_up else max(0, self.budget - len(trials))
        return standings(trials, reruns, self.strategy.leaders) | {
            "budget": self.budget,
            "used_up": self._used_up,
            "seconds_spent": self.pace.spent,
            "seconds_left": self.pace.left(unstarted, running, len(reruns)),
        }

    def _conclude(self, trials: list[FrozenTrial]) -> None:
        record = self._standings(trials)
        if (self.folder / RESULT).exists():  # concluded before, and nothing has been started since
            record["seconds_spent"] = status(self.folder).seconds_spent
        if not trials:
            raise InputError("the space holds no graph in which a label or a teacher reaches the target")
        if not record["leaders"]:
            write_record(self.folder / STANDINGS, record, compact=True)
            first: Record = next((trial for trial in record["trials"] if "reason" in trial), {"reason": ""})
            raise (InputError if first.get("raised") else DivergedError)(f"no trial finished; {first['reason']}")
        best = record["leaders"][0]
        best["warnings"] = TrainResult.read(self.folders.of(best["number"])).warnings
        self.folders.keep_only(leader["number"] for leader in record["leaders"])
        self._graph(trials[best["number"]]).save(self.folder / "best.yaml")
        final = {"best": best, "seconds_left": 0.0, "agreement": agreement(record["trials"], self._marks)}
        write_record(self.folder / RESULT, record | final, compact=True)
