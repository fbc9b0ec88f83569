"""Running convolutional models channels-last, which is faster, without editing them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from netslim.calls import Inputs, call, evaluating, map_tensors, tensors
from netslim.data.probe import private_random
from netslim.training.devices import refresh_masked

_VIEWS = {Tensor.view, torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default}


class CopyingViews(TorchFunctionMode):
    """Lets `view` work on channels-last tensors, by copying where `reshape` would."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError:
            if func not in _VIEWS:
                raise
        return func(args[0].contiguous(), *args[1:], **(kwargs or {}))


@contextlib.contextmanager
def channels_last(model: Any, probe: Inputs, expected: Any) -> Iterator[Callable[[], Any]]:
    """Store convolution weights channels-last, which their activations then follow.

    Yields a function that gives the context to call the model in. A model whose result on `probe` is then
    not the `expected` one runs as it is.
    """
    weights = [weight for weight in _kernels(model) if weight.stride(3) == 1 and weight.is_contiguous()]
    if not weights or weights[0].device.type not in ("cpu", "cuda"):
        yield contextlib.nullcontext
        return
    plain = [weight.data for weight in weights]

    def restore() -> None:
        for weight, storage in zip(weights, plain, strict=True):
            storage.copy_(weight.data)
            weight.data = storage
        weights.clear()
        plain.clear()
        refresh_masked(model)

    try:
        for weight in weights:
            weight.data = torch.empty_like(weight, memory_format=torch.channels_last).copy_(weight.data)
        if not agrees(model, probe, expected, contextlib.nullcontext(), 0.02):
            restore()
        yield CopyingViews if weights else contextlib.nullcontext
    finally:
        restore()


def _kernels(model: Any) -> list[Tensor]:
    """The weights and masks of 2-D convolutions, parametrized ones included."""
    layers = model.modules() if isinstance(model, nn.Module) else ()
    convolutions = [layer for layer in layers if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d)]
    held = {id(t): t for layer in convolutions for t in (*layer.parameters(), *layer.buffers())}
    return [tensor for tensor in held.values() if tensor.dim() == 4]


def agrees(
    model: nn.Module,
    probe: Inputs,
    expected: Any,
    context: contextlib.AbstractContextManager[Any],
    tolerance: float,
) -> bool:
    """Whether the model runs in `context`, and gives the `expected` result to this relative error."""
    try:
        with evaluating(model), private_random(), context, CopyingViews():
            outputs = call(model, map_tensors(torch.clone, probe))
        pairs = zip(tensors(outputs), tensors(expected), strict=True)
        return all((new.float() - old.float()).norm() <= tolerance * old.float().norm() for new, old in pairs)
    except Exception:  # whatever the reason, the model is known to run as it was
        return False
