"""Terms for the loss that drive weights or whole units towards zero.

Pass one as `train(..., penalty=)`, or add `penalty(model)` to the loss in your own loop.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from netslim.errors import NetslimError
from netslim.graph import Group, capture
from netslim.pruning.criteria import by_unit
from netslim.pruning.masks import current
from netslim.pruning.request import Pattern
from netslim.pruning.selection import Layers, Selection
from netslim.pruning.sparse import selected_weights
from netslim.pruning.survey import prunable


class L1Penalty:
    """`strength * sum(|w|)` over the weights that `prune(pattern="weights")` would mask."""

    def __init__(
        self, model: nn.Module, strength: float, *, include: Layers = None, ignore: Layers = None
    ) -> None:
        self.strength = _checked(strength)
        self.paths = list(selected_weights(model, Selection.of(model, include, ignore), Pattern()))

    def __call__(self, model: nn.Module) -> Tensor:
        return self.strength * torch.stack([current(model, path).abs().sum() for path in self.paths]).sum()


class GroupLasso:
    """`strength` times the sum, over every channel and head that `prune` could remove, of its L2 norm.

    A unit's norm spans all the rows that write it, so coupled channels fade together (Wen et al. 2016).
    """

    def __init__(
        self,
        model: nn.Module,
        example: Any,
        strength: float,
        *,
        include: Layers = None,
        ignore: Layers = None,
    ) -> None:
        self.strength = _checked(strength)
        self.groups = coupled_groups(
            model, example, ("channels", "heads"), Selection.of(model, include, ignore)
        )

    def __call__(self, model: nn.Module) -> Tensor:
        squares = [
            by_unit(model, group, lambda path: current(model, path).float().square()) for group in self.groups
        ]
        return self.strength * (torch.cat(squares) + 1e-16).sqrt().sum()  # the root has no slope at zero


def coupled_groups(
    model: nn.Module, example: Any, structures: Collection[str], selection: Selection
) -> list[Group]:
    """The prunable groups whose layers `model` itself holds, under the same names and types."""
    network, own = capture(model, example), dict(model.named_modules())

    def held(name: str) -> bool:
        return isinstance(own.get(name), type(network.get_submodule(name)))

    found = [g for g in prunable(network, structures, selection)[0] if all(map(held, g.writers | g.norms))]
    if not found:
        raise NetslimError(
            "No selected layer has channels or heads that can be removed. Check include= and ignore=, "
            "or train the result of netslim.simplify, whose layers are all plain."
        )
    return found


def _checked(strength: float) -> float:
    if not isinstance(strength, int | float) or not 0 <= strength < float("inf"):
        raise NetslimError(f"strength={strength!r} is no weight for a penalty. Give a number such as 1e-4.")
    return strength
