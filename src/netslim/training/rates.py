"""Default learning rates, from the weights alone.

A new network needs steps a hundred times larger than a pretrained one survives, so no one rate is safe.
Trained tensors move by a share of their own size at each step, and new ones by a fixed amount. Both
shrink as the model grows, since more weights then push the outputs the same way at once.
"""

import statistics
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional

_ROWS, _COLUMNS = 96, 4096  # enough of a matrix to tell; the rest only costs time


def looks_trained(weight: Tensor) -> bool | None:
    """Whether a matrix differs from independent random draws; None if it is too small to tell.

    The cosine of two random rows of length n has a mean square of 1/n, and training correlates them.
    """
    matrix = weight.detach().flatten(1) if weight.dim() > 1 else weight.detach()[None]
    matrix = matrix.T if len(matrix) > matrix.shape[1] else matrix
    matrix = matrix[:: max(len(matrix) // _ROWS, 1), :_COLUMNS].real.float().cpu()
    matrix = matrix[matrix.norm(dim=1) > 1e-12]
    rows, columns = matrix.shape
    if rows < 8 or columns < 16:
        return None
    unit = functional.normalize(matrix, dim=1)
    excess = ((unit @ unit.T).square().sum() - rows) * columns / (rows * (rows - 1)) - 1
    return bool(excess > 0.02 + 8 / rows)  # its deviation for random rows is about 2 / rows


def new_parameters(model: nn.Module, hesitates: bool) -> set[nn.Parameter]:
    """All of them in a new model; in a trained one, those of a new head at its end.

    A head that was fine-tuned briefly still looks random, so it counts as new only if the model `hesitates`.
    """
    layers = [list(layer.parameters(recurse=False)) for layer in model.modules()]
    verdicts = [[looks_trained(weight) for weight in layer if weight.dim() > 1] for layer in layers]
    told = [verdict for layer in verdicts for verdict in layer if verdict is not None]
    if sum(told) <= len(told) / 5:
        return set(model.parameters())
    last = max(index for index, layer in enumerate(verdicts) if any(layer))
    return {parameter for layer in layers[last + 1 :] for parameter in layer if hesitates}


class Rates(NamedTuple):
    new: bool
    """Whether the whole model is untrained."""
    adam: dict[str, float]
    """Each parameter's peak rate, by its name."""


def default_rates(model: nn.Module, hesitates: bool, urgency: Callable[[], float] = lambda: 1.0) -> Rates:
    """`urgency` scales the rates of trained tensors, and is asked only if there are any."""
    new, named = new_parameters(model, hesitates), dict(model.named_parameters())
    count = max(sum(parameter.numel() for parameter in named.values()), 10_000)
    fixed, share = 0.25 * count ** (-1 / 3), 1.5 * count**-0.4
    sizes = {p: _size(p) for p in named.values() if p not in new}
    share *= urgency() if sizes else 1.0
    typical = statistics.median([size for p, size in sizes.items() if p.dim() > 1 and size > 0] or [0.05])
    # Biases and norm scales start at any size, zero included, so they get at least a typical weight's.
    floors = {p: typical if p.dim() < 2 else typical / 10 for p in sizes}
    # A new unit with many inputs is pushed by all of them at once, and a ReLU that is pushed too far dies.
    rates = {
        p: min(fixed, 0.1 * (len(p) / p.numel()) ** 0.5) if p.dim() > 1 and p.numel() else fixed for p in new
    }
    rates |= {p: share * max(floors[p], sizes[p]) for p in sizes}
    adam = {name: rates[p] for name, p in named.items()}
    return Rates(not sizes, adam)


def _size(parameter: Tensor) -> float:
    return float(parameter.detach().norm()) / max(parameter.numel(), 1) ** 0.5
