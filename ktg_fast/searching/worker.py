"""The worker loop. One machine, a batch cluster and a Dask cluster all run this."""

import logging
import uuid
from collections.abc import Sequence
from pathlib import Path

from ..errors import DivergedError, Interrupted
from ..jobs import enter, lock_in, read_job, record_job
from ..seeding import derive_seed
from ..training.checkpoint import Checkpoint
from ..training.events import Callback, Epoch
from ..training.fitting import Fitted, Run, fit
from ..training.results import write_result
from ..training.scheduler import Task, drive, pause, waited
from ..training.stages import teachers_for
from .draws import Draws
from .ledger import Claim, Ledger, TakenOver
from .plan import Plan, search_identity
from .storage import Storage
from .strategy import PAPER_TRIALS

log = logging.getLogger(__name__)
_LOOK_AGAIN = 0.2  # seconds


class Worker:
    def __init__(self, plan: Plan, folder: Path, storage: Storage, callbacks: Sequence[Callback] = ()) -> None:
        """Check the whole job, and record it in `folder` or match it with the record there."""
        self.setup, space, first = plan.prepare(folder / "teachers", callbacks)
        settings = self.setup.settings
        self.strategy = plan.strategy.model_copy(
            update={"trials": plan.strategy.trials or PAPER_TRIALS[settings.recipe]}
        )
        self.limit = self.setup.limit(self.strategy.parallel, space.possible_nodes(), len(space.nodes))
        self.folder, self._storage, self._draws = folder, storage, Draws(space, settings.seed, first)
        self._rungs = frozenset(self.strategy.rungs(settings.epochs))
        identity = search_identity(self.setup, space, first, self.strategy) | {"storage": repr(storage)}
        storage.check()
        with lock_in(folder):
            # Many searches may share a database, so each study's name is its own.
            enter(folder, "search", identity, self.setup.about | {"study": f"ktg-{uuid.uuid4().hex[:8]}"})
            if not (folder / "settings.yaml").exists():
                settings.model_copy(update={"device": "auto"}).save(folder / "settings.yaml")

    def run(self) -> None:
        """Work until the search is finished, by this worker or by others."""
        study, epochs = read_job(self.folder)["study"], self.setup.settings.epochs
        self.ledger = Ledger(self.folder, study, self._storage, self._draws, self.strategy, epochs)
        try:
            drive(self._job, self.limit, self.setup.stop)
        except Interrupted:
            self.ledger.publish()
            raise
        finally:
            self.ledger.lease.end()

    def _job(self) -> Task[bool]:
        claim = yield from waited(self.setup.background(self.ledger.claim))
        if isinstance(claim, Claim):
            try:
                yield from self._trial(claim)
            except TakenOver:
                log.warning("%s went to another worker while this one was silent", claim.name)
            finally:
                self.ledger.release(claim)
        elif claim:
            yield from pause(_LOOK_AGAIN)
        yield from self._publish()
        return bool(claim)

    def _publish(self) -> Task[None]:
        if self.ledger.is_due():
            self.setup.emit((yield from waited(self.setup.background(self.ledger.publish))))

    def _seed(self, claim: Claim) -> int:
        """Trials share a seed, so that they differ by their graphs. A rerun's is fresh, and shared by the leaders."""
        seed = self.setup.settings.seed
        if claim.rerun:
            return derive_seed(seed, "rerun", claim.rerun[1])
        return seed if self.strategy.shared_seeds else derive_seed(seed, "trial", claim.trial.number)

    def _trial(self, claim: Claim) -> Task[None]:
        setup, ledger, seed, reached = self.setup, self.ledger, self._seed(claim), 0

        def report(history: list[Epoch]) -> Task[bool]:
            nonlocal reached
            last, reached = history[-1], len(history)
            goes_on = yield from waited(setup.background(ledger.report, claim, last.epoch, last.accuracy, last.seconds))
            yield from self._publish()
            return goes_on

        try:
            teachers = yield from teachers_for(setup, claim.graph, setup.settings.seed)
            rungs = frozenset() if claim.rerun else self._rungs
            fitted = yield from fit(setup, Run(claim.name, claim.graph, seed, claim.folder, teachers, rungs, report))
        except DivergedError as error:
            yield from waited(setup.background(ledger.fail, claim, str(error), reached))
            return
        if fitted.weights:
            value = fitted.history[-1].accuracy
            assert value is not None
            yield from waited(setup.background(ledger.complete, claim, value, lambda: self._keep(claim, seed, fitted)))

    def _keep(self, claim: Claim, seed: int, fitted: Fitted) -> None:
        """A leader's folder is a finished run, which `evaluate`, `predict` and `export` take."""
        graph = claim.graph
        record_job(claim.folder, "train", {"trial": claim.trial.number}, self.setup.about | {"graph": graph.in_full()})
        graph.save(claim.folder / "graph.yaml")
        write_result(self.setup, graph, seed, fitted, claim.folder)
        Checkpoint(claim.folder).remove()
