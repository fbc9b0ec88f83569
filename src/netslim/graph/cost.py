"""Parameters and multiply-accumulates (MACs) by layer, counted by running a model once.

Counting happens below the module level, so it needs no capture and sees functional calls too.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from netslim.calls import Inputs, batch_size, call, evaluating, move_to, tensors

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
WEIGHTED = (nn.Linear, *CONVOLUTIONS)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@dataclasses.dataclass
class LayerCost:
    """What one layer costs for one sample, over all its calls."""

    name: str
    kind: str
    parameters: int = 0
    macs: int = 0
    attention_macs: int = 0
    """The part of `macs` spent just before this layer on products of activations, as in attention."""
    inputs: int = 0
    outputs: int = 0
    """Channels or features of a linear or convolution layer; 0 for other layers."""
    groups: int = 1
    shape: tuple[int, ...] = ()
    """The first output, without the batch."""

    def macs_at(self, inputs: int, outputs: int) -> float:
        """The MACs if the layer had these widths."""
        if not self.inputs:
            return self.macs
        read, written = inputs / self.inputs, outputs / self.outputs
        # A grouped layer that loses the same share on both sides is losing whole groups.
        share = written if self.groups > 1 and read == written else read * written
        return (self.macs - self.attention_macs) * share + self.attention_macs * read


def widths(layer: nn.Module) -> tuple[int, int]:
    """`(inputs, outputs)` of a linear or convolution layer, and zeros for any other."""
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    return (layer.in_channels, layer.out_channels) if isinstance(layer, CONVOLUTIONS) else (0, 0)


def layer_costs(model: nn.Module, example: Inputs) -> dict[str, LayerCost]:
    """Every layer that holds parameters, in the order of first use. Tied parameters count once."""
    from torch.utils.flop_counter import FlopCounterMode  # imports Triton where there is one

    costs: dict[str, LayerCost] = {}
    for path, parameter in model.named_parameters():
        owner = _owner(path)
        costs.setdefault(owner, _blank(model, owner)).parameters += parameter.numel()
    for name, layer in model.named_modules():
        if isinstance(layer, WEIGHTED) and name not in costs:
            costs[name] = _blank(model, name)

    counter = FlopCounterMode(display=False)
    running: list[str] = []
    order: dict[str, None] = {}
    counted = 0

    def charge(name: str) -> int:
        nonlocal counted
        macs = counter.get_total_flops() // 2 - counted
        counted += macs
        costs[name].macs += macs
        return macs

    def enter(name: str, *_: Any) -> None:
        order.setdefault(name)
        if costs[name].inputs:
            costs[name].attention_macs += charge(name)
        running.append(name)

    def leave(name: str, _layer: nn.Module, _inputs: Any, outputs: Any) -> None:
        charge(running.pop())
        costs[name].shape = costs[name].shape or next((tuple(t.shape[1:]) for t in tensors(outputs)), ())

    with contextlib.ExitStack() as stack:
        for name in costs:
            layer = model.get_submodule(name)
            stack.enter_context(layer.register_forward_pre_hook(functools.partial(enter, name)))
            stack.enter_context(layer.register_forward_hook(functools.partial(leave, name)))
        with evaluating(model), _unfused(), _counting(counter):
            outputs = call(model, move_to(model, example))
    if counter.get_total_flops() // 2 > counted:
        costs.setdefault("", _blank(model, ""))
        charge("")

    # Packed inputs and flattened outputs are both longer than the batch.
    leading = batch_size(example), batch_size(outputs)
    for cost in costs.values():
        cost.macs //= max(min(leading), 1)
        cost.attention_macs //= max(min(leading), 1)
    return {name: costs[name] for name in order | dict.fromkeys(costs)}


def count_macs(model: nn.Module, example: Inputs) -> int:
    """The multiply-accumulates of one sample in matrix products, convolutions and attention."""
    return sum(cost.macs for cost in layer_costs(model, example).values())


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _owner(path: str) -> str:
    parts = path.split(".")[:-1]
    return ".".join(parts[: parts.index("parametrizations")] if "parametrizations" in parts else parts)


def _blank(model: nn.Module, name: str) -> LayerCost:
    layer = model.get_submodule(name)
    inputs, outputs = widths(layer)
    groups = layer.groups if isinstance(layer, CONVOLUTIONS) else 1
    return LayerCost(name, type(layer).__name__, inputs=inputs, outputs=outputs, groups=groups)


@contextlib.contextmanager
def _unfused() -> Iterator[None]:
    """Turn off the fused attention and recurrent kernels, whose products the counter cannot see."""
    fast, mkldnn = torch.backends.mha.get_fastpath_enabled(), torch.backends.mkldnn.enabled
    torch.backends.mha.set_fastpath_enabled(False)
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)
        torch.backends.mkldnn.enabled = mkldnn


def _counting(counter: Any) -> Any:
    """The counter's own mode imports torch's compiler, which takes 2 s, only to exempt itself from it."""
    from torch.utils.flop_counter import _FlopCounterMode

    class Mode(_FlopCounterMode):
        __torch_dispatch__ = inspect.unwrap(_FlopCounterMode.__torch_dispatch__)

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False

    return Mode(counter)
