"""The sequential scan and its adjoint, vectorised across states, and event pooling.

A row holds the real parts of all states, then the imaginary parts. The recurrence is kept as
x += e x + v with e = exp(rate gap) - 1, because exp itself rounds to 1 when gaps are microseconds.
"""

import numpy as np

from netslim.events.cpu.simd import (
    LANES,
    Array,
    add,
    complex_expm1,
    helper,
    kernel,
    load,
    prefetch,
    splat,
    store,
)

# Clocks are discrete, so few distinct gaps occur: each thread remembers e for this many of them.
SLOTS = 512
# The other rows of a thread's `memo`: the rate, the state or its adjoint, and the rate's gradient.
RATE, STATE, GRADIENT = SLOTS, SLOTS + 1, SLOTS + 2
AHEAD = 3  # how many events before its use a row is fetched, since tables outgrow the cache


@helper
def _remember(memo: Array, slot: int, gap: float) -> None:
    states = memo.shape[1] // 2
    for s in range(0, states, LANES):
        real, imaginary = complex_expm1(load(memo, RATE, s) * gap, load(memo, RATE, states + s) * gap)
        store(memo, slot, s, real)
        store(memo, slot, states + s, imaginary)


@helper
def _slot(gap: float) -> int:
    return (np.int64(np.float32(gap).view(np.uint32)) * 2654435761 >> 23) & (SLOTS - 1)  # Knuth's hash


@helper
def clear(array: Array, row: int) -> None:
    for column in range(0, array.shape[1], LANES):
        store(array, row, column, splat(0))


