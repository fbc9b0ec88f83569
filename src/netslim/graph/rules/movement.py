"""Operators that move values without changing them: transposes, slices, concatenation, padding and such."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, fx

from netslim.graph.nodes import add_call, named_arguments, operator_name, set_argument
from netslim.graph.normalize import TRANSPOSES, axis_order
from netslim.graph.rules.base import Made, Mapped, Rule, Step, all_but, broadcast_map
from netslim.graph.sizes import is_tensor, shape, spec
from netslim.graph.units import Index, Keep, Merge, agree, along, indices, narrowed, only

if TYPE_CHECKING:
    from netslim.graph.groups import Coupling
    from netslim.graph.plan import Analysis
    from netslim.graph.rewrite import Builder

aten = torch.ops.aten
_GATHERS = (
    "slice",
    "narrow",
    "index_select",
    "index",
    "repeat_interleave",
    "flip",
    "roll",
    "channel_shuffle",
)


def rule(node: fx.Node, analysis: "Analysis") -> Rule | None:
    name, source = operator_name(node), node.all_input_nodes[0]
    if not name or not is_tensor(source) or not shape(source):
        return None
    arguments, rank = named_arguments(node), len(shape(node))
    if name in TRANSPOSES:
        return Mapped(node, analysis, [{old: new for new, old in enumerate(axis_order(node))}], "all")
    if name == "expand":
        return Expand(node, analysis, [broadcast_map(source, node)], "all")
    if name == "repeat":
        once = {
            old: new for old, new in broadcast_map(source, node).items() if arguments["repeats"][new] == 1
        }
        return Mapped(node, analysis, [once], "all")
    if name == "select":
        return Select(node, analysis, arguments["dim"] % (rank + 1), arguments["index"])
    if name in ("cat", "concat", "concatenate", "stack"):
        return _joining(node, analysis, arguments["dim"] % rank)
    if name in ("pad", "constant_pad_nd"):
        return _padding(node, analysis, arguments)
    if name in _GATHERS:
        return _gathering(node, analysis, arguments)
    if name in ("pixel_shuffle", "pixel_unshuffle"):
        area = node.args[1] ** 2  # type: ignore[operator]
        return Runs(node, analysis, rank - 3, *((area, 1) if name == "pixel_shuffle" else (1, area)))
    return None


def _joining(node: Any, analysis: "Analysis", axis: int) -> Rule | None:
    parts = node.args[0]
    if operator_name(node) == "stack":
        return Mapped(
            node, analysis, [{new - (new > axis): new for new in all_but(node, [axis])}] * len(parts), "all"
        )
    if any((len(shape(x)), spec(x).dtype) != (len(shape(node)), spec(node).dtype) for x in parts):
        return None
    if any(_routable(x, node, analysis, axis) for x in parts):
        return Concatenate(node, analysis, parts, axis, np.arange(shape(node)[axis]))
    return Mapped(node, analysis, [all_but(node, [axis])] * len(parts), "all")


def _padding(node: Any, analysis: "Analysis", arguments: dict[str, Any]) -> Rule | None:
    source, amounts, value = node.args[0], arguments["pad"], arguments["value"] or 0
    pairs = {len(shape(node)) - 1 - i // 2: amounts[i : i + 2] for i in range(0, len(amounts), 2)}
    padded = [axis for axis, pair in pairs.items() if list(pair) != [0, 0]]
    constant = arguments.get("mode", "constant") == "constant"
    if (
        constant
        and len(padded) == len(node.all_input_nodes) == 1
        and _routable(source, node, analysis, padded[0])
    ):
        order = torch.nn.functional.pad(torch.arange(shape(source)[padded[0]]), pairs[padded[0]], value=-1)
        if order.max() >= 0 and math.isfinite(value):
            return Pad(node, analysis, [source], padded[0], order.numpy(), value)
    survives: Any = (
        "all" if not constant else value if isinstance(value, int | float) and math.isfinite(value) else None
    )
    return Mapped(node, analysis, [all_but(source, padded)], survives)


def _gathering(node: Any, analysis: "Analysis", arguments: dict[str, Any]) -> Rule | None:
    source, rank = node.args[0], len(shape(node))
    if operator_name(node) == "index":
        dims = [axis for axis, index in enumerate(arguments["indices"]) if index is not None]
        if len(dims) > 1 or len(shape(arguments["indices"][dims[0]])) != 1:
            return None
    else:
        dims = arguments.get("dim", arguments.get("dims", 1))
    if dims in (None, []) or rank != len(shape(source)):
        return None
    axes = [axis % rank for axis in np.atleast_1d(dims).tolist()]
    fixed = all(map(analysis.is_static, node.all_input_nodes[1:]))
    if len(axes) == 1 and fixed and _routable(source, node, analysis, axes[0]):
        # Running the operator on the units' numbers shows where each one goes.
        numbers = along(torch.arange(shape(source)[axes[0]]), axes[0], rank)
        args, kwargs = fx.node.map_arg((node.args[1:], node.kwargs), lambda x: analysis.constant(x).cpu())
        return Route(
            node, analysis, [source], axes[0], node.target(numbers, *args, **kwargs).flatten().numpy()
        )
    return Mapped(node, analysis, [all_but(source, axes)], "all")


def _routable(source: fx.Node, node: fx.Node, analysis: "Analysis", axis: int) -> bool:
    carries_units = axis in analysis.axes(source) and analysis.is_static(source) == analysis.is_static(node)
    return carries_units and not spec(node).free(axis) and 0 not in shape(node)


class Expand(Mapped):
    def emit(self, builder: "Builder", step: Step) -> Made:
        new, keep = super().emit(builder, step)
        new.update_arg(1, [len(keep[a]) if a in keep else size for a, size in enumerate(new.args[1])])  # type: ignore[arg-type]
        return new, keep


class Select(Mapped):
    """One index of an axis, such as the queries of a fused projection."""

    def __init__(self, node: fx.Node, analysis: "Analysis", axis: int, index: Any) -> None:
        source = node.all_input_nodes[0]
        super().__init__(node, analysis, [all_but(source, [axis], dropped=True)], "all")
        self.axis = axis
        self.index = (
            index % shape(source)[axis] if isinstance(index, int) and axis in analysis.axes(source) else None
        )

    def aligned(self, index: int, labels: Tensor, merge: Merge) -> Tensor:
        if self.index is not None and labels.shape[self.axis] > 1:
            labels = labels.narrow(self.axis, self.index, 1)
        return super().aligned(index, labels, merge)

    def step(self, keep: Keep) -> Step:
        step = super().step(keep)
        if self.index is None:
            return step
        return Step(
            step.keep, [(self.sources[0], {**(step.reads[0][1] or {}), self.axis: np.array([self.index])})]
        )

    def emit(self, builder: "Builder", step: Step) -> Made:
        if self.index is None:
            return super().emit(builder, step)
        step, source = self.widened(builder, step), self.sources[0]
        held = {} if self.analysis.is_static(source) else builder.held(source)
        offered = np.union1d(indices(held, self.axis, shape(source)), [self.index])
        new = builder.copy(
            self.node, [builder.fetch(source, {**(step.reads[0][1] or {}), self.axis: offered})], step.keep
        )
        set_argument(new, "index", int(np.searchsorted(offered, self.index)))
        return new, step.keep


class Route(Mapped):
    """Output unit i along `axis` is unit `order[i]` of the parts laid end to end, or `fill` for -1."""

    def __init__(
        self,
        node: fx.Node,
        analysis: "Analysis",
        parts: list[fx.Node],
        axis: int,
        order: Index,
        fill: float = 0,
    ) -> None:
        super().__init__(node, analysis, [all_but(node, [])] * len(parts), "all")
        self.axis, self.order, self.fill = axis, order, fill
        self.starts = np.cumsum([0, *(shape(part)[axis] for part in parts)])

    def _routed(self, parts: list[Tensor], fill: float) -> Tensor:
        def slab(width: int) -> list[int]:
            return [width if axis == self.axis else size for axis, size in enumerate(self.compact)]

        parts = [part.expand(slab(width)) for part, width in zip(parts, np.diff(self.starts), strict=True)]
        joined = torch.cat([*parts, parts[0].new_full(slab(1), fill)], self.axis)
        return joined.index_select(self.axis, torch.from_numpy(self.order % joined.shape[self.axis]))

    def values(self) -> Tensor:
        return self._routed([self.operand(i) for i in range(len(self.starts) - 1)], self.fill)

    def couple(self, coupling: "Coupling") -> Tensor:
        parts = enumerate(self.sources[: len(self.starts) - 1])
        return self._routed([self.aligned(i, coupling.labels(x), coupling.merge) for i, x in parts], -1)

    def step(self, keep: Keep) -> Step:
        wanted = indices(keep, self.axis, shape(self.node))
        if (self.order[wanted] < 0).all():  # padding needs something to pad
            wanted = np.union1d(wanted, np.flatnonzero(self.order >= 0)[:1])
        step = super().step(narrowed({**keep, self.axis: wanted}, shape(self.node)))
        origins, reads = self.order[wanted], []
        for (part, read), start, stop in zip(step.reads, self.starts, self.starts[1:], strict=False):
            index = origins[(origins >= start) & (origins < stop)] - start
            reads.append((part, {**(read or {}), self.axis: index} if len(index) else None))
        return Step(step.keep, reads)

    def widened(self, builder: "Builder", step: Step) -> Step:
        if self.axis not in step.keep or (np.diff(self.order[self.order >= 0]) != 1).any():
            return step  # it gathers in any case
        held = [
            start + indices(builder.held(part), self.axis, shape(part))
            for (part, read), start in zip(step.reads, self.starts, strict=False)
            if read is not None and not self.analysis.is_static(part)
        ]
        offered = np.flatnonzero(np.isin(self.order, np.concatenate([[-2], *held])))
        return self.step({**step.keep, self.axis: np.union1d(step.keep[self.axis], offered)})

    def emit(self, builder: "Builder", step: Step) -> Made:
        step = self.widened(builder, step)
        return self.assemble(builder, builder.operands(step), step.keep), step.keep

    def assemble(self, builder: "Builder", parts: list[fx.Node], keep: Keep) -> fx.Node:
        return parts[0]  # fetching it has put the units in order


class Concatenate(Route):
    def assemble(self, builder: "Builder", parts: list[fx.Node], keep: Keep) -> fx.Node:
        result = spec(self.node).resized({axis: len(index) for axis, index in keep.items()})
        return (
            add_call(builder.graph, aten.cat.default, (parts, self.axis), result) if parts[1:] else parts[0]
        )


class Pad(Route):
    def assemble(self, builder: "Builder", parts: list[fx.Node], keep: Keep) -> fx.Node:
        real = self.order[indices(keep, self.axis, shape(self.node))] >= 0
        if real.all():
            return parts[0]
        new = builder.copy(self.node, parts, keep)
        new.update_arg(
            1, [0, 0] * (len(self.compact) - 1 - self.axis) + [int(real.argmax()), int(real[::-1].argmax())]
        )
        return new


class Runs(Rule):
    """Each run of `before` adjacent input units makes a run of `after` output units."""

    def __init__(self, node: fx.Node, analysis: "Analysis", axis: int, before: int, after: int) -> None:
        super().__init__(node, analysis)
        self.axis, self.before, self.after = axis, before, after

    @property
    def reason(self) -> str:
        return f"{self.title} needs whole runs of {max(self.before, self.after)} channels"

    def _moved(self, labels: Tensor, merge: Merge) -> Tensor:
        if self.axis not in self.analysis.axes(self.sources[0]):
            return only(labels, [], merge)
        runs = only(labels, [self.axis], merge).flatten().expand(shape(self.sources[0])[self.axis])
        merged = merge(runs.reshape(-1, self.before), 1).flatten().repeat_interleave(self.after)
        return along(merged, self.axis, labels.dim())

    def known(self) -> Tensor:
        return self._moved(self.analysis.known(self.sources[0]), agree)

    def couple(self, coupling: "Coupling") -> Tensor:
        return self._moved(coupling.labels(self.sources[0]), coupling.merge)

    def step(self, keep: Keep) -> Step:
        if self.axis not in keep:
            return super().step(keep)
        runs = np.unique(keep[self.axis] // self.after)[:, None]
        read, keep = (
            {self.axis: (runs * size + np.arange(size)).flatten()} for size in (self.before, self.after)
        )
        return Step(narrowed(keep, shape(self.node)), [(self.sources[0], read)])
