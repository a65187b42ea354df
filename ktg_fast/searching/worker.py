"""The worker loop. One machine, a batch cluster and a Dask cluster all run this."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from ..errors import DeviceError, DivergedError, InputError, Interrupted, KtgError, StorageError, first_line
from ..jobs import enter, holding, lock_in, record_job
from ..models.weights import DamagedFile
from ..seeding import derive_seed
from ..training.checkpoint import RunState
from ..training.events import Callback, Epoch
from ..training.fitting import Run, fit
from ..training.pretraining import starting_weights
from ..training.results import save_settings, write_result
from ..training.runtime import Runtime
from ..training.scheduler import Task, drive, pause, waited
from .draws import Draws
from .ledger import Claim, GiveWay, Ledger
from .request import Search
from .storage import Storage
from .studies import TakenOver, new_name

log = logging.getLogger(__name__)
MOST_ERRORS = 20  # trials in a row that raise, with no epoch finished between them
_LOOK_AGAIN = 0.2  # seconds
_PUBLISH_EVERY = 1.0  # seconds, at the least
_PUBLISH_SHARE = 0.02


class Worker:
    def __init__(self, search: Search, folder: Path, storage: Storage, callbacks: Sequence[Callback] = ()) -> None:
        """Record the search in `folder`, or match it with the record there."""
        self.job, self.strategy, self.folder, self._storage = search.job, search.strategy, folder, storage
        self._callbacks = callbacks
        self._from_callback: Exception | None = None
        self.runtime, settings = Runtime(self.job, [self._emit]), self.job.settings
        self.limit = self.runtime.limit(self.strategy.parallel, len(search.space.nodes))
        self._draws = Draws(search.space, settings.seed, search.first)
        self._rungs = frozenset(self.strategy.rungs(settings.epochs))
        storage.check()
        with holding(lock_in(folder)):
            identity = search.identity | {"storage": repr(storage)}
            enter(folder, "search", identity, self.job.metadata(folder) | {"study": new_name()})
            if not (folder / "settings.yaml").exists():
                save_settings(self.job, folder, settings.seed)

    def _emit(self, event: object) -> None:
        try:
            for callback in self._callbacks:
                callback(event)
        except Exception as error:
            self._from_callback = error  # it passes through a trial, but is not that trial's fault
            raise

    def run(self) -> None:
        """Work until the search is finished, by this worker or by others."""
        epochs, stop = self.job.settings.epochs, self.runtime.stop
        self.ledger = Ledger(self.folder, self._storage, self._draws, self.strategy, epochs, stop)
        self._first_limit, self._errors, self._publish_at = self.limit.now, 0, 0.0
        self._news: Future[None] = Future()  # done once a trial has reached a rung or ended
        with closing(self.ledger.lease):
            try:
                drive(self._next_trial, self.limit, stop)
            except Interrupted:
                self.ledger.publish()
                raise

    def _ask(self, *call: Any) -> Task[Any]:
        return waited(self.runtime.background(*call))

    def _announce(self) -> None:
        news, self._news = self._news, Future()
        news.set_result(None)

    def _next_trial(self) -> Task[bool]:
        claim = yield from self._ask(self.ledger.claim)
        if isinstance(claim, Claim):
            try:
                yield from self._attempt(claim)
            except TakenOver:
                log.warning("%s went to another worker while this one was silent", claim.name)
            except GiveWay:
                pass
            finally:
                self.ledger.release(claim)
                self._announce()
        elif claim:
            yield from pause(_LOOK_AGAIN)
        yield from self._publish()
        return bool(claim)

    def _publish(self) -> Task[None]:
        def publish() -> object:
            started, progress, now = time.monotonic(), self.ledger.publish(), time.monotonic()
            self._publish_at = now + max(_PUBLISH_EVERY, (now - started) / _PUBLISH_SHARE)
            return progress

        if time.monotonic() >= self._publish_at:
            self._publish_at = float("inf")
            self.runtime.emit((yield from self._ask(publish)))

    def _seed(self, claim: Claim) -> int:
        """Trials share a seed, so that they differ by their graphs. A rerun's is fresh, and shared by the leaders."""
        seed = self.job.settings.seed
        if claim.rerun is not None:
            return derive_seed(seed, "rerun", claim.rerun)
        return seed if self.strategy.shared_seeds else derive_seed(seed, "trial", claim.trial)

    def _attempt(self, claim: Claim) -> Task[None]:
        """Run a trial. Whatever its own graph, models or losses raise fails that trial alone."""
        epochs = list[Epoch]()
        try:
            return (yield from self._trial(claim, epochs))
        except Exception as error:
            not_the_trials = StorageError | DeviceError | DamagedFile | TakenOver | GiveWay
            if error is self._from_callback or isinstance(error, not_the_trials):
                raise
            reason = str(error) if isinstance(error, KtgError) else f"{type(error).__name__}: {first_line(error)}"
            if too_large := isinstance(error, torch.OutOfMemoryError):
                if not self.limit.failures_alone:
                    raise  # it runs again, with fewer beside it
                reason = "its graph does not fit the device; lower --batch-size or --image-size"
            raised, spent = not isinstance(error, DivergedError), isinstance(error, torch.AcceleratorError)
        if too_large:  # so the others were not too many
            self.limit.on_memory()
            self.limit.now = self._first_limit
        failure = {"reason": reason, "epochs": len(epochs)} | ({"raised": True} if raised else {})
        yield from self._ask(self.ledger.fail, claim, failure)
        if raised:
            self._errors += 1
            log.warning("%s failed: %s", claim.name, reason)
        if spent or self._errors >= MOST_ERRORS:
            yield from self._ask(self.ledger.publish)
            what = "the device can run nothing more" if spent else f"{self._errors} trials in a row failed"
            raise InputError(f"{what}, so the search has stopped. The last was {claim.name}: {reason}")

    def _survives(self, claim: Claim) -> Task[bool]:
        """A trial that is stopped while it waits for its verdict gets that when it is taken up again."""
        while True:
            news = self._news
            verdict = yield from self._ask(self.ledger.judge, claim)
            if verdict is not None or self.runtime.stop.is_set():
                return verdict is not False
            yield news

    def _trial(self, claim: Claim, epochs: list[Epoch]) -> Task[None]:
        job, runtime, ledger, seed = self.job, self.runtime, self.ledger, self._seed(claim)
        rungs, folder = self._rungs if claim.rerun is None else frozenset(), ledger.folders.of(claim.trial, claim.rerun)

        def report(history: list[Epoch]) -> Task[bool]:
            epochs[:], last, self._errors = history, history[-1], 0
            ledger.pace.observe(last.seconds)
            yield from self._ask(ledger.report, claim, last.epoch, last.accuracy)
            self._announce()
            goes_on = last.epoch not in rungs or (yield from self._survives(claim))
            yield from self._publish()
            return goes_on

        if claim.resumed and (not (yield from self._survives(claim)) or runtime.stop.is_set()):
            return
        plan, teachers = job.plan(claim.graph), self.folder / "teachers"
        starts = yield from starting_weights(
            job, runtime, plan, seed, job.settings.seed, None, teachers, self.strategy.lease
        )
        run = Run(claim.name, plan, starts, seed, job.settings.epochs, folder, rungs, report)
        if state := (yield from fit(runtime, run)):
            yield from self._ask(
                ledger.complete, claim, state.history[-1].accuracy, lambda: self._keep(claim, run, state)
            )

    def _keep(self, claim: Claim, run: Run, state: RunState) -> None:
        """A leader's folder is a finished run, which `evaluate`, `predict` and `export` take."""
        metadata = self.job.metadata(run.folder) | {"graph": claim.graph.in_full()}
        record_job(run.folder, "train", {"trial": claim.trial}, metadata)
        claim.graph.save(run.folder / "graph.yaml")
        write_result(self.job, run, state)
