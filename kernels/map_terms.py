"""The loss kernel's attention terms, for one sample and one destination. A tile has a row for each source."""

import triton
import triton.language as tl

from . import table as t
from .table import field, track_peak

LEAST_NORM = tl.constexpr(1e-12)
SAME_SQUARED = tl.constexpr(1e-12)  # closer than this, two unit vectors differ by rounding alone


@triton.jit
def _windowed(rows, own_map, y_stride, x_stride, places, W, live, top, left, height, width):
    """Each source's map and the destination's, zero outside that source's window."""
    y, x = places // W, places % W
    offsets = (y.to(tl.int64) * y_stride + x.to(tl.int64) * x_stride)[None, :]
    down, across = y[None, :] - top[:, None], x[None, :] - left[:, None]
    inside = live[:, None] & (down >= 0) & (down < height) & (across >= 0) & (across < width)
    source = tl.load(rows[:, None] + offsets, mask=inside, other=0.0).to(tl.float32)
    own = tl.load(own_map + offsets + tl.zeros_like(down), mask=inside, other=0.0).to(tl.float32)
    return source, own


@triton.jit
def map_terms(
    sample, node_stride, y_stride, x_stride, table, windows, window_count, destination, gate, grad_map,
    N, H, W, l2, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Add to the destination's zeroed map gradient. Return attention_weight · attention term for each source."""
    node = tl.arange(0, ROWS).to(tl.int64)
    cells = table + (destination * (N + 1) + node) * t.FIELDS
    direction = field(cells, t.ATTENTION, node < N)
    live, closer = direction != 0, direction == t.CLOSER
    weight = field(cells, t.ATTENTION_WEIGHT, live) / window_count
    rows, own_map = sample + node * node_stride, sample + destination * node_stride
    corner = tl.zeros([ROWS], tl.int32)

    best, peak = tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS], tl.int32)
    start = 0
    while start < H * W:
        places = start + tl.arange(0, BLOCK)
        u, v = _windowed(rows, own_map, y_stride, x_stride, places, W, live, corner, corner, H, W)
        u = tl.where(u != u, float("inf"), u)  # a NaN is the peak, so that it shows in the loss
        best, peak = track_peak(tl.where((places < H * W)[None, :], u, -float("inf")), places, best, peak)
        start += BLOCK

    total = tl.zeros([ROWS], tl.float32)
    window = 0
    while window < window_count:
        size = tl.load(windows + window)  # 0 is the whole map
        height, width = tl.where(size == 0, H, size), tl.where(size == 0, W, size)
        top = tl.maximum(tl.minimum(peak // W - height // 2, H - height), 0)
        left = tl.maximum(tl.minimum(peak % W - width // 2, W - width), 0)

        u_norm, v_norm = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
        start = 0
        while start < H * W:
            places = start + tl.arange(0, BLOCK)
            u, v = _windowed(rows, own_map, y_stride, x_stride, places, W, live, top, left, height, width)
            u_norm += tl.sum(u * u, 1)
            v_norm += tl.sum(v * v, 1)
            start += BLOCK
        u_norm, v_norm = tl.sqrt(u_norm), tl.sqrt(v_norm)
        normalised = v_norm >= LEAST_NORM
        u_scale, v_scale = 1.0 / tl.maximum(u_norm, LEAST_NORM), 1.0 / tl.maximum(v_norm, LEAST_NORM)

        # The gradient with respect to v is a multiple of `pull`: u for the dot product, else v − u.
        is_dot = (l2 == 0) & (direction == t.APART)
        squared, along = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
        start = 0
        while start < H * W:
            places = start + tl.arange(0, BLOCK)
            u, v = _windowed(rows, own_map, y_stride, x_stride, places, W, live, top, left, height, width)
            u, v = u * u_scale[:, None], v * v_scale[:, None]
            pull = tl.where(is_dot[:, None], u, v - u)
            squared += tl.sum(pull * pull, 1)
            along += tl.sum(pull * v, 1)
            start += BLOCK
        area = (height * width).to(tl.float32)
        term = tl.where(closer, squared / area, along)
        slope = tl.where(closer, 2.0 / area, 1.0)
        if l2 != 0:
            sign = tl.where(squared < SAME_SQUARED, 0.0, tl.where(closer, 1.0, -1.0))
            term = sign * tl.sqrt(squared)
            slope = sign / tl.sqrt(tl.maximum(squared, SAME_SQUARED))
        total += term
        slope *= gate * weight * v_scale
        along = tl.where(normalised, along, 0.0)

        tl.debug_barrier()  # other threads of this program wrote the gradient so far
        start = 0
        while start < H * W:
            places = start + tl.arange(0, BLOCK)
            u, v = _windowed(rows, own_map, y_stride, x_stride, places, W, live, top, left, height, width)
            u, v = u * u_scale[:, None], v * v_scale[:, None]
            pull = tl.where(is_dot[:, None], u, v - u)
            step = tl.sum(tl.where(live[:, None], slope[:, None] * (pull - v * along[:, None]), 0.0), 0)
            so_far = tl.load(grad_map + places, mask=places < H * W, other=0.0)
            tl.debug_barrier()  # several threads can hold one place; all must read before one writes
            tl.store(grad_map + places, so_far + step, mask=places < H * W)
            start += BLOCK
        window += 1
    return tl.where(live, weight * total, 0.0)
