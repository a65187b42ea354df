"""A search's Optuna studies, and who owns each running trial. Callers hold the folder's lock."""

import functools
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from ..files import write_record
from ..jobs import JOB, RESULT, read_job
from ..lease import Lease, anyone_alive
from .standings import Record, leading, status
from .trial_folders import TrialFolders


class TakenOver(Exception):
    """This worker was silent for too long, and another has its trial."""


def new_name() -> str:
    """Many searches may share a database, so each study's name is its own."""
    return f"ktg-{uuid.uuid4().hex[:8]}"


@contextmanager
def _quiet() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(before, optuna.logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


def _open(backend: BaseStorage, name: str) -> tuple[optuna.Study, optuna.Study]:
    """The study of the trials, and that of the reruns. Their samplers and pruners are never asked."""
    options: dict[str, Any] = {"storage": backend, "direction": "maximize", "load_if_exists": True}
    options["sampler"] = optuna.samplers.RandomSampler()
    with _quiet():
        trials, reruns = (optuna.create_study(study_name=name + end, **options) for end in ("", "-reruns"))
    return trials, reruns


def open_studies(backend: BaseStorage, folder: Path, leaders: int, shared: bool) -> tuple[optuna.Study, optuna.Study]:
    """In a `shared` storage a study belongs to one folder, wherever that moves. A copy gets a study of its own."""
    job = read_job(folder)
    studies = _open(backend, job["study"])
    if not shared or anyone_alive(folder):  # another machine may see this very folder under another inode
        return studies
    here = {"path": str(folder.resolve()), "inode": str(folder.stat().st_ino)}
    home = studies[0].user_attrs.get("folder", here)
    if home["inode"] != here["inode"] or (home["path"] != here["path"] and Path(home["path"], JOB).exists()):
        known, folders = status(folder), TrialFolders(folder)  # the original may have gone on since
        trials, reruns = studies[0].trials[: len(known.trials)], studies[1].trials[: len(known.reruns)]
        for trial in leading(trials, leaders):
            if not (folders.of(trial.number) / RESULT).exists():  # its weights are only in the original
                trial.state, trial.values, trial.datetime_complete = TrialState.RUNNING, None, None
        studies = _open(backend, name := new_name())
        studies[0].add_trials(trials)
        studies[1].add_trials(reruns)
        write_record(folder / JOB, job | {"study": name})
    studies[0].set_user_attr("folder", here)
    return studies


class OwnedTrials:
    """One study, as one worker sees it. Only its present owner changes a trial, so one that wakes late is harmless."""

    def __init__(self, study: optuna.Study, backend: BaseStorage, lease: Lease) -> None:
        self.name, self._backend, self._lease = study.study_name, backend, lease
        self.active: set[int] = set()  # the numbers that this worker is running now

    @functools.cached_property
    def _study(self) -> int:
        return self._backend.get_study_id_from_name(self.name)

    def _id(self, number: int) -> int:
        return self._backend.get_trial_id_from_study_id_trial_number(self._study, number)

    def all(self) -> list[FrozenTrial]:
        return self._backend.get_all_trials(self._study, deepcopy=False)

    def owned(self, number: int) -> FrozenTrial:
        trial = self._backend.get_trial(self._id(number))
        if trial.state != TrialState.RUNNING or trial.user_attrs["worker"] != self._lease.worker:
            raise TakenOver
        return trial

    def orphans(self, trials: list[FrozenTrial]) -> list[int]:
        """The unfinished trials that nobody is running."""
        owners = {t.number: t.user_attrs["worker"] for t in trials if t.state == TrialState.RUNNING}
        working = set(filter(self._lease.is_working, set(owners.values()) - {self._lease.worker}))
        return [number for number, owner in owners.items() if owner not in working and number not in self.active]

    def adopt(self, trials: list[FrozenTrial]) -> FrozenTrial | None:
        for number in self.orphans(trials):
            self.note(number, "worker", self._lease.worker)
            return trials[number]
        return None

    def create(self, attributes: Record, **picks: Any) -> FrozenTrial:
        """One write, so that a kill leaves a whole trial or none."""
        attributes = attributes | {"worker": self._lease.worker}
        template = optuna.trial.create_trial(state=TrialState.RUNNING, user_attrs=attributes, **picks)
        return self._backend.get_trial(self._backend.create_new_trial(self._study, template))

    def note(self, number: int, key: str, value: Any) -> None:
        self._backend.set_trial_user_attr(self._id(number), key, value)

    def report(self, number: int, epoch: int, value: float) -> None:
        self._backend.set_trial_intermediate_value(self._id(number), epoch, value)

    def end(self, number: int, state: TrialState, value: float | None) -> None:
        self._backend.set_trial_state_values(self._id(number), state, None if value is None else [value])
