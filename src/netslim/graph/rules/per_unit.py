"""Operators that treat each unit by itself: pointwise ones, batch norm, pooling and resizing."""

import copy
import math
import re
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx, nn

from netslim.graph.nodes import is_random, named_arguments, operands_of, operator_name
from netslim.graph.rules.base import Made, Mapped, Rule, Step, all_but, broadcast_map
from netslim.graph.sizes import is_tensor, shape, spec
from netslim.graph.units import Keep, along, indices, live, narrowed, select

if TYPE_CHECKING:
    from netslim.graph.groups import Coupling
    from netslim.graph.plan import Analysis
    from netslim.graph.rewrite import Builder

# Pointwise, although not every torch version tags them so.
_POINTWISE = {
    *("relu6", "hardtanh", "hardswish", "hardsigmoid"),
    *("hardshrink", "softshrink", "threshold", "log_sigmoid"),
    *("gelu", "silu", "mish", "elu", "selu", "celu", "leaky_relu", "softplus", "square", "rsub", "clip"),
    *("multiply", "divide", "subtract", "negative", "where", "masked_fill"),
    *("to", "_to_copy", "clone", "contiguous", "detach", "alias"),
}
_SPATIAL = re.compile(r"(?:(?:adaptive_)?(?:avg|max)_pool|_?upsample_[a-z_]+?)([123])d(?:_aa)?")


def rule(node: fx.Node, analysis: "Analysis") -> Rule | None:
    name = operator_name(node)
    if node.op == "call_module":
        layer = analysis.network.part(node)
        if isinstance(layer, nn.modules.dropout._DropoutNd):
            return Layer(node, analysis, layer, None)
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            return Layer(node, analysis, layer, "num_features")
        if isinstance(layer, nn.PReLU):
            return Layer(node, analysis, layer, "num_parameters" if layer.num_parameters > 1 else None)
    elif name in _POINTWISE or (name and torch.Tag.pointwise in node.target.tags and not is_random(node)):  # type: ignore[union-attr]
        return Pointwise(node, analysis) if str(node.target) != "aten.to.other" else None
    elif name in ("batch_norm", "instance_norm"):
        return ChannelNorm(node, analysis) if all(map(analysis.is_static, node.all_input_nodes[1:])) else None
    elif spatial := _SPATIAL.fullmatch(name):
        arguments = named_arguments(node)
        counts_padding = arguments.get("count_include_pad") and any(arguments["padding"])
        survives: Any = 0.0 if counts_padding or arguments.get("divisor_override") else "all"
        return Mapped(node, analysis, [all_but(node, range(-int(spatial[1]), 0))], survives)
    return None


class Pointwise(Mapped):
    """Constants are pushed through the operator itself. A constant operand needs no computing at all."""

    def __init__(self, node: fx.Node, analysis: "Analysis") -> None:
        sources = operands_of(node)
        super().__init__(node, analysis, [broadcast_map(source, node) for source in sources], "all")
        dynamic = {source for source in sources if not analysis.is_static(source)}
        if len(dynamic) == 1 and self._spans(source := dynamic.pop()):
            self.elementwise_in = source

    @property
    def reason(self) -> str:
        return (
            f"{self.title} joins them with live channels, and filling them in would cost more than it saves"
        )

    def values(self) -> Tensor:
        operands = [
            self.operand(i) if is_tensor(x) else live(len(self.compact)) for i, x in enumerate(self.sources)
        ]
        operands = list(torch.broadcast_tensors(*operands))
        unknown = torch.stack(operands).isnan().any(0)
        values = torch.full_like(operands[0], math.nan)
        if not unknown.all() and not any(spec(x).dtype.is_complex for x in (self.node, *self.sources)):
            typed = (
                value if spec(x).dtype.is_floating_point else value.nan_to_num(1).to(spec(x).dtype)
                for x, value in zip(self.sources, operands, strict=True)
            )
            args, kwargs = fx.node.map_arg((self.node.args, self.node.kwargs), lambda _: next(typed))
            values = self.node.target(*args, **kwargs).cpu().double()  # type: ignore[operator]
            values = values.masked_fill(unknown | values.isinf(), math.nan)
        name = operator_name(self.node)
        if name in ("mul", "multiply"):  # zero times anything
            values = values.masked_fill(torch.stack(operands).eq(0).any(0) | (self.node.args[1] == 0), 0)
        elif name in ("div", "divide", "true_divide"):
            values = values.masked_fill((operands[0] == 0) & (operands[-1] != 0), 0)
        return values

    def step(self, keep: Keep) -> Step:
        step = super().step(keep)
        constant = [
            is_tensor(x)
            and not self.analysis.is_static(x)
            and not select(self.analysis.known(x), read or {}).isnan().any()
            for x, read in step.reads
        ]
        # One operand must remain to give the result its shape.
        spanning = sorted((constant[i], i) for i, x in enumerate(self.sources) if self._spans(x))
        if not spanning:
            return step
        constant[spanning[0][1]] = False
        return Step(
            step.keep,
            [(x, None if fold else read) for (x, read), fold in zip(step.reads, constant, strict=True)],
        )

    def emit(self, builder: "Builder", step: Step) -> Made:
        if all(read is not None for _, read in step.reads):
            step = super().step(self.widened(builder, step).keep)
        full = super().step(step.keep)
        values = {
            i: select(self.analysis.known(x), full.reads[i][1] or {})
            for i, (x, read) in enumerate(step.reads)
            if read is None
        }
        if operator_name(self.node) == "add" and len(values) == 1 and not self.node.kwargs:
            ((index, value),) = values.items()
            if not value.any() and spec(self.sources[1 - index]).dtype == spec(self.node).dtype:
                return builder.operands(step)[0], step.keep
        operands = [
            builder.constant(x, "value", values[i]) if read is None else builder.fetch(x, read)
            for i, (x, read) in enumerate(step.reads)
        ]
        return builder.copy(self.node, operands, step.keep), step.keep

    def _spans(self, source: fx.Node) -> bool:
        return is_tensor(source) and spec(source).sizes == spec(self.node).sizes


