"""What each layer of an Event-SSM computes, for `summary` and for pruning to a share of the MACs."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from netslim.data import as_source
from netslim.events.layer import Layer
from netslim.events.model import EventSSM
from netslim.events.packing import sequences


def positions(model: EventSSM) -> list[float]:
    """How many positions each layer writes for one event."""
    return [
        1 / events for events in itertools.accumulate((each.stride for each in model.layers), operator.mul)
    ]


def macs(model: EventSSM) -> list[tuple[float, float]]:
    """For each layer and one event, the real multiply-accumulates of one state, and those of the rest."""
    return [
        _macs(layer, share, first=not index)
        for index, (layer, share) in enumerate(zip(model.layers, positions(model), strict=True))
    ]


def rows(model: EventSSM, example: Any) -> Iterator[tuple[Any, ...]]:
    """The fields of a `LayerSummary` for each part, on the example's first sample. States are the neurons."""
    inputs: Any = as_source(example, model=model).example(1)
    events = len(sequences(model.preset, **inputs)[0])

    def counts(weights: Tensor, *others: Tensor) -> tuple[int, ...]:
        every = torch.cat([each.flatten() for each in (weights, *others)])
        return len(every), int((every == 0).sum()), len(weights), int((~weights.flatten(1).any(1)).sum())

    def size(module: nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters())

    table, head = model.embedding, model.head
    yield "embedding", "Embedding", (events, table.shape[1]), table.numel(), 0, *counts(table.T)
    for index, (layer, share, cost) in enumerate(
        zip(model.layers, positions(model), macs(model), strict=True)
    ):
        kind, shape = f"SSM, {len(layer.B)} states", (round(events * share), len(layer.C))
        total = round(events * (cost[0] * len(layer.B) + cost[1]))
        yield f"layers.{index}", kind, shape, size(layer), total, *counts(layer.B, layer.C, layer.gate.weight)
    yield "head", "Linear", (len(head.weight),), size(head), head.weight.numel(), *counts(head.weight)


def _macs(layer: Layer, written: float, first: bool) -> tuple[float, float]:
    inputs, outputs, read = layer.B.shape[1], len(layer.C), written * layer.stride
    projection = 0 if first else 2 * inputs  # the first layer looks its projection up by token
    skip = 0 if layer.skip is None else layer.skip.weight.numel()
    state = read * (projection + 4) + written * 2 * outputs
    return state, written * (outputs**2 + layer.D.numel() + skip)
