"""Optimal Brain Surgeon by groups: the order in which units go, and the error after each.

With P the inverse Hessian of a layer that reads the units, removing the features Q of one unit costs
`trace(W_Q' inv(P_QQ) W_Q)`, and leaves `W - P_:Q inv(P_QQ) W_Q` and the Schur complement of P.
(Hassibi and Stork 1993; by groups as in ZipLM, Kurtic et al. 2023.)
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

_ROUNDS = 32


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
        return cls(units, inverse, weight)

    def _features(self, chosen: Tensor) -> Tensor:
        return chosen[self.units].repeat_interleave(len(self.weight) // len(self.units)).nonzero()[:, 0]

    def only(self, chosen: Tensor) -> "Reader":
        """The same problem, when no unit outside the mask `chosen` will go."""
        kept = self._features(chosen)
        inverse = self.inverse.index_select(0, kept.to(self.inverse.device))[:, kept]
        return Reader(self.units[chosen[self.units]], inverse, self.weight[kept])

    def costs(self) -> Tensor:
        count = len(self.units)
        k = len(self.weight) // count
        if k == 1:
            return torch.linalg.vector_norm(self.weight, dim=1).square() / self.inverse.diagonal()
        blocks = self.inverse.view(count, k, count, k).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        weight = self.weight.view(count, k, -1)
        return (torch.linalg.solve(blocks, weight) * weight).sum((1, 2))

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


def eliminate(readers: Sequence[Reader], size: int) -> tuple[Tensor, Tensor]:
    """The units from first removed to last, and what each adds to the squared error.

    Each round takes a pool of the cheapest units and removes a third of it one by one, so that two
    units which stand in for each other never go together unpriced. The large update happens once a round.
    """
    alive = torch.ones(size, dtype=torch.bool)
    order: list[int] = []
    added: list[float] = []
    step = -(-size // _ROUNDS)
    while len(order) < size:
        costs = _costs(readers, alive)
        pool = torch.zeros_like(alive)
        pool[costs.argsort(stable=True)[: min(3 * step, size - len(order))]] = True
        local = [reader.only(pool) for reader in readers] if step > 1 else []
        before = alive.clone()
        for turn in range(min(step, size - len(order))):
            if turn:
                local = [reader.without(~alive) for reader in local if len(reader.units)]
                costs = _costs(local, pool & alive)
            unit = int(costs.argmin())
            order.append(unit)
            added.append(max(float(costs[unit]), 0.0))
            alive[unit] = False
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
        if len(reader.units):
            costs[reader.units] += reader.costs().cpu()
    return costs.masked_fill_(~alive, torch.inf)
