"""A run's state, and its checkpoint. Data order, schedules and randomness follow from the step, so are not stored."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from torch import Tensor

from ..files import remove_scratch, storing
from ..models.weights import DamagedFile, State, read_tensors, write_tensors
from .events import Epoch

log = logging.getLogger(__name__)
SAVING_SHARE = 0.01  # of a run's time
_GUESSED_BYTES_A_SECOND = 2e8


@dataclass(frozen=True)
class RunState:
    """A run, paused after any step. Its tensors are copies on the host."""

    step: int
    history: tuple[Epoch, ...]
    tensors: State
    predictions: Mapping[str, Tensor] = field(default_factory=dict)  # at the last evaluation, if it was in this process

    @classmethod
    def of(
        cls, step: int, history: Sequence[Epoch], parts: Mapping[str, State], predictions: Mapping[str, Tensor]
    ) -> "RunState":
        named = {
            prefix + key: x.detach().to("cpu", copy=True) for prefix, part in parts.items() for key, x in part.items()
        }
        return cls(step, tuple(history), named, predictions)

    def part(self, prefix: str) -> State:
        return {key.removeprefix(prefix): value for key, value in self.tensors.items() if key.startswith(prefix)}


class Checkpoint:
    """The newest state, and the one before it in case the newest is damaged."""

    def __init__(self, folder: Path, size: int = 0) -> None:
        """`size` is about how many bytes one takes."""
        self.newest, self.previous = folder / "checkpoint.safetensors", folder / "checkpoint.previous.safetensors"
        self._staged = folder / "checkpoint.next.safetensors"
        self._since = time.monotonic()
        self._cost = 0.005 + size / _GUESSED_BYTES_A_SECOND

    def read(self) -> RunState | None:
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
                return RunState(metadata["step"], tuple(Epoch(**epoch) for epoch in metadata["history"]), tensors)
        if damage:
            raise DamagedFile(f"{damage}; delete it to train this run again from its start")
        return None

    def is_due(self) -> bool:
        return (time.monotonic() - self._since) * SAVING_SHARE > self._cost

    def write(self, state: RunState, gathering: float) -> None:
        start = time.monotonic()
        remove_scratch(self._staged)
        write_tensors(self._staged, state.tensors, {"step": state.step, "history": list(map(asdict, state.history))})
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
