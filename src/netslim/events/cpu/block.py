"""A whole layer, forwards and backwards, on tiles of rows that stay in the cache.

As separate PyTorch calls, the steps between the matrix products cost as much as the products, because each
streams the batch through memory. `Layer.forward` is the readable statement of the same function.

With `recur`, the kernel normalises h, projects it by B and scans, and y starts as D u. Without, the states x
are given, y holds the D term on entry, and only the read-out and the gate run here.
"""

import math

import numpy as np

from netslim.events.cpu.recurrence import STATE, advance, clear, retreat
from netslim.events.cpu.simd import (
    LANES,
    Array,
    Vector,
    add,
    helper,
    kernel,
    load,
    sigmoid,
    splat,
    store,
    total,
)

TILE = 96
SCALE, SHIFT, DIRECT, BIAS = range(4)  # the rows of `vectors`

_LINEAR, _CUBIC = 2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715


@helper
def _product(out: Array, a: Array, b: Array, accumulate: bool) -> None:
    """out (+)= a @ b, by tiles of 6 x 16 that fill AVX2's registers. Only `a` may be transposed."""
    last = np.uint64(len(a) - 1)
    for j in range(0, b.shape[1], LANES):
        for i in range(0, len(a), 6):
            # Past the end, the last row is computed again and stored with the same value.
            i0, i1, i2 = np.uint64(i), min(np.uint64(i + 1), last), min(np.uint64(i + 2), last)
            i3, i4, i5 = min(np.uint64(i + 3), last), min(np.uint64(i + 4), last), min(np.uint64(i + 5), last)
            c0 = c1 = c2 = c3 = c4 = c5 = splat(0)
            if accumulate:
                c0, c1, c2 = load(out, i0, j), load(out, i1, j), load(out, i2, j)
                c3, c4, c5 = load(out, i3, j), load(out, i4, j), load(out, i5, j)
            for k in range(a.shape[1]):
                row = load(b, k, j)
                c0, c1, c2 = c0 + row * a[i0, k], c1 + row * a[i1, k], c2 + row * a[i2, k]
                c3, c4, c5 = c3 + row * a[i3, k], c4 + row * a[i4, k], c5 + row * a[i5, k]
            store(out, i0, j, c0)
            store(out, i1, j, c1)
            store(out, i2, j, c2)
            store(out, i3, j, c3)
            store(out, i4, j, c4)
            store(out, i5, j, c5)


@helper
def _moments(h: Array, i: int, epsilon: float) -> tuple[float, float]:
    """Layer norm's mean and inverse deviation of row i; the identity's if `epsilon` is 0."""
    if not epsilon:
        return np.float32(0), np.float32(1)
    share = np.float32(1 / h.shape[1])
    sums = squares = splat(0)
    for j in range(0, h.shape[1], LANES):
        sums += load(h, i, j)
    mean = total(sums) * share
    for j in range(0, h.shape[1], LANES):
        centred = load(h, i, j) - mean
        squares += centred * centred
    return mean, np.float32(1) / np.sqrt(total(squares) * share + epsilon)


@helper
def _gelu_factor(y: Vector) -> Vector:
    """gelu(y) / y in the tanh form, since (1 + tanh(t)) / 2 = sigmoid(2 t)."""
    return sigmoid(y * (_LINEAR + _CUBIC * y * y))


@kernel("II 21 bfb 22223 12 3 2222")
def block_forward(
    samples: Array,
    starts: Array,
    h: Array,
    gaps: Array,
    recur: bool,
    epsilon: float,
    keep: bool,
    vectors: Array,
    b: Array,
    c: Array,
    w: Array,
    masks: Array,
    keys: Array,
    memo: Array,
    scratch: Array,
    x: Array,
    y: Array,
    gate: Array,
    out: Array,
) -> None:
    """b, c and w are (inputs, outputs). Without `keep`, x, y and gate are one tile, used again and again."""
    width, no_rows = h.shape[1], keys[:0].view(np.int32)
    for sample in samples:
        clear(memo, STATE)
        mask = masks[sample]
        for first in range(starts[sample], starts[sample + 1], TILE):
            count, at = min(TILE, starts[sample + 1] - first), first if keep else 0
            hs, xs, ys, gates = h[first:], x[at : at + count], y[at:], gate[at:]
            u = scratch[0, :count]
            if recur:
                for i in range(count):
                    mean, inverse = _moments(hs, i, epsilon)
                    for j in range(0, width, LANES):
                        normed = (load(hs, i, j) - mean) * inverse
                        value = normed * load(vectors, SCALE, j) + load(vectors, SHIFT, j)
                        store(u, i, j, value)
                        store(ys, i, j, value * load(vectors, DIRECT, j))
                _product(xs, u, b, False)
                advance(xs, no_rows, gaps[first : first + count], 1, False, keys, memo, xs)
            _product(ys, xs, c, True)
            for i in range(count):
                for j in range(0, width, LANES):
                    value = load(ys, i, j)
                    store(u, i, j, value * _gelu_factor(value) * load(mask, 0, j))
            _product(gates, u, w, False)
            for i in range(count):
                for j in range(0, width, LANES):
                    opened = sigmoid(load(gates, i, j) + load(vectors, BIAS, j))
                    store(gates, i, j, opened)
                    store(out, first + i, j, load(hs, i, j) + load(ys, i, j) * opened * load(mask, 1, j))


