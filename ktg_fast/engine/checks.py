"""Small pieces of real work on a device, each held against plain PyTorch on the CPU."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ..agreement import require_close
from ..data.augment import batch_cutter, cut_with_torch
from ..graph import ENSEMBLE, Graph, Optimization
from ..hardware import exact_fp32, made_current
from ..loss import GraphLoss, attention_map
from ..loss.reference import reference_losses
from ..models import Network, Outputs, probe
from ..models.blocks import BasicBlock, PaddingShortcut, conv
from ..seeding import seeded
from .executor import Executor
from .lane import Lane, filling
from .plan import LOGITS, ProbedModel, compile_plan
from .pool import SlotPool
from .slot import Batches, Slot

_GRAPH = Graph.from_dict(
    {
        "nodes": {"a": {}, "b": {}, "teacher": {}},
        "edges": [
            {"from": "label", "to": "a"},
            {"from": "label", "to": "b", "gate": "linear"},
            {"from": "teacher", "to": "a", "gate": "falling", "temperature": 4},
            {"from": "b", "to": "a", "attention": "closer", "attention_weight": 10},
            {"from": "a", "to": "b", "prob": "apart", "attention": "apart"},
        ],
    }
)
_SGD = {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}
_ADAMW = {"eps": 0.1, "weight_decay": 0.01}  # with the usual eps, an update is the sign of the gradient's noise
_LRS = 0.01, 0.08, 0.002, 0.04
_BATCH, _CLASSES, _SIDE = 32, 5, 8
# Of values, and of weight changes. Each is six or more times what rounding gives on a CPU, where it flips a few ReLUs.
TOLERANCES = {torch.float32: (2e-3, 0.02), torch.bfloat16: (0.03, 0.15)}


def check_kernels(device: torch.device) -> None:
    """The loss, the attention map and the batch, at odd sizes."""
    edges = [edge.to_dict() | ({"gate": "correct"} if edge.source == "b" else {}) for edge in _GRAPH.edges]
    edges += [{"from": "label", "to": "ensemble"}, {"from": "ensemble", "to": "b"}]
    graph = Graph.from_dict(_GRAPH.to_dict() | {"edges": edges, "attention": {"windows": [3, 5]}})
    with seeded(0):
        leaves = 3 * torch.randn(3, 9, 203), torch.randn(3 * 9, 70, 6, 7)
        images = torch.randint(256, (4, 9, 11, 3), dtype=torch.uint8)
    labels = torch.where(torch.arange(9) % 2 == 0, leaves[0][1].argmax(1), 0)

    logits, features = (leaf.to(device, copy=True).requires_grad_() for leaf in leaves)
    out = GraphLoss(graph)(logits, labels.to(device), attention_map(features).unflatten(0, (3, 9)), 0.3)
    found = out.per_edge, *torch.autograd.grad(out.total, (logits, features))
    logits, features = (leaf.double().requires_grad_() for leaf in leaves)
    per_node, per_edge = reference_losses(graph, list(logits), labels, features.square().mean(1).split(9), 0.3)
    expected = per_edge, *torch.autograd.grad(torch.stack(per_node).sum(), (logits, features))
    for k, name in enumerate(("the losses", "the logits' gradient", "the maps' gradient")):
        require_close(name, found[k], expected[k], 1e-3)

    rows, boxes = torch.tensor([[1, 2], [3, 0]]), torch.tensor([[[-2.0, 1, 9, 11, 1], [1, 2, 5, 6, 0]]] * 2)
    wanted = torch.empty(2, 3, 9, 11, memory_format=torch.channels_last)
    batch = wanted.to(device, copy=True)
    cut = batch_cutter(images.to(device), rows.to(device), boxes.to(device), "reflection", batch)
    with made_current(device):
        cut(0)
        cut(1)
    cut_with_torch(images, rows[1], boxes[1], "reflection", wanted)
    require_close("the batch", batch, wanted, 1e-3)


class _Small(nn.Module):
    def __init__(self, branched: bool) -> None:
        super().__init__()
        self.stem = nn.Sequential(conv(3, 16), nn.BatchNorm2d(16), nn.ReLU())
        self.blocks = nn.Sequential(*(BasicBlock(16, 16, 1, PaddingShortcut) for _ in range(2)))
        self.fc, self.aux = nn.Linear(16, _CLASSES), nn.Linear(16, _CLASSES) if branched else None

    def forward(self, x: Tensor) -> Outputs:
        return self.heads(self.blocks(self.stem(x)))

    def heads(self, features: Tensor) -> Outputs:
        pooled = features.mean((2, 3))
        return Outputs(self.fc(pooled), *((self.aux(pooled), features.mean(1).sigmoid()) if self.aux else ()))


@contextmanager
def _lane(
    graph: Graph, modules: Sequence[nn.Module], options: Sequence[Optimization], executor: Executor, batches: Batches
) -> Iterator[tuple[Lane, Sequence[Slot]]]:
    """Copies of the modules, loaded into slots as a job loads them."""
    example, models = torch.zeros(2, *batches.sample), {}
    for name, network in zip(graph.names, map(Network, modules), strict=True):
        models[name] = ProbedModel(name, probe(network, example), network, example, partial(copy.deepcopy, network))
    optimization = dict(zip(graph.names, options, strict=True)) | {ENSEMBLE: Optimization()}
    plan = compile_plan(graph, models, optimization, batches.size, executor.device, compiled=graph.trained)
    with exact_fp32(batches.precision), SlotPool(executor, batches).lane(plan, 0) as (lane, slots):
        for slot, module in zip(slots, modules, strict=True):
            slot.load(module.state_dict())
        yield lane, slots


def _hold(lane: Lane, device: torch.device) -> None:
    """Keep a GPU busy for some 20 ms, so that what is enqueued next piles up and then really overlaps."""
    if device.type == "cuda":
        lane.stream.run("hold", torch.cuda._sleep, 40_000_000)


def _plain_steps(modules: Sequence[_Small], images: Tensor, labels: Tensor) -> list[list[float]]:
    optimizers = [
        torch.optim.SGD(modules[0].parameters(), **_SGD),  # type: ignore[arg-type]
        torch.optim.AdamW(modules[1].parameters(), **_ADAMW),  # type: ignore[arg-type]
    ]
    losses = []
    for step, lr in enumerate(_LRS):
        features = [module.blocks(module.stem(images[step])) for module in modules]
        logits, aux, returned_maps = zip(*map(_Small.heads, modules, features), strict=True)
        maps = [features[0].square().mean(1), returned_maps[1], None]
        per_node, per_edge = reference_losses(_GRAPH, logits, labels[step], maps, (step + 1) / len(_LRS), aux)
        torch.stack(per_node).sum().backward()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()
        losses.append(per_edge)
    return losses


def _changes(now: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: value.cpu() - before[key] for key, value in now.items()}


@torch.enable_grad()
def check_steps(executor: Executor, precision: torch.dtype) -> None:
    """Losses, the change in every weight and statistic under a changing lr, and the evaluation that follows."""
    with seeded(0):
        modules = [_Small(False), _Small(True), _Small(False).eval()]
        labels = torch.randint(_CLASSES, (len(_LRS), _BATCH))
        images = torch.randn(_CLASSES, 3, 1, 1)[labels] + torch.randn(*labels.shape, 3, _SIDE, _SIDE)
    starts = [copy.deepcopy(module.state_dict()) for module in modules]
    adamw = {"optimizer": "adamw", "weight_decay": _ADAMW["weight_decay"], "optimizer_options": {"eps": _ADAMW["eps"]}}
    options, device = [Optimization.from_dict(values) for values in (_SGD, adamw, {})], executor.device
    batches = Batches((3, _SIDE, _SIDE), _BATCH, _BATCH, precision)
    with _lane(_GRAPH, modules, options, executor, batches) as (lane, slots):
        fills = list(map(filling, images.to(device), labels.to(device)))
        metrics = torch.zeros(len(_LRS), lane.width, device=device)
        logits = [torch.zeros(_BATCH, _CLASSES, device=device) for _ in modules]
        lane.stream.follow_caller()
        for step, lr in enumerate(_LRS):
            lane.step(fills[step], (step + 1) / len(_LRS), [lr] * 3, [0] * 3, metrics[step])
            _hold(lane, device)
        lane.evaluate(fills[0], dict(enumerate(logits)))
        lane.join().result()

    of_values, of_changes = TOLERANCES[precision]
    losses = _plain_steps(modules, images, labels)
    for name, slot, module, start in zip(_GRAPH.trained, slots, modules, starts, strict=False):
        found, expected = _changes(slot.weights(), start), _changes(module.state_dict(), start)
        for key in expected:
            require_close(f"the change in {name}.{key}", found[key], expected[key], of_changes)
        module.load_state_dict(slot.weights())  # or the evaluation would also answer for what those bounds allow
    require_close("the losses", metrics[:, : len(_GRAPH.edges)], losses, of_values)
    for name, evaluated, module in zip(_GRAPH.names, logits, modules, strict=True):
        require_close(f"the evaluation of {name}", evaluated, module.eval()(images[0]).logits, of_values)


def check_dropout(executor: Executor) -> None:
    """Masks differ from a CPU's. But each must keep half, follow its seed, and be independent of every other seed's."""
    graph = Graph.from_dict({"nodes": {"a": {}, "b": {}}, "edges": [{"from": "label", "to": name} for name in "ab"]})
    modules, device = [nn.Sequential(nn.PReLU(), nn.Dropout(0.5))] * 2, executor.device
    fill = filling(torch.ones(64, 256, device=device), torch.zeros(64, dtype=torch.int64, device=device))
    masks = []
    with _lane(graph, modules, [Optimization()] * 2, executor, Batches((256,), 64, 64, torch.float32)) as (lane, slots):
        metrics = torch.zeros(lane.width, device=device)
        for seeds in ([1, 2], [3, 4], [2, 1]):
            lane.stream.follow_caller()
            _hold(lane, device)
            lane.step(fill, 1.0, [0.0] * 2, seeds, metrics)
            lane.join().result()
            masks += [slot.outputs[LOGITS].cpu() != 0 for slot in slots]
    shares = {
        "the share that dropout keeps": (masks[0], 0.5),
        "the overlap of two nodes' dropout masks": (masks[0] == masks[1], 0.5),
        "the overlap of two steps' dropout masks": (masks[0] == masks[2], 0.5),
        "the overlap of one seed's dropout masks": (masks[0] == masks[5], 1.0),
    }
    for name, (flags, expected) in shares.items():
        require_close(name, flags.float().mean(), expected, 0.05)
