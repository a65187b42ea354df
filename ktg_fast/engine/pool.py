"""Slots outlive their trials, so that a new trial builds, compiles and captures nothing."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch

from ..errors import InputError
from ..graph import Graph, Optimization
from ..hardware import core_count
from ..loss.maps import common_size
from ..models import Network, Traits
from .cpu import CpuExecutor
from .cuda import CudaExecutor
from .executor import Executor
from .slot import Batches, Slot, SlotSpec
from .updater import baked_in

log = logging.getLogger(__name__)
_BUSY_ENOUGH = 0.9  # about the share of two cores that one node's own threads put to use


def executor_for(device: torch.device, alone: Sequence[SlotSpec] = ()) -> Executor:
    """On a CPU, the nodes of a graph that runs `alone` share the cores, or take turns if sharing would leave some idle.

    The thread count decides the order of sums, so in a job that runs many graphs every node gets one thread.
    """
    if device.type == "cuda":
        return CudaExecutor(device)
    if not alone:
        return CpuExecutor()
    costs = [max(1, spec.traits.values) * (3 if spec.optimization else 1) for spec in alone]
    threads = max(1, core_count() // len(costs))
    busy = sum(costs) / (len(costs) * max(costs)) * min(1, threads * len(costs) / core_count())
    side_by_side = len(costs) > 1 and busy >= _BUSY_ENOUGH and not alone[0].through_autograd
    return CpuExecutor(threads if side_by_side else None)


def map_size(name: str, traits: Traits) -> tuple[int, int]:
    if traits.map_size is None:
        raise InputError(f'node "{name}": has an attention edge but no feature map; name a `layer` that gives one')
    return traits.map_size


def slot_specs(
    graph: Graph, models: Mapping[str, tuple[str, object, Traits]], optimization: Mapping[str, Optimization]
) -> list[SlotSpec]:
    """A spec for each node. `models` gives each node's model: its name, its identity and its traits."""
    sizes = {name: map_size(name, models[name][2]) for name in graph.attending}
    common = common_size(graph.attention.windows, sizes.values()) if sizes else None
    trained, own_losses = graph.trained, graph.has_own_losses
    return [
        SlotSpec(
            *models[name],
            optimization=baked_in(optimization[name]) if name in trained else None,
            batch_stats=node.batch_stats and name not in trained,
            map_size=common if name in sizes else None,
            power=graph.attention.power if name in sizes else 2.0,
            through_autograd=own_losses,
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
        self._busy: Counter[object] = Counter()  # by stream
        self._said: set[str] = set()

    def take(self, spec: SlotSpec, build: Callable[[], Network]) -> Slot:
        if idle := self._idle[spec]:
            slot = min(idle, key=lambda slot: self._busy[slot.stream])
            idle.remove(slot)
        else:
            slot = Slot(spec, build(), self.batches, self.executor)
            self.built += 1
            if (reason := explain_slowness(slot, self.executor)) and reason not in self._said:
                self._said.add(reason)
                log.warning("%s", reason)
        self._busy[slot.stream] += 1
        return slot

    def give_back(self, slot: Slot, reusable: bool = True) -> None:
        self._busy -= Counter([slot.stream])
        if reusable:
            self._idle[slot.spec].append(slot)
        else:
            slot.stream.close()

    def shrink(self) -> None:
        """Free the idle slots."""
        for slots in self._idle.values():
            while slots:
                slots.pop().stream.close()
