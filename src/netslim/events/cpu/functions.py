"""The kernels as autograd functions: their buffers and gradients. A thread takes whole samples."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import Function, once_differentiable
from torch.nn.functional import pad

from netslim.events.cpu.block import TILE, block_backward, block_forward
from netslim.events.cpu.recurrence import GRADIENT, RATE, SLOTS, pool_rows, scan_backward, scan_forward
from netslim.events.cpu.simd import LANES, Array
from netslim.events.cpu.threads import spread
from netslim.events.packing import Packed
from netslim.events.system import System

_SMALL = 2**13  # arrays of fewer numbers stay in the first cache, however they are laid out
_HUGE = 2**20  # from this many, NumPy asks the system for huge pages


def _empty(*shape: int) -> Array:
    """Aligned to cache lines. Large ones come from NumPy, whose huge pages save most page faults."""
    size = math.prod(shape)
    if size < _HUGE:
        return torch.empty(*shape, dtype=torch.float32, device="cpu").numpy()
    raw = np.empty(size + LANES, np.float32)
    skip = -raw.__array_interface__["data"][0] // 4 % LANES
    return raw[skip : skip + size].reshape(shape)


def _matrix(rows: int, columns: int) -> Array:
    """Rows an odd number of cache lines apart, so that walking down a column uses every set of the cache."""
    if rows * columns < _SMALL:
        return _empty(rows, columns)
    return _empty(rows, (columns // LANES | 1) * LANES)[:, :columns]


def _spaced(values: Array) -> Array:
    matrix = _matrix(*values.shape)
    matrix[:] = values
    return matrix


def _zeros(rows: int, columns: int) -> Array:
    matrix = _matrix(rows, columns)
    matrix.fill(0)
    return matrix


def _array(tensor: Tensor) -> Array:
    array = tensor.numpy(force=True)
    return array if array.strides[-1] == array.itemsize else array.copy()


def _memo(rate: Array) -> tuple[Array, Array]:
    memo = _matrix(GRADIENT + 1, len(rate))
    memo[RATE], memo[GRADIENT] = rate, 0
    return np.full(SLOTS * len(rate) // (2 * LANES), -1, np.float32), memo


def _summed(parts: Any) -> Array:
    return functools.reduce(np.add, parts)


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
            _array(values) if rows is None else _spaced(_array(values)),
            np.empty(0, np.int32) if rows is None else _array(rows),
            _array(gaps),
        )
        out, rates = _matrix(len(gaps) // stride, len(rate)), _array(rate)
        spread(scan_forward, starts, len(rate), lambda: (*given, stride, hold, *_memo(rates), out))
        ctx.starts, ctx.given = starts, (*given, stride, hold)
        ctx.save_for_backward(values, rate, result := torch.from_numpy(out))
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, rate, out, d_out = map(_array, (*ctx.saved_tensors, gradient))
        # Threads write different rows of the inputs' gradient, but may write the same rows of a table's.
        table = len(ctx.given[1]) > 0
        d_values, d_rates = [] if table else [_empty(*values.shape)], []

        def arguments() -> tuple:
            keys, memo = _memo(rate)
            d_rates.append(memo[GRADIENT])
            if table:
                d_values.append(_zeros(*values.shape))
            return *ctx.given, keys, memo, out, d_out, d_values[-1]

        spread(scan_backward, ctx.starts, len(rate), arguments)
        return torch.from_numpy(_summed(d_values)), torch.from_numpy(_summed(d_rates)), *[None] * 5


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
        spread(pool_rows, starts, width, lambda: (values, *given, out, False))
        ctx.given = starts, given, table.shape
        return torch.from_numpy(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (starts, given, shape), d_out = ctx.given, _array(gradient)
        d_tables = []

        def arguments() -> tuple:
            d_tables.append(_zeros(*shape))
            return d_tables[-1], *given, d_out, True

        spread(pool_rows, starts, shape[1], arguments)
        return torch.from_numpy(_summed(d_tables)), *[None] * 4


class _Block(Function):
    """Either `b` and `rate` are given, or the states `x` and the D term `y`."""

    @staticmethod
    def forward(ctx: Any, constants: tuple[Any, ...], *tensors: Any) -> Tensor:
        starts, gaps, weights, stride, epsilon, masks, training = constants
        arrays: list[Any] = [tensor if tensor is None else _array(tensor) for tensor in tensors]
        h, vectors, c, w, b, rate, x, y = arrays
        count, (width, planes), recur = len(h) // stride, c.shape, x is None
        keep, tile = training or not recur, max(TILE, stride)
        b, rate = (b, rate) if recur else (c[:0], gaps[:0])
        matrices = [_spaced(matrix.T) for matrix in (b, c, w)]

        def buffers(rows: int) -> tuple[Array, ...]:
            states, direct = (_matrix(rows, planes), _empty(rows, width)) if recur else (x, y.copy())
            return states, direct, _empty(rows, width)

        kept, out = buffers(count) if keep else (), _empty(count, width)
        v = _matrix(len(h), planes) if keep and stride > 1 else None
        given = h, gaps, weights, stride, recur, epsilon, keep, vectors, *matrices, masks

        def arguments() -> tuple:
            own = _empty(1, tile, width), _matrix(tile, planes) if v is None else v
            return *given, *_memo(rate), *own, *(kept or buffers(TILE)), out

        spread(block_forward, starts, stride * width * planes // 4, arguments)
        if training:
            ctx.constants = starts, gaps, weights, stride, recur, epsilon, masks
            # As tensors, so that autograd frees them as it goes and notices a change in place.
            ctx.save_for_backward(*tensors[:6], *map(torch.from_numpy, (kept[0] if v is None else v, *kept)))
        return torch.from_numpy(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        starts, gaps, weights, stride, recur, epsilon, masks = ctx.constants
        saved: list[Any] = [tensor if tensor is None else _array(tensor) for tensor in ctx.saved_tensors]
        h, vectors, c, w, b, rate, *kept = saved
        (width, planes), tile, d_out = c.shape, max(TILE, stride), _array(gradient)
        b, rate = (b, rate) if recur else (c[:0], gaps[:0])
        given = h, gaps, weights, stride, recur, epsilon, vectors, *map(_spaced, (b, c, w)), masks
        d_in, d_x = _empty(*h.shape), None if recur else _matrix(len(h), planes)
        sums, d_rates = [], []

        def parts(stacked: Array) -> tuple[Array, ...]:
            return stacked[:4], stacked[4 : 4 + planes], stacked[4 + planes : -width], stacked[-width:]

        def arguments() -> tuple:
            (keys, memo), scratch, d_v = _memo(rate), _empty(5, tile, width), _matrix(tile, planes)
            sums.append(_zeros(4 + 2 * planes + width, width))
            d_rates.append(memo[GRADIENT])
            inner = (d_v if stride == 1 else _matrix(TILE, planes), scratch[4]) if recur else (d_x, d_in)
            return *given, keys, memo, scratch, *kept, d_out, d_v, *inner, d_in, *parts(sums[-1])

        spread(block_backward, starts, stride * width * planes // 4, arguments)
        (d_vectors, d_b, d_c, d_w), d_rate = parts(_summed(sums)), _summed(d_rates)
        results = d_vectors, d_c.T, d_w, *((d_b, d_rate, None, None) if recur else (None, None, d_x, d_in))
        d_h = torch.from_numpy(d_in) if recur else gradient
        return None, d_h, *(result if result is None else torch.from_numpy(result) for result in results)


def layer(
    given: Packed,
    weights: Tensor | None,
    stride: int,
    system: System,
    gate: Tensor,
    vectors: Tensor,
    epsilon: float,
) -> Tensor:
    """A whole pre-norm layer. `weights` pool the windows; layer norm's `epsilon` is 0 for none.

    `vectors` stacks the norm's scale and shift, D and the gate's bias; `gate` is its weight.
    """
    gaps = _array(given.gaps)
    pooling = gaps if weights is None else _array(weights), stride
    constants = given.starts // stride, gaps, *pooling, epsilon, _array(system.masks), torch.is_grad_enabled()
    b = _whole(system.b.T).T if len(system.b) % (2 * LANES) else system.b
    return _Block.apply(
        constants, given.features, vectors, _whole(system.c), gate, b, _whole(system.rate), None, None
    )


def read_out(residual: Packed, x: Tensor, direct: Tensor, system: System, gate: nn.Linear) -> Tensor:
    """The residual plus the gated read-out of the states `x` and the D term."""
    gaps, vectors = _array(residual.gaps), gate.bias.expand(4, -1)
    constants = residual.starts, gaps, gaps, 1, 0.0, _array(system.masks), torch.is_grad_enabled()
    tensors = residual.features, vectors, _whole(system.c), gate.weight, None, None, _whole(x), direct
    return _Block.apply(constants, *tensors)
