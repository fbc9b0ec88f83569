"""Building the narrower network that an analysis describes."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from netslim.graph.network import Network, unused_name
from netslim.graph.nodes import add_call, add_tensor, like
from netslim.graph.plan import Analysis
from netslim.graph.rules import Step
from netslim.graph.sizes import is_tensor, shape, spec
from netslim.graph.units import Index, Keep, along, indices, narrowed, select

aten = torch.ops.aten


@torch.no_grad()
def rewrite(analysis: Analysis, steps: Mapping[fx.Node, Step]) -> Network:
    """Every unit that the new network computes has the value that it had. Unchanged weights are shared."""
    builder = Builder(analysis)
    for node, step in steps.items():
        builder.made[node] = analysis.rules[node].emit(builder, step)
    return analysis.network.derive(builder.graph, builder.parts)


class Builder:
    """The new graph and its parts, as rules add to them."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.graph = fx.Graph()
        self.parts: dict[str, Any] = {}
        self.made: dict[fx.Node, tuple[fx.Node, Keep]] = {}
        """For each old node: the new one, and which of the old units it holds."""
        self.weights: dict[Hashable, Any] = {}
        """New weights by their origin, so that tied ones stay tied."""
        self._fetched: dict[Hashable, fx.Node] = {}
        self._names = {str(node.target): None for node in analysis.network.graph.nodes}

    def held(self, old: fx.Node) -> Keep:
        return self.made[old][1]

    def fetch(self, old: fx.Node, read: Mapping[int, Index]) -> fx.Node:
        """A new node with exactly these units of `old`, in this order."""
        read = narrowed(read, shape(old)) if read else {}
        key = old, _key(read)
        if key not in self._fetched or old.meta.get("mutable"):
            if self.analysis.is_static(old):
                rule = self.analysis.rules[old]
                new, held = rule.emit(
                    self, rule.step({axis: np.unique(index) for axis, index in read.items()})
                )
            else:
                new, held = self.made[old]
            for axis in sorted({*read, *held}):
                new = self._take(
                    old, new, axis, indices(held, axis, shape(old)), indices(read, axis, shape(old))
                )
            self._fetched[key] = new
        return self._fetched[key]

    def operands(self, step: Step) -> list[fx.Node]:
        return [self.fetch(source, read) for source, read in step.reads if read is not None]

    def copy(self, old: fx.Node, operands: Sequence[fx.Node], keep: Keep) -> fx.Node:
        """`old` again, on new operands: one for each node among its arguments, in order."""
        supply = iter(operands)
        new = self.graph.node_copy(old, lambda _: next(supply))
        if is_tensor(old):
            new.meta["spec"] = spec(old).resized({axis: len(index) for axis, index in keep.items()})
        if old.op == "get_attr":
            self.parts[str(old.target)] = self.analysis.network.part(old)
        elif old.op == "call_module" and old.target not in self.parts:
            self.layer(old)
        return new

    def tensor(self, old: fx.Node, keep: Keep) -> fx.Node:
        """Part of a weight that the graph reads directly. The first part made keeps the weight's name."""
        value, name = self.cut(self.analysis.network.part(old), keep), str(old.target)
        if self.parts.get(name, value) is not value:
            name = unused_name(name, self._names | self.parts)
        return add_tensor(self.graph, name, value, self.parts)

    def constant(self, old: fx.Node, role: str, value: Tensor) -> fx.Node:
        """A new buffer. Floats take the dtype of `old`."""
        dtype = spec(old).dtype if value.is_floating_point() else None
        value = value.to(self.analysis.network._like.device, dtype).contiguous()
        return add_tensor(
            self.graph, unused_name(f"{old.name}_{role}", self._names | self.parts), value, self.parts
        )

    def cut(self, tensor: Tensor, keep: Keep) -> Tensor:
        key = id(tensor), _key(keep)
        if key not in self.weights:
            self.weights[key] = like(tensor, select(tensor, keep)) if keep else tensor
        return self.weights[key]

    def layer(self, old: fx.Node, **attributes: Any) -> None:
        """Give the node's layer these attributes in the new network, where it keeps its name."""
        layer = copy.copy(self.analysis.network.part(old))
        layer.__dict__.update(
            {key: copy.copy(value) for key, value in vars(layer).items() if isinstance(value, dict)}
        )
        layer._modules = {}
        for name, value in attributes.items():
            setattr(layer, name, value)
        self.parts[str(old.target)] = layer

    def _take(self, old: fx.Node, new: fx.Node, axis: int, held: Index, wanted: Index) -> fx.Node:
        if np.array_equal(held, wanted):
            return new
        rank, result = len(shape(old)), spec(new).resized({axis: len(wanted)})
        where = np.searchsorted(held, wanted).clip(max=len(held) - 1)
        present = held[where] == wanted
        # Axes count from the end, which survives a `squeeze()` that drops a batch of one.
        if present.all() and (np.diff(where) == 1).all():
            return add_call(
                self.graph, aten.slice.Tensor, (new, axis - rank, int(where[0]), int(where[-1]) + 1), result
            )
        index = self.constant(old, "index", torch.from_numpy(where))
        new = add_call(self.graph, aten.index_select.default, (new, axis - rank, index), result)
        if present.all():
            return new
        # The missing units are constants that the plan chose not to compute.
        mask = along(torch.from_numpy(present), 0, rank - axis)
        values = select(self.analysis.known(old), {axis: wanted}).view(mask.shape).masked_fill(mask, 0)
        call = self.constant(old, "fill", values), new, self.constant(old, "mask", mask.double())
        return add_call(self.graph, aten.addcmul.default, call, result)


def _key(keep: Mapping[int, Index]) -> Hashable:
    return tuple((axis, keep[axis].tobytes()) for axis in sorted(keep))
