"""PyTorch's own format. It has no portable int8 kernels, so int8 here only makes the weights smaller."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from netslim import graph
from netslim.calls import Inputs, move_to, tensors
from netslim.graph.verify import run
from netslim.runtimes.calibration import rounded_weight, weight_steps, weighted_layers
from netslim.runtimes.int8 import Quantized, refuse_collapse
from netslim.runtimes.runner import array_of
from netslim.runtimes.verify import agreement


def write(
    network: graph.Network,
    example: Inputs,
    path: Path,
    batches: Sequence[Inputs],
    keep_float: Collection[str],
) -> Quantized | None:
    """Save `network`, which this may edit. With calibration `batches`, its weights are stored in int8."""

    def outputs(model: nn.Module) -> list[list[Any]]:
        return [list(map(array_of, tensors(run(model, move_to(model, batch))))) for batch in batches]

    if not batches:
        graph.save(network, example, path)
        return None
    expected = outputs(network)
    tables = {name: layer for name, layer in network.named_modules() if isinstance(layer, nn.Embedding)}
    for name, layer in (weighted_layers(network) | tables).items():
        if name not in keep_float:
            network.set_submodule(name, _Int8Weights(layer))
    graph.save(network, example, path)
    found = agreement(expected, outputs(graph.load(path)))
    refuse_collapse(path, found)
    return Quantized("weights", list(keep_float), found)


class _Int8Weights(nn.Module):
    """A layer whose weight is the product of int8 values and a scale for each output channel."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        weight = layer.weight.detach()
        self.weight_scale = nn.Parameter(weight_steps(weight, 127))
        self.weight_int8 = nn.Buffer(
            (rounded_weight(weight, 127) / self.weight_scale.detach()).round().to(torch.int8)
        )
        self.bias = getattr(layer, "bias", None)
        del layer.weight
        self._layer = [layer]  # hidden from the module tree, so that the weights keep the layer's name

    def forward(self, x: Tensor) -> Tensor:
        (layer,) = self._layer
        held = {"weight": self.weight_scale * self.weight_int8, "bias": self.bias}
        layer._parameters.update(held)
        try:
            return layer.forward(x)
        finally:
            layer._parameters.update(dict.fromkeys(held))
