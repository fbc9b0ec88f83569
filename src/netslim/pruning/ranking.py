"""From scores to masks. Counts and ties follow `torch.nn.utils.prune`."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

PROBED_AMOUNTS = (0.5, 0.8, 0.93, 0.99)


def keep_share(scores: Tensor, amount: float) -> Tensor:
    """A mask without the lowest `amount` of the scores. At least one stays."""
    count = min(round(amount * scores.numel()), scores.numel() - 1)
    mask = torch.ones(scores.numel(), dtype=torch.bool, device=scores.device)
    mask[scores.reshape(-1).topk(count, largest=False, sorted=False).indices] = False
    return mask.view(scores.shape)


def keep_globally(scores: Mapping[str, Tensor], amount: float) -> dict[str, Tensor]:
    """One ranking over all the tensors, in which each keeps at least its best entry."""
    flat = [values.reshape(-1).clone() for values in scores.values()]
    for values in flat:
        values[values.argmax()] = torch.inf
    total = sum(map(len, flat))
    masks = keep_share(torch.cat(flat), min(amount, 1 - len(flat) / total)).split(
        [len(values) for values in flat]
    )
    return {name: mask.view(values.shape) for (name, values), mask in zip(scores.items(), masks, strict=True)}


def spread_amount(
    weights: Mapping[str, Tensor], errors: Mapping[str, Sequence[float]], amount: float
) -> dict[str, float]:
    """The shares that remove `amount` in all with least error. `errors` are at `PROBED_AMOUNTS`."""
    # Error grows as a power of log(1 / density): the cube for small amounts, like that of Gaussian weights.
    depth = np.linspace(0, 10, 501)
    known = np.log([0.01, *-np.log1p(-np.array(PROBED_AMOUNTS)), depth[-1]])
    prices, counts = [], []
    for path, weight in weights.items():
        logs = np.log(np.maximum.accumulate(errors[path]) + 1e-12)
        extended = [logs[0] - 3 * (known[1] - known[0]), *logs, logs[-1] + 3 * (known[-1] - known[-2])]
        curve = np.exp(np.interp(np.log(depth + 1e-9), known, extended))
        removed = weight.numel() * -np.expm1(-depth)
        counts.append(np.diff(removed))
        free = removed[1:] <= int((weight == 0).sum())
        prices.append(np.maximum.accumulate(np.where(free, -1, np.diff(curve) / counts[-1])))
    order = np.argsort(prices, axis=None, kind="stable")
    steps, taken = np.ravel(counts)[order], np.zeros(len(order))
    taken[order] = np.clip(
        amount * sum(w.numel() for w in weights.values()) - (steps.cumsum() - steps), 0, steps
    )
    totals = taken.reshape(len(weights), -1).sum(1)
    return {path: float(total) / weights[path].numel() for path, total in zip(weights, totals, strict=True)}


def input_axis(layer: nn.Module) -> int:
    """The axis of a layer's weight that runs over its inputs, along which N:M hardware expects the runs."""
    # Hugging Face's Conv1D is a linear layer stored as [inputs, outputs].
    return 0 if getattr(layer, "transposed", False) or hasattr(layer, "nf") else 1


def keep_n_of_m(scores: Tensor, n: int, m: int, axis: int) -> Tensor:
    runs = scores.movedim(axis, -1).unflatten(-1, (-1, m))
    mask = torch.zeros_like(runs, dtype=torch.bool).scatter_(-1, runs.topk(n, sorted=False).indices, True)
    return mask.flatten(-2).movedim(-1, axis)
