"""A run's checkpoint. Data order, schedules and randomness all follow from the step, so they are not stored."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..files import remove_scratch, storing
from ..models.weights import DamagedFile, State, read_tensors, write_tensors

log = logging.getLogger(__name__)
SAVING_SHARE = 0.01  # of a run's time
_GUESSED_BYTES_A_SECOND = 2e8


@dataclass
class Snapshot:
    step: int
    history: list[dict[str, Any]]
    tensors: State

    def part(self, prefix: str) -> State:
        return {key.removeprefix(prefix): value for key, value in self.tensors.items() if key.startswith(prefix)}


class Checkpoint:
    """The newest snapshot, and the one before it in case the newest is damaged."""

    def __init__(self, folder: Path) -> None:
        self.newest, self.previous = folder / "checkpoint.safetensors", folder / "checkpoint.previous.safetensors"
        self._staged = folder / "checkpoint.next.safetensors"
        self._since = time.monotonic()
        self._cost: float | None = None

    def read(self) -> Snapshot | None:
        damage = None
        for path in (self.newest, self.previous):
            if path.exists():
                try:
                    tensors, metadata = read_tensors(path)
                except DamagedFile as error:
                    damage = error
                    continue
                if damage:
                    log.warning("%s; continuing from the checkpoint before it", damage)
                    self.newest.unlink()  # or the next save would keep it in place of the good one
                return Snapshot(metadata["step"], metadata["history"], tensors)
        if damage:
            raise DamagedFile(f"{damage}; delete it to train this run again from its start")
        return None

    def due(self, size: int) -> bool:
        cost = self._cost or 0.005 + size / _GUESSED_BYTES_A_SECOND
        return (time.monotonic() - self._since) * SAVING_SHARE > cost

    def write(self, snapshot: Snapshot, gathering: float) -> None:
        start = time.monotonic()
        remove_scratch(self._staged)
        write_tensors(self._staged, snapshot.tensors, {"step": snapshot.step, "history": snapshot.history})
        with storing(self.newest):
            if self.newest.exists():
                self.newest.replace(self.previous)
            self._staged.replace(self.newest)
        self._since = time.monotonic()
        self._cost = gathering + self._since - start

    def remove(self) -> None:
        remove_scratch(self._staged)
        for path in (self._staged, self.previous, self.newest):
            path.unlink(missing_ok=True)
