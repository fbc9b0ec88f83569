"""`summary`: a model layer by layer, with its costs and its zeros."""

import dataclasses
import random
import zlib

import torch
from torch import nn

from netslim.calls import Inputs, seeded, tensors
from netslim.display import Record, Rows, size_text
from netslim.errors import NetslimError, brief
from netslim.events import EventSSM
from netslim.events.costs import rows as event_rows
from netslim.graph import Network, capture, copy_of, explain
from netslim.graph.cost import layer_costs
from netslim.pruning import SIZE_NOT_TIME
from netslim.pruning.criteria import by_channel, prunable_weights
from netslim.pruning.masks import current

_PAGE, _MOST_PAGES = 2**12, 2**11  # 8 MiB


@dataclasses.dataclass
class LayerSummary:
    name: str
    kind: str
    shape: tuple[int, ...]
    """The output for one sample."""
    parameters: int
    macs: int
    weights: int = 0
    """The entries of the layer's weight matrices or kernels."""
    zero_weights: int = 0
    neurons: int = 0
    zero_neurons: int = 0
    """The outputs, channels or neurons, whose weights are all zero."""


@dataclasses.dataclass(repr=False)
class Summary(Record):
    layers: list[LayerSummary]
    parameters: int
    macs: int
    """For one sample."""
    weights: int
    zero_weights: int
    zero_neurons: int
    bytes: int
    zipped_bytes: int
    reasons: dict[str, str]
    """By layer, why channels that are dead cannot be removed."""

    def __getitem__(self, name: str) -> LayerSummary:
        return {layer.name: layer for layer in self.layers}[name]

    def rows(self) -> Rows:
        def share(part: int, whole: int) -> str:
            return f"{part:,} ({part / whole:.0%})" if whole else ""

        def counts(each: "LayerSummary | Summary", neurons: int) -> list[str]:
            zeros = share(each.zero_weights, each.weights), share(each.zero_neurons, neurons)
            return [f"{each.parameters:,}", f"{each.macs:,}" if each.macs else "", *zeros]

        return [
            ["layer", "type", "output", "parameters", "MACs", "zero weights", "zero neurons"],
            *(
                [
                    layer.name or "(model)",
                    layer.kind,
                    "x".join(map(str, layer.shape)),
                    *counts(layer, layer.neurons),
                ]
                for layer in self.layers
            ),
            ["total", "", "", *counts(self, sum(layer.neurons for layer in self.layers))],
        ]

    def notes(self) -> list[str]:
        notes = [
            f"Size {size_text(self.bytes)}, zipped {size_text(self.zipped_bytes)}. MACs are for one sample."
        ]
        in_neurons = sum(
            layer.weights * layer.zero_neurons / layer.neurons for layer in self.layers if layer.neurons
        )
        if self.zero_weights - in_neurons > 0.01 * self.weights:
            notes.append(SIZE_NOT_TIME)
        return notes + [f"Channels stayed in {name}: {reason}" for name, reason in self.reasons.items()]


def summary(model: nn.Module, example: Inputs) -> Summary:
    """Each layer's output shape, parameters, MACs, zero weights and zero neurons, and the zipped size.

    Masks count as if they were permanent. Where dead channels cannot be removed, it says why.
    """
    return summarise(model, example, with_reasons=True)


def summarise(model: nn.Module, example: Inputs, with_reasons: bool) -> Summary:
    """Finding the reasons needs a capture, which takes seconds for a large model."""
    if isinstance(model, EventSSM):
        return _totals([LayerSummary(*row) for row in event_rows(model, example)], model, {})
    with seeded(), torch.no_grad():
        plain = copy_of(model)
        try:
            costs = layer_costs(plain, example)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise NetslimError(
                f"The model fails on the example: {brief(error)}. Pass one batch, as the model takes it."
            ) from error
        layers = {
            name: LayerSummary(name, c.kind, c.shape, c.parameters, c.macs) for name, c in costs.items()
        }
        dead = False
        for path, name in prunable_weights(plain).items():
            alive, module = current(plain, path) != 0, plain.get_submodule(name)
            neurons = by_channel(module, alive)
            layer = layers.setdefault(name, LayerSummary(name, type(module).__name__, (), 0, 0))
            layer.weights += alive.numel()
            layer.zero_weights += alive.numel() - int(neurons.sum())
            layer.neurons += len(neurons)
            layer.zero_neurons += int((neurons == 0).sum())
            dead |= not (alive.flatten(1).any(1).all() and alive.transpose(0, 1).flatten(1).any(1).all())
        dead |= any(
            not p.all() for name, p in plain.named_parameters() if p.dim() == 1 and name.endswith("weight")
        )
        return _totals(
            list(layers.values()), plain, _reasons(plain, example) if dead and with_reasons else {}
        )


def _totals(layers: list[LayerSummary], model: nn.Module, reasons: dict[str, str]) -> Summary:
    keys = "parameters", "macs", "weights", "zero_weights", "zero_neurons"
    totals = {key: sum(getattr(layer, key) for layer in layers) for key in keys}
    size, zipped = _sizes(model)
    return Summary(layers, **totals, bytes=size, zipped_bytes=zipped, reasons=reasons)


def _sizes(model: nn.Module) -> tuple[int, int]:
    """The bytes of the model's state, plain and deflated as in a zip file.

    Deflating floats takes 4 s for 100 MB, so a large state is judged by a sample of its pages.
    """
    pages = []
    for tensor in dict.fromkeys(tensors(model.state_dict(keep_vars=True))):  # tied ones once
        data = tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data
        pages += [data[start : start + _PAGE] for start in range(0, len(data), _PAGE)]
    chosen = sorted(random.Random(0).sample(range(len(pages)), min(len(pages), _MOST_PAGES)))
    size, sample = sum(map(len, pages)), b"".join(pages[place] for place in chosen)
    return size, round(len(zlib.compress(sample)) * size / max(len(sample), 1))


def _reasons(model: nn.Module, example: Inputs) -> dict[str, str]:
    try:
        return explain(model if isinstance(model, Network) else capture(model, example))
    except NetslimError as error:
        return {"every layer": str(error)}
