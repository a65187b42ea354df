"""Slots outlive their trials, so that a new trial builds, compiles and captures nothing."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from .executor import Executor
from .lane import Lane
from .plan import SlotSpec, StepPlan
from .slot import Batches, Slot
from .terms import Terms

log = logging.getLogger(__name__)


class SlotPool:
    def __init__(
        self,
        executor: Executor,
        batches: Batches,
        choose_kernels: Callable[[SlotSpec], SlotSpec] = lambda spec: spec,
        borrowed: bool = False,
    ) -> None:
        """If the networks are `borrowed`, they and the registered terms are the caller's, and train in place."""
        self.executor, self.batches, self._borrowed = executor, batches, borrowed
        self._choose_kernels = choose_kernels
        self._idle: dict[SlotSpec, list[Slot]] = defaultdict(list)
        self._said: set[str] = set()

    @contextmanager
    def lane(self, plan: StepPlan, seed: int) -> Iterator[tuple[Lane, Sequence[Slot]]]:
        """A lane for `plan`, and its slots. They are yet to be loaded."""
        slots: list[Slot] = []
        lane, sound = None, True
        try:
            slots.extend(map(self._take, map(self._choose_kernels, plan.slots)))
            modules, size, device = [slot.network.module for slot in slots], self.batches.size, self.executor.device
            terms = Terms(plan, size, device, seed, modules, copies=not self._borrowed) if plan.terms else None
            lane = Lane(plan, slots, self.batches, self.executor, terms)
            yield lane, slots
        finally:
            if lane is not None:
                try:
                    lane.join().result()
                except Exception:  # already on its way up; here it only says that the slots are spent
                    sound = False
                lane.close()
            for slot in slots:
                if sound and not slot.traits.obstacle:  # a model that keeps state in Python would carry it on
                    self._idle[slot.spec].append(slot)

    def _take(self, spec: SlotSpec) -> Slot:
        if idle := self._idle[spec]:
            return idle.pop()
        slot = Slot(spec, self.batches, self.executor, self._borrowed)
        reason = slot.traits.obstacle and f"it cannot be captured: {slot.traits.obstacle}"
        if not reason and slot.optimizer and not slot.optimizer.replayable:
            reason = "its optimizer cannot be captured; SGD, Adam and AdamW can"
        if (
            self.executor.captures
            and reason
            and (line := f"{spec.model.name} is slower because {reason}") not in self._said
        ):
            self._said.add(line)
            log.warning("%s", line)
        return slot

    def shrink(self) -> None:
        """Free the idle slots."""
        self._idle.clear()
        self.executor.release_memory()
