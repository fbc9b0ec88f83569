"""What each layer of an Event-SSM computes, for `summary` and for pruning to a share of the MACs."""

from netslim.events.layer import Layer
from netslim.events.model import EventSSM


def positions(model: EventSSM) -> list[float]:
    """How many positions each layer writes for one event."""
    shares = [1.0]
    for layer in model.layers:
        shares.append(shares[-1] / layer.stride)
    return shares[1:]


def macs(model: EventSSM) -> list[tuple[float, float]]:
    """For each layer and one event, the real multiply-accumulates of one state, and those of the rest."""
    return [
        _macs(layer, share, first=not index)
        for index, (layer, share) in enumerate(zip(model.layers, positions(model), strict=True))
    ]


def _macs(layer: Layer, written: float, first: bool) -> tuple[float, float]:
    inputs, outputs, read = layer.B.shape[1], len(layer.C), written * layer.stride
    projection = 0 if first else 2 * inputs  # the first layer looks its projection up by token
    skip = 0 if layer.skip is None else layer.skip.weight.numel()
    state = read * (projection + 4) + written * 2 * outputs
    return state, written * (outputs**2 + layer.D.numel() + skip)
