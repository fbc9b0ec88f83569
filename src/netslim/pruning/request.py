"""The options of `prune`, checked before any work starts."""

import dataclasses
import numbers
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from netslim.calls import Output
from netslim.errors import NetslimError
from netslim.pruning.criteria import NAMES, is_method
from netslim.pruning.selection import Selection, resolve, within
from netslim.pruning.survey import STRUCTURES

Amount = float | Mapping[str, float]


@dataclasses.dataclass(frozen=True)
class Pattern:
    """What goes: some structures, single weights, or all but `n` of every `m` weights."""

    structures: tuple[str, ...] = ()
    n: int = 0
    m: int = 0

    @classmethod
    def parse(cls, text: object) -> "Pattern":
        if text == "weights":
            return cls()
        if isinstance(text, str):
            if (ratio := re.fullmatch(r"(\d+):(\d+)", text)) and 0 < int(ratio[1]) < int(ratio[2]):
                return cls(n=int(ratio[1]), m=int(ratio[2]))
            parts = tuple("channels" if part == "neurons" else part for part in text.split("+"))
            if set(parts) <= set(STRUCTURES):
                return cls(parts)
        raise NetslimError(
            f'pattern={text!r} is unknown. Use "weights", a ratio such as "2:4" (2 of 4 stay), or any of '
            f'{", ".join(STRUCTURES)}, joined by "+".'
        )


@dataclasses.dataclass(frozen=True)
class Request:
    """Everything about a pruning except how much."""

    pattern: Pattern
    criterion: Any
    selection: Selection
    scope: str = "layer"
    multiple: int = 1
    shrink: bool = True
    samples: int | None = None
    output: Output = None
    seed: int = 0
    progress: bool = True

    def __post_init__(self) -> None:
        if not (callable(self.criterion) or self.criterion in NAMES):
            raise NetslimError(
                f"criterion={self.criterion!r} is unknown. Use one of {', '.join(NAMES)}, a function from a "
                "layer to scores, or a torch BasePruningMethod."
            )
        if self.scope not in ("layer", "global"):
            raise NetslimError(f'scope={self.scope!r} is unknown. Use "layer" or "global".')
        for name, value in {
            "multiple": self.multiple,
            "samples": 1 if self.samples is None else self.samples,
        }.items():
            if not isinstance(value, int) or value < 1:
                raise NetslimError(f"{name}={value!r} is no count. Give a whole number, 1 or more.")
        if self.multiple > 1 and not self.pattern.structures:
            raise NetslimError("multiple= rounds widths, and this pattern changes none. Leave it out.")

    def check(self, model: nn.Module, amount: Amount | None, keep_macs: float | None) -> None:
        """Refuse a target that does not fit the pattern."""
        if keep_macs is not None:
            if amount is not None:
                raise NetslimError("amount= and keep_macs= both say how much to prune. Give one of them.")
            if not self.pattern.structures or is_method(self.criterion):
                raise NetslimError("Masks save no MACs, so keep_macs= cannot be met. Give amount= instead.")
            if not _is_number(keep_macs) or not 0 < keep_macs <= 1:
                raise NetslimError(f"keep_macs={keep_macs!r} is no share. Give one such as 0.5 for half.")
        elif self.pattern.m:
            implied = 1 - self.pattern.n / self.pattern.m
            if amount is not None and not (_is_number(amount) and abs(amount - implied) < 0.01):  # type: ignore[operator]
                raise NetslimError(
                    f"This pattern always removes {implied:.0%} of the weights. Leave amount= out."
                )
        elif amount is None:
            if not is_method(self.criterion):
                raise NetslimError(
                    "Say how much to prune: amount=0.5 removes half, keep_macs=0.5 keeps half."
                )
        elif isinstance(amount, Mapping):
            if self.scope == "global" or "blocks" in self.pattern.structures:
                raise NetslimError(
                    "Amounts by layer fit neither a global ranking nor blocks. Give one amount."
                )
            for name, share in amount.items():
                check_share(share, f"amount[{name!r}]")
            resolve(model, list(amount), "amount")
        elif not (amount == 1 and self.pattern.structures == ("blocks",)):
            check_share(amount, "amount")


def check_share(share: Any, option: str) -> None:
    if not _is_number(share) or not 0 <= share < 1:
        raise NetslimError(
            f"{option}={share!r} is not a share to remove. Give one from 0 to below 1, such as 0.5 for half."
        )


def amounts_by_layer(model: nn.Module, amount: Amount, layers: list[str], why_not: str) -> dict[str, float]:
    """The share for each of `layers` that has one. Where two keys select a layer, the later wins."""
    if not isinstance(amount, Mapping):
        return dict.fromkeys(layers, amount)
    shares: dict[str, float] = {}
    for key, share in amount.items():
        roots = resolve(model, key, "amount")
        chosen = [name for name in layers if within(name, roots)]
        if share and not chosen:
            raise NetslimError(
                f"amount[{key!r}] selects nothing that can be pruned: {why_not}. Leave it out."
            )
        shares |= dict.fromkeys(chosen, share)
    return shares


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
