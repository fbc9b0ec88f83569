"""Int8 rounding imitated in PyTorch, to find the layers that it hurts and the samples that mislead it."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from netslim.calls import Inputs, batch_size, call, evaluating, map_tensors, move_to, seeded, tensors
from netslim.data import as_source
from netslim.data.probe import run
from netslim.graph import Network
from netslim.runtimes.calibration import (
    INT8_CONVOLUTIONS,
    WEIGHT_LIMIT,
    Observer,
    rounded_weight,
    weighted_layers,
)
from netslim.runtimes.int8 import calibration_batches
from netslim.runtimes.runner import array_of
from netslim.runtimes.verify import agreement

_STRAY = 2.0  # times the peak that nine samples in ten stay under


def rounded_activation(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """`x` on 256 levels from `low` to `high`, one of them zero.

    Gradients pass straight through the rounding, and reach the bounds (Esser et al. 2020, "LSQ").
    """
    step = ((high - low) / 255).clamp(min=1e-12)
    zero = _round_through(-low / step)
    return (_round_through(x / step + zero).clamp(0, 255) - zero) * step


def _round_through(x: Tensor) -> Tensor:
    return x + (x.round() - x).detach()


def sensitivity(model: nn.Module, data: Any, samples: int = 32) -> dict[str, float]:
    """For each layer, worst first: the outputs' relative error when only its weights and input are int8."""
    return _sensitivity(model, calibration_batches(as_source(data, model=model), samples))


def _sensitivity(model: nn.Module, batches: Sequence[Inputs]) -> dict[str, float]:
    def outputs() -> list[list[Any]]:
        return [list(map(array_of, tensors(call(model, move_to(model, batch))))) for batch in batches]

    def in_int8(layer: Any, inputs: tuple[Tensor, ...], _: Tensor) -> Tensor:
        seen = Observer()
        seen.add(inputs[0].float().cpu())
        x = rounded_activation(inputs[0], *inputs[0].new_tensor(seen.best_range()))
        return apply_with(layer, x, rounded_weight(layer.weight, WEIGHT_LIMIT))

    errors = {}
    with seeded(), evaluating(model):
        expected = outputs()
        for name, layer in weighted_layers(model).items():
            with layer.register_forward_hook(in_int8):
                errors[name] = agreement(expected, outputs()).error
    return dict(sorted(errors.items(), key=lambda item: -item[1]))


def without_strays(model: nn.Module, batches: Sequence[Inputs]) -> list[Inputs] | None:
    """The batches without the few samples that drive a layer far beyond the rest; None if there are none.

    One such sample can stretch a range twentyfold, and leave all others a handful of levels.
    """
    peaks: dict[nn.Module, list[Tensor]] = {layer: [] for layer in weighted_layers(model).values()}
    sizes = [batch_size(batch) for batch in batches]

    def watch(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        peaks[layer].append(inputs[0].abs().reshape(len(inputs[0]), -1).amax(1).float().cpu())

    with contextlib.ExitStack() as stack:
        for layer in peaks:
            stack.enter_context(layer.register_forward_pre_hook(watch))
        for batch in batches:
            run(model, batch)
    usual = torch.ones(sum(sizes), dtype=torch.bool)
    for seen in peaks.values():
        if list(map(len, seen)) == sizes:  # called once a batch, with a row for each sample
            usual &= (peak := torch.cat(seen)) <= _STRAY * peak.quantile(0.9)
    if usual.all() or usual.float().mean() < 0.5:
        return None
    parts = zip(batches, usual.split(sizes), strict=True)
    return [map_tensors(operator.itemgetter(rows), batch) for batch, rows in parts if rows.any()]


def apply_with(layer: Any, x: Tensor, weight: Tensor) -> Tensor:
    """The layer's function, with another weight."""
    if isinstance(layer, nn.Linear):
        return torch.nn.functional.linear(x, weight, layer.bias)
    return layer._conv_forward(x, weight, layer.bias)


def rank_layers(network: Network, batches: Sequence[Inputs]) -> list[str]:
    """The order in which to leave layers in float.

    An int8 convolution also rounds its output, so each layer is followed by the convolutions that feed it.
    """
    layers = weighted_layers(network)
    feeders: dict[fx.Node, dict[str, None]] = {}
    of_layer: dict[str, dict[str, None]] = {}
    for node in network.graph.nodes:
        feeders[node] = {name: None for source in node.all_input_nodes for name in feeders[source]}
        if node.op == "call_module" and (name := str(node.target)) in layers:
            of_layer[name] = feeders[node]
            feeders[node] = {name: None} if isinstance(layers[name], INT8_CONVOLUTIONS) else {}
    worst = _sensitivity(network, batches[:1])
    return list(dict.fromkeys(name for layer in worst for name in (layer, *of_layer.get(layer, ()))))
