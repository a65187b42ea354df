"""Learn what a model returns, and whether it can be replayed, by running it on a tiny batch."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, first_line, unknown
from ..files import digest
from ..seeding import seeded
from .feature_maps import FeatureMaps, Grid, watch_layers
from .network import Network, NodeOutputs
from .replayable import Operators, watching


@dataclass(frozen=True)
class Traits:
    classes: int
    aux: bool
    returns_map: bool  # it returns its own attention map, and no layer was asked for
    layer: str | None  # where its features come from
    grid: Grid | None  # how they lie in the picture
    map_size: tuple[int, int] | None
    channels_last: bool
    stochastic: bool
    obstacle: str | None  # why it cannot be captured
    foldable: tuple[tuple[str, str], ...]  # convolutions that feed nothing but a BatchNorm, and that BatchNorm
    values: int  # how many values its layers write for one sample
    fingerprint: str  # of the operators that it runs

    @property
    def layout(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format


def probe(network: Network, example: Tensor, layer: str | None = None) -> Traits:
    """Run `network` on a batch of two or more. Its weights, statistics and attributes are left as they were."""
    if layer is not None and layer not in (names := dict(network.module.named_modules())):
        raise InputError("layer: " + unknown("layer", layer, filter(None, names)))
    failure = None
    # channels_last is faster, but a model that calls .view() on a feature map needs contiguous tensors.
    for layout in ([torch.channels_last] if example.ndim == 4 else []) + [torch.contiguous_format]:
        try:
            with (
                restoring(network),
                seeded(0),
                torch.enable_grad(),
                torch.autocast(example.device.type, enabled=False),
            ):
                network.arrange(layout)
                return _probe(network, example.clone(memory_format=layout), layer, layout)
        except (InputError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            failure = error
    assert failure is not None
    raise InputError(f"fails on inputs of shape {list(example.shape[1:])}: {first_line(failure)}") from failure


@contextmanager
def restoring(network: Network) -> Iterator[None]:
    attributes = [(module, dict(vars(module))) for module in network.modules()]
    buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}
    weights = [(parameter, parameter.data) for parameter in network.parameters()]
    try:
        yield
    finally:
        for parameter, data in weights:
            parameter.data = data
        for module, values in attributes:
            vars(module).clear()
            vars(module).update(values)
        with torch.no_grad():
            for name, buffer in buffers.items():
                network.get_buffer(name).copy_(buffer)


def _probe(network: Network, example: Tensor, layer: str | None, layout: torch.memory_format) -> Traits:
    network.train()
    with watching(network, example.device) as first:
        network(example.clone())
    shapes: dict[str, torch.Size] = {}
    with (
        watching(network, example.device) as second,
        watch_layers(network.module, lambda name, _, __, output: shapes.update({name: output.shape})),
    ):
        outputs: NodeOutputs = network(example.clone())
    logits = outputs.logits
    if logits.ndim != 2 or len(logits) != len(example):
        raise InputError(f"returns shape {list(logits.shape)} for a batch of {len(example)}; logits are [B, C]")
    if outputs.aux is not None and outputs.aux.shape != logits.shape:
        raise InputError(f"its auxiliary logits have shape {list(outputs.aux.shape)}, unlike its logits")
    with Operators(None) as backward:
        if logits.requires_grad:
            torch.autograd.grad(logits.sum(), [p for p in network.parameters() if p.requires_grad], allow_unused=True)
    with watching(network.eval(), example.device) as evaluation:
        layers = _Layers(network, example, shapes)

    passes = first, second, backward, evaluation
    obstacles = [obstacle for watched in passes for obstacle in watched.obstacles]
    if first.trace != second.trace:
        obstacles.append("it runs other operators from one call to the next")
    changed = second.changed  # a first call may fill a cache
    if evaluation.changed:
        with watching(network, example.device) as again:
            network(example.clone())
        changed += again.changed
    obstacles += [f"it changes {name} from one call to the next" for name in changed]

    returns_map = outputs.attention is not None and layer is None
    if layer is None:
        layer, grid = layers.maps.choose(layers.outputs.logits)
    elif layer in layers.maps.grids:
        grid = layers.maps.grid(layer)
    else:
        raise InputError(f'layer: "{layer}" never gives a tensor in the forward pass; name one that does')
    return Traits(
        classes=logits.shape[1],
        aux=outputs.aux is not None,
        returns_map=returns_map,
        layer=layer,
        grid=grid,
        map_size=_size(outputs.attention) if returns_map else grid.size if grid else None,
        channels_last=layout == torch.channels_last,
        stochastic=any(watched.stochastic for watched in passes),
        obstacle=obstacles[0] if obstacles else None,
        foldable=tuple(pair for pair in layers.foldable() if pair[0] != layer),
        values=layers.values // len(example),
        fingerprint=digest(first.trace),
    )


def _size(maps: Tensor | None) -> tuple[int, int] | None:
    return None if maps is None else (maps.shape[-2], maps.shape[-1])


class _Layers:
    """Watches every submodule through one evaluation pass."""

    def __init__(self, network: Network, example: Tensor, training_shapes: dict[str, torch.Size]) -> None:
        self.values = 0
        self._calls: Counter[str] = Counter()
        self._convolutions: dict[object, str] = {}
        self._pairs: list[tuple[object, str]] = []
        example = example.clone()
        self.maps = FeatureMaps(network.module, example, training_shapes)
        with self.maps.watching(), watch_layers(network.module, self._see):
            self.outputs = network(example)

    def _see(self, name: str, module: nn.Module, inputs: Any, output: Tensor) -> None:
        self._calls[name] += 1
        self.values += 0 if any(module.children()) else output.numel()
        if type(module) is nn.Conv2d and output.grad_fn:
            self._convolutions[output.grad_fn] = name
        elif type(module) is nn.BatchNorm2d and module.track_running_stats and module.affine and inputs:
            self._pairs.append((inputs[0].grad_fn, name))

    def foldable(self) -> Iterator[tuple[str, str]]:
        readers: Counter[object] = Counter()
        pending = [output.grad_fn for output in self.outputs[:3] if output is not None and output.grad_fn]
        while pending:
            for node, _ in pending.pop().next_functions:
                readers[node] += 1
                if node is not None and readers[node] == 1:
                    pending.append(node)
        for node, norm in self._pairs:
            convolution = self._convolutions.get(node)
            if convolution and readers[node] == self._calls[convolution] == self._calls[norm] == 1:
                yield convolution, norm