@kernel("II 21 bf 22223 12 3 2222 22 2222")
def block_backward(
    samples: Array,
    starts: Array,
    h: Array,
    gaps: Array,
    recur: bool,
    epsilon: float,
    vectors: Array,
    b: Array,
    c: Array,
    w: Array,
    masks: Array,
    keys: Array,
    memo: Array,
    scratch: Array,
    x: Array,
    y: Array,
    gate: Array,
    d_out: Array,
    d_x: Array,
    d_in: Array,
    d_vectors: Array,
    d_b: Array,
    d_c: Array,
    d_w: Array,
) -> None:
    """b, c, w, d_b and d_w are (outputs, inputs); d_c is (inputs, outputs).

    With `recur`, d_x is one tile and d_in receives h's gradient; without, they receive those of x and y.
    """
    width, no_rows = h.shape[1], keys[:0].view(np.int32)
    share = np.float32(1 / width if epsilon else 0)
    for sample in samples:
        clear(memo, STATE)
        mask, elapsed = masks[sample], np.float32(0)
        for last in range(starts[sample + 1], starts[sample], -TILE):
            first = max(last - TILE, starts[sample])
            count, at = last - first, 0 if recur else first
            hs, xs, d_xs, d_ys = h[first:last], x[first:last], d_x[at : at + count], d_in[first:last]
            u, d_u, slope, d_gate = scratch[0, :count], scratch[1, :count], scratch[2], scratch[3, :count]
            for i in range(count):
                for j in range(0, width, LANES):
                    value, opened = load(y, first + i, j), load(gate, first + i, j)
                    d_y = load(d_out, first + i, j) * load(mask, 1, j) * opened
                    d_logit = d_y * value * (1 - opened)
                    store(d_ys, i, j, d_y)
                    store(d_gate, i, j, d_logit)
                    add(d_vectors, BIAS, j, d_logit)
                    factor = _gelu_factor(value)
                    kept = factor * load(mask, 0, j)
                    store(u, i, j, value * kept)
                    inner = value * (_LINEAR + 3 * _CUBIC * value * value)
                    store(slope, i, j, kept + kept * (1 - factor) * inner)
            _product(d_w, d_gate.T, u, True)
            _product(d_u, d_gate, w, False)
            for i in range(count):
                for j in range(0, width, LANES):
                    add(d_ys, i, j, load(d_u, i, j) * load(slope, i, j))
            _product(d_c, xs.T, d_ys, True)
            _product(d_xs, d_ys, c, False)
            if not recur:
                continue
            elapsed = retreat(xs, no_rows, gaps[first:last], 1, False, keys, memo, xs, d_xs, d_xs, elapsed)
            _product(d_u, d_xs, b, False)
            for i in range(count):
                mean, inverse = _moments(hs, i, epsilon)
                sums = products = splat(0)
                for j in range(0, width, LANES):
                    normed, d_y = (load(hs, i, j) - mean) * inverse, load(d_ys, i, j)
                    value = normed * load(vectors, SCALE, j) + load(vectors, SHIFT, j)
                    d_value = load(d_u, i, j) + d_y * load(vectors, DIRECT, j)
                    store(u, i, j, value)
                    add(d_vectors, DIRECT, j, d_y * value)
                    add(d_vectors, SCALE, j, d_value * normed)
                    add(d_vectors, SHIFT, j, d_value)
                    d_normed = d_value * load(vectors, SCALE, j)
                    store(d_u, i, j, d_normed)
                    sums, products = sums + d_normed, products + d_normed * normed
                offset, tilt = total(sums) * share, total(products) * share
                for j in range(0, width, LANES):
                    d_h = (load(d_u, i, j) - offset - (load(hs, i, j) - mean) * inverse * tilt) * inverse
                    store(d_ys, i, j, load(d_out, first + i, j) + d_h)
            _product(d_b, d_xs.T, u, True)
