"""A slot: one model with its optimizer, its fixed buffers and its replayed passes."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ..errors import first_line
from ..kernels.tilings import TILINGS
from ..loss import attention_map
from ..loss.maps import pooled
from ..models import NodeOutputs, Traits
from ..models.folding import Folding
from ..models.network import Runner
from .batched import batched
from .compiling import repeated_blocks
from .executor import Executor, Replay, Work
from .optimizer import NodeOptimizer
from .plan import AUX, LAYER, LOGITS, MAP, SlotSpec

log = logging.getLogger(__name__)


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


class Slot:
    def __init__(
        self, spec: SlotSpec, batches: Batches, executor: Executor, borrowed: bool = False, captures: bool = True
    ) -> None:
        """A `borrowed` network is the caller's: its layers stay as they are, and it keeps its weights."""
        self.spec, self.batches, self.trained = spec, batches, spec.optimization is not None
        self.network, self.traits = network, traits = spec.model.build(), spec.model.traits
        device, shapes = executor.device, dict(spec.outputs)
        self._layers = [name.removeprefix(LAYER) for name in shapes if name.startswith(LAYER)]
        if MAP in shapes and not traits.returns_map and traits.layer and traits.layer not in self._layers:
            self._layers.append(traits.layer)
        folds = not (borrowed or self.trained or spec.batch_stats or spec.attached or spec.tiling)
        self._folding = Folding(network.module, [p for p in traits.foldable if folds and p[0] not in self._layers])
        network.moved_to(device).arrange(traits.layout)
        for parameter in network.parameters() if borrowed else ():
            _forget_accumulator(parameter)
        self._fused, self.optimizer = _kernels_and_optimizer(spec, network.module)
        self._mode: bool | None = None
        self.loaded: object = None
        saved = {f"module.{key}" for key in self.weights()}
        self._unsaved = [(buffer, buffer.clone()) for key, buffer in network.named_buffers() if key not in saved]

        self.inputs = batches.buffer(batches.size, device, traits.layout)
        self.evaluation_inputs = batches.buffer(batches.evaluation_size, device, traits.layout)
        self.evaluation_logits = torch.zeros(batches.evaluation_size, traits.classes, device=device)
        self.outputs = {name: torch.zeros(batches.size, *shape, device=device) for name, shape in shapes.items()}
        self.gradients = {name: torch.zeros_like(out) for name, out in self.outputs.items() if self.trained}
        self.attached: dict[str, Tensor] = {}  # the outputs as autograd knows them, from a forward to its backward

        self.seeded = executor.seeded
        self._calls: dict[bool, Callable[..., NodeOutputs]] = {True: network, False: network}  # by `training`
        before = {key: value.clone() for key, value in self.weights().items()} if borrowed else None
        self._forward, self._evaluate, self._backward = self._replays(executor, captures)
        if before is not None:
            self.load(before)

    # What a lane enqueues for the slot.

    def forward(self, images: Tensor, seed: int) -> None:
        self.inputs.copy_(images)
        self._forward(seed)

    def backward(self, lr: float) -> None:
        assert self.optimizer is not None
        self.optimizer.set_lr(lr)
        self._backward(None)
        if not self.optimizer.replayable:
            self.optimizer.step()

    def evaluate(self, images: Tensor, out: Tensor) -> None:
        self.evaluation_inputs.copy_(images)
        self._evaluate(0)
        out.copy_(self.evaluation_logits[: len(out)])

    # The three passes. Each reads and writes fixed buffers only.

    def _forward_pass(self) -> None:
        with torch.set_grad_enabled(self.trained):
            outputs = self._call(self.inputs, training=True)
            named = {LOGITS: outputs.logits, AUX: outputs.aux} | {LAYER + k: x for k, x in outputs.features.items()}
            if MAP in self.outputs:
                named[MAP] = pooled(node_map(outputs, self.traits, self.spec.power), self.outputs[MAP].shape[1:])
        self.attached = {name: values for name, values in named.items() if name in self.outputs and values is not None}
        for name, values in self.attached.items():
            self.outputs[name].copy_(values.detach())

    def _backward_pass(self) -> None:
        assert self.optimizer is not None
        roots = self.take_roots()
        torch.autograd.backward([values for values, _ in roots], [gradient for _, gradient in roots])
        if self.optimizer.replayable:
            self.optimizer.step()

    def _evaluation_pass(self) -> None:
        self.evaluation_logits.copy_(self._call(self.evaluation_inputs, training=False).logits)

    def take_roots(self) -> list[tuple[Tensor, Tensor]]:
        """Begin a backward pass: each output that learns, with its gradient."""
        # An output that outlived its step would pin gradient accumulation to that step's stream.
        attached, self.attached = self.attached, {}
        if self.optimizer:
            self.optimizer.zero_grad()
        return [(values, self.gradients[name]) for name, values in attached.items() if values.requires_grad]

    def _call(self, inputs: Tensor, training: bool) -> NodeOutputs:
        self._set_mode(training)
        reduced = self.batches.precision != torch.float32
        with (
            torch.set_grad_enabled(training and self.trained),
            torch.autocast(inputs.device.type, torch.bfloat16, enabled=reduced, cache_enabled=False),
        ):
            return self._calls[training](inputs, self._layers if training else (), self._fused)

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
        return self.seeded(seed) if seed is not None and self.traits.stochastic else nullcontext()

    def _uncaptured(self, work: Work, seed: int | None) -> None:
        with self.randomness(seed):
            work()

    def _replays(self, executor: Executor, captures: bool) -> tuple[Replay, Replay, Replay]:
        passes = [self._forward_pass, *([self._backward_pass] if self.trained else []), self._evaluation_pass]
        if captures and executor.captures and not self.spec.attached and not self.traits.obstacle:
            replays = self._captured(executor, passes)
        else:
            replays = [partial(self._uncaptured, work) for work in passes]
        return replays[0], replays[-1], replays[1]

    def _captured(self, executor: Executor, passes: list[Work]) -> list[Replay]:
        spec, example = self.spec, self.inputs if self._fused else self.inputs[:2]  # its workspace fits one batch size
        with self.randomness(0):
            self._calls = {
                training: batched(self.network, partial(self._call, example, training)) for training in (True, False)
            }
        if not (spec.compiled and executor.compiles):
            return executor.capture(passes)
        executor.compile(blocks := list(repeated_blocks(self.network.module, self._layers).values()))
        try:
            return executor.capture(passes)
        except torch._dynamo.exc.TorchDynamoException as error:  # raised by the warm-up, before any capture
            log.warning("%s is slower because it cannot be compiled: %s", spec.model.name, first_line(error))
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
            held, given = self.weights(), self._folding(weights)
            torch._foreach_copy_(list(held.values()), [given[key].to(value.device) for key, value in held.items()])
            for buffer, start in self._unsaved:
                buffer.copy_(start)
            self.loaded = None if self.trained else weights
        if self.optimizer is not None:
            self.optimizer.load(optimizer)


def _kernels_and_optimizer(spec: SlotSpec, module: nn.Module) -> tuple[Runner | None, NodeOptimizer | None]:
    options = spec.optimization
    if spec.tiling is None:
        return None, NodeOptimizer([p for p in module.parameters() if p.requires_grad], options) if options else None
    from .fused.network import FusedNetwork
    from .fused.optimizer import FusedOptimizer

    fused = FusedNetwork(module, TILINGS[spec.tiling])
    return fused, FusedOptimizer(fused, options) if options else None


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
    if traits.returns_map:
        assert outputs.attention is not None
        return outputs.attention.float()
    assert traits.grid is not None and traits.layer is not None
    return attention_map(traits.grid(outputs.features[traits.layer]), power)
