"""What Keras computes and PyTorch has no single layer for."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Affine(nn.Module):
    """`x * scale + offset`, both fixed."""

    scale: Tensor
    offset: Tensor

    def __init__(self, scale: Tensor, offset: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale.float())
        self.register_buffer("offset", offset.float())
        self.shifts = bool(offset.any())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.offset if self.shifts else x * self.scale


def same_padding(sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Keras's "same": enough for ceil(size / stride) outputs, with the odd one at the end."""
    totals = [
        max(span - (size % stride or stride), 0) if stride > 1 else span - 1
        for size, span, stride in zip(sizes, spans, strides, strict=True)
    ]
    return [(total // 2, total - total // 2) for total in totals]


def pad(x: Tensor, sides: Sequence[Sequence[int]], mode: str = "constant") -> Tensor:
    """`sides` is (before, after) for each spatial axis, in order."""
    return F.pad(x, [amount for pair in reversed(sides) for amount in pair], mode)


def pad_same(x: Tensor, spans: Sequence[int], strides: Sequence[int], mode: str = "constant") -> Tensor:
    return pad(x, same_padding(x.shape[2:], spans, strides), mode)


def crop(x: Tensor, sides: Sequence[Sequence[int]]) -> Tensor:
    return x[(..., *(slice(before, -after or None) for before, after in sides))]


def average_same(x: Tensor, spans: Sequence[int], strides: Sequence[int]) -> Tensor:
    """Average pooling that leaves the padding out of each mean."""
    pool = getattr(F, f"avg_pool{len(spans)}d")
    inside = pad_same(torch.ones_like(x[:1, :1]), spans, strides)
    return pool(pad_same(x, spans, strides), spans, strides) / pool(inside, spans, strides)


def centre_crop(x: Tensor, size: Sequence[int]) -> Tensor:
    top, left = ((have - want) // 2 for have, want in zip(x.shape[2:], size, strict=True))
    return x[..., top : top + size[0], left : left + size[1]]


def resize(x: Tensor, size: Sequence[int], mode: str, keep_aspect: bool, antialias: bool = False) -> Tensor:
    if keep_aspect:
        height, width = x.shape[2:]
        x = centre_crop(x, (min(height, width * size[0] // size[1]), min(width, height * size[1] // size[0])))
    return F.interpolate(x, size, mode=mode, antialias=antialias)


def centre_crop_or_resize(x: Tensor, size: Sequence[int]) -> Tensor:
    fits = all(have >= want for have, want in zip(x.shape[2:], size, strict=True))
    return centre_crop(x, size) if fits else resize(x, size, "bilinear", keep_aspect=True)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.reshape(x.shape[0], *shape)


def repeat(x: Tensor, count: int) -> Tensor:
    return x.unsqueeze(1).expand(-1, count, -1)


def general_relu(x: Tensor, top: float | None, slope: float, threshold: float) -> Tensor:
    above = x.clamp(max=math.inf if top is None else top)
    return torch.where(x > threshold, above, slope * (x - threshold))


def hard_sigmoid_of_keras_2(x: Tensor) -> Tensor:
    return F.hardtanh(0.2 * x + 0.5, 0.0, 1.0)


def combine(*values: Tensor, operation: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    return functools.reduce(operation, values)


def average(*values: Tensor) -> Tensor:
    return functools.reduce(torch.add, values) / len(values)


def concatenate(*values: Tensor, dim: int) -> Tensor:
    return torch.cat(values, dim)
