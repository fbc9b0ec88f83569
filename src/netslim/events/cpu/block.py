"""A whole layer, forwards and backwards, on tiles of rows that stay in the cache.

As separate PyTorch calls, the steps between the matrix products cost as much as the products, because each
streams the batch through memory. `Layer.forward` is the readable statement of the same function.

With `recur`, the kernels normalise h to u, project it to v, scan that to x, and pool the D term into y and
the residual into the output. Without, x, the D term in y and the pooled residual h are given, and only the
read-out and the gate run here.
"""

import math

import numpy as np

from netslim.events.cpu.recurrence import STATE, advance, clear, retreat
from netslim.events.cpu.simd import (
    LANES,
    Array,
    Scalar,
    Vector,
    add,
    helper,
    inlined,
    kernel,
    load,
    prefetch,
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


@inlined
def _moments(h: Array, i: int, epsilon: float) -> tuple[Scalar, Scalar]:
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


@inlined
def _gelu_factor(y: Vector) -> Vector:
    """gelu(y) / y in the tanh form, since (1 + tanh(t)) / 2 = sigmoid(2 t)."""
    return sigmoid(y * (_LINEAR + _CUBIC * y * y))


@helper
def _fetch(array: Array, row: int) -> None:
    """The products walk down columns, which the processor's own prefetching cannot follow."""
    for j in range(0, array.shape[1], LANES):
        prefetch(array, row, j)


@helper
def _read_in(
    h: Array,
    weights: Array,
    stride: int,
    epsilon: float,
    vectors: Array,
    u: Array,
    v: Array,
    y: Array,
    out: Array,
) -> None:
    for window in range(len(h) // stride):
        for i in range(window * stride, (window + 1) * stride):
            _fetch(v, i)
            mean, inverse = _moments(h, i, epsilon)
            for j in range(0, h.shape[1], LANES):
                residual = load(h, i, j)
                value = (residual - mean) * inverse * load(vectors, SCALE, j) + load(vectors, SHIFT, j)
                store(u, i, j, value)
                direct = value * load(vectors, DIRECT, j)
                if stride > 1:
                    direct, residual = direct * weights[i], residual * weights[i]
                    if i > window * stride:
                        direct, residual = direct + load(y, window, j), residual + load(out, window, j)
                store(y, window, j, direct)
                store(out, window, j, residual)


@helper
def _read_in_backward(
    h: Array,
    weights: Array,
    stride: int,
    epsilon: float,
    vectors: Array,
    u: Array,
    d_u: Array,
    d_y: Array,
    d_out: Array,
    d_h: Array,
    d_vectors: Array,
) -> None:
    """Also computes u again, which is cheaper than keeping it."""
    share = np.float32(1 / h.shape[1] if epsilon else 0)
    for window in range(len(h) // stride):
        for i in range(window * stride, (window + 1) * stride):
            weight = weights[i] if stride > 1 else np.float32(1)
            mean, inverse = _moments(h, i, epsilon)
            sums = products = splat(0)
            for j in range(0, h.shape[1], LANES):
                normed, d_direct = (load(h, i, j) - mean) * inverse, load(d_y, window, j) * weight
                value = normed * load(vectors, SCALE, j) + load(vectors, SHIFT, j)
                d_value = load(d_u, i, j) + d_direct * load(vectors, DIRECT, j)
                store(u, i, j, value)
                add(d_vectors, DIRECT, j, d_direct * value)
                add(d_vectors, SCALE, j, d_value * normed)
                add(d_vectors, SHIFT, j, d_value)
                d_normed = d_value * load(vectors, SCALE, j)
                store(d_u, i, j, d_normed)
                sums, products = sums + d_normed, products + d_normed * normed
            offset, tilt = total(sums) * share, total(products) * share * inverse
            for j in range(0, h.shape[1], LANES):
                d_centred = (load(d_u, i, j) - offset - (load(h, i, j) - mean) * tilt) * inverse
                store(d_h, i, j, load(d_out, window, j) * weight + d_centred)


@kernel("II 211n bfb 22223 12 3 22222")
def block_forward(
    samples: Array,
    starts: Array,
    h: Array,
    gaps: Array,
    weights: Array,
    stride: int,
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
    v: Array,
    x: Array,
    y: Array,
    gate: Array,
    out: Array,
) -> None:
    """`starts` counts outputs; b, c and w are (inputs, outputs). Without `keep`, v, x, y and gate are one
    tile, used again and again. So is v when `stride` is 1, since the backward pass then needs only x."""
    width, no_rows, span = h.shape[1], keys[:0].view(np.int32), max(TILE // stride, 1)
    for sample in samples:
        clear(memo, STATE)
        mask = masks[sample]
        for first in range(starts[sample], starts[sample + 1], TILE):
            count, at = min(TILE, starts[sample + 1] - first), first if keep else 0
            xs, ys, gates, outs = x[at : at + count], y[at:], gate[at:], out[first:]
            for part in range(0, count if recur else 0, span):
                low, high = (first + part) * stride, (first + min(part + span, count)) * stride
                u, vs = scratch[0, : high - low], v[low if keep and stride > 1 else 0 :]
                _read_in(h[low:high], weights[low:], stride, epsilon, vectors, u, vs, ys[part:], outs[part:])
                _product(vs, u, b, False)
                advance(vs, no_rows, gaps[low:high], stride, False, keys, memo, xs[part:])
            _product(ys, xs, c, True)
            u, residual = scratch[0, :count], outs if recur else h[first:]
            for i in range(count):
                for j in range(0, width, LANES):
                    prefetch(gates, i, j)
                    value = load(ys, i, j)
                    store(u, i, j, value * _gelu_factor(value) * load(mask, 0, j))
            _product(gates, u, w, False)
            for i in range(count):
                for j in range(0, width, LANES):
                    opened = sigmoid(load(gates, i, j) + load(vectors, BIAS, j))
                    store(gates, i, j, opened)
                    store(outs, i, j, load(residual, i, j) + load(ys, i, j) * opened * load(mask, 1, j))


@kernel("II 211n bf 22223 12 3 22222 2222 2222")
def block_backward(
    samples: Array,
    starts: Array,
    h: Array,
    gaps: Array,
    weights: Array,
    stride: int,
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
    v: Array,
    x: Array,
    y: Array,
    gate: Array,
    d_out: Array,
    d_v: Array,
    d_x: Array,
    d_y: Array,
    d_h: Array,
    d_vectors: Array,
    d_b: Array,
    d_c: Array,
    d_w: Array,
) -> None:
    """b, c, w, d_b and d_w are (outputs, inputs), and d_c (inputs, outputs).

    With `recur` the result is d_h, and d_v, d_x and d_y are tiles; without, the results are d_x and d_y.
    """
    width, no_rows, span = h.shape[1], keys[:0].view(np.int32), max(TILE // stride, 1)
    for sample in samples:
        clear(memo, STATE)
        mask, elapsed = masks[sample], np.float32(0)
        for last in range(starts[sample + 1], starts[sample], -TILE):
            first = max(last - TILE, starts[sample])
            count, at = last - first, 0 if recur else first
            xs, d_outs, d_xs, d_ys = x[first:last], d_out[first:], d_x[at:], d_y[at : at + count]
            u, d_u, slope, d_gate = scratch[0], scratch[1], scratch[2], scratch[3, :count]
            for i in range(count):
                _fetch(xs, i)
                for j in range(0, width, LANES):
                    value, opened = load(y, first + i, j), load(gate, first + i, j)
                    d_value = load(d_outs, i, j) * load(mask, 1, j) * opened
                    d_logit = d_value * value * (1 - opened)
                    store(d_ys, i, j, d_value)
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
                _fetch(d_xs, i)
                for j in range(0, width, LANES):
                    add(d_ys, i, j, load(d_u, i, j) * load(slope, i, j))
            _product(d_c, xs.T, d_ys, True)
            _product(d_xs, d_ys, c, False)
            for end in range(count if recur else 0, 0, -span):
                part = max(end - span, 0)
                low, high = (first + part) * stride, (first + end) * stride
                d_vs = d_v[: high - low]
                elapsed = retreat(
                    v[low:], no_rows, gaps[low:high], stride, False, keys, memo, xs[part:], d_xs[part:], d_vs,
                    elapsed,
                )  # fmt: skip
                _product(d_u, d_vs, b, False)
                _read_in_backward(
                    h[low:high], weights[low:], stride, epsilon, vectors, u, d_u, d_ys[part:], d_outs[part:],
                    d_h[low:], d_vectors,
                )  # fmt: skip
                _product(d_b, d_vs.T, u, True)
