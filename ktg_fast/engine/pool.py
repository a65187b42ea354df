"""Slots outlive their trials, so that a new trial builds, compiles and captures nothing."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from ..errors import InputError
from ..graph import Graph, Optimization
from ..loss.maps import common_size
from ..models import Network, Traits
from .executor import Executor
from .slot import Batches, Slot, SlotSpec
from .updater import baked_in

log = logging.getLogger(__name__)


def map_size(name: str, traits: Traits) -> tuple[int, int]:
    if traits.map_size is None:
        raise InputError(f'node "{name}": has an attention edge but no feature map; name a `layer` that gives one')
    return traits.map_size


def slot_specs(
    graph: Graph,
    models: Mapping[str, tuple[str, object, Traits]],
    optimization: Mapping[str, Optimization],
    compiled: Collection[str] = (),
) -> list[SlotSpec]:
    """A spec for each node. `models` gives each node's model: its name, its identity and its traits."""
    sizes = {name: map_size(name, models[name][2]) for name in graph.attending}
    common = common_size(graph.attention.windows, sizes.values()) if sizes else None
    trained, own_losses = graph.trained, graph.has_custom_losses
    return [
        SlotSpec(
            *models[name],
            optimization=baked_in(optimization[name]) if name in trained else None,
            batch_stats=node.batch_stats and name not in trained,
            map_size=common if name in sizes else None,
            power=graph.attention.power if name in sizes else 2.0,
            through_autograd=own_losses,
            compiled=name in compiled,
        )
        for name, node in graph.nodes.items()
    ]


def explain_slowness(slot: Slot, executor: Executor) -> str | None:
    if executor.captures and slot.spec.traits.obstacle:
        return f"{slot.spec.name} is slower because it cannot be captured: {slot.spec.traits.obstacle}"
    if executor.captures and slot.updater and not slot.updater.replayable:
        return f"{slot.spec.name} is slower because its optimizer cannot be captured; SGD, Adam and AdamW can"
    return None


class SlotPool:
    def __init__(self, executor: Executor, batches: Batches) -> None:
        self.executor, self.batches = executor, batches
        self.built = 0
        self._idle: dict[SlotSpec, list[Slot]] = defaultdict(list)
        self._said: set[str] = set()

    def take(self, spec: SlotSpec, build: Callable[[], Network]) -> Slot:
        if idle := self._idle[spec]:
            return idle.pop()
        slot = Slot(spec, build(), self.batches, self.executor)
        self.built += 1
        if (reason := explain_slowness(slot, self.executor)) and reason not in self._said:
            self._said.add(reason)
            log.warning("%s", reason)
        return slot

    def give_back(self, slot: Slot) -> None:
        if not slot.spec.traits.obstacle:  # a model that keeps state in Python would carry it into the next trial
            self._idle[slot.spec].append(slot)

    def shrink(self) -> None:
        """Free the idle slots."""
        self._idle.clear()
