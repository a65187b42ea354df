"""A lane: one graph on its slots, with a stream for each, and one for the batch and the loss.

    batch ──┬─ slot: forward ─┐        ┌─ slot: backward and update
            ├─ slot: forward ─┼─ loss ─┼─ slot: backward and update
            └─ slot: forward ─┘        └─ (frozen: nothing)

Nothing here makes the host wait. Only buffers that live as long as the lane cross streams.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from ..data.feed import Fill
from ..graph import Graph
from ..loss import GraphLoss
from ..loss.backend import LossInputs
from .executor import Event, Executor
from .slot import Slot


def filling(inputs: Tensor, labels: Tensor | None) -> Fill:
    """A ready-made batch. For evaluation it may be short."""

    def fill(inputs_out: Tensor, labels_out: Tensor | None) -> None:
        inputs_out[: len(inputs)].copy_(inputs)
        if labels_out is not None and labels is not None:
            labels_out.copy_(labels)

    return fill


class Lane:
    def __init__(
        self,
        graph: Graph,
        slots: Sequence[Slot],
        executor: Executor,
        label_smoothing: float | Mapping[str, float] = 0,
    ) -> None:
        self.graph, self.slots = graph, list(slots)
        self.loss = GraphLoss(graph, executor.loss_backend, label_smoothing)
        self.width = len(graph.edges) + len(slots) + 1  # of a step's readings: edges' losses, then accuracies
        device, batches = executor.device, slots[0].batches
        self._through_autograd = graph.has_custom_losses
        self._names = graph.names
        self.inputs, self.evaluation_inputs = map(torch.zeros_like, (slots[0].inputs, slots[0].evaluation_inputs))

        # Logits, auxiliary logits and maps, stacked as the loss reads them, and the way to and from each slot.
        routes = [(kind, n) for kind in range(3) for n, slot in enumerate(slots) if slot.outputs[kind] is not None]
        self._outputs = [_present(slots[n].outputs[kind]) for kind, n in routes]
        stacks = {
            kind: out.new_zeros(len(slots), *out.shape) for (kind, _), out in zip(routes, self._outputs, strict=True)
        }
        self._rows = [stacks[kind][n] for kind, n in routes]
        self._returns = [(kind, n) for kind, n in routes if slots[n].trained]
        self._gradients = [_present(slots[n].gradients[kind]) for kind, n in self._returns]
        self._batch = LossInputs(
            stacks[0],
            stacks.get(1),
            stacks.get(2),
            labels=torch.zeros(batches.size, dtype=torch.int64, device=device),
            progress=torch.zeros((), dtype=torch.float32, device=device),
            aux_nodes=tuple(n for kind, n in routes if kind == 1),
        )
        self._graded = self.loss.on(device).bind(self._batch)
        self._executor = executor
        self._take_streams()

    def _take_streams(self) -> None:
        self.stream = self._executor.stream(for_lane=True)
        self._streams = [self._executor.stream() for _ in self.slots]

    def close(self) -> None:
        """Call it after a `join` has passed."""
        for stream in (self.stream, *reversed(self._streams)):
            stream.close()

    def renew_streams(self) -> None:
        """After a `join` has passed, leave any stream that is shared for one that has since become idle."""
        self.close()
        self._take_streams()

    def step(
        self, fill: Fill, progress: float, rates: Sequence[float], seeds: Sequence[int], readings: Tensor
    ) -> Event:
        """Enqueue a training step. Once the event has passed, `readings` is filled; updates may still be running."""
        self.stream.run("batch", fill, self.inputs, self._batch.labels)
        if self._through_autograd:
            self.stream.run("step", self._step_through_autograd, progress, rates, seeds, readings)
            return self.stream.record()
        self._fan_out("forward", [(n, slot.forward, (self.inputs, seeds[n])) for n, slot in enumerate(self.slots)])
        self.stream.run("loss", self._grade, progress, readings)
        graded = self.stream.record()
        for name, slot, stream, rate in zip(self._names, self.slots, self._streams, rates, strict=True):
            if slot.trained:
                stream.wait(graded)
                stream.run(f"backward {name}", slot.backward, rate)
        return graded

    def evaluate(self, fill: Fill, outs: Mapping[int, Tensor]) -> Event:
        """Enqueue one evaluation batch. Node n's first logits go to `outs[n]`."""
        self.stream.run("batch", fill, self.evaluation_inputs, None)
        self._fan_out(
            "evaluate", [(n, self.slots[n].evaluate, (self.evaluation_inputs, out)) for n, out in outs.items()]
        )
        return self.stream.record()

    def join(self) -> Event:
        """An event after everything enqueued so far."""
        for stream in self._streams:
            self.stream.wait(stream.record())
        return self.stream.record()

    def _fan_out(self, phase: str, calls: Iterable[tuple[int, Callable[..., None], tuple]]) -> None:
        ready = self.stream.record()
        for n, work, arguments in calls:
            stream = self._streams[n]
            stream.wait(ready)
            stream.run(f"{phase} {self._names[n]}", work, *arguments)
            self.stream.wait(stream.record())

    def _grade(self, progress: float, readings: Tensor) -> None:
        self._batch.progress.fill_(progress)
        torch._foreach_copy_(self._rows, self._outputs)
        graded = self._graded()
        gradients = graded.logits if graded.shared is None else graded.logits + graded.shared, graded.aux, graded.maps
        torch._foreach_copy_(self._gradients, [_present(gradients[kind])[n] for kind, n in self._returns])
        readings.copy_(graded.readings)

    def _step_through_autograd(
        self, progress: float, rates: Sequence[float], seeds: Sequence[int], readings: Tensor
    ) -> None:
        """An own loss may read any node's weights, so every backward pass ends before any update."""
        outputs, maps = [], []
        for slot, seed in zip(self.slots, seeds, strict=True):
            with slot.randomness(seed):
                output, node_map = slot.compute(slot.inputs.copy_(self.inputs), training=True)
            outputs.append(output)
            maps.append(node_map)
        updaters = [(slot.updater, rate) for slot, rate in zip(self.slots, rates, strict=True) if slot.updater]
        for updater, _ in updaters:
            updater.clear_gradients()
        with torch.enable_grad(), self.slots[0].seeded(seeds[0] + 1):
            out = self.loss(
                [output.logits for output in outputs],
                self._batch.labels,
                maps,
                progress,
                [output.aux for output in outputs],
                [None if output.features is None else output.features.float() for output in outputs],
                [slot.network.module for slot in self.slots],
            )
            out.total.backward()
        for updater, rate in updaters:
            updater.set_rate(rate)
            updater.step()
        readings.copy_(torch.cat([out.per_edge, out.accuracy]))


def _present(tensor: Tensor | None) -> Tensor:
    assert tensor is not None
    return tensor
