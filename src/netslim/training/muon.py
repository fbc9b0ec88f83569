"""Muon (Jordan et al. 2024): momentum whose singular values are all made about one.

Weak directions then learn as fast as strong ones, which matters most in short runs.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from netslim.graph.cost import WEIGHTED
from netslim.training.adam import LeanAdamW

_POLYNOMIAL = 3.4445, -4.7750, 2.0315  # the paper's: five rounds bring singular values to about 0.7 to 1.2
_ROUNDS = 5
_SIZE = 0.5  # of a step, as a root mean square in units of the rate; Adam's is about 0.25
_LEAST_LOWERED = 64  # rows; bfloat16 is slower below this, and up to four times as fast above
_OVERHEAD = 0.2  # the most that it may add to a step's multiplications


def affordable(model: nn.Module, step_macs: float) -> set[Tensor]:
    """The weights, smallest first, that can be orthogonalised for a small share of a step's work."""

    def macs(weight: Tensor) -> int:
        short, long = sorted((len(weight), weight[0].numel()))
        return _ROUNDS * short**2 * (2 * long + short)

    layers = (x for x in model.modules() if isinstance(x, WEIGHTED) and getattr(x, "groups", 1) == 1)
    weights = [x.weight for x in layers if isinstance(x.weight, nn.Parameter) and x.weight.requires_grad]
    chosen, left = set[Tensor](), _OVERHEAD * step_macs
    for weight in sorted(weights, key=macs):
        if (left := left - macs(weight)) >= 0:
            chosen.add(weight)
    return chosen


class Muon(LeanAdamW):
    """Muon for `matrices`, and AdamW for the other parameters. If `lowered`, it may use bfloat16."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        betas: tuple[float, float],
        matrices: Collection[Tensor],
        lowered: bool,
    ) -> None:
        super().__init__(groups, betas)
        self.matrices, self.lowered = matrices, lowered

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight in self.matrices and weight.grad is not None:
                    mean = self.state[weight]["mean"].lerp_(weight.grad, 1 - self.betas[0])
                    direction = weight.grad.lerp(mean, self.betas[0]).flatten(1)
                    lowered = self.lowered and min(direction.shape) >= _LEAST_LOWERED
                    direction = orthogonalised(direction.bfloat16() if lowered else direction)
                    size = _SIZE * group["lr"] * max(direction.shape) ** 0.5
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(direction.reshape(weight.shape), alpha=size)
                    weight.grad = None
        super().step()


def orthogonalised(matrix: Tensor) -> Tensor:
    """Roughly U V' of the singular value decomposition, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    (a, b, c), matrix = _POLYNOMIAL, matrix / (matrix.norm() + 1e-20)
    for _ in range(_ROUNDS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
