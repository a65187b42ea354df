"""Every edge's loss and gradient in one launch. A program serves one sample of one destination."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import table as t
from .class_terms import class_terms
from .launching import Launch, on_device_of
from .map_terms import map_terms

# These change from graph to graph, and must not pick another compiled kernel.
_OF_THE_GRAPH = ["N", "H", "W", "window_count", "aux_nodes", "probabilities", "l2"]
_OPTIONAL_STRIDES = ["aux_n", "aux_b", "aux_c", "maps_n", "maps_b", "maps_y", "maps_x"]


@triton.jit(do_not_specialize=_OF_THE_GRAPH + _OPTIONAL_STRIDES)
def graph_loss_kernel(
    logits, aux, maps, labels, table, windows, progress, metrics, grad_logits, grad_aux, grad_maps, grad_shared,
    N, B, C, H, W, window_count, aux_nodes: tl.int64, probabilities, l2,
    logits_n, logits_b, logits_c, aux_n, aux_b, aux_c, maps_n, maps_b, maps_y, maps_x, labels_b,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sample, destination = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    row = destination * B + sample
    batch = B + tl.zeros_like(sample)  # 64-bit, even where Triton makes a batch of 1 a constant
    metrics += destination * (N + t.EXTRA_METRICS) * batch + sample

    gate, loss = class_terms(
        logits + sample * logits_b, logits_n, logits_c,
        aux + destination * aux_n + sample * aux_b, aux_c, ((aux_nodes >> destination) & 1) != 0,
        tl.load(labels + sample * labels_b).to(tl.int64), table, tl.load(progress), destination,
        metrics, grad_logits + row * C, grad_aux + row * C, grad_shared + row * C,
        N, batch, C, probabilities, ROWS, BLOCK,
    )  # fmt: skip
    if window_count > 0:
        loss += map_terms(
            maps + sample * maps_b, maps_n, maps_y, maps_x, table, windows, window_count, destination, gate,
            grad_maps + row * H * W, N, H, W, l2, ROWS, BLOCK,
        )  # fmt: skip
    source = tl.arange(0, ROWS)
    tl.store(metrics + source * batch, gate * loss, mask=source < N)


def tile(nodes: int) -> dict[str, int]:
    """Up to eight nodes share one compiled kernel. A tile is 1,024 values, which fits the registers."""
    rows = max(8, triton.next_power_of_2(nodes))
    # Left to itself, the assembler of Triton 3.6 stops at 128 registers and spills.
    return {"ROWS": rows, "BLOCK": 1024 // rows, "num_warps": 8, "maxnreg": 255}


def _outputs(
    logits: Tensor, aux: Tensor | None, maps: Tensor | None, shared: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    nodes, batch, _ = logits.shape
    options: dict[str, Any] = {"dtype": torch.float32, "device": logits.device}
    return (
        torch.empty(nodes, nodes + t.EXTRA_METRICS.value, batch, **options),
        torch.empty(logits.shape, **options),
        torch.zeros(0 if aux is None else aux.shape, **options),
        torch.zeros(0 if maps is None else maps.shape, **options),
        torch.zeros(logits.shape if shared else 0, **options),
    )


def bound_graph_loss(
    logits: Tensor,
    aux: Tensor | None,
    maps: Tensor | None,
    labels: Tensor,
    table: Tensor,
    windows: Tensor,
    progress: Tensor,
    aux_nodes: int,
    probabilities: bool,
    l2: bool,
    shared: bool,
) -> tuple[Launch, tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]:
    """A launch, and what it writes: the metrics, and the float32 gradients of their sum.

    The gradients are of the logits, auxiliary logits and maps, and then, apart, those of the ensemble's label
    edge (`shared`). The launch adds to the maps'. Bit n of `aux_nodes` says that node n has auxiliary logits.
    """
    outputs = _outputs(logits, aux, maps, shared)
    nodes, batch, classes = logits.shape
    return Launch(
        graph_loss_kernel, (batch, nodes),
        logits, logits if aux is None else aux, table if maps is None else maps, labels, table, windows, progress,
        *(output if output.numel() else outputs[1] for output in outputs),
        nodes, batch, classes, *((1, 1, 0) if maps is None else (*maps.shape[2:], len(windows))),
        aux_nodes, int(probabilities), int(l2),
        *logits.stride(), *((0,) * 3 if aux is None else aux.stride()),
        *((0,) * 4 if maps is None else maps.stride()), labels.stride(0),
        **tile(nodes),
    ), outputs  # fmt: skip


@torch.library.custom_op(
    "ktg_fast::graph_loss",
    mutates_args=(),
    schema="(Tensor logits, Tensor? aux, Tensor? maps, Tensor labels, Tensor table, Tensor windows, Tensor progress, "
    "SymInt aux_nodes, bool probabilities, bool l2, bool shared) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def graph_loss(logits: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """`bound_graph_loss` as an operator, which torch.compile can trace."""
    launch, outputs = bound_graph_loss(logits, *rest)
    with on_device_of(logits):
        launch()
    return outputs


@graph_loss.register_fake
def _(logits: Tensor, aux: Tensor | None, maps: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    return _outputs(logits, aux, maps, shared=rest[-1])
