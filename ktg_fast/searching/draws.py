"""Which graph comes next: known graphs first, then the sampler's distinct, useful draws."""

import math
import random
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import optuna

from ..graph import Graph
from ..seeding import derive_seed
from .canonical import graph_key
from .space import Params, Space

GIVE_UP_AFTER = 100_000  # draws in a row that bring nothing new
_TPE_TRIES = 8


class Draw(NamedTuple):
    graph: Graph
    key: str
    params: Params
    known: int | None = None  # its place among the known graphs


def shuffled_params(space: Space, seed: int) -> Iterator[dict[str, Any]]:
    """Every combination of picks exactly once, in a seeded order: a Fisher–Yates shuffle that runs lazily."""
    size = math.prod(map(len, space.parameters.values()))
    generator, moved = random.Random(derive_seed(seed, "draws")), dict[int, int]()
    for position in range(size):
        other = generator.randrange(position, size)
        number, moved[other] = moved.get(other, other), moved.pop(position, position)
        params = {}
        for name, values in space.parameters.items():
            number, pick = divmod(number, len(values))
            params[name] = values[pick]
        yield params


class Draws:
    def __init__(self, space: Space, seed: int, known: Sequence[Graph] = ()) -> None:
        self.space, self.seed = space, seed
        self.known = [Draw(graph, graph_key(graph), {}, place) for place, graph in enumerate(known)]
        self.distributions: dict[str, optuna.distributions.BaseDistribution] = {
            name: optuna.distributions.CategoricalDistribution(values) for name, values in space.parameters.items()
        }
        self._sequence = shuffled_params(space, seed)
        self._ahead: Draw | None = None

    def _draw(self, params: Params) -> Draw | None:
        graph = self.space.graph(params)
        return None if graph is None else Draw(graph, graph_key(graph), params)

    def next(self, taken: Container[str], learn_from: optuna.Study | None = None, number: int = 0) -> Draw | None:
        """A graph whose key is not `taken`, or None once the space is used up. With a study, TPE picks it."""
        if known := next((draw for draw in self.known if draw.key not in taken), None):
            return known
        if learn_from is not None:
            seed = derive_seed(self.seed, "tpe", number) % 2**32
            sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=False)
            blank = optuna.trial.create_trial(state=optuna.trial.TrialState.RUNNING)
            for _ in range(_TPE_TRIES):
                params = sampler.sample_relative(learn_from, blank, self.distributions)  # empty until it has data
                if params and (draw := self._draw(params)) and draw.key not in taken:
                    return draw
        for _ in range(GIVE_UP_AFTER):
            if self._ahead and self._ahead.key not in taken:
                return self._ahead
            if (picks := next(self._sequence, None)) is None:
                break
            self._ahead = self._draw(picks)
        self._sequence, self._ahead = iter(()), None
        return None
