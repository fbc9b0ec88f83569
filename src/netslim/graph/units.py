"""The two things that the analysis holds for each tensor.

A *unit* is one channel, feature or head, and a *unit axis* is an axis that counts them.

- A *label* tensor has a tensor's rank, its full size on unit axes and size 1 elsewhere. In the labels
  called `known`, a number says that the unit holds this constant at every position, for every input,
  and NaN says that it is live.
- A `Keep` lists the surviving indices of each axis that loses any.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Index = NDArray[np.int64]
Keep = dict[int, Index]
Merge = Callable[[Tensor, int], Tensor]
"""Reduces labels along an axis to size 1, for an operator that mixes the units there."""

GATHER_MACS = 24
"""Copying an element by index takes about as long as this many multiply-accumulates in a layer."""


def live(rank: int) -> Tensor:
    return torch.full([1] * rank, math.nan, dtype=torch.float64)


def agree(known: Tensor, axis: int) -> Tensor:
    """The constant that all units along `axis` share, else NaN."""
    first = known.narrow(axis, 0, 1)
    return torch.where((known == first).all(axis, keepdim=True), first, math.nan)


def only(labels: Tensor, axes: Iterable[int], merge: Merge) -> Tensor:
    """Merge away every unit axis but `axes`."""
    for axis in set(unit_axes(labels)) - set(axes):
        labels = merge(labels, axis)
    return labels


def unit_axes(labels: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(labels.shape) if size > 1]


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    return vector.reshape([-1 if a == axis else 1 for a in range(rank)])


def select(labels: Tensor, keep: Mapping[int, Index]) -> Tensor:
    for axis, index in keep.items():
        if labels.shape[axis] > 1:
            labels = labels.index_select(axis, torch.as_tensor(index, device=labels.device))
    return labels


def indices(keep: Mapping[int, Index], axis: int, shape: Sequence[int]) -> Index:
    return keep[axis] if axis in keep else np.arange(shape[axis])


def narrowed(keep: Mapping[int, Index], shape: Sequence[int]) -> Keep:
    """`keep` without the axes that it leaves as they are."""
    return {axis: index for axis, index in keep.items() if not np.array_equal(index, np.arange(shape[axis]))}


def union(a: Keep, b: Keep) -> Keep:
    return {axis: np.union1d(a[axis], b[axis]) for axis in a if axis in b}


def doubles(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()