class ChannelNorm(Mapped):
    """Instance norm, or a frozen batch norm, as an operator with per-channel operands."""

    def __init__(self, node: fx.Node, analysis: "Analysis") -> None:
        super().__init__(node, analysis, [{1: 1}, *[{0: 1}] * (len(operands_of(node)) - 1)], "all")
        self.elementwise_in = self.sources[0]

    def values(self) -> Tensor:
        if 1 not in self.axes:
            return live(len(self.compact))
        inputs = self.operand(0).reshape(1, -1, 1).repeat(2, 1, 2)  # statistics need two of each
        given = iter([inputs, *(self.analysis.known(x).clone() for x in self.sources[1:])])
        args = fx.node.map_arg(self.node.args, lambda _: next(given))
        return self.node.target(*args)[0, :, 0].reshape(self.compact)  # type: ignore[operator]


class Layer(Mapped):
    """Dropout, batch norm or PReLU. `width` names the attribute that counts its per-channel tensors."""

    def __init__(self, node: fx.Node, analysis: "Analysis", layer: nn.Module, width: str | None) -> None:
        self.layer, self.width = layer, width
        batch_statistics = getattr(layer, "track_running_stats", True) is False
        axes = {1: 1} if batch_statistics else all_but(node, [])
        if width and any(sharer.target != node.target for sharer in analysis.sharers(node)):
            del axes[1]  # another layer or operator holds its weight too
        super().__init__(node, analysis, [axes], None if batch_statistics else "all")
        self.elementwise_in = self.sources[0]

    def values(self) -> Tensor:
        if self.width and 1 not in self.axes:
            return live(len(self.compact))
        layer: Any = copy.deepcopy(self.layer).to("cpu", torch.float64).eval()
        inputs = self.operand(0).expand(self.compact)
        if self.width == "num_features" and layer.affine:  # with no gain, any input gives the shift
            inputs = inputs.masked_fill(along(layer.weight == 0, 1, inputs.dim()), 0)
        return layer(inputs)

    def step(self, keep: Keep) -> Step:
        if self.width and 1 in self.axes:
            keep = {**keep, 1: self.analysis.tie(self.node, indices(keep, 1, shape(self.node)))}
        elif self.width:
            self.analysis.tie(self.node, indices({}, 1, shape(self.node)))
        return super().step(narrowed(keep, shape(self.node)))

    def emit(self, builder: "Builder", step: Step) -> Made:
        if not self.width or len(self.analysis.sharers(self.node)) == 1:
            step = self.widened(builder, step)
        if self.width and 1 in step.keep:
            builder.layer(
                self.node,
                **{self.width: len(step.keep[1])},
                **cut_channels(builder, self.layer, step.keep[1]),
            )
        return Rule.emit(self, builder, step)

    def couple(self, coupling: "Coupling") -> Tensor | None:
        labels = super().couple(coupling)
        if self.width and labels is not None and self.axes == {1}:
            coupling.record("norms", self.node, labels.flatten())
        return labels


def cut_channels(builder: "Builder", layer: nn.Module, channels: Any) -> dict[str, Tensor]:
    """The layer's per-channel tensors, cut to these channels."""
    tensors = {**layer._parameters, **layer._buffers}
    return {
        name: builder.cut(t, {0: channels}) for name, t in tensors.items() if t is not None and t.dim() == 1
    }
