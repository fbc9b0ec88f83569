"""The sequential scan and its adjoint, vectorised across states, and event pooling.

A row holds the real parts of all states, then the imaginary parts. The recurrence is kept as
x += e x + v with e = exp(rate gap) - 1, because exp itself rounds to 1 when gaps are microseconds.
"""

import numpy as np

from netslim.events.cpu.simd import (
    LANES,
    Array,
    Scalar,
    Vector,
    add,
    complex_expm1,
    helper,
    inlined,
    kernel,
    load,
    prefetch,
    rarely,
    splat,
    store,
)

# Clocks are discrete, so few distinct gaps occur: each thread remembers e for this many of them.
SLOTS = 512
# The other rows of a thread's `memo`: the rate, the state or its adjoint, and the rate's gradient.
RATE, STATE, GRADIENT = SLOTS, SLOTS + 1, SLOTS + 2
AHEAD = 12  # how many rows before its use one is fetched, since the scans walk down columns


@inlined
def _decay(keys: Array, memo: Array, re: int, im: int, gap: float) -> tuple[Vector, Vector]:
    """e for one vector of states. `keys` says which gap each slot of each vector holds."""
    slot = (np.int64(np.float32(gap).view(np.uint32)) * 2654435761 >> 23) & (SLOTS - 1)  # Knuth's hash
    key = np.uint64(re * (SLOTS // LANES) + slot)
    if rarely(keys[key] != gap):
        keys[key] = gap
        real, imaginary = complex_expm1(load(memo, RATE, re) * gap, load(memo, RATE, im) * gap)
        store(memo, slot, re, real)
        store(memo, slot, im, imaginary)
    return load(memo, slot, re), load(memo, slot, im)


@inlined
def _row(rows: Array, k: int) -> Scalar:
    return np.int64(rows[np.uint64(k)]) if len(rows) else k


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
    for re in range(0, states, LANES):
        im, window, due = re + states, 0, 0
        xr, xi = load(memo, STATE, re), load(memo, STATE, im)
        for k in range(len(gaps)):
            row = _row(rows, k)
            if not len(rows):
                _fetch(values, row + AHEAD, re, im)
            er, ei = _decay(keys, memo, re, im, gaps[np.uint64(k)])
            vr, vi = load(values, row, re), load(values, row, im)
            if rarely(hold):
                vr, vi = er * vr - ei * vi, er * vi + ei * vr
            xr, xi = (xr - ei * xi) + (vr + er * xr), (xi + ei * xr) + (vi + er * xi)
            if k == due:
                store(out, window, re, xr)
                store(out, window, im, xi)
                _fetch(out, window + AHEAD, re, im)
                window, due = window + 1, due + stride
        store(memo, STATE, re, xr)
        store(memo, STATE, im, xi)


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
    later: Scalar,
) -> Scalar:
    """Carry the adjoint g back over `gaps`. Takes and returns the time until the next written state.

    Whatever is in the state at that distance reaches it as exp(rate elapsed), so the rate's gradient is
    the sum of elapsed conj(source) g over the written states and the inputs between them. No state is
    needed per event.
    """
    states, elapsed = memo.shape[1] // 2, later
    for re in range(0, states, LANES):
        im, window, elapsed = re + states, len(gaps) // stride - 1, later
        gr, gi = load(memo, STATE, re), load(memo, STATE, im)
        wr = wi = splat(0)
        for k in range(len(gaps) - 1, -1, -1):
            row, gap, written = _row(rows, k), gaps[np.uint64(k)], k == window * stride
            if written:
                xr, xi = load(out, window, re), load(out, window, im)
                wr, wi = wr + (xr * gr + xi * gi) * elapsed, wi + (xr * gi - xi * gr) * elapsed
                gr, gi = gr + load(d_out, window, re), gi + load(d_out, window, im)
                _fetch(out, window - AHEAD, re, im)
                _fetch(d_out, window - AHEAD, re, im)
                window, elapsed = window - 1, np.float32(0)
            er, ei = _decay(keys, memo, re, im, gap)
            dr, di, pull_r, pull_i = gr, gi, gr * elapsed, gi * elapsed
            if rarely(hold):
                dr, di = er * gr + ei * gi, er * gi - ei * gr
                pull_r, pull_i = dr * elapsed + (gr + dr) * gap, di * elapsed + (gi + di) * gap
            if hold or not written:
                vr, vi = load(values, row, re), load(values, row, im)
                wr, wi = wr + vr * pull_r + vi * pull_i, wi + vr * pull_i - vi * pull_r
            if len(rows):
                dr, di = dr + load(d_values, row, re), di + load(d_values, row, im)
            else:
                _fetch(values, row - AHEAD, re, im)
                _fetch(d_values, row - AHEAD, re, im)
            store(d_values, row, re, dr)
            store(d_values, row, im, di)
            gr, gi, elapsed = gr + er * gr + ei * gi, gi + er * gi - ei * gr, elapsed + gap
        store(memo, STATE, re, gr)
        store(memo, STATE, im, gi)
        add(memo, GRADIENT, re, wr)
        add(memo, GRADIENT, im, wi)
    return elapsed


@inlined
def _fetch(array: Array, row: int, re: int, im: int) -> None:
    prefetch(array, row, re)
    prefetch(array, row, im)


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
