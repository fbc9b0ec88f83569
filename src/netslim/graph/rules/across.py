"""Operators that read across an axis: layer, RMS and group norm, softmax and reductions."""

import copy
import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from netslim.graph.nodes import like, named_arguments, operator_name
from netslim.graph.rules.base import Made, Mapped, Rule, Step, all_but
from netslim.graph.rules.movement import Runs
from netslim.graph.rules.per_unit import cut_channels
from netslim.graph.sizes import shape, spec
from netslim.graph.units import Keep, agree, along, doubles, indices, narrowed, only

if TYPE_CHECKING:
    from netslim.graph.groups import Coupling
    from netslim.graph.plan import Analysis
    from netslim.graph.rewrite import Builder

# Which constants come through each operator that works along `dim`.
_ALONG_DIM: dict[str, Any] = {
    **dict.fromkeys(("mean", "amax", "amin"), "all"),
    **dict.fromkeys(("sum", "cumsum"), 0.0),
    **dict.fromkeys(("softmax", "_softmax", "_safe_softmax", "log_softmax", "_log_softmax", "logsumexp")),
    **dict.fromkeys(("var", "std", "norm", "linalg_vector_norm")),
}


def rule(node: fx.Node, analysis: "Analysis") -> Rule | None:
    name, source = operator_name(node), node.all_input_nodes[0]
    layer: Any = analysis.network.part(node) if node.op == "call_module" else None
    if isinstance(layer, nn.GroupNorm) and len(analysis.sharers(node)) == 1:
        return GroupNorm(node, analysis, layer)
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        if len(layer.normalized_shape) == 1 and len(analysis.sharers(node)) == 1:
            return FeatureNorm(node, analysis, layer)
        return Mapped(node, analysis, [all_but(source, range(-len(layer.normalized_shape), 0))], None)
    if name in ("layer_norm", "rms_norm"):
        return Mapped(node, analysis, [all_but(source, range(-len(node.args[1]), 0))], None)  # type: ignore[arg-type]
    if name in _ALONG_DIM and (dims := named_arguments(node).get("dim")) not in (None, []) and shape(source):
        dropped = len(shape(node)) < len(shape(source))
        return Mapped(
            node, analysis, [all_but(source, np.atleast_1d(dims).tolist(), dropped)], _ALONG_DIM[name]
        )
    return None


def _normalised(layer: Any, values: Tensor, axis: int) -> Tensor:
    """A norm's output for input constants. A unit with no gain is constant whatever the others do."""
    result = copy.deepcopy(layer).to("cpu", torch.float64)(values)
    bias = getattr(layer, "bias", None)
    shift = 0 if bias is None else along(doubles(bias), axis, values.dim())
    return torch.where(along(doubles(layer.weight), axis, values.dim()) == 0, shift, result)


class FeatureNorm(Rule):
    """Layer norm reads every feature. RMS norm can do without those that are zero."""

    def __init__(self, node: fx.Node, analysis: "Analysis", layer: nn.LayerNorm | nn.RMSNorm) -> None:
        super().__init__(node, analysis)
        self.layer, self.axis, self.width = layer, len(shape(node)) - 1, shape(node)[-1]
        self.inputs = only(analysis.known(self.sources[0]), [self.axis], agree).flatten().expand(self.width)
        self.skips = (self.inputs == 0) & isinstance(layer, nn.RMSNorm)

    @property
    def reason(self) -> str:
        return f"the statistics of {self.title} depend on every channel"

    def known(self) -> Tensor:
        if isinstance(self.layer, nn.LayerNorm):
            return along(_normalised(self.layer, self.inputs, 0), self.axis, self.axis + 1)
        zero = self.skips | (doubles(self.layer.weight) == 0)
        return along(torch.where(zero, 0, math.nan).double(), self.axis, self.axis + 1)

    def step(self, keep: Keep) -> Step:
        features = np.union1d(indices(keep, self.axis, shape(self.node)), np.flatnonzero(~self.skips.numpy()))
        keep = narrowed({self.axis: features}, shape(self.node))
        return Step(keep, [(self.sources[0], keep)])

    def emit(self, builder: "Builder", step: Step) -> Made:
        if step.keep:
            # The mean square over fewer features is larger by `ratio`.
            features = step.keep[self.axis]
            ratio = self.width / len(features)
            eps = self.layer.eps or torch.finfo(torch.promote_types(spec(self.node).dtype, torch.float32)).eps
            gain = like(self.layer.weight, doubles(self.layer.weight)[features] * math.sqrt(ratio))
            builder.layer(self.node, weight=gain, eps=eps * ratio, normalized_shape=(len(features),))
        return super().emit(builder, step)


class GroupNorm(Runs):
    """A unit is a whole group."""

    def __init__(self, node: fx.Node, analysis: "Analysis", layer: nn.GroupNorm) -> None:
        size = layer.num_channels // layer.num_groups
        super().__init__(node, analysis, 1, size, size)
        self.layer = layer

    @property
    def reason(self) -> str:
        return f"the statistics of {self.title} depend on their whole group"

    def known(self) -> Tensor:
        inputs = only(self.analysis.known(self.sources[0]), [1], agree).flatten().expand(shape(self.node)[1])
        values = _normalised(self.layer, inputs[None, :, None].expand(1, -1, 2).contiguous(), 1)
        return along(values[0, :, 0], 1, len(shape(self.node)))

    def emit(self, builder: "Builder", step: Step) -> Made:
        if step.keep:
            count = len(step.keep[1])
            tensors = cut_channels(builder, self.layer, step.keep[1])
            builder.layer(self.node, num_channels=count, num_groups=count // self.after, **tensors)
        return super().emit(builder, step)

    def couple(self, coupling: "Coupling") -> Tensor:
        labels = super().couple(coupling)
        coupling.record("norms", self.node, labels.flatten())
        return labels
