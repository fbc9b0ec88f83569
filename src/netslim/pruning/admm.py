"""The sparse matrix nearest to a given one, as the layer's data measures distance.

Minimises `trace(G (W - T) H (W - T)')` under a mask that is chosen on the way, by ADMM with a growing
penalty (Boza 2024, and ALPS, Meng et al. 2024). H comes from the layer's inputs and G from the gradients
at its outputs; in their eigenbases each step is a division.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_WORK = 3e11  # multiply-accumulates to spend on a layer, within these numbers of steps:
_MIN_STEPS, _MAX_STEPS = 24, 60
_FIRST_PENALTY, _LAST_PENALTY, _POLISH_PENALTY = 0.05, 1.0, 0.3


def step_macs(parts: int, outputs: int, features: int) -> int:
    """The work of one step: a rotation into both eigenbases, and back."""
    return 2 * parts * outputs * features * (outputs + features)


class Sparsifier:
    """Factors one layer's H and G, and then solves for any target and kind of mask."""

    def __init__(self, hessian: Tensor, metric: Tensor) -> None:
        across, h_values, self._h_vectors = _spectrum(hessian)
        down, g_values, self._g_vectors = _spectrum(metric)
        self._mix = torch.mul if metric.shape[-1] == 1 else torch.matmul  # 1 x 1 stands for the identity
        self._scale = down[:, :, None] * across[:, None]
        self._curvature = g_values[:, :, None] * h_values[:, None]

    def solve(
        self, target: Tensor, keep: Callable[[Tensor], Tensor], steps: int = _MAX_STEPS
    ) -> tuple[Tensor, Tensor]:
        """`(weight, mask)` for `target [parts, outputs, features]`. `keep` turns scores into a mask."""
        dense = target.to(self._scale) * self._scale
        pull = self._curvature * self._rotated(dense)
        affordable = _WORK / step_macs(*target.shape)
        steps = int(min(max(affordable, _MIN_STEPS), steps))
        choosing = steps * 3 // 4
        sparse, dual = dense, torch.zeros_like(dense)
        for step in range(steps):
            # The growing penalty makes the mask settle; a mild one then converges fastest under that mask.
            penalty = _FIRST_PENALTY * (_LAST_PENALTY / _FIRST_PENALTY) ** (step / (choosing - 1))
            penalty = penalty if step < choosing else _POLISH_PENALTY
            free = (pull + self._rotated(penalty * sparse - dual)) / (self._curvature + penalty)
            free = self._mix(self._g_vectors, free) @ self._h_vectors.mT
            proposal = free + dual / penalty
            if step < choosing:
                mask = keep(proposal.abs())
            sparse = proposal * mask
            dual += penalty * (free - sparse)
        return (sparse / self._scale).to(target.dtype), mask

    def _rotated(self, weight: Tensor) -> Tensor:
        return self._mix(self._g_vectors.mT, weight) @ self._h_vectors


def _spectrum(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The root of the diagonal, and the eigenvalues and eigenvectors after dividing it out, in float32."""
    root = matrix.diagonal(dim1=-2, dim2=-1).sqrt()
    values, vectors = torch.linalg.eigh((matrix / root[:, :, None] / root[:, None]).float())
    return (root / root.mean()).float(), values.clamp(min=0), vectors
