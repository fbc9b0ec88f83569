"""Evening out the sizes of a tensor's channels, so that one int8 range suits them all.

The function does not change: a rectifier commutes with a positive scale, so a layer can write a channel
larger if its readers take it smaller (Nagel et al. 2019). Readers' weights then round worse, so the two
share the imbalance (Xiao et al. 2023, "SmoothQuant").
"""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from netslim.calls import Inputs, call, move_to
from netslim.graph import Network, operator_name
from netslim.runtimes.calibration import INT8_CONVOLUTIONS

_COMMUTING = ("relu", "leaky_relu", "max_pool1d", "max_pool2d", "max_pool3d")
_SAMPLES = 8
_LARGEST_GAIN = 16.0  # a channel that was quiet on so few samples may be loud on others


@torch.no_grad()
def equalize(network: Network, batches: Sequence[Inputs]) -> None:
    """Rescale, in place, each convolution that only other convolutions read. Batch norms must be folded."""
    calls = network.graph.find_nodes(op="call_module")
    layers = {node: network.part(node) for node in calls if isinstance(network.part(node), INT8_CONVOLUTIONS)}
    held = [network.part(node) for node in network.graph.find_nodes(op="get_attr")]
    uses = collections.Counter(
        map(id, [*held, *(p for node in calls for p in network.part(node).parameters())])
    )
    layers = {
        node: layer for node, layer in layers.items() if all(uses[id(p)] == 1 for p in layer.parameters())
    }
    chains = {layer: readers for node, layer in layers.items() if (readers := _readers(node, layers))}
    peaks = _peaks(network, [readers[0] for readers in chains.values()], batches) if chains else {}
    for layer, readers in chains.items():
        peak = peaks[readers[0]]
        gains = (peak.max() / peak).sqrt().nan_to_num(1.0, 1.0).clamp(max=_LARGEST_GAIN)
        layer.weight.mul_(gains.view(-1, *[1] * (layer.weight.dim() - 1)))
        if layer.bias is not None:
            layer.bias.mul_(gains)
        for reader in readers:
            columns = reader.weight.unflatten(0, (reader.groups, -1))  # (groups, out, in, *kernel)
            columns.div_(gains.view(reader.groups, 1, -1, *[1] * (columns.dim() - 3)))


def _readers(node: fx.Node, layers: dict[fx.Node, Any]) -> list[Any]:
    while len(node.users) == 1 and operator_name(user := next(iter(node.users))) in _COMMUTING:
        node = user
    return [layers[user] for user in node.users] if all(user in layers for user in node.users) else []


def _peaks(network: Network, readers: list[Any], batches: Sequence[Inputs]) -> dict[Any, Tensor]:
    """The largest size in each channel of each reader's input."""
    peaks: dict[Any, Tensor] = {}
    counts: collections.Counter[Any] = collections.Counter()

    def watch(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        peak = inputs[0].abs().movedim(1 - layer.weight.dim(), 0).flatten(1).amax(1)
        peaks[layer] = peak.maximum(peaks.get(layer, peak))
        counts[layer] += len(inputs[0])

    hooks = [reader.register_forward_pre_hook(watch) for reader in readers]
    for batch in batches:
        if counts[readers[0]] < _SAMPLES:
            call(network, move_to(network, batch))
    for hook in hooks:
        hook.remove()
    return peaks