@helper
def advance(
    values: Array, rows: Array, gaps: Array, stride: int, hold: bool, keys: Array, memo: Array, out: Array
) -> None:
    """Carry `memo[STATE]` over `gaps`, writing each window's first state. Empty `rows` means 0, 1, 2..."""
    states = memo.shape[1] // 2
    for window in range(len(gaps) // stride):
        for k in range(window * stride, (window + 1) * stride):
            gap, row = gaps[k], rows[k] if len(rows) else k
            soon = rows[min(k + AHEAD, len(rows) - 1)] if len(rows) else k + AHEAD
            slot = _slot(gap)
            if keys[slot] != gap:
                keys[slot] = gap
                _remember(memo, slot, gap)
            for re in range(0, states, LANES):
                im = re + states
                prefetch(values, soon, re)
                prefetch(values, soon, im)
                er, ei = load(memo, slot, re), load(memo, slot, im)
                vr, vi = load(values, row, re), load(values, row, im)
                if hold:
                    vr, vi = er * vr - ei * vi, er * vi + ei * vr
                xr, xi = load(memo, STATE, re), load(memo, STATE, im)
                xr, xi = xr + (vr + er * xr - ei * xi), xi + (vi + er * xi + ei * xr)
                store(memo, STATE, re, xr)
                store(memo, STATE, im, xi)
                if k == window * stride:
                    store(out, window, re, xr)
                    store(out, window, im, xi)


@helper
def retreat(
    values: Array,
    rows: Array,
    gaps: Array,
    stride: int,
    hold: bool,
    keys: Array,
    memo: Array,
    out: Array,
    d_out: Array,
    d_values: Array,
    elapsed: float,
) -> float:
    """Carry the adjoint g back over `gaps`. `elapsed` is the time until the next state that was written.

    Whatever is in the state at that distance reaches it as exp(rate elapsed), so the rate's gradient is
    the sum of elapsed conj(source) g over the written states and the inputs between them. No state is
    needed per event.
    """
    states = memo.shape[1] // 2
    for window in range(len(gaps) // stride - 1, -1, -1):
        for k in range((window + 1) * stride - 1, window * stride - 1, -1):
            gap, row = gaps[k], rows[k] if len(rows) else k
            slot = _slot(gap)
            if keys[slot] != gap:
                keys[slot] = gap
                _remember(memo, slot, gap)
            soon = rows[max(k - AHEAD, 0)] if len(rows) else k - AHEAD
            written = k == window * stride
            since = np.float32(0) if written else elapsed
            for re in range(0, states, LANES):
                im = re + states
                prefetch(values, soon, re)
                prefetch(values, soon, im)
                prefetch(d_values, soon, re)
                prefetch(d_values, soon, im)
                gr, gi = load(memo, STATE, re), load(memo, STATE, im)
                wr, wi = load(memo, GRADIENT, re), load(memo, GRADIENT, im)
                if written:
                    xr, xi = load(out, window, re), load(out, window, im)
                    wr, wi = wr + (xr * gr + xi * gi) * elapsed, wi + (xr * gi - xi * gr) * elapsed
                    gr, gi = gr + load(d_out, window, re), gi + load(d_out, window, im)
                er, ei = load(memo, slot, re), load(memo, slot, im)
                change_r, change_i = er * gr + ei * gi, er * gi - ei * gr
                store(memo, STATE, re, gr + change_r)
                store(memo, STATE, im, gi + change_i)
                pull_r, pull_i = gr * since, gi * since
                if hold:
                    pull_r = change_r * since + (gr + change_r) * gap
                    pull_i = change_i * since + (gi + change_i) * gap
                    gr, gi = change_r, change_i
                if hold or not written:
                    vr, vi = load(values, row, re), load(values, row, im)
                    wr, wi = wr + vr * pull_r + vi * pull_i, wi + vr * pull_i - vi * pull_r
                store(memo, GRADIENT, re, wr)
                store(memo, GRADIENT, im, wi)
                if len(rows):
                    gr, gi = gr + load(d_values, row, re), gi + load(d_values, row, im)
                store(d_values, row, re, gr)
                store(d_values, row, im, gi)
            elapsed = since + gap
    return elapsed


@kernel("II 2R1nb 12 2")
def scan_forward(
    samples: Array,
    starts: Array,
    values: Array,
    rows: Array,
    gaps: Array,
    stride: int,
    hold: bool,
    keys: Array,
    memo: Array,
    out: Array,
) -> None:
    for sample in samples:
        first, last = starts[sample], starts[sample + 1]
        own = values[0 if len(rows) else first :]
        clear(memo, STATE)
        advance(own, rows[first:last], gaps[first:last], stride, hold, keys, memo, out[first // stride :])


@kernel("II 2R1nb 12 222")
def scan_backward(
    samples: Array,
    starts: Array,
    values: Array,
    rows: Array,
    gaps: Array,
    stride: int,
    hold: bool,
    keys: Array,
    memo: Array,
    out: Array,
    d_out: Array,
    d_values: Array,
) -> None:
    for sample in samples:
        first, last = starts[sample], starts[sample + 1]
        row, window = 0 if len(rows) else first, first // stride
        clear(memo, STATE)
        retreat(
            values[row:], rows[first:last], gaps[first:last], stride, hold, keys, memo,
            out[window:], d_out[window:], d_values[row:], np.float32(0),
        )  # fmt: skip


@kernel("II 2R1n 2b")
def pool_rows(
    samples: Array,
    starts: Array,
    table: Array,
    rows: Array,
    weights: Array,
    stride: int,
    pooled: Array,
    transpose: bool,
) -> None:
    """`pooled[j]` = the weighted sum of `table[rows]` over window j; or add the transpose to `table`."""
    for sample in samples:
        for window in range(starts[sample] // stride, starts[sample + 1] // stride):
            for column in range(0, table.shape[1], LANES):
                if transpose:
                    value = load(pooled, window, column)
                    for k in range(window * stride, (window + 1) * stride):
                        add(table, rows[k], column, value * weights[k])
                else:
                    value = splat(0)
                    for k in range(window * stride, (window + 1) * stride):
                        value += load(table, rows[k], column) * weights[k]
                    store(pooled, window, column, value)
