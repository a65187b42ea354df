"""The layout of the edge table that the loss kernel reads, and of the metrics that it writes.

The table is float32 [N + 1, N + 1, FIELDS], by destination and then source:

    [d, s]  the edge from node s to node d        [d, d]  from the ensemble to node d
    [d, N]  from the label to node d              [N, N]  from the label to the ensemble
    [N, s]  node s's membership of the ensemble
"""

import triton
import triton.language as tl

BASE = tl.constexpr(0)  # with SLOPE, the gate's line, times the edge's weight
SLOPE = tl.constexpr(1)
NEEDS_CORRECT = tl.constexpr(2)
TEMPERATURE = tl.constexpr(3)
PROB = tl.constexpr(4)  # 0, CLOSER or APART. A live label edge has CLOSER.
ATTENTION = tl.constexpr(5)
ATTENTION_WEIGHT = tl.constexpr(6)
SMOOTHING = tl.constexpr(7)
MEMBER = tl.constexpr(8)
SHARE = tl.constexpr(9)  # a member's part of the ensemble's label loss
FIELDS = tl.constexpr(10)

CLOSER = tl.constexpr(1)
APART = tl.constexpr(2)

# Metrics are [N, N + EXTRA_METRICS, B]: a column for each source, as in the table, and then these.
LABEL_LOSS = tl.constexpr(0)
SHARED_LOSS = tl.constexpr(1)
ENSEMBLE_LOSS = tl.constexpr(2)
OWN_HIT = tl.constexpr(3)
ENSEMBLE_HIT = tl.constexpr(4)
EXTRA_METRICS = tl.constexpr(5)

IGNORED_LABEL = tl.constexpr(-100)


@triton.jit
def field(cells, index, present):
    return tl.load(cells + index, mask=present, other=0.0)


@triton.jit
def gate(cells, present, progress):
    """weight · gate, before `correct` has its say."""
    return field(cells, BASE, present) + field(cells, SLOPE, present) * progress


@triton.jit
def track_peak(values, columns, best, where):
    """Fold a [rows, block] tile into each row's maximum and the first place that it stands."""
    top = tl.max(values, 1)
    first = tl.min(tl.where(values == top[:, None], columns[None, :], 2**30), 1)
    return tl.maximum(best, top), tl.where(top > best, first, where)
