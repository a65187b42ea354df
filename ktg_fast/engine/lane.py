"""A lane: one step plan on its nodes, with a stream for each, and one for the batch and the loss.

    batch ──┬─ node: forward ─┐        ┌─ node: backward and update
            ├─ node: forward ─┼─ loss ─┼─ node: backward and update
            └─ node: forward ─┘        └─ (frozen: nothing)

Nothing here makes the host wait. Only buffers that live as long as the lane cross streams.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..data import Batch, Fill
from ..loss.backend import LossInputs
from ..loss.module import backend_for
from .executor import Event, Executor
from .node import NodeRunner
from .plan import AUX, LAYER, LOGITS, MAP, StepPlan
from .slot import Batches
from .terms import Terms

STEPS_AHEAD = 4
_FUSED = LOGITS, AUX, MAP  # the outputs that the fused loss reads


def filling(images: Tensor, labels: Tensor | None = None, indices: Tensor | None = None) -> Fill:
    """A ready-made batch. For evaluation it may be short."""

    def fill(out: Batch) -> None:
        for buffer, values in zip(out, (images, labels, indices), strict=True):
            if buffer is not None and values is not None:
                buffer[: len(values)].copy_(values)

    return fill


class Lane:
    def __init__(
        self, plan: StepPlan, nodes: Sequence[NodeRunner], batches: Batches, executor: Executor, terms: Terms | None
    ) -> None:
        self.plan, self.nodes, self.terms, self._executor = plan, list(nodes), terms, executor
        self.width = len(plan.graph.edges) + len(nodes) + 1  # of a step's metrics: edges' losses, then accuracies
        self._names, device, layout = plan.graph.names, executor.device, plan.slots[0].model.traits.layout
        labels = torch.zeros(batches.size, dtype=torch.int64, device=device)
        indices = torch.zeros_like(labels) if terms and terms.reads_indices else None
        self._batch = Batch(batches.buffer(batches.size, device, layout), labels, indices)
        self._evaluation_batch = Batch(batches.buffer(batches.evaluation_size, device, layout))

        # The fused loss reads each kind of output as one stack. These are the ways to it and back.
        routes = [(kind, n) for kind in _FUSED for n, node in enumerate(nodes) if kind in node.outputs]
        stacks = {kind: torch.zeros(len(nodes), *nodes[n].outputs[kind].shape, device=device) for kind, n in routes}
        self._to_loss = [stacks[kind][n] for kind, n in routes], [nodes[n].outputs[kind] for kind, n in routes]
        self._returns = [(kind, n) for kind, n in routes if nodes[n].gradients]
        self._gradients = [nodes[n].gradients[kind] for kind, n in self._returns]
        self._progress = torch.zeros((), dtype=torch.float32, device=device)
        with_aux = tuple(n for kind, n in routes if kind == AUX)
        inputs = LossInputs(stacks[LOGITS], stacks.get(AUX), stacks.get(MAP), labels, self._progress, with_aux)
        self._fused_loss = backend_for(plan.graph, executor.loss_backend, plan.smoothing, device).bind(inputs)

        # Unfused terms see the output buffers as leaves, so autograd adds to the gradient buffers.
        self._leaves = [_leaves_of(node) for node in nodes] if terms else []
        self._layer_gradients = [x for node in nodes for name, x in node.gradients.items() if name.startswith(LAYER)]
        self._in_flight: deque[tuple[Event, Fill]] = deque()  # a fill keeps the tensors that it reads alive
        self._take_streams()

    def step(self, fill: Fill, progress: float, lrs: Sequence[float], seeds: Sequence[int], metrics: Tensor) -> None:
        """Enqueue a training step, whose losses and accuracies go to `metrics`."""
        self.stream.run("batch", fill, self._batch)
        if self.plan.reads_weights:
            self.stream.run("step", self._step_on_one_stream, progress, lrs, seeds, metrics)
            return self._in_flight.append((self.stream.record(), fill))
        self._fan_out(
            "forward", [(n, node.forward, (self._batch.images, seeds[n])) for n, node in enumerate(self.nodes)]
        )
        self.stream.run("loss", self._loss, progress, metrics)
        if self.terms:
            self.stream.run("terms", self._unfused_terms, lrs, seeds[0] + 1, metrics)
        has_gradients = self.stream.record()
        for name, node, stream, lr in zip(self._names, self.nodes, self._streams, lrs, strict=True):
            if node.gradients:
                stream.wait(has_gradients)
                stream.run(f"backward {name}", node.backward, lr)
        self._in_flight.append((has_gradients, fill))

    def evaluate(self, fill: Fill, outs: Mapping[int, Tensor]) -> None:
        """Enqueue one evaluation batch. Node n's first logits go to `outs[n]`."""
        self.stream.run("batch", fill, self._evaluation_batch)
        images = self._evaluation_batch.images
        self._fan_out("evaluate", [(n, self.nodes[n].evaluate, (images, out)) for n, out in outs.items()])
        self._in_flight.append((self.stream.record(), fill))

    def backlog(self) -> Event | None:
        """What the caller must wait for before it enqueues more, to stay only a few steps ahead of the device."""
        if len(self._in_flight) > STEPS_AHEAD + 1:
            self._in_flight.popleft()  # waited for the last time
        return self._in_flight[0][0] if len(self._in_flight) > STEPS_AHEAD else None

    def join(self) -> Event:
        """An event after everything enqueued so far."""
        for stream in self._streams:
            self.stream.wait(stream.record())
        return self.stream.record()

    def renew_streams(self) -> None:
        """After a `join` has passed, leave any stream that is shared for one that has since become idle."""
        self.close()
        self._take_streams()

    def close(self) -> None:
        """Call it after a `join` has passed."""
        self._in_flight.clear()
        for stream in (self.stream, *reversed(self._streams)):
            stream.close()

    def _take_streams(self) -> None:
        self.stream = self._executor.stream(for_lane=True)
        self._streams = [self._executor.stream() for _ in self.nodes]

    def _fan_out(self, phase: str, calls: Iterable[tuple[int, Callable[..., None], tuple]]) -> None:
        ready = self.stream.record()
        for n, work, arguments in calls:
            stream = self._streams[n]
            stream.wait(ready)
            stream.run(f"{phase} {self._names[n]}", work, *arguments)
            self.stream.wait(stream.record())

    def _loss(self, progress: float, metrics: Tensor) -> None:
        self._progress.fill_(progress)
        torch._foreach_copy_(*self._to_loss)
        out = self._fused_loss()
        stacks: Any = {
            LOGITS: out.logits if out.shared is None else out.logits + out.shared,
            AUX: out.aux,
            MAP: out.maps,
        }
        torch._foreach_copy_(self._gradients, [stacks[kind][n] for kind, n in self._returns])
        metrics.copy_(out.metrics)
        if self._layer_gradients:
            torch._foreach_zero_(self._layer_gradients)

    @torch.enable_grad()
    def _unfused_terms(self, lrs: Sequence[float], seed: int, metrics: Tensor) -> None:
        assert self.terms is not None
        # Copies, since a term may keep what it is given, as a queue of past batches does.
        views = self.plan.views([{name: x.clone() for name, x in leaves.items()} for leaves in self._leaves])
        with self._executor.seeded(seed):
            total = self.terms.total(views, self._batch, self._progress, metrics)
            if total.requires_grad:
                total.backward()
        self.terms.step(lrs)

    @torch.enable_grad()
    def _step_on_one_stream(self, progress: float, lrs: Sequence[float], seeds: Sequence[int], metrics: Tensor) -> None:
        """A term may read any node's weights, so there is one backward pass, which ends before any update."""
        assert self.terms is not None
        slots: Any = self.nodes  # only a slot has weights to read
        for slot, seed in zip(slots, seeds, strict=True):
            slot.forward(self._batch.images, seed)
        self._loss(progress, metrics)
        attached = [{name: values.float() for name, values in slot.attached.items()} for slot in slots]
        views = self.plan.views(attached, [slot.network.module for slot in slots])
        with self._executor.seeded(seeds[0] + 1):
            total = self.terms.total(views, self._batch, self._progress, metrics)
            roots = [root for slot in slots for root in slot.take_roots()] + [(total, None)] * total.requires_grad
            torch.autograd.backward([values for values, _ in roots], [gradient for _, gradient in roots])
        for slot, lr in zip(slots, lrs, strict=True):
            if slot.optimizer:
                slot.optimizer.set_lr(lr)
                slot.optimizer.step()
        self.terms.step(lrs)


def _leaves_of(node: NodeRunner) -> dict[str, Tensor]:
    leaves = {name: values.detach() for name, values in node.outputs.items() if name not in (AUX, MAP)}
    for name in leaves.keys() & node.gradients.keys():
        leaves[name].requires_grad_().grad = node.gradients[name]
    return leaves
