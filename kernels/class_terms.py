"""The loss kernel's terms over classes, for one sample and one destination.

Two tiles stream along the classes. `sources` has a row for each node, with the ensemble in the destination's own
row. `heads` has the three rows that a label can teach: the destination, its auxiliary head and the ensemble.
"""

import triton
import triton.language as tl

from . import table as t
from .table import field, track_peak


@triton.jit
def _log_sum_exp(rows, stride, member, C, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Each member's maximum and log of the sum. Kept apart, they stay exact for huge logits."""
    best = tl.full([ROWS], -1e38, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    start = 0
    while start < C:
        columns = start + tl.arange(0, BLOCK)
        inside = (columns < C)[None, :]
        x = tl.load(rows[:, None] + columns.to(tl.int64)[None, :] * stride, mask=member[:, None] & inside, other=0.0)
        x = tl.where(inside, x.to(tl.float32), -float("inf"))
        top = tl.maximum(best, tl.max(x, 1))
        total = total * tl.exp(best - top) + tl.sum(tl.exp(x - top[:, None]), 1)
        best = top
        start += BLOCK
    return best, tl.log(total)


@triton.jit
def _tiles(sample, columns):
    """`sample` is all that `class_terms` has found out about where this sample's logits lie."""
    rows, own_row, aux_row, stride, aux_stride, C, used, is_own, has_aux, probabilities = sample[0]
    member, members, member_max, member_log = sample[1]
    inside = columns < C
    offsets = columns.to(tl.int64)
    x = tl.load(rows[:, None] + offsets[None, :] * stride, mask=used[:, None] & inside[None, :], other=0.0)
    x = x.to(tl.float32)
    own = tl.load(own_row + offsets * stride, mask=inside, other=0.0).to(tl.float32)
    aux = tl.load(aux_row + offsets * aux_stride, mask=inside & has_aux, other=0.0).to(tl.float32)
    ensemble = tl.zeros_like(own)
    if members > 0:
        if probabilities != 0:
            log_p = tl.where(member[:, None], x - member_max[:, None] - member_log[:, None], -float("inf"))
            top = tl.max(log_p, 0)
            ensemble = top + tl.log(tl.sum(tl.exp(log_p - top[None, :]), 0) / members)
        else:
            ensemble = tl.sum(tl.where(member[:, None], x, 0.0), 0) / members
    head = tl.arange(0, 4)[:, None]
    sources = tl.where(is_own[:, None], ensemble[None, :], x)
    heads = tl.where(head == 0, own[None, :], tl.where(head == 1, aux[None, :], ensemble[None, :]))
    return (
        tl.where(inside[None, :], sources, -float("inf")),
        tl.where(inside[None, :], heads, -float("inf")),
        tl.where(inside, own, -float("inf")),
        tl.where(inside, ensemble, -float("inf")),
    )


@triton.jit
def _pick(values, index: tl.constexpr):
    return tl.sum(tl.where(tl.arange(0, 4) == index, values, 0.0), 0)


@triton.jit
def _peaks(sample, C, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """First pass: maxima and top classes."""
    source_max, source_top = tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS], tl.int32)
    head_max, head_top = tl.full([4], -float("inf"), tl.float32), tl.zeros([4], tl.int32)
    start = 0
    while start < C:
        columns = start + tl.arange(0, BLOCK)
        sources, heads, _, _ = _tiles(sample, columns)
        source_max, source_top = track_peak(sources, columns, source_max, source_top)
        head_max, head_top = track_peak(heads, columns, head_max, head_top)
        start += BLOCK
    return source_max, source_top, head_max, head_top


@triton.jit
def _sums(sample, shifts, targets, C, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Second pass: the sums that normalise the softmaxes and the cosines, and the heads' logits at their targets."""
    source_max, head_max, own_max, own_log, cooling = shifts
    label, smoothing, ensemble_smoothing = targets
    p_sum, q_sum = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    pp, qq, pq = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    head_sum, head_wanted = tl.zeros([4], tl.float32), tl.zeros([4], tl.float32)
    start = 0
    while start < C:
        columns = start + tl.arange(0, BLOCK)
        sources, heads, own, ensemble = _tiles(sample, columns)
        p = tl.exp((sources - source_max[:, None]) * cooling)
        q = tl.exp((own - own_max)[None, :] * cooling)
        p_sum += tl.sum(p, 1)
        q_sum += tl.sum(q, 1)
        pp += tl.sum(p * p, 1)
        qq += tl.sum(q * q, 1)
        pq += tl.sum(p * q, 1)
        shifted = heads - head_max[:, None]
        wanted = _wanted(columns[None, :], label, smoothing, C)
        head_sum += tl.sum(tl.exp(shifted), 1)
        # The spare fourth row sums this member's part of the ensemble's probability for the wanted classes.
        part = tl.exp(own - own_max - own_log - ensemble) * _wanted(columns, label, ensemble_smoothing, C)
        summand = tl.where(tl.arange(0, 4)[:, None] == 3, part[None, :], wanted * shifted)
        head_wanted += tl.sum(tl.where((columns < C)[None, :], summand, 0.0), 1)
        start += BLOCK
    norms = tl.sqrt(pp * qq)
    return (p_sum, q_sum, qq, norms, pq / norms), head_sum, head_wanted


@triton.jit
def _prob_tile(source_shifted, own_shifted, sums, prob):
    """For each source and class: its part of the KL, and the slope of the source's `prob` term."""
    p_sum, q_sum, qq, norms, cosine = sums
    p, q = tl.exp(source_shifted), tl.exp(own_shifted)
    apart = q * (p / norms[:, None] - q * (cosine / qq)[:, None])
    p, q = p / p_sum[:, None], q / q_sum[:, None]
    # KL = Σ p (e^δ − 1 − δ) with δ = log q − log p. As a series, it keeps its digits when peers nearly agree.
    delta = own_shifted - source_shifted - tl.log(q_sum / p_sum)[:, None]
    series = 1 / 2 + delta * (1 / 6 + delta * (1 / 24 + delta * (1 / 120 + delta / 720)))
    near = tl.abs(delta) < 0.25
    term = tl.where(near, p * delta * delta * series, q - p - p * delta)
    return term, tl.where((prob == t.APART)[:, None], apart, tl.where(near, term + p * delta, q - p))


@triton.jit
def _gradients(sample, shifts, targets, of_sources, of_heads, outs, C, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Third pass: write every gradient, and return each source's KL."""
    source_max, head_max, own_max, own_log, cooling = shifts
    label, smoothing, ensemble_smoothing = targets
    sums, prob, scale = of_sources
    taught, head_gate, head_sum, head_wanted, has_aux, share, members, probabilities = of_heads
    grad_logits, grad_aux, grad_shared = outs
    divergence = tl.zeros([ROWS], tl.float32)
    start = 0
    while start < C:
        columns = start + tl.arange(0, BLOCK)
        inside = columns < C
        sources, heads, own, ensemble = _tiles(sample, columns)
        shifted = (sources - source_max[:, None]) * cooling
        term, slope = _prob_tile(shifted, (own - own_max)[None, :] * cooling, sums, prob)
        divergence += tl.sum(tl.where(inside[None, :], term, 0.0), 1)
        from_nodes = tl.sum(tl.where((prob != 0)[:, None], scale[:, None] * slope, 0.0), 0)

        wanted = _wanted(columns[None, :], label, smoothing, C)
        from_label = head_gate[:, None] * (tl.exp(heads - head_max[:, None]) / head_sum[:, None] - wanted)
        from_label = tl.where(taught[:, None], from_label, 0.0)
        tl.store(grad_logits + columns, from_nodes + _row(from_label, 0), mask=inside)
        if has_aux:
            tl.store(grad_aux + columns, _row(from_label, 1), mask=inside)
        if share > 0:
            shared = _row(from_label, 2)
            if probabilities != 0:
                log_own = own - own_max - own_log
                part = tl.exp(log_own - ensemble) * _wanted(columns, label, ensemble_smoothing, C)
                ensemble_gate = _pick(tl.where(taught, head_gate, 0.0), 2)
                shared = ensemble_gate * (tl.exp(log_own) * _pick(head_wanted, 3) - part)
            tl.store(grad_shared + columns, shared / members, mask=inside)
        start += BLOCK
    return divergence


@triton.jit
def _label_edges(table, destination, has_aux, label, progress, N, B, C):
    """For each head: whether the label teaches it, under what gate, and with what smoothing."""
    head = tl.arange(0, 4)
    cells = table + (tl.where(head == 2, N, destination) * (N + 1) + N) * t.FIELDS
    present = (head == 0) | ((head == 1) & has_aux) | (head == 2)
    taught = (field(cells, t.PROB, present) != 0) & (label != t.IGNORED_LABEL)
    gate = tl.where((label >= 0) & (label < C), t.gate(cells, taught, progress) / B, float("nan"))
    return taught, gate, field(cells, t.SMOOTHING, taught)[:, None]


@triton.jit
def _store_metrics(metrics, entropy, hit, share, members, N, B):
    tl.store(metrics + (N + t.LABEL_LOSS) * B, _pick(entropy, 0) + _pick(entropy, 1))
    tl.store(metrics + (N + t.SHARED_LOSS) * B, tl.where(share > 0, share * _pick(entropy, 2), 0.0))
    tl.store(metrics + (N + t.ENSEMBLE_LOSS) * B, _pick(entropy, 2))
    tl.store(metrics + (N + t.OWN_HIT) * B, _pick(hit, 0))
    tl.store(metrics + (N + t.ENSEMBLE_HIT) * B, tl.where(members > 0, _pick(hit, 2), 0.0))


@triton.jit
def class_terms(
    logits, node_stride, stride, aux_row, aux_stride, has_aux, label, table, progress, destination,
    metrics, grad_logits, grad_aux, grad_shared, N, B, C, probabilities,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write the gradients and the label metrics. Return each source's gate and its T² · prob term."""
    node = tl.arange(0, ROWS).to(tl.int64)
    present, is_own = node < N, node == destination
    cells = table + (destination * (N + 1) + node) * t.FIELDS
    prob = field(cells, t.PROB, present)
    temperature = tl.where(prob != 0, field(cells, t.TEMPERATURE, present), 1.0)

    memberships = table + N * (N + 1) * t.FIELDS
    member = field(memberships + node * t.FIELDS, t.MEMBER, present) != 0
    members = tl.sum(member.to(tl.float32), 0)
    share = tl.load(memberships + destination * t.FIELDS + t.SHARE)
    used = (prob != 0) | (field(cells, t.ATTENTION, present) != 0) | member
    rows, own_row = logits + node * node_stride, logits + destination * node_stride
    member_max, member_log = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    if (members > 0) & (probabilities != 0):
        member_max, member_log = _log_sum_exp(rows, stride, member, C, ROWS, BLOCK)
    places = rows, own_row, aux_row, stride, aux_stride, C, used, is_own, has_aux, probabilities
    sample = places, (member, members, member_max, member_log)

    source_max, source_top, head_max, head_top = _peaks(sample, C, ROWS, BLOCK)
    own_log = tl.sum(tl.where(is_own, member_log, 0.0), 0)
    shifts = source_max, head_max, _pick(head_max, 0), own_log, (1.0 / temperature)[:, None]
    taught, head_gate, smoothing = _label_edges(table, destination, has_aux, label, progress, N, B, C)
    targets = label, smoothing, tl.load(memberships + N * t.FIELDS + t.SMOOTHING)
    sums, head_sum, head_wanted = _sums(sample, shifts, targets, C, ROWS, BLOCK)

    passes = (field(cells, t.NEEDS_CORRECT, present) == 0) | (source_top == label)
    gate = tl.where(passes, t.gate(cells, present, progress), 0.0) / B
    of_heads = taught, head_gate, head_sum, head_wanted, has_aux, share, members, probabilities
    outs = grad_logits, grad_aux, grad_shared
    divergence = _gradients(sample, shifts, targets, (sums, prob, gate * temperature), of_heads, outs, C, ROWS, BLOCK)

    entropy = tl.where(taught, head_gate * (tl.log(head_sum) - head_wanted), 0.0)
    _store_metrics(metrics, entropy, tl.where(head_top == label, 1.0 / B, 0.0), share, members, N, B)
    term = tl.where(prob == t.APART, sums[4], divergence)
    return gate, tl.where(prob != 0, temperature * temperature * term, 0.0)


@triton.jit
def _wanted(columns, label, smoothing, C):
    return tl.where(columns == label, 1.0 - smoothing, 0.0) + smoothing / C


@triton.jit
def _row(heads, index: tl.constexpr):
    return tl.sum(tl.where(tl.arange(0, 4)[:, None] == index, heads, 0.0), 0)
