"""Refitting a layer for what is left after the ReLU behind it.

An error costs nothing while the output stays below the ReLU's threshold, which frees weights for the errors
that do. The plain regression's Hessian bounds this loss's curvature, so a few Newton steps with it converge.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from netslim.pruning.moments import Regression

_STEP, _MOMENTUM = 1.4, 0.4  # about half of the outputs are active, so the true curvature is lower
_PLAIN_SHARE = 0.1  # of the plain squared error, which keeps rarely active outputs in place


class Rectified:
    """A layer's rows, as `[parts, rows, ...]`. `slope [parts, 1, outputs]` leads on to the ReLU."""

    def __init__(self, slope: Tensor) -> None:
        self._slope = slope
        self._rows: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []

    def add(self, x: Tensor, weights: Tensor, y: Tensor, level: Tensor) -> None:
        """`x`, `weights` and `y` are the regression's; `level` is what the original's ReLU received."""
        self._rows.append((x, weights[None, :, None], y, (level / self._slope.abs().clamp(min=1e-12)).to(x)))

    def refine(
        self,
        regression: Regression,
        change: Tensor,
        centred: bool,
        project: Callable[[Tensor], Tensor] | None,
    ) -> tuple[Tensor, Tensor]:
        """A better `change` of the weight, and its intercept. `project` imposes a mask on a change."""
        x, weights, y, level = (torch.cat(column, 1) for column in zip(*self._rows, strict=True))
        self._rows = []
        x -= regression.x_mean[:, None].to(x)
        weights, sign = weights / weights.sum(), self._slope.sign().to(x)
        below, floor = level.clamp(max=0), -level.clamp(min=0)
        inverse, intercept = regression.inverse(), regression.y_mean[:, None].to(x)
        velocity = torch.zeros_like(change)
        for _ in range(2 if project else 5):
            error = torch.baddbmm(intercept, x, change.to(x).mT).sub_(y)
            passed = torch.maximum(error * sign + below, floor).mul_(sign)  # the ReLU's error, over the slope
            gradient = passed.lerp_(error, _PLAIN_SHARE).mul_(weights)
            step = ((gradient.mT @ x).to(change) + regression.damping[:, None] * change) @ inverse
            velocity = _MOMENTUM * velocity + _STEP * step
            change = project(change - step) if project else change - velocity
            intercept = intercept - centred * _STEP * gradient.sum(1, keepdim=True)
        return change, intercept.to(change)
