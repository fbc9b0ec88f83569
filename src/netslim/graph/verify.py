"""Checking that a rewritten model is still the same function."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from netslim.calls import Inputs, batch_size, call, map_tensors, rebatch, seeded
from netslim.errors import NetslimError
from netslim.graph.units import Keep, select

# Relative to an output's largest value. Rounding in a deep network stays about 30 times below these.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 3e-4, torch.float16: 3e-2, torch.bfloat16: 1e-1}


class Mismatch(NetslimError):
    """A rewrite changed the function, so its result was thrown away."""


def verify(
    original: nn.Module, new: nn.Module, example: Inputs, precision: torch.dtype, keeps: Sequence[Keep]
) -> None:
    """Raise `Mismatch` unless both agree on the example and on noisy inputs at other batch sizes.

    `keeps` says which part of each of the original's output tensors the new model returns.
    """
    sizes = dict.fromkeys((1, 3, batch_size(example)))
    for inputs in (example, *noisy([rebatch(example, size) for size in sizes])):
        try:
            expected, actual = run(original, inputs), run(new, inputs)
        except Exception:
            if inputs is example:
                raise
            continue  # a batch size that is refused gives the user an error, not a wrong answer
        parts = iter(keeps)
        compare(map_tensors(lambda x, parts=parts: select(x, next(parts)), expected), actual, precision)  # type: ignore[misc]


def run(model: nn.Module, inputs: Inputs) -> Any:
    """One repeatable call that leaves no trace in `inputs` or in the model's buffers."""
    saved = [(buffer, buffer._version, buffer.clone()) for buffer in model.buffers()]
    with seeded(), torch.no_grad(), _full_precision():
        try:
            return map_tensors(torch.clone, call(model, map_tensors(torch.clone, inputs)))
        finally:
            for buffer, version, value in saved:
                if buffer._version != version:
                    buffer.copy_(value)


def compare(expected: Any, actual: Any, precision: torch.dtype) -> None:
    """`precision` is the coarsest float type that the model computes in."""
    olds, news = pytree.tree_leaves(expected), pytree.tree_leaves(actual)
    if len(olds) != len(news):
        raise _mismatch(f"it has {len(news)} outputs instead of {len(olds)}")
    for index, (old, new) in enumerate(zip(olds, news, strict=True)):
        if not isinstance(old, Tensor):
            if old != new:
                raise _mismatch(f"output {index} is {new!r} instead of {old!r}")
        elif (old.shape, old.dtype) != (new.shape, new.dtype):
            raise _mismatch(
                f"output {index} is {new.dtype} {tuple(new.shape)}, not {old.dtype} {tuple(old.shape)}"
            )
        elif old.numel():
            inexact = old.is_floating_point() or old.is_complex()
            limit = _TOLERANCE[precision] * float(old.abs().nan_to_num(0, 0).max()) if inexact else 0
            if not torch.allclose(new, old, rtol=0, atol=limit, equal_nan=True):
                error = float((new.to("cpu", torch.cdouble) - old.to("cpu", torch.cdouble)).abs().max())
                raise _mismatch(f"output {index} differs by {error:.3g}, where rounding explains {limit:.3g}")


def _mismatch(cause: str) -> Mismatch:
    return Mismatch(
        f"The rewritten model is not the same function: {cause}. Your model is untouched. If it keeps state "
        "between calls or draws random numbers outside torch, remove that; otherwise please report this."
    )


def noisy(inputs: Any) -> Any:
    """`inputs` with repeatable noise on their floats. An example of zeros or ones would hide most errors."""

    def shaken(x: Tensor) -> Tensor:
        if not x.is_floating_point() or not x.numel():
            return x
        spread = float(x.float().std(correction=0)) or 1
        return x + torch.randn(x.shape, generator=generator).to(x) * spread / 2

    generator = torch.Generator().manual_seed(0)
    return map_tensors(shaken, inputs)


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    """cuDNN rounds float32 convolutions to 10 bits by default, which is more than the tolerance."""
    backends: Any = torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    settings = {backend: backend.fp32_precision for backend in backends if torch.cuda.is_initialized()}
    try:
        for backend in settings:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, setting in settings.items():
            backend.fp32_precision = setting
