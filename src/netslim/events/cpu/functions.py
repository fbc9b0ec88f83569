"""The kernels as autograd functions: their buffers, and their threads, each of which takes whole samples."""

import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable
from torch.nn.functional import pad

from netslim.events.cpu.block import TILE, block_backward, block_forward
from netslim.events.cpu.recurrence import GRADIENT, RATE, SLOTS, pool_rows, scan_backward, scan_forward
from netslim.events.cpu.simd import LANES, Array

_THREAD_WORK = 2**18  # below this many numbers, waking a thread costs more than it saves


# Numba's own thread pool would change PyTorch's thread count when it starts, and does not survive a fork.
@functools.cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "netslim-events")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.cache_clear)


def _spread(job: Callable[[Array], Any], starts: Array, width: int) -> list[Any]:
    """Run `job(samples)` on equal shares of the rows, on as many threads as PyTorch uses."""
    threads = min(torch.get_num_threads(), len(starts) - 1, int(starts[-1]) * width // _THREAD_WORK)
    if threads < 2:
        return [job(np.arange(len(starts) - 1))]
    lengths = np.diff(starts)
    loads, shares = [0] * threads, [list[int]() for _ in range(threads)]
    for sample in np.argsort(-lengths, kind="stable").tolist():
        lightest = loads.index(min(loads))
        shares[lightest].append(sample)
        loads[lightest] += lengths[sample]
    others = [_workers().submit(job, np.array(share)) for share in shares[1:]]
    try:
        return [job(np.array(shares[0])), *(other.result() for other in others)]
    finally:
        wait(others)


def _empty(*shape: int) -> Array:
    """Aligned to cache lines. NumPy, unlike PyTorch, asks for huge pages, which saves most page faults."""
    size = math.prod(shape)
    raw = np.empty(size + LANES, np.float32)
    skip = -raw.__array_interface__["data"][0] // 4 % LANES
    return raw[skip : skip + size].reshape(shape)


def _matrix(rows: int, columns: int) -> Array:
    """Rows an odd number of cache lines apart, so that walking down a column uses every set of the cache."""
    return _empty(rows, (columns // LANES | 1) * LANES)[:, :columns]


def _spaced(values: Array | float, *shape: int) -> Array:
    matrix = _matrix(*(shape or np.shape(values)))
    matrix[:] = values
    return matrix


def _array(tensor: Tensor) -> Array:
    return (tensor if tensor.stride(-1) == 1 else tensor.contiguous()).detach().numpy()


def _memo(rate: Array) -> tuple[Array, Array]:
    memo = _empty(GRADIENT + 1, len(rate))
    memo[RATE], memo[GRADIENT] = rate, 0
    return np.full(SLOTS, -1, np.float32), memo


def _summed(parts: Any) -> Tensor:
    return torch.from_numpy(functools.reduce(np.add, parts))


class _Scan(Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        rate: Tensor,
        gaps: Tensor,
        starts: Array,
        rows: Any,
        stride: int,
        hold: bool,
    ) -> Tensor:
        given = (
            starts,
            _array(values),
            np.empty(0, np.int32) if rows is None else _array(rows),
            _array(gaps),
        )
        out, rates = _matrix(len(gaps) // stride, len(rate)), _array(rate)
        _spread(lambda part: scan_forward(part, *given, stride, hold, *_memo(rates), out), starts, len(rate))
        ctx.given = (*given, stride, hold)
        ctx.save_for_backward(values, rate, result := torch.from_numpy(out))
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, rate, out, d_out = map(_array, (*ctx.saved_tensors, gradient))
        starts, _, rows, *_ = ctx.given
        shared = None if len(rows) else _empty(*values.shape)

        def job(part: Array) -> tuple[Array, Array]:
            keys, memo = _memo(rate)
            d_values = _spaced(0, *values.shape) if shared is None else shared
            scan_backward(part, *ctx.given, keys, memo, out, d_out, d_values)
            return d_values, memo[GRADIENT]

        d_values, d_rate = zip(*_spread(job, starts, len(rate)), strict=True)
        return _summed(d_values if shared is None else [shared]), _summed(d_rate), *[None] * 5


def scan(
    values: Tensor, rate: Tensor, gaps: Tensor, starts: Array, rows: Tensor | None, stride: int, hold: bool
) -> Tensor:
    states = len(rate) // 2
    padded = _Scan.apply(_whole(values), _whole(rate), gaps, starts, rows, stride, hold)
    return padded.unflatten(1, (2, -1))[..., :states].flatten(1) if states % LANES else padded


def _whole(planes: Tensor) -> Tensor:
    """Real and imaginary parts, each filled up to whole vectors with states that stay zero."""
    missing = -(planes.shape[-1] // 2) % LANES
    return pad(planes.unflatten(-1, (2, -1)), (0, missing)).flatten(-2) if missing else planes


class Pool(Function):
    """Weighted sums of `table[rows]` over windows of `stride`. The table's width is whole vectors."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, weights: Tensor, starts: Array, stride: int) -> Tensor:
        given, width = (_array(rows), _array(weights), stride), table.shape[1]
        values, out = _array(table), _empty(len(rows) // stride, width)
        _spread(lambda part: pool_rows(part, starts, values, *given, out, False), starts, width)
        ctx.given = starts, given, table.shape
        return torch.from_numpy(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (starts, given, shape), d_out = ctx.given, _array(gradient)

        def job(part: Array) -> Array:
            d_table = _spaced(0, *shape)
            pool_rows(part, starts, d_table, *given, d_out, True)
            return d_table

        return _summed(_spread(job, starts, shape[1])), *[None] * 4


class _Block(Function):
    """Either `b` and `rate` are given, or the states `x` and the D term `y`."""

    @staticmethod
    def forward(ctx: Any, constants: tuple[Any, ...], *tensors: Any) -> Tensor:
        starts, gaps, epsilon, masks, training = constants
        h, vectors, c, w, b, rate, x, y = (None if tensor is None else _array(tensor) for tensor in tensors)
        (count, width), planes, recur = tensors[0].shape, tensors[2].shape[1], x is None
        keep = training or not recur
        weights = [_spaced(matrix.T) for matrix in (b if recur else c, c, w) if matrix is not None]

        def buffers(rows: int) -> tuple[Array, ...]:
            states, direct = (_matrix(rows, planes), _empty(rows, width)) if recur else (x, _spaced(y))
            return states, direct, _empty(rows, width)

        kept, out = buffers(count) if keep else (), _empty(count, width)

        def job(part: Array) -> None:
            block_forward(
                part, starts, h, gaps, recur, epsilon, keep, vectors, *weights, masks,
                *_memo(gaps[:0] if rate is None else rate), _empty(1, TILE, width),
                *(kept or buffers(TILE)), out,
            )  # fmt: skip

        _spread(job, starts, width * planes // LANES)
        ctx.constants = constants
        ctx.save_for_backward(*tensors[:6], *map(torch.from_numpy, kept))
        return torch.from_numpy(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        starts, gaps, epsilon, masks, _ = ctx.constants
        saved: list[Any] = [None if tensor is None else _array(tensor) for tensor in ctx.saved_tensors]
        h, vectors, c, w, b, rate, *kept = saved
        (count, width), planes, recur = h.shape, c.shape[1], b is not None
        weights = [_spaced(matrix) for matrix in (b if recur else c, c, w)]
        d_out, d_in, d_x = _array(gradient), _empty(count, width), None if recur else _empty(count, planes)

        def job(part: Array) -> tuple[Array, ...]:
            keys, memo = _memo(rate if recur else gaps[:0])
            sums = [_spaced(0, rows, width) for rows in (len(vectors), planes, planes, width)]
            block_backward(
                part, starts, h, gaps, recur, epsilon, vectors, *weights, masks, keys, memo,
                _empty(4, TILE, width), *kept, d_out, _matrix(TILE, planes) if recur else d_x, d_in, *sums,
            )  # fmt: skip
            return *sums, memo[GRADIENT]

        parts = _spread(job, starts, width * planes // LANES)
        d_vectors, d_b, d_c, d_w, d_rate = map(_summed, zip(*parts, strict=True))
        if recur:
            return None, torch.from_numpy(d_in), d_vectors, d_c.T, d_w, d_b, d_rate, None, None
        return (
            None,
            gradient,
            d_vectors,
            d_c.T,
            d_w,
            None,
            None,
            torch.from_numpy(d_x),
            torch.from_numpy(d_in),
        )


def block(
    h: Tensor,
    gaps: Tensor,
    starts: Array,
    masks: Tensor,
    vectors: Tensor,
    c: Tensor,
    w: Tensor,
    *,
    system: tuple[Tensor, Tensor, float] | None = None,
    scanned: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """h + the gated read-out, from `system` (B, rate, layer norm's epsilon or 0) or `scanned` (x, D term).

    `vectors` stacks the norm's scale and shift, D and the gate's bias; `masks` is (samples, 2, width).
    """
    b = rate = x = y = None
    epsilon = 0.0
    if system:
        b, rate, epsilon = _whole(system[0].T).T, _whole(system[1]), system[2]
    if scanned:
        x, y = _whole(scanned[0]), scanned[1]
    constants = (starts, _array(gaps), epsilon, _array(masks), torch.is_grad_enabled())
    return _Block.apply(constants, h, vectors, _whole(c), w, b, rate, x, y)
