"""How a captured network is called, and which inputs its graph is valid for."""

import dataclasses
import inspect
import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from netslim.errors import NetslimError
from netslim.graph.sizes import Spec, evaluate

REMEDY = "Simplify or export the original model again, with an example like this input."


@dataclasses.dataclass(frozen=True)
class Interface:
    """The original model's way of being called.

    A graph records one path through the model's Python. It holds only for the captured values of
    non-tensor arguments, and for sizes that meet `conditions`.
    """

    positional: tuple[str, ...]  # the original's parameters that may be given by position
    arguments: dict[str, pytree.TreeSpec]  # the captured ones, in the order of the graph's inputs
    leaves: tuple[tuple[str, Any], ...]  # for each graph input: its name, and a Spec or its fixed value
    conditions: tuple[str, ...]
    outputs: pytree.TreeSpec
    defaults: dict[str, Any]  # of parameters that were not captured

    def __deepcopy__(self, memo: Any) -> "Interface":
        return self  # it never changes

    def signature(self) -> inspect.Signature:
        last = max((i for i, name in enumerate(self.positional) if name in self.arguments), default=-1)
        first = self.positional[: last + 1]
        make = inspect.Parameter
        return inspect.Signature(
            [
                make("self", make.POSITIONAL_OR_KEYWORD),
                *(make(name, make.POSITIONAL_OR_KEYWORD, default=None) for name in first),
                *(
                    make(name, make.KEYWORD_ONLY, default=None)
                    for name in self.arguments
                    if name not in first
                ),
            ]
        )

    def flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """The values of the graph's inputs for one call."""
        given = dict(zip(self.positional, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs):
            raise NetslimError(f"The model takes {list(self.arguments)}, but got other arguments. {REMEDY}")
        values = []
        for name, tree in self.arguments.items():
            if name not in given:
                raise NetslimError(
                    f"The model was captured with the argument {name!r}, now missing. {REMEDY}"
                )
            value = given.pop(name)
            leaves, found = ([value], tree) if tree.is_leaf() else pytree.tree_flatten(value)
            if found != tree:
                raise NetslimError(f"The argument {name!r} is nested unlike the captured example. {REMEDY}")
            values += leaves
        for name, value in given.items():
            if isinstance(value, Tensor) or value != self.defaults.get(name):
                raise NetslimError(f"The model was captured without the argument {name!r}. {REMEDY}")
        return values

    def check(self, values: Sequence[Any]) -> dict[str, Any]:
        """Refuse inputs that the graph may be wrong for. Returns the value of each size symbol."""
        symbols: dict[str, Any] = {}
        names = {}
        for (name, expected), value in zip(self.leaves, values, strict=True):
            if not isinstance(expected, Spec):
                if isinstance(value, Tensor) or value != expected:
                    raise NetslimError(
                        f"The model was captured with {name}={expected!r} and only that. {REMEDY}"
                    )
                continue
            if not isinstance(value, Tensor) or value.dim() != len(expected.sizes):
                found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
                raise NetslimError(
                    f"{name} must be a tensor of shape {_pattern(expected)}, not {found}. {REMEDY}"
                )
            for axis, (size, actual) in enumerate(zip(expected.sizes, value.shape, strict=True)):
                if isinstance(size, str) and size.isidentifier() and size not in symbols:
                    symbols[size], names[size] = actual, f"{name}.shape[{axis}]"
                elif (needed := evaluate(size, symbols)) is not None and actual != needed:
                    raise NetslimError(
                        f"{name} has shape {tuple(value.shape)}, but the model was captured for "
                        f"size {needed} on axis {axis}. {REMEDY}"
                    )
        for condition in self.conditions:
            holds = evaluate(condition, symbols)
            if holds is not None and not holds:
                readable = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), condition)
                raise NetslimError(f"The model was captured only for inputs where {readable}. {REMEDY}")
        return symbols


def _pattern(spec: Spec) -> str:
    return "(" + ", ".join("any" if isinstance(size, str) else str(size) for size in spec.sizes) + ")"
