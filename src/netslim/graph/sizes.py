"""What is known about each tensor's size, as formulas of the input sizes."""

import ast
import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from types import CodeType
from typing import Any

import torch
from torch.fx import Node

from netslim.errors import NetslimError

Size = int | str
"""A fixed size, or a Python formula of symbols such as `s0 // 2`."""

_SCOPE = {
    "__builtins__": {},
    "math": math,
    "torch": torch,
    "max": max,
    "min": min,
    "abs": abs,
    "round": round,
}
_FUNCTIONS = {"max", "min", "abs", "round", "math.floor", "math.ceil", "math.trunc", "math.sqrt"} | {
    f"torch.{name}" for name in ("sym_float", "sym_int", "sym_max", "sym_min", "_sym_sqrt")
}
_ARITHMETIC = (
    *(ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Name, ast.Load),
    *(ast.operator, ast.boolop, ast.unaryop, ast.cmpop),
)


@dataclasses.dataclass(frozen=True)
class Spec:
    """A tensor's sizes. Each tensor node of a `Network` holds one in `meta["spec"]`."""

    shape: tuple[int, ...]  # at the example
    sizes: tuple[Size, ...]
    generic: tuple[int, ...]  # at input sizes so odd that products agree only if their formulas do
    dtype: torch.dtype

    def free(self, axis: int) -> bool:
        """Whether the axis changes size with the input."""
        return isinstance(self.sizes[axis], str)

    def resized(self, widths: Mapping[int, int]) -> "Spec":
        def put(values: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(widths.get(axis, value) for axis, value in enumerate(values))

        return Spec(put(self.shape), put(self.sizes), put(self.generic), self.dtype)

    def permuted(self, order: list[int]) -> "Spec":
        shape, sizes, generic = zip(
            *[(self.shape[a], self.sizes[a], self.generic[a]) for a in order], strict=True
        )
        return Spec(shape, sizes, generic, self.dtype)


def spec(node: Node) -> Spec:
    return node.meta["spec"]


def shape(node: Node) -> tuple[int, ...]:
    """A tensor node's shape at the example that was captured, whose batch size is at least 2."""
    return spec(node).shape


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and "spec" in node.meta


def reshape_blocks(before: Spec, after: Spec) -> list[tuple[range, range]]:
    """Cut a reshape into runs of old and new axes that hold the same elements at every input size."""

    def same(old: slice, new: slice) -> bool:
        pairs = (before.shape[old], after.shape[new]), (before.generic[old], after.generic[new])
        return all(math.prod(a) == math.prod(b) for a, b in pairs)

    cuts = [(0, 0)]
    for i in range(len(before.shape) + 1):
        for j in range(len(after.shape) + 1):
            if j >= cuts[-1][1] and (same(slice(i), slice(j)) or same(slice(i, None), slice(j, None))):
                cuts.append((i, j))
    return [(range(i, k), range(j, m)) for (i, j), (k, m) in itertools.pairwise(cuts) if k > i or m > j]


def evaluate(formula: Size, symbols: Mapping[str, Any]) -> Any:
    """A formula's value, or None if it depends on the data rather than on input sizes."""
    if not isinstance(formula, str):
        return formula
    try:
        return eval(_compiled(formula), _SCOPE, symbols)
    except (NameError, ZeroDivisionError):
        return None


@functools.lru_cache(maxsize=4096)
def _compiled(formula: str) -> CodeType:
    # Formulas also come from files, so nothing but arithmetic may reach `eval`.
    def harmless(node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            return (
                ast.unparse(node.func) in _FUNCTIONS and not node.keywords and all(map(harmless, node.args))
            )
        if isinstance(node, ast.Constant):
            return isinstance(node.value, int | float)
        return isinstance(node, _ARITHMETIC) and all(map(harmless, ast.iter_child_nodes(node)))

    tree = ast.parse(formula, mode="eval")
    if not harmless(tree.body):
        raise NetslimError(
            f"The size formula {formula[:80]!r} is not plain arithmetic. Export the model again."
        )
    return compile(tree, "<size>", "eval")
