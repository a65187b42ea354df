"""Which layers give feature maps, and along which axes: found from the operators of one pass, never from values."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

Size = tuple[int, int]
_POOLS = (nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d)
# Parts of operators' names.
_CHANNELS_FIRST = ("convolution", "conv2d", "pool2d", "upsample", "pixel_", "grid_sampler")
_CHANNELS_LAST = ("aten.mm.", "aten.addmm.", "layer_norm", "rms_norm")
_CROPS = ("pad", "aten.slice.")
_SHAPE_ONLY = ("aten.new_", "_like.")
_MIXING = ("bmm", "attention")
_PICTURE = 1  # the bit of a tensor's sources that stands for the input


@dataclass(frozen=True)
class Grid:
    """How a layer's output lies in the picture."""

    size: Size
    axes: tuple[int, ...]  # of the batch, the channels, and then rows and columns or, for tokens, the sequence
    start: int = 0  # the first patch, after class and register tokens

    def __call__(self, features: Tensor) -> Tensor:
        """The layer's output as [B, C, H, W]."""
        features = features.permute(self.axes)
        if features.ndim == 4:
            return features
        return features.narrow(2, self.start, self.size[0] * self.size[1]).unflatten(2, self.size)


@cache
def _among(name: str, parts: tuple[str, ...]) -> bool:
    return any(part in name for part in parts)


def _tensors(*values: Any) -> list[Tensor]:
    flat = (x for value in values for x in (value if isinstance(value, list | tuple) else [value]))
    return [x for x in flat if isinstance(x, Tensor) and x.layout == torch.strided]


