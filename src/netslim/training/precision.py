"""When a model computes in bfloat16. That follows rules, never timings, so that runs repeat."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from netslim.calls import Inputs, map_tensors
from netslim.graph.cost import count_parameters
from netslim.training.devices import first_float
from netslim.training.layout import agrees

_LEAST_WEIGHTS = 200_000  # below this, casting them at each step costs more than bfloat16 saves
_ATTENTION = {
    nn.functional.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default,
}


def pick_precision(model: nn.Module, probe: Inputs, expected: Any, classifies: bool) -> str:
    """bfloat16 where it is faster and the result on `probe` bears it. Regression needs more digits."""
    like = first_float(model)
    suits = classifies and like.dtype == torch.float32 and _pays(model, like)
    if suits and agrees(model, probe, expected, Computing("bfloat16", like)(), 0.1):
        return "bfloat16"
    return str(like.dtype).removeprefix("torch.")


def _pays(model: nn.Module, like: Tensor) -> bool:
    if count_parameters(model) < _LEAST_WEIGHTS:
        return False
    if like.is_cuda:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # A CPU's depthwise gradients are so slow in bfloat16 that a MobileNet's step takes twice as long.
    convolutions = (layer for layer in model.modules() if isinstance(layer, nn.modules.conv._ConvNd))
    depthwise = any(layer.groups == layer.in_channels > 1 for layer in convolutions)
    native = torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    return like.is_cpu and native and not depthwise


class Computing:
    """Gives the context to call one model in, whose weights are where `like` is."""

    def __init__(self, precision: str, like: Tensor) -> None:
        self.lowered, self.device, self.may_attend = precision == "bfloat16", like.device, like.is_cpu

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        if not self.lowered:
            yield
            return
        # Autocast's cache of weights would outlive a CUDA graph's capture.
        autocast = torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)
        attention = _WideAttention()
        with autocast, attention if self.may_attend else contextlib.nullcontext():
            yield
        self.may_attend = attention.met  # watching every call costs a deep network 2%


class _WideAttention(TorchFunctionMode):
    """Attention in float32. A CPU's bfloat16 kernel takes a third of a step on short sequences."""

    met = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _ATTENTION:
            return func(*args, **(kwargs or {}))
        self.met = True
        args, kwargs = map_tensors(lambda x: x.float() if x.is_floating_point() else x, (args, kwargs or {}))
        with torch.autocast("cpu", enabled=False):
            return func(*args, **kwargs).bfloat16()
