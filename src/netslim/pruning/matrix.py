"""A linear or convolution layer as a matrix product over rows of input patches.

A *row* is one output position of one sample. A *part* is an independent slice of the input: a group of
a grouped convolution, or a share of a layer too wide for one Gram matrix. Within a part, features are
ordered by kernel tap and then by channel, so a patch is a few contiguous reads.
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netslim.graph.cost import widths

MAX_FEATURES = 5000  # a Gram matrix of this side takes 100 MB, and seconds to invert


class Matrix:
    """The view of one layer. Weights are `[parts, outputs, features]`; patches `[parts, rows, features]`."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer: Any = layer
        self.inputs, self.outputs = widths(layer)
        self.kernel: tuple[int, ...] = getattr(layer, "kernel_size", ())
        self.groups: int = getattr(layer, "groups", 1)
        self.transposed: bool = getattr(layer, "transposed", False)
        self.taps = math.prod(self.kernel)
        each = self.inputs // self.groups
        fitting = (n for n in range(1, each) if each % n == 0 and each // n * self.taps <= MAX_FEATURES)
        self.splits = next(fitting, each)
        self.parts = self.groups * self.splits
        self.channels = self.inputs // self.parts
        self.features = self.channels * self.taps

    @property
    def axis(self) -> int:
        """The channel axis of the layer's inputs and outputs, from the end."""
        return -1 - len(self.kernel)

    def fold(self, weight: Tensor) -> Tensor:
        """A tensor shaped like the layer's weight, as `[parts, outputs, features]`."""
        weight = weight.unflatten(0, (self.groups, -1))
        if self.transposed:
            weight = weight.transpose(1, 2).flip(list(range(3, weight.dim())))
        weight = weight.reshape(self.groups, -1, self.splits, self.channels, self.taps)
        return weight.permute(0, 2, 1, 4, 3).reshape(self.parts, -1, self.features)

    def unfold(self, matrix: Tensor) -> Tensor:
        """The inverse of `fold`."""
        weight = matrix.reshape(self.groups, self.splits, -1, self.taps, self.channels).permute(0, 2, 1, 4, 3)
        weight = weight.reshape(self.groups, self.outputs // self.groups, -1, *self.kernel)
        if self.transposed:
            weight = weight.flip(list(range(3, weight.dim()))).transpose(1, 2)
        return weight.flatten(0, 1)

    def weight(self) -> Tensor:
        return self.fold(self.layer.weight.detach())

    def per_feature(self, values: Tensor) -> Tensor:
        """One value for each input channel, as `[parts, features]`."""
        return values.view(self.parts, self.channels).repeat(1, self.taps)

    def response(self, matrix: Tensor, x: Tensor) -> Tensor:
        """The outputs, without bias, for one patch `x [parts, features]`."""
        return (matrix @ x[..., None]).view(self.groups, self.splits, -1).sum(1).flatten()

    def rows(self, outputs: Tensor) -> Tensor:
        """A tensor shaped like the layer's result, as `[rows, outputs]`."""
        return outputs.movedim(self.axis, -1).reshape(-1, self.outputs)

    def patches(self, inputs: Tensor, outputs: Tensor, rows: Tensor) -> Tensor:
        """What the layer read from `inputs` to compute those `rows` of `outputs`."""
        if self.kernel:
            inputs, stride = self._padded(inputs.reshape(-1, *inputs.shape[self.axis :]), outputs)
            steps = torch.empty(inputs.shape[:1] + inputs.shape[2:], device="meta").stride()
            corners = _offsets((len(inputs), *outputs.shape[self.axis + 1 :]), (1, *stride), steps)
            taps = _offsets(self.kernel, self.layer.dilation, steps[1:])
            rows = (corners.to(rows.device)[rows, None] + taps.to(rows.device)).flatten()
        read = inputs.movedim(self.axis, -1).reshape(-1, self.inputs).index_select(0, rows)
        read = read.view(-1, self.taps, self.parts, self.channels)
        return read.permute(2, 0, 1, 3).reshape(self.parts, -1, self.features)

    def apply(self, weight: Tensor, inputs: Tensor, outputs: Tensor) -> Tensor:
        """The layer's result with another weight and no bias. `outputs` gives the size."""
        if not self.kernel:
            return F.linear(inputs, weight)
        if not self.transposed:
            return self.layer._conv_forward(inputs, weight, None)
        layer, rank = self.layer, len(self.kernel)
        extra = layer._output_padding(
            inputs, outputs.shape[-rank:], layer.stride, layer.padding, self.kernel, rank, layer.dilation
        )
        convolve = getattr(F, f"conv_transpose{rank}d")
        return convolve(inputs, weight, None, layer.stride, layer.padding, extra, self.groups, layer.dilation)

    def _padded(self, inputs: Tensor, outputs: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """The input and stride of the equivalent convolution without padding."""
        layer = self.layer
        if not self.transposed:
            amounts = layer._reversed_padding_repeated_twice
            mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
            return (F.pad(inputs, amounts, mode) if any(amounts) else inputs), layer.stride
        # A transposed convolution is a plain one over the input with zeros between its samples.
        sizes = [(size - 1) * step + 1 for size, step in zip(inputs.shape[2:], layer.stride, strict=True)]
        spread = inputs.new_zeros(*inputs.shape[:2], *sizes)
        spread[tuple(slice(None, None, step) for step in (1, 1, *layer.stride))] = inputs
        amounts = []
        for axis in range(-1, self.axis, -1):
            reach = layer.dilation[axis] * (self.kernel[axis] - 1)
            before = reach - layer.padding[axis]
            amounts += [before, outputs.shape[axis] + reach - sizes[axis] - before]
        return F.pad(spread, amounts), (1,) * len(sizes)


@functools.lru_cache(maxsize=16)
def _offsets(sizes: tuple[int, ...], spacing: tuple[int, ...], steps: tuple[int, ...]) -> Tensor:
    """The flat index of every point of a grid."""
    offsets = torch.zeros((), dtype=torch.long)
    for size, space, step in zip(sizes, spacing, steps, strict=True):
        offsets = offsets[..., None] + torch.arange(size) * (space * step)
    return offsets.flatten()
