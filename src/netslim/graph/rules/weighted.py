"""Linear layers, convolutions and embeddings: slice rows and columns, and fold constant inputs."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from netslim.graph.nodes import like
from netslim.graph.rules.base import Made, Rule, Step
from netslim.graph.sizes import shape
from netslim.graph.units import GATHER_MACS, Index, Keep, agree, along, doubles, indices, narrowed, only

if TYPE_CHECKING:
    from netslim.graph.groups import Coupling
    from netslim.graph.plan import Analysis
    from netslim.graph.rewrite import Builder

# A carrier makes an even width odd, and ONNX Runtime then leaves its blocked kernels, at a cost of a third.
# So wide layers keep a few more constants.
_WIDE, _BLOCK = 32, 4


def rule(node: fx.Node, analysis: "Analysis") -> Rule | None:
    layer = analysis.network.part(node) if node.op == "call_module" else None
    if isinstance(layer, nn.Embedding):
        return Embedding(node, analysis)
    return Weighted(node, analysis) if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd) else None


class Weighted(Rule):
    """Shapes: G groups, each with R output rows and C input columns, and K kernel positions."""

    def __init__(self, node: fx.Node, analysis: "Analysis") -> None:
        super().__init__(node, analysis)
        self.layer = layer = analysis.network.part(node)
        self.source = self.sources[0]
        self.groups = getattr(layer, "groups", 1)
        self.axis = len(shape(node)) - (layer.weight.dim() - 1)
        self.transposed = getattr(layer, "transposed", False)
        weight = layer.weight.detach().reshape(
            self.groups, -1, layer.weight.shape[1], math.prod(layer.weight.shape[2:])
        )
        self.weight = weight.transpose(1, 2) if self.transposed else weight  # (G, R, C, K)
        self.reads = (self.weight != 0).any(3).cpu().numpy()  # (G, R, C)
        self.inputs = self._channels(analysis.known(self.source), agree).view(self.groups, -1)  # (G, C)
        self.sharers = analysis.sharers(node)
        alone = self.groups == 1 and len(self.sharers) == 1
        read = self.reads.any(1) & self.inputs.isnan().numpy()
        self.row_macs = int(read.sum()) * self.weight.shape[3] if alone else 0
        """What leaving out one output unit saves at each position."""

    @property
    def reason(self) -> str:
        if not self._alike():
            return f"{self.title} shares its weight with a different kind of operator"
        if len(self.sharers) > 1:
            return f"{self.title} shares its weight, and another use needs them"
        if self.groups > 1:
            return (
                f"each group of {self.title} needs equally many, and one to carry constants past its padding"
            )
        if self.padded:
            return f"they carry the constants past the padding of {self.title}"
        return f"{self.title} needs at least one input"

    @property
    def padded(self) -> bool:
        """Whether a constant input gives less at the border than in the middle."""
        padding = getattr(self.layer, "padding", ())
        return self.transposed or padding == "same" or (padding != "valid" and any(padding))

    def known(self) -> Tensor:
        inputs = self.inputs
        varies = (inputs != 0) if self.padded else inputs.isnan()
        constant = torch.from_numpy(~(self.reads & varies.numpy()[:, None]).any(2))  # (G, R)
        group, row = constant.nonzero().T
        values = torch.full(constant.shape, math.nan, dtype=torch.float64)
        values[constant] = (
            0 if self.layer.bias is None else doubles(self.layer.bias).view_as(constant)[constant]
        )
        if not self.padded:
            reading = torch.from_numpy(self.reads.any(2))[constant]
            group, row = group[reading], row[reading]
            kernel_sums = doubles(self.weight[group, row]).sum(2)
            values[group, row] += (kernel_sums * inputs[group].nan_to_num(0)).sum(1)
        return along(values, self.axis, len(shape(self.node)))

    def step(self, keep: Keep) -> Step:
        if not self._alike():
            return super().step(keep)
        rows = np.zeros(self.reads.shape[:2], bool)
        rows.flat[self.analysis.tie(self.node, indices(keep, self.axis, shape(self.node)))] = True
        used = rows.any(1)
        rows = _evened(rows, used, self.reads.any(2))
        inputs, padded = self._shared_inputs()
        read = (self.reads & rows[:, :, None]).any(1)  # (G, C)
        columns = read & np.isnan(inputs)
        multiple = 1
        if padded:
            strength = np.abs(np.nan_to_num(inputs)) * read
            carried = np.flatnonzero(strength.any(1))
            columns[carried, strength[carried].argmax(1)] = True
            if len(carried) and self.groups == 1 and columns.sum() > _WIDE:
                multiple = _BLOCK
        columns = _evened(columns, used, np.isnan(inputs), multiple)
        keep = narrowed({self.axis: np.flatnonzero(rows)}, shape(self.node))
        return Step(keep, [(self.source, {self.axis: np.flatnonzero(columns)})])

    def emit(self, builder: "Builder", step: Step) -> Made:
        rows = indices(step.keep, self.axis, shape(self.node))
        columns = indices(step.reads[0][1] or {}, self.axis, shape(self.source))
        if self.groups == 1 and len(self.sharers) == 1 and not self.analysis.is_static(self.source):
            offered = np.union1d(columns, indices(builder.held(self.source), self.axis, shape(self.source)))
            if (len(offered) - len(columns)) * len(rows) * self.weight.shape[3] <= GATHER_MACS * len(columns):
                columns = offered  # reading a few needless inputs is cheaper than gathering the others
        if (len(rows), len(columns)) != (shape(self.node)[self.axis], shape(self.source)[self.axis]):
            builder.layer(self.node, **self._sliced(builder, rows, columns))
        source = builder.fetch(self.source, {self.axis: columns})
        return builder.copy(self.node, [source], step.keep), step.keep

    def couple(self, coupling: "Coupling") -> Tensor | None:
        inputs = self._channels(coupling.labels(self.source), coupling.merge)
        outputs = coupling.write(self.node, shape(self.node)[self.axis])
        if not self._alike():
            coupling.pin(torch.cat([inputs, outputs]))
        elif self.groups == 1:
            coupling.record("readers", self.node, inputs)
        else:  # a unit is a whole group
            coupling.merge(torch.cat([inputs.view(self.groups, -1), outputs.view(self.groups, -1)], 1), 1)
        return along(outputs, self.axis, len(shape(self.node)))

    def _channels(self, labels: Tensor, merge: Any) -> Tensor:
        return only(labels, [self.axis], merge).flatten().expand(shape(self.source)[self.axis]).contiguous()

    def _alike(self) -> bool:
        """Whether all users of the weight agree on what its rows and columns are."""
        rules = [self.analysis.rules.get(node) for node in self.sharers]
        return all(
            isinstance(rule, Weighted) and (rule.groups, rule.transposed) == (self.groups, self.transposed)
            for rule in rules
        )

    def _shared_inputs(self) -> tuple[Any, bool]:
        """The input constants that hold for every use of the weight, and whether any use pads."""
        rules: list[Any] = [self.analysis.rules[node] for node in self.sharers]
        inputs = agree(torch.stack([rule.inputs for rule in rules]), 0)[0]
        return inputs.numpy(), any(rule.padded for rule in rules)

    def _sliced(self, builder: "Builder", rows: Index, columns: Index) -> dict[str, Any]:
        """The attributes of a layer with these rows and columns that computes the same values."""
        _, per_row, per_column, _ = self.weight.shape
        groups = np.unique(rows // per_row)
        row = torch.from_numpy(rows % per_row).view(len(groups), -1)
        column = torch.from_numpy(columns % per_column).view(len(groups), -1)
        group = torch.from_numpy(groups)[:, None]
        weight = self.weight[group[:, :, None], row[:, :, None], column[:, None]]  # (G, R, C, K), narrowed
        bias = None if self.layer.bias is None else builder.cut(self.layer.bias, {0: rows})

        inputs, padded = self._shared_inputs()
        constants = torch.from_numpy(inputs[groups]).nan_to_num(0)
        dropped = constants.scatter(1, column, 0.0)
        if len(lost := dropped.any(0).nonzero()[:, 0]):
            lost_weight = doubles(self.weight[group[:, :, None], row[:, :, None], lost])
            kernel = torch.einsum("grck,gc->grk", lost_weight, dropped[:, lost])
            if padded:
                # One kept constant c carries the rest, with the extra kernel sum(c_i W_i) / c.
                kept = constants.gather(1, column)
                each, carrier = torch.arange(len(groups)), kept.abs().argmax(1)
                scale = kept[each, carrier]
                weight[each, :, carrier] += (kernel / scale.where(scale != 0, 1)[:, None, None]).to(weight)
            elif kernel.any():
                folded = kernel.sum(2).flatten() + (0 if bias is None else doubles(bias))
                bias = like(self.layer.weight if bias is None else bias, folded)

        weight = (weight.transpose(1, 2) if self.transposed else weight).flatten(0, 1)
        weight = like(self.layer.weight, weight.reshape(*weight.shape[:2], *self.layer.weight.shape[2:]))
        tensors = {"weight": builder.weights.setdefault(id(self.layer.weight), weight), "bias": bias}
        if isinstance(self.layer, nn.Linear):
            return {**tensors, "in_features": len(columns), "out_features": len(rows)}
        return {**tensors, "in_channels": len(columns), "out_channels": len(rows), "groups": len(groups)}


def _evened(chosen: Any, used: Any, preferred: Any, multiple: int = 1) -> Any:
    """Add to `chosen` (G, N) until every `used` group has equally many, and at least one."""
    order = np.argsort(-(2 * chosen.astype(int) + preferred), axis=1, kind="stable")
    evened = np.zeros_like(chosen)
    np.put_along_axis(
        evened, order[:, : math.ceil(max(chosen.sum(1).max(), 1) / multiple) * multiple], True, axis=1
    )
    return evened & used[:, None]


class Embedding(Rule):
    """A feature is constant if every token has the same value for it."""

    def __init__(self, node: fx.Node, analysis: "Analysis") -> None:
        super().__init__(node, analysis)
        self.weight, self.axis = analysis.network.part(node).weight, len(shape(node)) - 1
        self.alike = all(
            n.op == "call_module" and isinstance(analysis.network.part(n), nn.Embedding)
            for n in analysis.sharers(node)
        )

    def known(self) -> Tensor:
        return along(doubles(agree(self.weight.detach(), 0)), self.axis, self.axis + 1)

    def step(self, keep: Keep) -> Step:
        features = self.analysis.tie(self.node, indices(keep, self.axis, shape(self.node)))
        keep = narrowed({self.axis: features}, shape(self.node)) if self.alike else {}
        return Step(keep, [(self.sources[0], {})])

    def emit(self, builder: "Builder", step: Step) -> Made:
        if step.keep:
            features = step.keep[self.axis]
            builder.layer(
                self.node, weight=builder.cut(self.weight, {1: features}), embedding_dim=len(features)
            )
        return super().emit(builder, step)

    def couple(self, coupling: "Coupling") -> Tensor | None:
        super().couple(coupling)
        features = coupling.write(self.node, self.weight.shape[1])
        if not self.alike:
            coupling.pin(features)
        return along(features, self.axis, self.axis + 1)