class _Flow(TorchDispatchMode):
    """Follows the picture through the operators: what each tensor is made from, and which axis holds its channels."""

    def __init__(self, example: Tensor) -> None:
        super().__init__()
        self._batch = len(example)
        self._sources = WeakIdKeyDictionary()  # by storage, which views and in-place operators share
        self._channels = WeakIdKeyDictionary({example: 1} if example.ndim == 4 else {})
        self._made: dict[Size, None] = {}  # the sizes that convolutions, pools and crops gave, the latest last
        self._joined: dict[int, tuple[Size, int]] = {}  # by a sequence's length, the size and start of its patches
        self._strided: set[Size] = set()  # the picture's size at each stride, rounded down and up
        if example.ndim > 2:
            height, width = example.shape[-2:]
            for stride in range(1, max(height, width) + 1):
                self._strided |= {(height // stride, width // stride), (-(-height // stride), -(-width // stride))}
        self.mark(example, _PICTURE)

    def sources(self, tensor: Tensor) -> int:
        return self._sources.get(tensor.untyped_storage(), 0)

    def mark(self, tensor: Tensor, sources: int) -> None:
        self._sources[tensor.untyped_storage()] = self.sources(tensor) | sources

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs, name, sources = _tensors(*args), str(func), 0
        for tensor in () if _among(name, _SHAPE_ONLY) else inputs:
            sources |= self.sources(tensor)
        for output in _tensors(result) if sources else ():
            self.mark(output, sources)
            axis = self._channels[output] = self._channel_axis(name, inputs, output)
            if (output.ndim, axis) == (4, 1) and len(output) == self._batch and _among(name, _CHANNELS_FIRST + _CROPS):
                size = output.shape[2], output.shape[3]
                self._made.pop(size, None)
                self._made[size] = None
        if func is torch.ops.aten.cat.default and sources & _PICTURE and result.ndim == 3:
            self._join(inputs, args[1] % 3 if len(args) > 1 else 0, result)
        return result

    def _channel_axis(self, name: str, inputs: list[Tensor], output: Tensor) -> int | None:
        if _among(name, _CHANNELS_FIRST):
            return 1
        if _among(name, _CHANNELS_LAST):
            return output.ndim - 1
        if _among(name, _MIXING):
            return None
        first = inputs[0]
        if output is not first and output.untyped_storage() is first.untyped_storage():  # a view keeps the stride
            if (axis := self._channels.get(first)) is None:
                return None
            same = [i for i, stride in enumerate(output.stride()) if stride == first.stride(axis)]
            whole = [i for i in same if output.shape[i] == first.shape[axis]]
            return whole[0] if whole else axis if output.stride() == first.stride() else None
        axes = {self._channels.get(tensor) for tensor in inputs if tensor.ndim == output.ndim} - {None}
        return axes.pop() if len(axes) == 1 else None

    def _join(self, pieces: list[Tensor], axis: int, result: Tensor) -> None:
        """Note where the patches lie once other tokens are put beside them."""
        lengths = [piece.shape[axis] if piece.ndim == 3 else 0 for piece in pieces]
        index = max(range(len(pieces)), key=lambda i: (self.sources(pieces[i]) & _PICTURE, lengths[i]))
        grid = self.grid(pieces[index])
        if grid and grid.axes[2] == axis:
            self._joined[result.shape[axis]] = grid.size, sum(lengths[:index]) + grid.start

    def _fits(self, size: Size) -> bool:
        """Patches can be cut and merged without a convolution, but are not then finer than any that one gave."""
        areas = [height * width for height, width in self._made if height * width > 1]
        return size in self._made or (size in self._strided and (not areas or size[0] * size[1] <= max(areas)))

    def _patches(self, length: int) -> tuple[Size, int] | None:
        if length in self._joined:
            return self._joined[length]
        made = [size for size in self._made if size[0] * size[1] == length][-1:]
        sizes = made or [size for size in self._strided if size[0] * size[1] == length and self._fits(size)]
        return (sizes[0], 0) if len(sizes) == 1 else None

    def grid(self, tensor: Tensor) -> Grid | None:
        shape, readings = tensor.shape, []
        if tensor.ndim == 4:
            orders: list[tuple[int, ...]] = [(0, 1, 2, 3), (0, 3, 1, 2)]
            readings = [Grid(size, axes) for axes in orders if self._fits(size := (shape[axes[2]], shape[axes[3]]))]
        elif tensor.ndim == 3:
            orders = [(0, 2, 1), (0, 1, 2), (1, 2, 0)]
            readings = [Grid(found[0], axes, found[1]) for axes in orders if (found := self._patches(shape[axes[2]]))]
        readings = [grid for grid in readings if shape[grid.axes[0]] == self._batch]
        if followed := [grid for grid in readings if grid.axes[1] == self._channels.get(tensor)]:
            return followed[0]
        made = [grid for grid in readings if grid.size in self._made]
        return made[0] if len(made) == 1 else None


def watch_layers(module: nn.Module, see: Callable[[str, nn.Module, Any, Tensor], None]) -> ExitStack:
    """Until the result is closed, `see` gets the name, module, inputs and output of each layer that gives a tensor."""

    def hook(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if isinstance(output, Tensor):
            see(name, layer, inputs, output)

    hooks = ExitStack()
    for name, layer in list(module.named_modules())[1:]:
        hooks.enter_context(layer.register_forward_hook(partial(hook, name)))
    return hooks


class FeatureMaps:
    """Watches one evaluation pass of `module` on `example`. `training_shapes` are its layers' in a training pass."""

    def __init__(self, module: nn.Module, example: Tensor, training_shapes: Mapping[str, torch.Size]) -> None:
        self.grids: dict[str, Grid | None] = {}  # each layer that gave a tensor, in the order of its last call
        self._module, self._flow, self._training_shapes = module, _Flow(example), training_shapes
        self._bits: dict[str, int] = {}
        self._shapes: dict[str, torch.Size] = {}
        self._backbone: set[str] | None = None  # the layers that had run when timm's forward_features returned

    @contextmanager
    def watching(self) -> Iterator[None]:
        def noting(forward_features: Any, *args: Any, **kwargs: Any) -> Any:
            features = forward_features(*args, **kwargs)
            self._backbone = set(self.grids)
            return features

        with self._flow, watch_layers(self._module, self._see) as undo:
            if hasattr(self._module, "forward_head") and hasattr(type(self._module), "forward_features"):
                vars(self._module)["forward_features"] = partial(noting, self._module.forward_features)
                undo.callback(vars(self._module).pop, "forward_features")
            yield

    def _see(self, name: str, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        self.grids.pop(name, None)
        grid = None if isinstance(layer, _POOLS) else self._flow.grid(output)
        self.grids[name], self._shapes[name] = grid, output.shape
        if grid:
            self._flow.mark(output, self._bits.setdefault(name, 2 << len(self._bits)))

    def grid(self, name: str) -> Grid | None:
        """The layer's grid, unless its tokens are out of order or training drops some."""
        shape = self._shapes[name]
        if len(shape) == 3 and self._training_shapes.get(name, shape) != shape:
            return None
        if hasattr(self._module, "reroll") and name.startswith("blocks."):
            # timm's Hiera orders its tokens by window, until the last stage has pooled each window to one token.
            last = [size for layer, size in self._shapes.items() if layer.startswith("blocks.")][-1]
            return self.grids[name] if shape[1] == last[1] else None
        return self.grids[name]

    def leading_to(self, logits: Tensor) -> dict[str, Grid]:
        """The feature maps of more than one position that `logits` are made from, in order. A stage ends each size."""
        sources = self._flow.sources(logits)
        path = {
            name: grid
            for name, grid in self.grids.items()
            if grid and sources & self._bits[name] and not self._in_head(name)
        }
        maps = {name: grid for name, grid in path.items() if grid.size != (1, 1)}
        if self._backbone is not None and maps and next(reversed(path)) not in maps:
            # The last stage ends on one position, and its larger maps are only steps. timm lists the stages' ends.
            stages = getattr(self._module, "feature_info", ())
            ends = {stage.get("module") for stage in getattr(stages, "info", stages)}
            rows = next(reversed(maps.values())).size[0]
            maps = {name: grid for name, grid in maps.items() if name in ends and grid.size[0] <= rows} or maps
        # A lone channel is a gate on another map.
        return {name: grid for name, grid in maps.items() if self._shapes[name][grid.axes[1]] > 1} or maps

    def choose(self, logits: Tensor) -> tuple[str | None, Grid | None]:
        """The last feature map. Failing that, the last layer with several positions, which custom losses can read."""
        if maps := self.leading_to(logits):
            name = next(reversed(maps))
            return name, self.grid(name)
        wide = (name for name in reversed(self.grids) if sum(length > 1 for length in self._shapes[name][1:]) > 1)
        return next(wide, None), None

    def _in_head(self, name: str) -> bool:
        if self._backbone is not None and name not in self._backbone:
            return True
        # Attention pooling projects every position to keys and values, and gives no map itself.
        parent = name.rpartition(".")[0]
        grid = self.grids.get(parent)
        pools = parent in self.grids and (grid is None or grid.size == (1, 1))
        layer, holder = self._module.get_submodule(name), self._module.get_submodule(parent)
        return pools and isinstance(layer, nn.Linear) and not isinstance(holder, nn.Sequential)
