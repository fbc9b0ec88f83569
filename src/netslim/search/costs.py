"""What a layer costs in time, bytes and working memory. Each is a cost for `pruning.choose`."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from netslim.graph.cost import LayerCost
from netslim.search.result import Precision

# What each feature costs, in multiply-accumulates, until timings say otherwise. From ONNX Runtime on AVX2.
_PRIORS = {"float": [0.7, 0.3, 3.0, 12.0, 3.0, 5e4], "int8": [0.05, 0.95, 2.0, 60.0, 3.0, 1e5]}
_BLOCKS = {"float": 8, "int8": 16}
_PULL = 0.03  # of the prior, against timings' relative errors

MEMORY_POWER = 3


class Latency:
    """A weighted sum of what kernels spend time on, fitted to the files timed on this machine.

    MACs alone mislead. Kernels compute whole blocks of channels, copy each input patch, write each output,
    stream each weight once a batch, and take time to start.
    """

    def __init__(self, batch_size: int, precision: Precision) -> None:
        self.batch_size, self.block = batch_size, _BLOCKS[precision]
        self.weights = self.prior = np.array(_PRIORS[precision])
        self._timed: list[tuple[NDArray[np.float64], float]] = []

    def __call__(self, layer: LayerCost, inputs: int, outputs: int) -> float:
        return float(self._features(layer, inputs, outputs) @ self.weights)

    def observe(self, layers: Iterable[LayerCost], seconds: float) -> None:
        """Add the time of a whole network with these layers, in any one unit, and fit again."""
        self._timed.append(
            (sum(self._features(x, x.inputs, x.outputs) for x in layers) * self.prior, seconds)
        )
        features, times = np.array([row for row, _ in self._timed]), np.log([t for _, t in self._timed])
        # Gauss-Newton on logarithms, which keeps the weights positive. The last unknown is the unit.
        unknowns = np.zeros(len(self.prior) + 1)
        pull = _PULL * np.eye(len(unknowns))[:-1]
        for _ in range(30):
            terms = features * np.exp(unknowns[:-1])
            totals = terms.sum(1, keepdims=True)
            jacobian = np.vstack([np.hstack([terms / totals, np.ones_like(totals)]), pull])
            residuals = np.concatenate([times - np.log(totals[:, 0]) - unknowns[-1], -pull @ unknowns])
            step = np.linalg.lstsq(jacobian, residuals, rcond=None)[0]
            unknowns += np.append(step[:-1].clip(-0.5, 0.5), step[-1])
        self.weights = self.prior * np.exp(unknowns[:-1])

    def _features(self, layer: LayerCost, inputs: int, outputs: int) -> NDArray[np.float64]:
        if not layer.inputs:  # norms and embeddings: folded away, or the same in every candidate
            return np.zeros(len(self.prior))
        macs, written = layer.macs_at(inputs, outputs), math.ceil(outputs / self.block) * self.block
        per_group = outputs if layer.groups == 1 else max(layer.outputs // layer.groups, 1)
        blocks = [macs * math.ceil(outputs / size) * size / outputs for size in (8, 16)]
        per_sample = np.array([*blocks, macs / per_group, math.prod(layer.shape) * written / layer.outputs])
        return np.append(per_sample * self.batch_size, [_weights(layer, inputs, outputs), 1])


def stored_bytes(layer: LayerCost, inputs: int, outputs: int) -> float:
    """In int8: a byte a weight; a bias, scales and zero points an output; and the layer's own entry."""
    return _weights(layer, inputs, outputs) + (16 * outputs + 800 if layer.inputs else 0)


def working_memory(layer: LayerCost, inputs: int, outputs: int) -> float:
    """Peak memory follows the largest tensor. Costs must add, and a sum of powers follows it too."""
    return (math.prod(layer.shape) * outputs / layer.outputs) ** MEMORY_POWER if layer.inputs else 0.0


def _weights(layer: LayerCost, inputs: int, outputs: int) -> float:
    return layer.parameters * (layer.macs_at(inputs, outputs) / layer.macs if layer.macs else 1)
