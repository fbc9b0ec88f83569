"""Cheaper forms of one layer, low rank and smaller kernels: what each would lose, and its best weights.

With H the covariance of the layer's inputs and G the metric of its outputs, a change D of the weight costs
`trace(D' G D H)`.
"""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from netslim.graph import Network
from netslim.graph.cost import LayerCost
from netslim.graph.forms import crop_kernel, factor
from netslim.pruning.matrix import Matrix

_RANK_SHARES = (0.65, 0.5, 0.4, 0.3, 0.2, 0.12, 0.06)  # of the rank at which two layers cost as one


@dataclasses.dataclass(frozen=True)
class Form:
    """Either a `rank`, or a `kernel` in the middle of the `whole` one."""

    rank: int = 0
    kernel: tuple[int, ...] = ()
    whole: tuple[int, ...] = ()
    error: float = dataclasses.field(default=0.0, compare=False)

    @property
    def kind(self) -> str:
        return "ranks" if self.rank else "kernels"

    def layers(self, layer: LayerCost, inputs: int, outputs: int) -> list[tuple[LayerCost, int, int]]:
        """What runs in the layer's place at these widths, each with its own widths."""
        if self.kernel:
            share = math.prod(self.kernel) / math.prod(self.whole)
            cheaper = {key: round(getattr(layer, key) * share) for key in ("macs", "parameters")}
            return [(dataclasses.replace(layer, **cheaper), inputs, outputs)]
        width = layer.outputs
        macs = math.prod(layer.shape) * width
        mixing = LayerCost(layer.name, layer.kind, width**2, macs, 0, width, width, 1, layer.shape)
        return [(layer, inputs, self.rank), (mixing, self.rank, outputs)]

    def fitter(self, hessian: Tensor, metric: Tensor) -> Callable[[Tensor], Tensor]:
        """A function from a weight `[parts, outputs, features]` to the nearest one of this form."""
        if self.rank:
            return lambda weight: _Spectrum(weight, hessian, metric).truncated(self.rank)
        middle = torch.zeros(self.whole, dtype=torch.bool)
        middle[
            tuple(slice((a - b) // 2, (a + b) // 2) for a, b in zip(self.whole, self.kernel, strict=True))
        ] = True
        kept = middle.flatten().repeat_interleave(hessian.shape[-1] // middle.numel())
        columns = hessian[..., kept]
        root = torch.linalg.cholesky(columns[:, kept])

        def fit(weight: Tensor) -> Tensor:
            fitted = torch.zeros_like(weight)
            fitted[..., kept] = torch.cholesky_solve((weight @ columns).mT, root).mT
            return fitted

        return fit

    def rewrite(self, network: Network, name: str) -> None:
        if self.rank:
            factor(network, name, self.rank)
        else:
            crop_kernel(network, name, self.kernel)


def offered(matrix: Matrix, read: tuple[int, ...], structures: Collection[str]) -> list[list[Form]]:
    """The forms of a layer with inputs of shape `read`, by kind. The first of each is the one to probe."""
    layer, ranks, kernels = matrix.layer, [], []
    if matrix.transposed or matrix.splits > 1 or layer._modules:
        return []
    if "ranks" in structures and matrix.groups == 1:
        even = matrix.features * matrix.outputs / (matrix.features + matrix.outputs)
        step = 16 if even > 40 else 8
        found = {round(share * even / step) * step for share in _RANK_SHARES}
        ranks = [
            Form(rank)
            for rank in sorted(found, key=lambda rank: abs(rank - even / 3))
            if 0 < rank < 0.75 * even
        ]
    if "kernels" in structures and matrix.kernel and not isinstance(layer.padding, str):
        less = tuple(
            _shorter(layer, axis, read[axis - len(matrix.kernel)]) for axis in range(len(matrix.kernel))
        )
        singles = [
            (*matrix.kernel[:axis], size, *matrix.kernel[axis + 1 :]) for axis, size in enumerate(less)
        ]
        kernels = [
            Form(0, new, matrix.kernel) for new in dict.fromkeys([less, *singles]) if new != matrix.kernel
        ]
    return [forms for forms in (ranks, kernels) if forms]


def _shorter(layer: Any, axis: int, length: int) -> int:
    """The next smaller side of the kernel that leaves the output as long."""
    size, padding, step = layer.kernel_size[axis], layer.padding[axis], layer.dilation[axis]
    unread = (length + 2 * padding - step * (size - 1) - 1) % layer.stride[axis]
    if size > layer.stride[axis] > unread + step:  # the last tap frees too little for another stride
        return size - 1
    return size - 2 if size > 2 and padding >= step else size


def losses(forms: list[Form], weight: Tensor, hessian: Tensor, metric: Tensor) -> tuple[list[float], Tensor]:
    """What each of one kind of forms loses, and the change of weight that the first makes."""
    if forms[0].rank:
        spectrum = _Spectrum(weight, hessian, metric)
        lost = [float(spectrum.values[: -form.rank].clamp(min=0).sum()) for form in forms]
        return lost, spectrum.truncated(forms[0].rank) - weight
    changes = [form.fitter(hessian, metric)(weight) - weight for form in forms]
    return [float(((metric @ change) * (change @ hessian)).sum()) for change in changes], changes[0]


class _Spectrum:
    """Reduced-rank regression (Izenman 1975), solved on the shorter side of the weight."""

    def __init__(self, weight: Tensor, hessian: Tensor, metric: Tensor) -> None:
        self.flipped = weight.shape[1] > weight.shape[2]
        weight, near, far = (weight.mT, hessian, metric) if self.flipped else (weight, metric, hessian)
        self.root = torch.linalg.cholesky(near / near.diagonal(dim1=1, dim2=2).mean())
        self.whitened = self.root.mT @ weight
        values, self.vectors = torch.linalg.eigh(self.whitened @ far @ self.whitened.mT)
        self.values = values[0]  # ascending, in any one unit

    def truncated(self, rank: int) -> Tensor:
        strong = self.vectors[..., -rank:]
        weight = torch.linalg.solve_triangular(self.root.mT, strong, upper=True) @ (strong.mT @ self.whitened)
        return weight.mT if self.flipped else weight
