"""`GraphLoss`: checks its caller's tensors and hands them to a back end."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import InputError, unknown
from ..graph import ENSEMBLE, Graph
from ..hardware import HAS_TRITON, interprets, uses_triton
from .backend import IGNORED_LABEL, Backend, LossInputs, WithGradients
from .custom import CustomLosses, NodeView, terms_of
from .maps import FromHalf, common_size, pooled
from .torch_backend import TorchBackend

MAX_CLASSES = 1 << 20
PerNode = Tensor | Sequence[Tensor | None]


class LossOutput(NamedTuple):
    total: Tensor
    per_node: Tensor  # [N], differentiable
    per_edge: Tensor  # [edges], in file order, detached
    accuracy: Tensor  # [N + 1], on this batch. The last is the ensemble's, or 0 if no live edge touches it.


def smoothing_of(graph: Graph, label_smoothing: float | Mapping[str, float]) -> list[float]:
    """For each node, and then for the ensemble."""
    smoothing = [
        label_smoothing.get(name, 0) if isinstance(label_smoothing, Mapping) else label_smoothing
        for name in (*graph.names, ENSEMBLE)
    ]
    if not all(0 <= value < 1 for value in smoothing):
        raise InputError(f"label_smoothing must be at least 0 and below 1, not {label_smoothing}")
    for index, node in enumerate(graph.nodes.values()):
        if "label_smoothing" in node.training.model_fields_set:
            smoothing[index] = node.training.label_smoothing
    return smoothing


def backend_for(graph: Graph, backend: str, smoothing: Sequence[float], device: torch.device) -> Backend:
    if backend == "torch" or (backend == "auto" and not uses_triton(device)):
        return TorchBackend(graph, smoothing, device)
    if device.type != "cuda" and not interprets(device):
        raise InputError('backend="triton" takes CUDA tensors, or CPU tensors under TRITON_INTERPRET=1')
    from .triton_backend import TritonBackend

    return TritonBackend(graph, smoothing, device)


class GraphLoss(nn.Module):
    """The loss of a graph. `backend` is "triton", "torch", or "auto" for Triton on CUDA and torch elsewhere.

    `label_smoothing` is one value, or one for each name. A node's own `training.label_smoothing` comes first.
    Custom losses are submodules, so their parameters are among this module's. Those that are built for their nodes'
    sizes need `examples`, a view of each node.
    """

    def __init__(
        self,
        graph: Graph,
        backend: str = "auto",
        label_smoothing: float | Mapping[str, float] = 0,
        *,
        examples: Sequence[NodeView] | None = None,
        allow_code: bool = False,
    ) -> None:
        super().__init__()
        if backend not in ("auto", "triton", "torch"):
            raise InputError(unknown("back end", backend, ["auto", "triton", "torch"]))
        if backend == "triton" and not HAS_TRITON:
            raise InputError('Triton is not installed; install a CUDA build of PyTorch, or use backend="torch"')
        self.graph, self.backend = graph, backend
        self._smoothing = smoothing_of(graph, label_smoothing)
        self._names, self._edges = graph.names, len(graph.edges)
        self._windows = graph.attention.windows
        self._attending = [graph.names.index(name) for name in graph.attending]
        self.custom = CustomLosses([term.build(examples, copies=False) for term in terms_of(graph, allow_code)])
        # Not buffers: a parent's .half() would round the tables, and DDP would broadcast them every step.
        self._backends: dict[str, Backend] = {}

    def on(self, device: torch.device) -> Backend:
        """The back end for a device. Its tables are built on first use."""
        self._prepare(str(device))
        return self._backends[str(device)]

    @torch.compiler.assume_constant_result  # so that a traced first call runs this instead of tracing it
    def _prepare(self, name: str) -> None:
        if name in self._backends:
            return
        with torch.inference_mode(False):
            self._backends[name] = backend_for(self.graph, self.backend, self._smoothing, torch.device(name))

    def forward(
        self,
        logits: Tensor | Sequence[Tensor],
        labels: Tensor,
        maps: PerNode | None = None,
        progress: float | Tensor = 1.0,
        aux: PerNode | None = None,
        features: Tensor | Sequence[Tensor | Mapping[str, Tensor] | None] | None = None,
        modules: Sequence[nn.Module] | None = None,
        indices: Tensor | None = None,
    ) -> LossOutput:
        """Give `logits` [B, C], `maps` [B, H, W] and `aux` [B, C] for each node, stacked or in a sequence.

        `features`, `modules` and `indices` are passed on to custom losses and penalties. A node's `features` may map
        layers' names to their outputs.
        """
        stacked = self._stack("logits", logits, range(len(self._names)), 2)
        device = stacked.device
        in_range = _check_labels(labels, stacked)
        progress = _as_scalar(progress, device)

        aux_nodes = () if aux is None else tuple(i for i in range(len(aux)) if aux[i] is not None)
        heads = self._stack("aux", aux, aux_nodes, 2) if aux is not None and aux_nodes else None
        if heads is not None and (heads.shape != stacked.shape or heads.device != device):
            raise InputError(f"aux: must match the logits, {list(stacked.shape[1:])} on {device}")
        seen = self._maps(maps, stacked)
        inputs = LossInputs(
            stacked.detach(), _detached(heads), _detached(seen), labels.long(), progress, aux_nodes, in_range
        )
        with torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext():
            computed = self.on(device).compute(inputs)
        per_node, metrics = (
            WithGradients.apply(stacked, heads, seen, computed.per_node, *computed[2:]),
            computed.metrics,
        )
        if len(self.custom):
            views = [self._view(i, stacked[i], features, modules) for i in range(len(stacked))]
            losses, metrics = list(per_node), metrics.clone()
            for built, value in zip(
                self.custom.built, self.custom(views, inputs.labels, indices, progress), strict=True
            ):
                losses[built.term.nodes[-1]] = losses[built.term.nodes[-1]] + value
                if built.term.row is not None:
                    metrics[built.term.row] = value.detach()
            per_node = torch.stack(losses)
        return LossOutput(per_node.sum(), per_node, metrics[: self._edges], metrics[self._edges :])

    def _view(self, node: int, logits: Tensor, features: Any, modules: Sequence[nn.Module] | None) -> NodeView:
        given, module = None if features is None else features[node], None if modules is None else modules[node]
        if isinstance(given, Mapping):
            return NodeView(logits, given.get(self.graph.nodes[self._names[node]].layer), given, module, module)
        return NodeView(logits, given, {}, module, module)

    def _check_each(self, what: str, values: PerNode, needed: Sequence[int], dimensions: int) -> list[Tensor]:
        if len(values) != len(self._names):
            raise InputError(f"{what}: the graph has {len(self._names)} nodes, but {len(values)} were given")
        found = []
        for node in needed:
            value = values[node]
            if value is None or value.ndim != dimensions or not value.is_floating_point() or not value.numel():
                shape = "[B, C]" if dimensions == 2 else "[B, H, W]"
                raise InputError(f'{what}: node "{self._names[node]}" needs a floating-point tensor {shape}')
            found.append(value)
        return found

    def _stack(self, what: str, values: PerNode, needed: Sequence[int], dimensions: int) -> Tensor:
        """[N, ...], with zeros for the nodes that are not needed."""
        if isinstance(values, Tensor):
            shape = values.shape
            if (
                shape[:1] != (len(self._names),)
                or len(shape) != dimensions + 1
                or 0 in shape
                or not values.is_floating_point()
            ):
                self._check_each(what, values, needed, dimensions)
            return values
        given = dict(zip(needed, self._check_each(what, values, needed, dimensions), strict=True))
        first = given[needed[0]]
        for node, value in given.items():
            if value.shape != first.shape:
                raise InputError(
                    f'{what}: node "{self._names[node]}" has shape {list(value.shape)}, but '
                    f'"{self._names[needed[0]]}" has {list(first.shape)}; their batches and class counts must agree'
                )
        with torch.autocast(first.device.type, enabled=False):
            return torch.stack([given[i] if i in given else torch.zeros_like(first) for i in range(len(values))])

    def _maps(self, maps: PerNode | None, logits: Tensor) -> Tensor | None:
        if not self._attending:
            return None
        if maps is None:
            raise InputError("the graph has attention edges; pass `maps=`")
        touched = self._check_each("maps", maps, self._attending, 3)
        size = common_size(self._windows, [value.shape[1:] for value in touched])
        if isinstance(maps, Tensor):
            stacked = _widened(maps)
        else:
            sized = {node: pooled(_widened(value), size) for node, value in zip(self._attending, touched, strict=True)}
            stacked = self._stack("maps", [sized.get(i) for i in range(len(maps))], self._attending, 3)
        if stacked.shape[1] != logits.shape[1] or stacked.device != logits.device:
            raise InputError(f"maps: must match the logits, a batch of {logits.shape[1]} on {logits.device}")
        return stacked


def _as_scalar(progress: float | Tensor, device: torch.device) -> Tensor:
    if isinstance(progress, Tensor):
        progress = progress.detach().to(device, torch.float32)
        return progress.reshape(()) if progress.ndim else progress
    if not 0 <= progress <= 1:
        raise InputError(f"progress runs from 0 to 1, not {progress}")
    if torch.compiler.is_compiling():  # as a factor, the number stays an input instead of becoming a constant
        return torch.ones((), dtype=torch.float32, device=device) * progress
    return torch.full((), progress, dtype=torch.float32, device=device)


def _detached(values: Tensor | None) -> Tensor | None:
    return None if values is None else values.detach()


def _widened(maps: Tensor) -> Tensor:
    return FromHalf.apply(maps) if maps.dtype == torch.float16 else maps


def _check_labels(labels: Tensor, logits: Tensor) -> bool:
    _, batch, classes = logits.shape
    if classes > MAX_CLASSES:
        raise InputError(f"logits: {classes:,} classes is past the limit of {MAX_CLASSES:,}")
    if labels.shape != (batch,) or labels.is_floating_point() or labels.device != logits.device:
        raise InputError(f"labels: must be {batch} integers on {logits.device}, one for each sample")
    return check_label_range(labels, classes)


def check_label_range(labels: Tensor, classes: int) -> bool:
    """Whether every label is known to name a class.

    On a GPU or under torch.compile, looking would be a host read. There a bad label makes the loss NaN instead.
    """
    if not labels.is_cpu or torch.compiler.is_compiling():
        return False
    others = [label for label in set(labels.tolist()) if not 0 <= label < classes]
    for label in set(others) - {IGNORED_LABEL}:
        raise InputError(f"labels: {label} is out of range; use 0 to {classes - 1}, or -100 to ignore a sample")
    return not others
