"""The linear recurrence of Event-SSM over packed sequences: one function, three implementations."""

import functools
import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Literal, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from netslim.errors import NetslimError, require

Method = Literal["auto", "parallel", "numba", "triton"]
Starts = NDArray[np.int64]
"""Where each sample begins in a packed batch, and then the batch's length."""

_FORGET = -1e4  # an exponent whose decay is exactly zero, and whose sums stay finite


def scan(
    values: Tensor,
    rate: Tensor,
    gaps: Tensor,
    starts: Starts,
    *,
    rows: Tensor | None = None,
    stride: int = 1,
    hold: bool = False,
    method: Method = "auto",
) -> Tensor:
    """Solve x[k] = a[k] x[k-1] + v[k] with a[k] = exp(rate gaps[k]), from zero at each of `starts`.

    S complex numbers are stored as 2S real ones: the real parts, then the imaginary parts. `rate` is (2S,),
    `gaps` (N,) and v is `values` (N, 2S), or `values[rows]` for a table. With `hold` (zero-order hold) the
    input is (a[k] - 1) v[k]. Returns x[::stride]; every sample's length is a multiple of `stride`.
    Gradients reach `values` and `rate`.
    """
    starts = np.ascontiguousarray(starts, np.int64)
    # The fused kernels check no bounds.
    lengths = np.diff(starts)
    if (
        (starts[0], starts[-1], len(values if rows is None else rows)) != (0, len(gaps), len(gaps))
        or values.shape[1:] != rate.shape
        or len(rate) % 2
        or (lengths < 1).any()
        or (lengths % stride).any()
    ):
        raise NetslimError(
            f"scan: values {tuple(values.shape)}, rate {tuple(rate.shape)}, {len(gaps)} gaps and "
            f"lengths {lengths[:8].tolist()} do not fit. Give a gap an input, in whole windows of {stride}."
        )
    if rows is not None:
        rows = rows.int()
        if rows.is_cpu and not 0 <= rows.numpy().min() <= rows.numpy().max() < len(values):
            raise NetslimError(f"scan: rows point outside the table. Keep them in 0..{len(values) - 1}.")
    gaps = gaps.to(values.dtype)
    method = choose(method, values)
    if method == "parallel":
        return _parallel(values, rate, gaps, starts, rows, stride, hold)
    return kernels(method).scan(values, rate, gaps, starts, rows, stride, hold)


def choose(method: Method, like: Tensor) -> Method:
    """What "auto" means for this tensor: the fused scan of its device in float32, else the parallel one."""
    if method not in get_args(Method):
        raise NetslimError(f"scan={method!r} is unknown. Choose from {', '.join(get_args(Method))}.")
    single = like.dtype == torch.float32
    if method == "auto":
        if single and like.is_cpu:
            return "numba"
        return "triton" if single and like.is_cuda and _has_triton() else "parallel"
    if method != "parallel" and not (single and (like.is_cpu if method == "numba" else _triton_runs(like))):
        device = "the CPU" if method == "numba" else "a CUDA device"
        raise NetslimError(
            f'scan="{method}" runs in float32 on {device}, not in {like.dtype} on {like.device}. '
            'Use scan="auto".'
        )
    return method


@functools.cache
def kernels(method: Method) -> ModuleType:
    """The module of a fused scan. Numba compiles at this import, unless its disk cache is warm."""
    if method == "triton":
        return importlib.import_module("netslim.events.cuda")
    require("numba", "events")
    return importlib.import_module("netslim.events.cpu.functions")


@functools.cache
def _has_triton() -> bool:
    return "triton" in sys.modules or importlib.util.find_spec("triton") is not None


def _triton_runs(like: Tensor) -> bool:
    return _has_triton() and (like.is_cuda or importlib.import_module("triton").knobs.runtime.interpret)


def as_complex(planes: Tensor) -> Tensor:
    return torch.complex(*planes.chunk(2, -1))


def as_planes(numbers: Tensor) -> Tensor:
    return torch.view_as_real(numbers).transpose(-1, -2).flatten(-2)


def _parallel(
    values: Tensor, rate: Tensor, gaps: Tensor, starts: Starts, rows: Tensor | None, stride: int, hold: bool
) -> Tensor:
    exponent = gaps[:, None] * as_complex(rate)
    inputs = as_complex(values if rows is None else values.index_select(0, rows))
    if hold:
        inputs = inputs * exponent.expm1()
    # A decay of zero at each sample's first event makes the batch one sequence.
    first = torch.from_numpy(starts[:-1]).to(gaps.device)
    return as_planes(_associative(exponent.index_fill(0, first, _FORGET), inputs)[::stride])


def _associative(log_a: Tensor, v: Tensor) -> Tensor:
    """Combine neighbours, solve the half-length problem, and fill in the rest (Blelloch 1990): O(N) work.

    Decays are combined as logarithms: a product of thousands near 1 would gather their rounding errors.
    """
    count = len(v)
    if count == 1:
        return v
    if count % 2:
        log_a, v = torch.cat([log_a, log_a[:1]]), torch.cat([v, v[:1]])
    (log_even, log_odd), (v_even, v_odd) = (x.unflatten(0, (-1, 2)).unbind(1) for x in (log_a, v))
    odd = _associative(log_odd + log_even, log_odd.exp() * v_even + v_odd)
    even = log_even.exp() * torch.cat([torch.zeros_like(odd[:1]), odd[:-1]]) + v_even
    return torch.stack([even, odd], 1).flatten(0, 1)[:count]
