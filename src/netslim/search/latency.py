"""What a layer costs in the target runtime, fitted to the files that have been timed on this machine."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from netslim.graph.cost import LayerCost

# What each feature costs, in multiply-accumulates, until timings say otherwise.
_PRIOR = np.array([0.5, 0.5, 6.0, 12.0, 3.0, 5e4])
_PULL = 0.03  # of the prior, against timings' relative errors


class Latency:
    """A `pruning.choose` cost: a weighted sum of what kernels spend time on.

    MACs alone mislead. Kernels compute whole blocks of channels, copy each input patch, write each output,
    stream each weight once a batch, and take time to start.
    """

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.weights = _PRIOR
        self._timed: list[tuple[NDArray[np.float64], float]] = []

    def __call__(self, layer: LayerCost, inputs: int, outputs: int) -> float:
        return float(self._features(layer, inputs, outputs) @ self.weights)

    def observe(self, layers: Iterable[LayerCost], seconds: float) -> None:
        """Add the time of a whole network with these layers, in any one unit, and fit again."""
        self._timed.append((sum(self._features(x, x.inputs, x.outputs) for x in layers) * _PRIOR, seconds))
        features, times = np.array([row for row, _ in self._timed]), np.log([t for _, t in self._timed])
        # Gauss-Newton on logarithms, which keeps the weights positive. The last unknown is the unit.
        unknowns = np.zeros(len(_PRIOR) + 1)
        pull = _PULL * np.eye(len(unknowns))[:-1]
        for _ in range(30):
            terms = features * np.exp(unknowns[:-1])
            totals = terms.sum(1, keepdims=True)
            jacobian = np.vstack([np.hstack([terms / totals, np.ones_like(totals)]), pull])
            residuals = np.concatenate([times - np.log(totals[:, 0]) - unknowns[-1], -pull @ unknowns])
            step = np.linalg.lstsq(jacobian, residuals, rcond=None)[0]
            unknowns += np.append(step[:-1].clip(-0.5, 0.5), step[-1])
        self.weights = _PRIOR * np.exp(unknowns[:-1])

    def _features(self, layer: LayerCost, inputs: int, outputs: int) -> NDArray[np.float64]:
        if not layer.inputs:  # norms and embeddings: folded away, or the same in every candidate
            return np.zeros(len(_PRIOR))
        macs, share = layer.macs_at(inputs, outputs), outputs / layer.outputs
        per_group = outputs if layer.groups == 1 else max(layer.outputs // layer.groups, 1)
        blocks = [macs * math.ceil(outputs / size) * size / outputs for size in (8, 16)]
        per_sample = np.array([*blocks, macs / per_group, math.prod(layer.shape) * share])
        return np.append(per_sample * self.batch_size, [parameters(layer, inputs, outputs), 1])


def parameters(layer: LayerCost, inputs: int, outputs: int) -> float:
    """The cost when the objective is size."""
    return layer.parameters * (layer.macs_at(inputs, outputs) / layer.macs if layer.macs else 1)
