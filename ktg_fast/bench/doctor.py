"""Checks of the kernels and of a whole step, on the user's own hardware."""

from collections.abc import Callable, Iterator

import torch

from ..data.augment import cut_batch, cut_with_torch
from ..engine.cuda import CudaExecutor
from ..errors import first_line
from ..graph import Graph
from ..hardware import uses_triton
from ..loss import attention_map
from ..training.settings import Settings
from ..training.setup import Setup
from .contests import engine_totals, loss_contenders, random_images, require_close, two_totals
from .eager import Eager
from .stock import Workload

_GRAPH = {
    "nodes": {"a": {"model": "resnet14"}, "b": {"model": "abn_resnet8"}, "c": {"model": "resnet8"}},
    "edges": [
        {"from": "label", "to": "a"},
        {"from": "label", "to": "b", "gate": "linear"},
        {"from": "c", "to": "a", "gate": "correct", "temperature": 4},
        {"from": "b", "to": "a", "attention": "closer", "attention_weight": 10},
        {"from": "a", "to": "b", "prob": "apart", "attention": "apart"},
    ],
    "attention": {"windows": [3, 5]},
}


def _loss(device: torch.device) -> None:
    with loss_contenders(Graph.from_dict(_GRAPH), (9, 203), 7, device, 1, compiled=False):
        pass  # entering compares the contenders


def _attention_map(device: torch.device) -> None:
    features = torch.randn(5, 70, 6, 7, device=device, requires_grad=True)
    found, expected = attention_map(features), features.square().mean(1)
    require_close("the map", found.detach(), expected.detach(), 1e-4)
    gradients = [torch.autograd.grad(maps.square().sum(), features)[0] for maps in (found, expected)]
    require_close("its gradient", gradients[0], gradients[1], 1e-4)


def _batch(device: torch.device) -> None:
    images = torch.randint(256, (4, 9, 11, 3), dtype=torch.uint8, device=device)
    rows = torch.tensor([3, 0], device=device)
    boxes = torch.tensor([[-2.0, 1, 9, 11, 1], [1, 2, 5, 6, 0]], device=device)
    found, expected = torch.empty(2, 2, 3, 9, 11, device=device)
    cut_batch(images, rows, boxes, "reflection", found)
    cut_with_torch(images, rows, boxes, "reflection", expected)
    require_close("the batch", found, expected, 1e-4)


def _step(device: torch.device) -> None:
    graph, settings = Graph.from_dict(_GRAPH), Settings.from_dict({"batch_size": 16, "device": str(device)})
    setup = Setup(random_images(32, 8, classes=10), settings, graph.nodes.items())
    work = Workload.of(setup, graph)
    with setup.running():
        found = engine_totals(setup, work)
    require_close("the step", found, two_totals(Eager(work).step, work), 0.05)
    if device.type == "cuda":
        direct = Setup(setup.data, settings, graph.nodes.items(), executor=CudaExecutor(device, captures=False))
        require_close("the replay", found, engine_totals(direct, work), 0.02)


def checks(device: torch.device) -> Iterator[tuple[str, str]]:
    """Each check's name, and "ok", "not used …" or "FAILED …"."""
    step = "a captured step" if device.type == "cuda" else "a step"
    planned: list[tuple[str, Callable[[torch.device], None], bool]] = [
        ("the loss, against an edge-by-edge reference", _loss, True),
        ("the attention map kernel", _attention_map, uses_triton(device)),
        ("the batch kernel", _batch, uses_triton(device)),
        (f"{step}, against a plain loop", _step, True),
    ]
    for name, check, applies in planned:
        try:
            if applies:
                check(device)
        except Exception as error:  # whatever a driver or compiler raises is the finding
            yield name, f"FAILED: {first_line(error)}"
        else:
            yield name, "ok" if applies else "not used on this device"
