"""Products of two activations. A head is a unit: an index of an axis that the product only batches over."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from netslim.graph.nodes import named_arguments, operands_of, operator_name
from netslim.graph.rules.base import AxisMap, Mapped, Rule, Step, broadcast_map
from netslim.graph.sizes import shape, spec
from netslim.graph.units import Keep

if TYPE_CHECKING:
    from netslim.graph.groups import Coupling
    from netslim.graph.plan import Analysis


def rule(node: fx.Node, analysis: "Analysis") -> Rule | None:
    name, sources, last = operator_name(node), operands_of(node), len(shape(node)) - 1
    if name == "scaled_dot_product_attention" and not (arguments := named_arguments(node))["dropout_p"]:
        maps = [broadcast_map(source, node, skip=2) for source in sources]
        maps[2][len(shape(sources[2])) - 1] = last
        # Weights sum to one, so constant values come through, unless a mask hides a query's every key.
        return Attention(node, analysis, maps, "all" if arguments["attn_mask"] is None else 0.0)
    if name in ("matmul", "bmm", "mm") and all(len(shape(source)) > 1 for source in sources):
        left, right = (broadcast_map(source, node, skip=2) for source in sources)
        left[len(shape(sources[0])) - 2], right[len(shape(sources[1])) - 1] = last - 1, last
        return Product(node, analysis, [left, right], 0.0)
    if name == "einsum" and (subscripts := _einsum_maps(node, sources)):
        return Product(node, analysis, subscripts, 0.0)
    return None


def _einsum_maps(node: Any, sources: list[fx.Node]) -> list[AxisMap] | None:
    inputs, arrow, output = node.args[0].replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not arrow or "." in inputs or any(len(set(term)) < len(term) for term in terms):
        return None
    return [
        {
            axis: output.index(letter)
            for axis, letter in enumerate(term)
            if letter in output and spec(x).sizes[axis] != 1
        }
        for term, x in zip(terms, sources, strict=True)
    ]


class Product(Mapped):
    """Zero wherever a factor is."""

    @property
    def reason(self) -> str:
        return f"{self.title} needs whole heads"

    def values(self) -> Tensor:
        factors = torch.broadcast_tensors(*map(self.operand, range(len(self.sources))))
        return torch.where(torch.stack(factors).eq(0).any(0), 0, math.nan).double()

    def couple(self, coupling: "Coupling") -> Tensor | None:
        labels = super().couple(coupling)
        coupling.heads.append(labels)
        return labels


class Attention(Product):
    def values(self) -> Tensor:
        return self.operand(2)

    def step(self, keep: Keep) -> Step:
        # The fused kernels need values as wide as keys.
        return super().step({axis: index for axis, index in keep.items() if axis != len(self.compact) - 1})
