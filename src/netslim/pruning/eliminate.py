"""Optimal Brain Surgeon by groups: the order in which units go, and the error after each.

With P the inverse Hessian of a layer that reads the units, removing the features Q of one unit costs
`trace(W_Q' inv(P_QQ) W_Q)`, and leaves `W - P_:Q inv(P_QQ) W_Q` and the Schur complement of P.
(Hassibi and Stork 1993; by groups as in ZipLM, Kurtic et al. 2023.)
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

_ROUNDS, _MIN_STEP = 24, 4


@dataclasses.dataclass
class Reader:
    """One layer's stake in some units, each of which has `k` features there."""

    units: Tensor  # [n], on the CPU
    inverse: Tensor  # [n * k, n * k]
    weight: Tensor  # [n * k, outputs], with the outputs scaled by how much they matter

    @classmethod
    def of(cls, unit_of: Tensor, inverse: Tensor, weight: Tensor) -> "Reader":
        """From a whole layer: the unit of each feature (or -1), P, and W as `[features, outputs]`."""
        features = (unit_of >= 0).nonzero()[:, 0]
        features = features[unit_of[features].argsort(stable=True)]
        units, counts = unit_of[features].unique_consecutive(return_counts=True)
        real = (torch.arange(int(counts.max())) < counts[:, None]).flatten()
        table = torch.zeros(len(real), dtype=torch.long).masked_scatter_(real, features)
        inverse, weight = inverse[table[:, None], table], weight[table]
        if not real.all():  # units with fewer features get spare ones, which cost and touch nothing
            inverse[~real], inverse[:, ~real], weight[~real] = 0, 0, 0
            inverse.diagonal()[~real] = 1
        return cls(units, inverse, weight).compact()

    def __post_init__(self) -> None:
        self._k = self.weight.shape[0] // max(len(self.units), 1)
        self._places = {unit: place for place, unit in enumerate(self.units.tolist())}

    def compact(self) -> "Reader":
        """Only W W' matters, so where W is wide a square factor of that replaces it."""
        if self.weight.shape[1] > 2 * self.weight.shape[0] > 0:
            self.weight = torch.linalg.qr(self.weight.T, mode="r").R.T.contiguous()
        return self

    def _features(self, chosen: Tensor) -> Tensor:
        return chosen[self.units].repeat_interleave(self._k).nonzero()[:, 0].to(self.inverse.device)

    def only(self, chosen: Tensor) -> "Reader":
        """The same problem, when no unit outside the mask `chosen` will go."""
        kept = self._features(chosen)
        inverse = self.inverse.index_select(0, kept).gather(1, kept.expand(len(kept), -1))
        return Reader(self.units[chosen[self.units]], inverse, self.weight.index_select(0, kept))

    def costs(self) -> Tensor:
        count, k = len(self._places), self._k
        if k == 1:
            return torch.linalg.vector_norm(self.weight, dim=1).square_() / self.inverse.diagonal()
        blocks = self.inverse.view(count, k, count, k).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        weight = self.weight.view(count, k, -1)
        return torch.linalg.solve(blocks, weight @ weight.mT).diagonal(dim1=1, dim2=2).sum(1)

    def drop(self, unit: int) -> None:
        """Remove one unit in place. Its features become spare ones."""
        if unit in self._places:
            own = slice(self._places[unit] * self._k, (self._places[unit] + 1) * self._k)
            rows = self.inverse[own].clone()
            gain = (rows / rows[:, own] if self._k == 1 else torch.linalg.solve(rows[:, own], rows)).T
            self.inverse.addmm_(gain, rows, alpha=-1)
            self.weight.addmm_(gain, self.weight[own].clone(), alpha=-1)
            self.inverse[own, own] = torch.eye(self._k)

    def without(self, gone: Tensor) -> "Reader":
        out = self._features(gone)
        if not len(out):
            return self
        rest, rows = self.only(~gone), self.inverse[out]
        coupling = rows[:, self._features(~gone)]
        gain = torch.linalg.solve(rows[:, out], coupling).T
        rest.inverse.addmm_(gain, coupling, alpha=-1)
        rest.weight.addmm_(gain, self.weight[out], alpha=-1)
        return rest

    def cpu(self) -> "Reader":
        return Reader(self.units, self.inverse.cpu(), self.weight.cpu())


def eliminate(readers: Sequence[Reader], size: int) -> tuple[Tensor, Tensor]:
    """The units from first removed to last, and what each adds to the squared error.

    Each round takes a pool of the cheapest units and removes a third of it one by one, on the CPU, so that
    two units which stand in for each other never go together unpriced. The large update is once a round.
    """
    alive = torch.ones(size, dtype=torch.bool)
    order: list[int] = []
    added: list[float] = []
    step = max(-(-size // _ROUNDS), _MIN_STEP)
    while len(order) < size:
        pool, before = torch.zeros_like(alive), alive.clone()
        pool[_costs(readers, alive).argsort(stable=True)[: min(3 * step, size - len(order))]] = True
        local = [reader.only(pool).compact().cpu() for reader in readers if pool[reader.units].any()]
        for _ in range(min(step, size - len(order))):
            cost, unit = _costs(local, pool & alive).min(0)
            order.append(int(unit))
            added.append(max(float(cost), 0.0))
            alive[unit] = False
            for reader in local:
                reader.drop(order[-1])
        readers = [reader.without(before & ~alive) for reader in readers if alive[reader.units].any()]
    return torch.tensor(order), torch.tensor(added, dtype=torch.float64)


def removal(inverse: Tensor, weight: Tensor, gone: Tensor) -> Tensor:
    """The change to `weight [parts, outputs, features]` that best makes up for losing the features `gone`."""
    change = torch.zeros_like(weight)
    for part, mask in enumerate(gone):
        if mask.any():
            rows = inverse[part, mask]
            factor = torch.linalg.cholesky(rows[:, mask])
            change[part] = -torch.cholesky_solve(weight[part][:, mask].T, factor).T @ rows
    return torch.where(gone[:, None].to(weight.device), -weight, change)


def _costs(readers: Sequence[Reader], alive: Tensor) -> Tensor:
    costs = torch.zeros(len(alive), dtype=torch.float64)
    for reader in readers:
        costs.index_add_(0, reader.units, reader.costs().to(costs))
    return costs.nan_to_num_(1e300, 1e300).masked_fill_(~alive, torch.inf)
