"""A slot: one model with its optimizer, its fixed buffers and its replayed passes."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ..errors import first_line
from ..graph import Optimization
from ..loss import attention_map
from ..loss.maps import pooled
from ..models import Network, NodeOutputs, Traits
from ..models.folding import Folding
from .batched import batched
from .compiling import repeated_blocks
from .executor import Executor, Replay, Work
from .updater import Updater

log = logging.getLogger(__name__)
Buffers = tuple[Tensor | None, ...]  # logits, auxiliary logits, attention map


@dataclass(frozen=True)
class Batches:
    """What every slot of a job is fed."""

    sample: tuple[int, ...]
    size: int
    evaluation_size: int
    precision: torch.dtype
    dtype: torch.dtype = torch.float32

    def buffer(self, size: int, device: torch.device, layout: torch.memory_format) -> Tensor:
        return torch.empty(size, *self.sample, dtype=self.dtype, device=device, memory_format=layout).zero_()


@dataclass(frozen=True)
class SlotSpec:
    """All that a capture bakes in. Slots with equal specs can stand in for one another."""

    name: str
    model: object  # any hashable identity of the network
    traits: Traits
    optimization: Optimization | None  # None for a frozen node
    batch_stats: bool = False
    map_size: tuple[int, int] | None = None  # None where no attention edge touches the node
    power: float = 2.0
    through_autograd: bool = False  # own losses may read anything, so nothing is captured
    compiled: bool = False


class Slot:
    def __init__(
        self, spec: SlotSpec, network: Network, batches: Batches, executor: Executor, borrowed: bool = False
    ) -> None:
        """A `borrowed` network is the caller's: its layers stay as they are, and it keeps its weights."""
        self.spec, self.network, self.batches = spec, network, batches
        self.trained = spec.optimization is not None
        device, traits = executor.device, spec.traits
        plain = borrowed or self.trained or spec.batch_stats or spec.through_autograd
        self._folding = Folding(network.module, () if plain else traits.foldable)
        network.moved_to(device).arrange(traits.layout)
        for parameter in network.parameters() if borrowed else ():
            _forget_accumulator(parameter)
        self.updater = None
        if spec.optimization is not None:
            self.updater = Updater([p for p in network.parameters() if p.requires_grad], spec.optimization)
        self._mode: bool | None = None
        self._pending: list[tuple[Tensor, Tensor]] = []
        self.loaded: object = None
        saved = {f"module.{key}" for key in self.weights()}
        self._unsaved = [(buffer, buffer.clone()) for key, buffer in network.named_buffers() if key not in saved]

        self.inputs = batches.buffer(batches.size, device, traits.layout)
        self.evaluation_inputs = batches.buffer(batches.evaluation_size, device, traits.layout)
        self.evaluation_logits = torch.zeros(batches.evaluation_size, traits.classes, device=device)
        shapes = (traits.classes,), (traits.classes,) if traits.aux and self.trained else None, spec.map_size
        self.outputs: Buffers = tuple(shape and torch.zeros(batches.size, *shape, device=device) for shape in shapes)
        self.logits: Tensor = self.outputs[0]  # type: ignore[assignment]
        self.gradients: Buffers = tuple(None if out is None else torch.zeros_like(out) for out in self.outputs)

        self.seeded = executor.seeded
        self._calls: dict[bool, Callable[..., NodeOutputs]] = {True: network, False: network}  # by `training`
        before = {key: value.clone() for key, value in self.weights().items()} if borrowed else None
        self._forward, self._evaluate, self._backward = self._replays(executor)
        if before is not None:
            self.load(before)

    # What a lane enqueues for the slot.

    def forward(self, inputs: Tensor, seed: int) -> None:
        self.inputs.copy_(inputs)
        self._forward(seed)

    def backward(self, rate: float) -> None:
        assert self.updater is not None
        self.updater.set_rate(rate)
        self._backward(None)
        if not self.updater.replayable:
            self.updater.step()

    def evaluate(self, inputs: Tensor, out: Tensor) -> None:
        self.evaluation_inputs.copy_(inputs)
        self._evaluate(0)
        out.copy_(self.evaluation_logits[: len(out)])

    # The three passes. Each reads and writes fixed buffers only.

    def _forward_pass(self) -> None:
        outputs, maps = self.compute(self.inputs, training=True)
        self._pending = []
        for value, out, gradient in zip((outputs.logits, outputs.aux, maps), self.outputs, self.gradients, strict=True):
            if value is not None and out is not None and gradient is not None:
                out.copy_(value.detach())
                if value.requires_grad:
                    self._pending.append((value, gradient))

    def _backward_pass(self) -> None:
        assert self.updater is not None
        # An output that outlived its step would pin gradient accumulation to that step's stream.
        pending, self._pending = self._pending, []
        self.updater.clear_gradients()
        torch.autograd.backward([value for value, _ in pending], [gradient for _, gradient in pending])
        if self.updater.replayable:
            self.updater.step()

    def _evaluation_pass(self) -> None:
        self.evaluation_logits.copy_(self.compute(self.evaluation_inputs, training=False, tap=False)[0].logits)

    def compute(self, inputs: Tensor, training: bool, tap: bool = True) -> tuple[NodeOutputs, Tensor | None]:
        """The network's outputs, and its attention map at the graph's size if the graph uses it."""
        spec, traits = self.spec, self.spec.traits
        self._set_mode(training)
        wants_map = tap and spec.map_size is not None
        layer = traits.layer if (wants_map and not traits.own_map) or (tap and spec.through_autograd) else None
        reduced = self.batches.precision != torch.float32
        with torch.set_grad_enabled(training and self.trained):
            with torch.autocast(inputs.device.type, torch.bfloat16, enabled=reduced, cache_enabled=False):
                outputs = self._calls[training](inputs, layer)
            if not wants_map:
                return outputs, None
            assert spec.map_size is not None
            return outputs, pooled(node_map(outputs, traits, spec.power), spec.map_size)

    def _set_mode(self, training: bool) -> None:
        if training == self._mode:
            return
        self._mode = training
        self.network.train(training and self.trained)
        if self.spec.batch_stats and not self.trained:
            for module in self.network.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is not None:
                    module.training, module.track_running_stats = training, not training

    def randomness(self, seed: int | None) -> AbstractContextManager[None]:
        return self.seeded(seed) if seed is not None and self.spec.traits.stochastic else nullcontext()

    def _uncaptured(self, work: Work, seed: int | None) -> None:
        with self.randomness(seed):
            work()

    def _replays(self, executor: Executor) -> tuple[Replay, Replay, Replay]:
        passes = [self._forward_pass, *([self._backward_pass] if self.trained else []), self._evaluation_pass]
        if executor.captures and not self.spec.through_autograd and not self.spec.traits.obstacle:
            replays = self._captured(executor, passes)
        else:
            replays = [partial(self._uncaptured, work) for work in passes]
        return replays[0], replays[-1], replays[1]

    def _captured(self, executor: Executor, passes: list[Work]) -> list[Replay]:
        spec = self.spec
        with self.randomness(0):
            self._calls = {
                training: batched(self.network, partial(self.compute, self.inputs[:2], training))
                for training in (True, False)
            }
        if not (spec.compiled and executor.compiles):
            return executor.capture(passes)
        tap = spec.traits.layer if spec.map_size and not spec.traits.own_map else None
        executor.compile(blocks := list(repeated_blocks(self.network.module, tap).values()))
        try:
            return executor.capture(passes)
        except torch._dynamo.exc.TorchDynamoException as error:  # raised by the warm-up, before any capture
            log.warning("%s is slower because it cannot be compiled: %s", spec.name, first_line(error))
            for block in blocks:
                block._compiled_call_impl = None
            return executor.capture(passes)

    # State. The caller's stream does this, while the slot is idle.

    def weights(self) -> dict[str, Tensor]:
        return self.network.module.state_dict()

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor], optimizer: Mapping[str, Tensor] | None = None) -> None:
        """Copy a plain model's state in. Nothing is replaced, because a graph holds addresses."""
        if self.trained or weights is not self.loaded:
            own, given = self.weights(), self._folding(weights)
            torch._foreach_copy_(list(own.values()), [given[key].to(value.device) for key, value in own.items()])
            for buffer, start in self._unsaved:
                buffer.copy_(start)
            self.loaded = None if self.trained else weights
        if self.updater is not None:
            self.updater.load(optimizer)


def _forget_accumulator(parameter: Tensor) -> None:
    """An output that the caller still holds pins gradient accumulation to its stream, which would break the capture.

    Autograd makes a new accumulator after a change of dtype.
    """
    data = parameter.data
    parameter.data = torch.empty(
        0, dtype=torch.float32 if data.dtype == torch.float64 else torch.float64, device=data.device
    )
    parameter.data = data


def node_map(outputs: NodeOutputs, traits: Traits, power: float) -> Tensor:
    if traits.own_map:
        assert outputs.attention is not None
        return outputs.attention.float()
    assert traits.grid is not None and outputs.features is not None
    return attention_map(traits.grid(outputs.features), power)
