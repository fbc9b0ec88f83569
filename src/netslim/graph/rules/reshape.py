"""Reshapes. Survivors must form a grid both before and after, so that only size arguments change."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, fx

from netslim.graph.nodes import named_arguments, operator_name, set_argument
from netslim.graph.normalize import RESHAPES
from netslim.graph.rules.base import Made, Rule, Step
from netslim.graph.sizes import reshape_blocks, shape, spec
from netslim.graph.units import Keep, Merge, agree, indices, narrowed, only, union

if TYPE_CHECKING:
    from netslim.graph.groups import Coupling
    from netslim.graph.plan import Analysis
    from netslim.graph.rewrite import Builder


def rule(node: fx.Node, analysis: "Analysis") -> Rule | None:
    return Reshape(node, analysis) if operator_name(node) in RESHAPES else None


class Reshape(Rule):
    def __init__(self, node: fx.Node, analysis: "Analysis") -> None:
        super().__init__(node, analysis)
        self.source = self.sources[0]
        before, after = spec(self.source), spec(node)
        self.units = set(analysis.axes(self.source))
        if "flattens" in node.meta:
            blocks = [(range(node.meta["flattens"], len(before.shape)), range(len(after.shape))[-1:])]
        else:
            blocks = [
                (old, new)
                for old, new in reshape_blocks(before, after)
                if not any(map(before.free, old)) and not any(map(after.free, new))
            ]
        self.blocks = [(old, new) for old, new in blocks if self.units.intersection(old)]

    @property
    def reason(self) -> str:
        return f"{self.title} mixes them with other axes"

    def _moved(self, labels: Tensor, merge: Merge) -> Tensor:
        olds, news = ({axis for block in self.blocks for axis in block[side]} for side in (0, 1))
        labels = only(labels, olds, merge).expand(
            [n if a in olds else 1 for a, n in enumerate(shape(self.source))]
        )
        return labels.reshape([n if axis in news else 1 for axis, n in enumerate(shape(self.node))])

    def known(self) -> Tensor:
        return self._moved(self.analysis.known(self.source), agree)

    def couple(self, coupling: "Coupling") -> Tensor:
        return self._moved(coupling.labels(self.source), coupling.merge)

    def step(self, keep: Keep) -> Step:
        before, after = shape(self.source), shape(self.node)
        read: Keep = {}
        grown: Keep = {}
        for old, new in self.blocks:
            elements = _grid(keep, new, after)
            while True:
                read |= {
                    axis: index for axis, index in _cover(elements, old, before).items() if axis in self.units
                }
                grown |= _cover(_grid(read, old, before), new, after)
                elements, previous = _grid(grown, new, after), elements
                if elements.sum() == previous.sum():
                    break
        return Step(
            narrowed(grown, after), [(self.source, narrowed(read, before)), *super().step({}).reads[1:]]
        )

    def emit(self, builder: "Builder", step: Step) -> Made:
        if not self.analysis.is_static(self.source):
            # Take all that the source holds, if that is a grid here too.
            before, after = shape(self.source), shape(self.node)
            offered = union(builder.held(self.source), step.reads[0][1] or {})
            image = {
                a: i
                for old, new in self.blocks
                for a, i in _cover(_grid(offered, old, before), new, after).items()
            }
            wider = self.step(image)
            if _count(wider.reads[0][1] or {}, before) == _count(offered, before):
                step = wider
        new, keep = super().emit(builder, step)
        self._resize(new, {axis: len(index) for axis, index in keep.items()})
        return new, keep

    def _resize(self, new: fx.Node, widths: dict[int, int]) -> None:
        name, arguments, before = operator_name(new), named_arguments(new), shape(self.source)
        if name in ("reshape", "unflatten"):
            key, first = ("shape", 0) if name == "reshape" else ("sizes", arguments["dim"] % len(before))
            set_argument(new, key, [widths.get(first + i, size) for i, size in enumerate(arguments[key])])
        elif name == "squeeze" and 1 in widths.values():  # a last survivor must not be squeezed away
            dims = np.atleast_1d(arguments.get("dim", range(len(before)))).tolist()
            dims = [axis for axis in dims if before[axis] == 1 or spec(self.source).free(axis)]
            new.target, new.args = torch.ops.aten.squeeze.dims, (new.args[0], dims)


def _grid(keep: Keep, axes: range, sizes: Sequence[int]) -> Any:
    """Which elements of these axes, flattened, `keep` selects."""
    chosen = np.zeros([sizes[axis] for axis in axes], bool)
    chosen[np.ix_(*(indices(keep, axis, sizes) for axis in axes))] = True
    return chosen.flatten()


def _cover(elements: Any, axes: range, sizes: Sequence[int]) -> Keep:
    """The smallest grid over these axes that holds the flattened `elements`."""
    chosen = elements.reshape([sizes[axis] for axis in axes])
    return {
        axis: np.flatnonzero(chosen.any(tuple(j for j in range(len(axes)) if j != i)))
        for i, axis in enumerate(axes)
    }


def _count(keep: Keep, sizes: Sequence[int]) -> int:
    return math.prod(len(keep[axis]) if axis in keep else size for axis, size in enumerate(sizes))
