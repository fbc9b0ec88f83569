"""The fused scan for CUDA, in Triton.

The packed batch is one sequence, cut into equal chunks whatever the samples' lengths; a negative gap marks
where the state restarts. A thread walks one state through one chunk. A first pass reduces each chunk to a
single event, the same scan solves that shorter sequence, and a second pass starts each chunk from the result.
`cpu/recurrence.py` explains the form of the recurrence and of the rate's gradient.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from netslim.events.scan import Starts

CHUNK = 64


@triton.jit
def _decay(rate_r: tl.tensor, rate_i: tl.tensor, gap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """exp(rate gap) - 1, by series that do not cancel for small gaps and are cheaper than sin and cos."""
    x, turns = rate_r * gap, rate_i * gap * 0.15915494309189535
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))))
    shrink = tl.where(tl.abs(x) < 0.25, series, tl.exp(x) - 1)
    h = (turns - tl.floor(turns + 0.5)) * 3.141592653589793
    s = h * h
    sine = h * (1 - s * (1 / 6 - s * (1 / 120 - s * (1 / 5040 - s * (1 / 362880 - s * (1 / 39916800))))))
    tail = 1 / 720 - s * (1 / 40320 - s * (1 / 3628800 - s * (1 / 479001600)))
    twice = (shrink + 1) * 2 * sine
    return shrink - twice * sine, twice * (1 - s * (1 / 2 - s * (1 / 24 - s * tail)))


@triton.jit
def _read(
    table: tl.tensor, row: tl.tensor, columns: tl.tensor, STATES: tl.constexpr, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    first = table + row.to(tl.int64) * (2 * STATES) + columns
    return tl.load(first, mask, 0.0), tl.load(first + STATES, mask, 0.0)


@triton.jit
def _write(
    table: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    STATES: tl.constexpr,
    mask: tl.tensor,
    real: tl.tensor,
    imag: tl.tensor,
) -> None:
    first = table + row.to(tl.int64) * (2 * STATES) + columns
    tl.store(first, real, mask)
    tl.store(first + STATES, imag, mask)


@triton.jit(do_not_specialize=["count"])
def _forward(
    values: tl.tensor,
    rate: tl.tensor,
    gaps: tl.tensor,
    rows: tl.tensor,
    carries: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    HOLD: tl.constexpr,
    STATES: tl.constexpr,
    BLOCK: tl.constexpr,
    LENGTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """With `spans`, reduce each chunk to a row of `out` and a gap; else write the states."""
    chunk = tl.program_id(0) * GROUP + tl.arange(0, GROUP)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = (columns < STATES) & (chunk * LENGTH < count)
    rate_r, rate_i = _read(rate, chunk * 0, columns, STATES, live)
    xr, xi = tl.zeros_like(rate_r), tl.zeros_like(rate_r)
    if carries is not None:
        xr, xi = _read(carries, chunk - 1, columns, STATES, live & (chunk > 0))
    span, broken = tl.zeros((GROUP, 1), tl.float32), tl.zeros((GROUP, 1), tl.int1)
    for step in tl.range(LENGTH, loop_unroll_factor=4):
        k = chunk * LENGTH + step
        gap = tl.load(gaps + k, k < count, 0.0)
        restart = gap.to(tl.int32, bitcast=True) < 0
        row = k if rows is None else tl.load(rows + k, k < count, 0)
        vr, vi = _read(values, row, columns, STATES, live & (k < count))
        er, ei = _decay(rate_r, rate_i, tl.abs(gap))
        if HOLD:
            vr, vi = er * vr - ei * vi, er * vi + ei * vr
        next_r, next_i = xr + (vr + er * xr - ei * xi), xi + (vi + er * xi + ei * xr)
        xr, xi = tl.where(restart, vr, next_r), tl.where(restart, vi, next_i)
        if spans is None:
            _write(out, k // STRIDE, columns, STATES, live & (k < count) & (k % STRIDE == 0), xr, xi)
        else:
            span, broken = span + tl.abs(gap), broken | restart
    if spans is not None:
        _write(out, chunk, columns, STATES, live, xr, xi)
        tl.store(spans + chunk, tl.where(broken, -1.0, span), chunk * LENGTH < count)


@triton.jit(do_not_specialize=["count"])
def _backward(
    values: tl.tensor,
    rate: tl.tensor,
    gaps: tl.tensor,
    rows: tl.tensor,
    carries: tl.tensor,
    out: tl.tensor,
    d_out: tl.tensor,
    d_values: tl.tensor,
    sums: tl.tensor,
    spans: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    HOLD: tl.constexpr,
    STATES: tl.constexpr,
    BLOCK: tl.constexpr,
    LENGTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """With `spans`, reduce each chunk's adjoint to a row of `sums`, conjugated and last chunk first, which
    makes the carries a forward scan. Else write `d_values`, and the rate's gradient by chunk to `sums`."""
    chunk = tl.program_id(0) * GROUP + tl.arange(0, GROUP)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = (columns < STATES) & (chunk * LENGTH < count)
    later = (count + LENGTH - 1) // LENGTH - 1 - chunk
    rate_r, rate_i = _read(rate, chunk * 0, columns, STATES, live)
    gr, gi, wr, wi = (
        tl.zeros_like(rate_r),
        tl.zeros_like(rate_r),
        tl.zeros_like(rate_r),
        tl.zeros_like(rate_r),
    )
    span, broken = tl.zeros((GROUP, 1), tl.float32), tl.zeros((GROUP, 1), tl.int1)
    if carries is not None:
        gr, gi = _read(carries, later - 1, columns, STATES, live & (later > 0))
        gi = -gi
        # Chunks are whole windows, so the next written state is the next chunk's first.
        span = tl.abs(tl.load(gaps + (chunk + 1) * LENGTH, later > 0, 0.0))
    for step in tl.range(LENGTH, loop_unroll_factor=4):
        k = chunk * LENGTH + (LENGTH - 1 - step)
        inside, written = live & (k < count), k % STRIDE == 0
        gap = tl.load(gaps + k, k < count, 0.0)
        restart, gap = gap.to(tl.int32, bitcast=True) < 0, tl.abs(gap)
        if spans is None:
            xr, xi = _read(out, k // STRIDE, columns, STATES, inside & written)
            wr, wi = wr + (xr * gr + xi * gi) * span, wi + (xr * gi - xi * gr) * span
            span = tl.where(written, 0.0, span)
        dr, di = _read(d_out, k // STRIDE, columns, STATES, inside & written)
        gr, gi = gr + dr, gi + di
        er, ei = _decay(rate_r, rate_i, gap)
        change_r, change_i = er * gr + ei * gi, er * gi - ei * gr
        if spans is None:
            row = k if rows is None else tl.load(rows + k, k < count, 0)
            dr, di, pull_r, pull_i = gr, gi, gr * span, gi * span
            if HOLD:
                dr, di = change_r, change_i
                pull_r, pull_i = dr * span + (gr + dr) * gap, di * span + (gi + di) * gap
            if HOLD or STRIDE > 1:
                vr, vi = _read(values, row, columns, STATES, inside)
                wr, wi = wr + vr * pull_r + vi * pull_i, wi + vr * pull_i - vi * pull_r
            if rows is None:
                _write(d_values, row, columns, STATES, inside, dr, di)
            else:
                first = d_values + row.to(tl.int64) * (2 * STATES) + columns
                tl.atomic_add(first, dr, inside, sem="relaxed")
                tl.atomic_add(first + STATES, di, inside, sem="relaxed")
        gr, gi = tl.where(restart, 0.0, gr + change_r), tl.where(restart, 0.0, gi + change_i)
        span, broken = span + gap, broken | restart
    if spans is None:
        _write(sums, chunk, columns, STATES, live, wr, wi)
    else:
        _write(sums, later, columns, STATES, live, gr, -gi)
        tl.store(spans + later, tl.where(broken, -1.0, span), later >= 0)


def _plan(rate: Tensor, count: int, stride: int, hold: bool) -> tuple[int, tuple[int, int], dict[str, Any]]:
    """The number of chunks, the grid, and the kernels' constants."""
    states, length = len(rate) // 2, triton.cdiv(CHUNK, stride) * stride
    block = min(triton.next_power_of_2(states), 128)
    chunks, group = triton.cdiv(count, length), 128 // block
    constants = {"STRIDE": stride, "HOLD": hold, "STATES": states, "BLOCK": block, "LENGTH": length}
    grid = triton.cdiv(chunks, group), triton.cdiv(states, block)
    return chunks, grid, {**constants, "GROUP": group, "num_warps": 1}


def _solve(
    values: Tensor,
    rate: Tensor,
    gaps: Tensor,
    rows: Tensor | None = None,
    stride: int = 1,
    hold: bool = False,
) -> Tensor:
    chunks, grid, constants = _plan(rate, len(gaps), stride, hold)
    carries = None
    if chunks > 1:
        ends, spans = values.new_empty(chunks, len(rate)), gaps.new_empty(chunks)
        _forward[grid](values, rate, gaps, rows, None, ends, spans, len(gaps), **constants)
        carries = _solve(ends, rate, spans)
    out = values.new_empty(len(gaps) // stride, len(rate))
    _forward[grid](values, rate, gaps, rows, carries, out, None, len(gaps), **constants)
    return out


class _Scan(Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, rate: Tensor, gaps: Tensor, rows: Any, stride: int, hold: bool
    ) -> Tensor:
        with torch.cuda.device_of(values):
            out = _solve(values, rate, gaps, rows, stride, hold)
        ctx.save_for_backward(values, rate, gaps, rows, out)
        ctx.options = stride, hold
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        values, rate, gaps, rows, out = ctx.saved_tensors
        chunks, grid, constants = _plan(rate, len(gaps), *ctx.options)
        d_values = torch.empty_like(values) if rows is None else torch.zeros_like(values)
        sums, spans = values.new_empty(chunks, len(rate)), gaps.new_empty(chunks)
        given, results = (values, rate, gaps, rows), (out, d_out.contiguous(), d_values, sums)
        carries = None
        if chunks > 1:
            _backward[grid](*given, None, *results, spans, len(gaps), **constants)
            carries = _solve(sums, rate, spans)
        _backward[grid](*given, carries, *results, None, len(gaps), **constants)
        return d_values, sums.sum(0), None, None, None, None


def scan(
    values: Tensor, rate: Tensor, gaps: Tensor, starts: Starts, rows: Tensor | None, stride: int, hold: bool
) -> Tensor:
    firsts = torch.from_numpy(starts[:-1]).to(gaps.device, non_blocking=True)
    marked = gaps.copysign(torch.ones_like(gaps).index_fill_(0, firsts, -1))  # so a gap of 0 works too
    rows = None if rows is None else rows.contiguous()
    return _Scan.apply(values.contiguous(), rate.contiguous(), marked, rows, stride, hold)
