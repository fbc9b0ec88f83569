"""What a rule is, and the two kinds that the families build on."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor, fx

from netslim.graph.nodes import operands_of
from netslim.graph.sizes import is_tensor, shape, spec
from netslim.graph.units import Keep, Merge, agree, indices, live, narrowed, only

if TYPE_CHECKING:
    from netslim.graph.groups import Coupling
    from netslim.graph.plan import Analysis
    from netslim.graph.rewrite import Builder

AxisMap = dict[int, int]
Made = tuple[fx.Node, Keep]


@dataclasses.dataclass(frozen=True)
class Step:
    """The units a node computes, and those it reads from each node among its arguments (None: nothing)."""

    keep: Keep
    reads: Sequence[tuple[fx.Node, Keep | None]]


class Rule:
    """How units pass through one node. This one is the boundary: it reads and computes everything."""

    elementwise_in: fx.Node | None = None
    """The one input that the node transforms element by element, if that is all it does."""

    def __init__(self, node: fx.Node, analysis: "Analysis") -> None:
        self.node, self.analysis = node, analysis
        self.sources = operands_of(node)

    @property
    def reason(self) -> str:
        """Why the node reads units that are constant."""
        if self.node.op == "output":
            return "outputs keep their width"
        if self.node.meta.get("mutable"):
            return "the tensor is written in place and read through another view"
        return f"{self.title} has no rule, so it reads every channel"

    @property
    def title(self) -> str:
        return str(self.node.target)

    def known(self) -> Tensor:
        """Forward: which output units are constant."""
        return live(len(shape(self.node)))

    def step(self, keep: Keep) -> Step:
        """Backward: what it takes to compute at least these output units."""
        return Step({}, [(source, {}) for source in self.sources])

    def emit(self, builder: "Builder", step: Step) -> Made:
        """Add the new node, which may hold more units than the step asks for."""
        return builder.copy(self.node, builder.operands(step), step.keep), step.keep

    def couple(self, coupling: "Coupling") -> Tensor | None:
        """Join the channels that can only be removed together, and label the output units with them."""
        for source in self.sources:
            coupling.pin(coupling.labels(source))
        return None


class Weight(Rule):
    """A parameter or buffer that the graph reads directly."""

    def step(self, keep: Keep) -> Step:
        return Step(narrowed(keep, shape(self.node)), [])

    def emit(self, builder: "Builder", step: Step) -> Made:
        return builder.tensor(self.node, step.keep), step.keep


class Size(Rule):
    """The size of a free axis, which any number of units gives."""

    def emit(self, builder: "Builder", step: Step) -> Made:
        return builder.copy(self.node, [builder.made[self.sources[0]][0]], {}), {}

    def couple(self, coupling: "Coupling") -> None:
        return None


class Mapped(Rule):
    """An operator that works on some axes and treats each index of the others separately.

    `maps` gives, for the first operands, the output axis of each separate axis. Units pass along those;
    all other axes are read whole. `survives` says which constants come through unchanged.
    """

    def __init__(
        self,
        node: fx.Node,
        analysis: "Analysis",
        maps: Sequence[AxisMap],
        survives: Literal["all"] | float | None,
    ) -> None:
        super().__init__(node, analysis)
        self.survives = survives
        self.maps = [*maps, *[{}] * (len(self.sources) - len(maps))]
        pairs = [(x, axes) for x, axes in zip(self.sources, self.maps, strict=True) if axes]
        dynamic = [(x, axes) for x, axes in pairs if not analysis.is_static(x)]
        free = {
            new for x, axes in pairs for old, new in axes.items() if spec(x).free(old) or spec(node).free(new)
        }
        self.axes = {axes[a] for x, axes in dynamic or pairs for a in analysis.axes(x) if a in axes} - free
        """The output's unit axes."""
        self.maps = [{old: new for old, new in axes.items() if new in self.axes} for axes in self.maps]
        self.compact = [size if axis in self.axes else 1 for axis, size in enumerate(shape(node))]

    @property
    def reason(self) -> str:
        return f"{self.title} reads across channels"

    def aligned(self, index: int, labels: Tensor, merge: Merge) -> Tensor:
        """An operand's labels on the output's axes."""
        axes = self.maps[index]
        labels = only(labels, axes, merge)
        order = sorted(range(labels.dim()), key=lambda axis: axes.get(axis, -1))
        sizes = {new: labels.shape[old] for old, new in axes.items()}
        return labels.permute(order).reshape([sizes.get(axis, 1) for axis in range(len(self.compact))])

    def operand(self, index: int) -> Tensor:
        return self.aligned(index, self.analysis.known(self.sources[index]), agree)

    def values(self) -> Tensor:
        """The output's constants if all of them survived: by default, those that the operands share."""
        parts = [self.operand(i) for i, x in enumerate(self.sources) if i == 0 or self.joins(x)]
        return agree(torch.stack(torch.broadcast_tensors(*parts)), 0)[0]

    def joins(self, source: fx.Node) -> bool:
        """Whether a later operand's values appear in the output as well."""
        return isinstance(self.node.args[0], list | tuple) and source in self.node.args[0]

    def known(self) -> Tensor:
        values = live(len(self.compact)) if self.survives is None else self.values()
        if isinstance(self.survives, int | float):
            values = values.where(values == self.survives, math.nan)
        return values.expand(self.compact)

    def step(self, keep: Keep) -> Step:
        keep = {axis: index for axis, index in keep.items() if axis in self.axes}
        reads = [{old: keep[new] for old, new in axes.items() if new in keep} for axes in self.maps]
        return Step(keep, list(zip(self.sources, reads, strict=True)))

    def widened(self, builder: "Builder", step: Step) -> Step:
        """Take the extra units that all operands hold anyway, which puts off or saves a gather."""
        keep = {}
        for axis, index in step.keep.items():
            offers = [
                indices(builder.held(x), old, shape(x))
                for x, axes in zip(self.sources, self.maps, strict=True)
                for old, new in axes.items()
                if new == axis and not self.analysis.is_static(x)
            ]
            keep[axis] = np.union1d(index, functools.reduce(np.intersect1d, offers)) if offers else index
        return self.step(narrowed(keep, shape(self.node)))

    def emit(self, builder: "Builder", step: Step) -> Made:
        return super().emit(builder, self.widened(builder, step))

    def couple(self, coupling: "Coupling") -> Tensor | None:
        parts = [
            self.aligned(i, coupling.labels(x), coupling.merge)
            for i, x in enumerate(self.sources)
            if is_tensor(x)
        ]
        return coupling.join(parts).expand(self.compact)


def broadcast_map(source: fx.Node, node: fx.Node, skip: int = 0) -> AxisMap:
    """Axes matched from the right, as in broadcasting, but for the last `skip`."""
    if not is_tensor(source):
        return {}
    offset = len(shape(node)) - len(shape(source))
    sizes = spec(source).sizes[: len(shape(source)) - skip]
    return {axis: axis + offset for axis, size in enumerate(sizes) if size != 1}


def all_but(node: fx.Node, worked: Sequence[int], dropped: bool = False) -> AxisMap:
    """The axes of `node` other than `worked`, which the output keeps, or has `dropped`."""
    rank = len(shape(node))
    others = [axis for axis in range(rank) if axis not in {a % rank for a in worked}]
    return {axis: position if dropped else axis for position, axis in enumerate(others)}
