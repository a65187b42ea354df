"""Successive halving and Hyperband, decided so that the order in which trials reach a rung makes no difference.

A trial is ranked among those with lower numbers, as if they had run one after another.
"""

import functools
import random
from collections.abc import Container, Sequence

from optuna.trial import FrozenTrial

from ..seeding import derive_seed
from .strategy import Strategy


class Pruner:
    def __init__(self, strategy: Strategy, epochs: int, seed: int) -> None:
        self._rungs, self._shares, self._seed = strategy.rungs(epochs), strategy.brackets(epochs), seed
        self.bracket = functools.cache(self._bracket)

    def _bracket(self, number: int) -> int:
        """How many rungs the trial passes unjudged."""
        generator = random.Random(derive_seed(self._seed, "bracket", number))
        return generator.choices(list(self._shares), list(self._shares.values()))[0]

    def judges(self, trial: FrozenTrial) -> bool:
        return trial.last_step in self._rungs[self.bracket(trial.number) :]

    def verdict(self, trial: FrozenTrial, trials: Sequence[FrozenTrial], coming: Container[int]) -> bool | set[int]:
        """Whether it is in the better half at its last rung, or those of the `coming` trials that may yet decide it."""
        rung, bracket = trial.last_step or 0, self.bracket(trial.number)
        rivals = [rival for rival in trials[: trial.number] if self.bracket(rival.number) == bracket]
        values = [rival.intermediate_values[rung] for rival in rivals if rung in rival.intermediate_values]
        late = {rival.number for rival in rivals if rival.number in coming and rung not in rival.intermediate_values}
        better = sum(value > trial.intermediate_values[rung] for value in values)
        places = max(1, (len(values) + len(late) + 1) // 2)
        return better < places and (better + len(late) < places or late)
