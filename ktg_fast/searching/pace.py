"""A search's time: how much is spent, over all its restarts, and how much is left."""

import time

from .strategy import Strategy


class Pace:
    def __init__(self, strategy: Strategy, epochs: int, spent_before: float) -> None:
        self._strategy, self._epochs, self._began = strategy, epochs, time.monotonic() - spent_before
        self._epoch_seconds: float | None = None

    @property
    def spent(self) -> float:
        return time.monotonic() - self._began

    @property
    def allowed(self) -> float:
        """For how much longer trials may start."""
        return max(0, 60 * (self._strategy.minutes or float("inf")) - self.spent)

    def observe(self, seconds: float) -> None:
        known = self._epoch_seconds
        self._epoch_seconds = seconds if known is None else 0.9 * known + 0.1 * seconds

    def left(self, unstarted: int, running: int, reruns_begun: int) -> float | None:
        if self._epoch_seconds is None:
            return None
        strategy, pace = self._strategy, self._epoch_seconds / max(1, running)
        searching = min(unstarted * strategy.mean_epochs(self._epochs) * pace, self.allowed)
        to_rerun = max(0, strategy.leaders * strategy.reruns - reruns_begun)
        return searching + (to_rerun + running / 2) * self._epochs * pace
