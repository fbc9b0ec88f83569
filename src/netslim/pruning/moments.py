"""Weighted second moments of a layer's inputs, gathered batch by batch, and the ridge regression on them."""

import torch
from torch import Tensor

_PENDING_ROWS = 2048  # fewer rows than this leave a product waiting on memory
_STRIP = 192
_MIN_DAMPING = 1e-4
_SCARCITY_DAMPING = 0.5


class Moments:
    """Means and covariances of rows `x [parts, rows, features]`, and with targets `y [parts, rows, outputs]`.

    Sums are taken in float32 about the first batch's mean, so that centring them cancels nothing large.
    """

    def __init__(self) -> None:
        self._pending: list[tuple[Tensor, Tensor]] = []
        self._weight = 0.0
        self._squared_weight = 0.0
        self._features = 0
        self._origin: Tensor | None = None

    def add(self, x: Tensor, weights: Tensor, y: Tensor | None = None) -> None:
        self._features = x.shape[-1]
        if len(weights):
            self._pending.append(((x if y is None else torch.cat([x, y], -1)).float(), weights.float()))
        if sum(len(weights) for _, weights in self._pending) >= min(_PENDING_ROWS, self._features):
            self._flush()

    def _flush(self) -> None:
        if not self._pending:
            return
        rows = torch.cat([rows for rows, _ in self._pending], 1)
        weights = torch.cat([weights for _, weights in self._pending])
        self._pending = []
        if self._origin is None:
            self._origin = (weights @ rows / weights.sum())[:, None]
            self._sum = torch.zeros_like(self._origin[:, 0])
            self._products = rows.new_zeros(len(rows), self._features, rows.shape[-1])
        roots = weights.sqrt()
        rows.sub_(self._origin).mul_(roots[:, None])
        self._sum += roots @ rows
        self._weight += weights.sum().item()
        self._squared_weight += weights.square().sum().item()
        # The matrix is symmetric: computing it in strips from the diagonal on saves up to half.
        strip = max(_STRIP, self._features // 12)
        for start in range(0, self._features, strip):
            stop = min(start + strip, self._features)
            self._products[:, start:stop, start:] += rows[..., start:stop].mT @ rows[..., start:]

    def regression(self, centred: bool = True) -> "Regression":
        """The problem of predicting y from x, with an intercept if `centred`."""
        self._flush()
        assert self._origin is not None
        count = self._features
        shift = precise(self._sum) / self._weight
        mean = precise(self._origin[:, 0]) + shift
        products = precise(self._products).div_(self._weight)
        products.baddbmm_(shift[:, :count, None], shift[:, None], alpha=-1)
        if not centred:
            products.baddbmm_(mean[:, :count, None], mean[:, None])
            mean = torch.zeros_like(mean)
        gram = products[..., :count].triu()
        gram += gram.triu(1).mT
        samples = self._weight**2 / self._squared_weight
        return Regression(gram, products[..., count:].mT.clone(), mean[:, :count], mean[:, count:], samples)


class Regression:
    """Minimise `E|W x + b - y|^2 + sum_j damping_j |W_j - prior_j|^2`.

    The pull towards the prior grows as samples become scarce. It makes singular statistics harmless:
    what the data says nothing about stays as it was.
    """

    def __init__(self, gram: Tensor, cross: Tensor, x_mean: Tensor, y_mean: Tensor, samples: float) -> None:
        variance = gram.diagonal(dim1=-2, dim2=-1).clamp(min=0)
        typical = variance.mean(-1, keepdim=True) + 1e-6 * x_mean.square().mean(-1, keepdim=True) + 1e-12
        self.damping = (_MIN_DAMPING + _SCARCITY_DAMPING * gram.shape[-1] / samples) * (
            variance + 0.1 * typical
        )
        gram.diagonal(dim1=-2, dim2=-1).copy_(variance + self.damping)
        self.hessian = gram  # [parts, features, features]
        self.cross = cross  # [parts, outputs, features]
        self.x_mean, self.y_mean = x_mean, y_mean

    def correction(self) -> Tensor:
        """`W - prior`, where y was what the prior left unexplained."""
        return torch.cholesky_solve(self.cross.mT, torch.linalg.cholesky(self.hessian)).mT

    def inverse(self) -> Tensor:
        return torch.cholesky_inverse(torch.linalg.cholesky(self.hessian))


def precise(tensor: Tensor) -> Tensor:
    """A copy to solve with. Damping bounds condition numbers near 1e5, so float32 will do on a CPU.

    CUDA may be set to multiply float32 with 10 bits, and MPS lacks some factorizations.
    """
    if tensor.is_cuda:
        return tensor.to(torch.float64, copy=True)
    return tensor.to("cpu", torch.float32, copy=True)


def draw_rows(importance: Tensor, count: float) -> tuple[Tensor, Tensor]:
    """About `count` rows, drawn by importance, and weights that make sums over them unbiased.

    Systematic sampling: one random offset, no row twice, and an even spread over samples and positions.
    """
    if count >= importance.count_nonzero():
        rows = importance.nonzero()[:, 0]
        return rows, importance[rows]
    chance = (importance.cpu().double() * (count / float(importance.sum()))).clamp_(max=1)
    marks = (chance.cumsum(0) + torch.rand(())).floor_()
    rows = marks.diff(prepend=marks.new_zeros(1)).nonzero()[:, 0]
    return rows.to(importance.device), importance[rows] / chance[rows].to(importance)
