"""Running convolutional models faster without editing them: channels-last, and pooling before ReLU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from netslim.calls import Inputs, call, evaluating, map_tensors, seeded, tensors
from netslim.training.devices import refresh_masked

aten = torch.ops.aten
_VIEWS = {Tensor.view, aten.view.default, aten._unsafe_view.default}
_RELUS = {torch.relu, Tensor.relu, functional.relu, aten.relu.default}
_POOLS = {torch.max_pool2d, functional.max_pool2d, aten.max_pool2d.default}


class Shortcuts(TorchFunctionMode):
    """Lets `view` work on channels-last tensors, and takes a ReLU's gradient after the max pool behind it.

    `max_pool(relu(x))` equals `relu(max_pool(x))`. The first ReLU still runs, since something else may read
    it, but if nothing does it drops out of the backward pass, which is where it costs most.
    """

    def __init__(self) -> None:
        super().__init__()
        self.used = False
        self.relu: tuple[Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        relu, self.relu = self.relu, None  # only the very next call may use it: nothing can have changed x
        if func in _VIEWS and args[0].dim() > 2 and not args[0].is_contiguous():
            try:
                return func(*args, **kwargs)
            except RuntimeError:
                self.used = True
                return func(args[0].contiguous(), *args[1:], **kwargs)
        if func in _POOLS and relu and args and args[0] is relu[1]:
            self.used = True
            if relu[1].requires_grad:
                return func(relu[0], *args[1:], **kwargs).relu()
        result = func(*args, **kwargs)
        if func in _RELUS and args and result is not args[0]:
            self.relu = args[0], result
        return result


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
        shortcuts = Shortcuts()
        if not _agrees(model, probe, expected, shortcuts):
            restore()
        yield Shortcuts if weights and shortcuts.used else contextlib.nullcontext
    finally:
        restore()


def _kernels(model: Any) -> list[Tensor]:
    """The weights and masks of 2-D convolutions, parametrized ones included."""
    layers = model.modules() if isinstance(model, nn.Module) else ()
    convolutions = [layer for layer in layers if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d)]
    held = {id(t): t for layer in convolutions for t in (*layer.parameters(), *layer.buffers())}
    return [tensor for tensor in held.values() if tensor.dim() == 4]


def _agrees(model: nn.Module, probe: Inputs, expected: Any, shortcuts: Shortcuts) -> bool:
    try:
        with evaluating(model), seeded(), shortcuts:
            outputs = call(model, map_tensors(torch.clone, probe))
        pairs = zip(tensors(outputs), tensors(expected), strict=True)
        return all((new.float() - old.float()).norm() <= 0.02 * old.float().norm() for new, old in pairs)
    except Exception:  # whatever the reason, the model is known to run as it was
        return False
