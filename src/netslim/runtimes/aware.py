"""Quantization-aware fine-tuning, as a callback of the one training loop."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from netslim.errors import NetslimError
from netslim.runtimes.calibration import Observer, fingerprint, rounded_weight, weighted_layers
from netslim.runtimes.simulation import apply_with, rounded_activation
from netslim.runtimes.targets import runtime_for
from netslim.training import Callback

_WARM_UP_CALLS = 8


class QuantizationAware(Callback):
    """Train through int8 rounding: `train(model, data, callbacks=[QuantizationAware()])`.

    Each convolution and dense layer rounds its weights as `target` will, and its input within a range that
    is learned too. Afterwards the layers are plain again, and `export` ships `model.int8_ranges`.
    """

    def __init__(self, target: str = "onnxruntime") -> None:
        self._limit = runtime_for(target).weight_limit
        self._rounded: dict[tuple[int, int], tuple[Tensor, Tensor, Any]] = {}
        self._owners: dict[nn.Module, Any] = {}

    def start(self, model: nn.Module) -> None:
        layers = weighted_layers(model).values()
        if not layers:
            raise NetslimError("The model has no convolution or dense layer, so int8 has nothing to round.")
        for layer in layers:
            # The range is a measured start times a learned factor, which suits any optimizer at any scale.
            layer.int8_start = nn.Buffer(layer.weight.new_zeros(3))  # low, high, and how many calls were seen
            layer.int8_log_factor = nn.Parameter(layer.weight.new_zeros(2))
            layer.forward = functools.partial(self._forward, layer)
        self._hook = model.register_forward_hook(lambda *_: self._rounded.clear())

    def _forward(self, layer: Any, x: Tensor) -> Tensor:
        # Layers that read one tensor get one rounding of it, as in the file.
        key = id(x), 0 if x.is_inference() else x._version
        if key not in self._rounded:
            self._rounded[key] = x, self._round(layer, x), layer
        _, x, self._owners[layer] = self._rounded[key]
        weight = layer.weight
        depthwise = weight.shape[1] == 1 < getattr(layer, "groups", 1) == len(weight)
        error = rounded_weight(weight.detach(), 127 if depthwise else self._limit) - weight.detach()
        return apply_with(layer, x, weight + error)

    def _round(self, layer: Any, x: Tensor) -> Tensor:
        calls = int(layer.int8_start[2])
        if calls < _WARM_UP_CALLS and torch.is_grad_enabled():
            seen = Observer()
            seen.add(x.detach().float().cpu())
            calls += 1
            start = layer.int8_start[:2].lerp(layer.int8_start.new_tensor(seen.best_range()), 1 / calls)
            layer.int8_start = torch.cat([start, start.new_tensor([calls])])
        return rounded_activation(x.to(layer.int8_start.dtype), *_range(layer)) if calls else x

    def finish(self, model: nn.Module) -> None:
        layers = weighted_layers(model)
        with torch.no_grad():
            model.int8_ranges = {  # type: ignore[assignment]
                name: [*_range(owner).tolist(), float(fingerprint(layer.weight).sum())]
                for name, layer in layers.items()
                if (owner := self._owners.get(layer)) is not None and owner.int8_start[2]
            }
        for layer in layers.values():
            del layer.int8_start, layer.int8_log_factor, layer.forward
        self._hook.remove()
        self._rounded.clear()
        self._owners.clear()


def _range(layer: Any) -> Tensor:
    return layer.int8_start[:2] * layer.int8_log_factor.exp()
