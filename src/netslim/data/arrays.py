"""Data that is already in memory: batches are cut from one tensor."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from netslim.calls import map_tensors, tensors
from netslim.data.source import Batch, Indices, Source, as_index
from netslim.errors import NetslimError, brief


class Arrays(Source):
    """A tensor, or a tuple or dict of tensors, whose first dimension counts the samples."""

    def __init__(self, inputs: Any, labels: Tensor | None, name: str = "the data") -> None:
        self.inputs, self.labels, self.labelled, self.name = inputs, labels, labels is not None, name
        counts = [len(tensor) if tensor.dim() else 0 for tensor in tensors((inputs, labels))]
        if len(set(counts)) > 1:
            raise NetslimError(
                f"The arrays in {name} hold different numbers of samples: {counts}. "
                "Give inputs and labels the same first dimension."
            )
        self.count = counts[0] if counts else 0

    def __len__(self) -> int:
        return self.count

    def take(self, indices: Indices) -> Batch:
        if isinstance(indices, range) and indices.step == 1:
            # A copy, since a model that works in place would otherwise change the user's data.
            def cut(tensor: Tensor) -> Tensor:
                return tensor[indices.start : indices.stop].clone()
        else:
            index = as_index(indices)

            def cut(tensor: Tensor) -> Tensor:
                return tensor.index_select(0, index)

        inputs = cut(self.inputs) if isinstance(self.inputs, Tensor) else map_tensors(cut, self.inputs)
        return Batch(inputs, None if self.labels is None else cut(self.labels))


def as_tensor(values: Any, name: str) -> Tensor:
    """An array of any usual kind as a CPU tensor, sharing its memory where torch can."""
    if isinstance(values, Tensor):
        return values.detach().cpu()
    try:
        array = np.asarray(values)
        if array.dtype == object:  # as pandas gives for mixed columns
            array = np.array(array.tolist())
        if array.dtype.kind == "u" and array.itemsize > 1:  # torch has few operators for these
            array = array.astype(np.int64 if array.itemsize > 2 else np.int32)
        if not array.dtype.isnative or min(array.strides, default=0) < 0:
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        with warnings.catch_warnings(action="ignore"):  # read-only arrays: we never write to them
            return torch.from_numpy(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise NetslimError(
            f"Cannot read {name} as an array of numbers: {brief(error).split('. ')[0]}. "
            "Give samples of one shape, or a DataLoader whose collate_fn pads them."
        ) from error


def as_tensors(inputs: Any, name: str) -> Any:
    """An array, or a tuple or dict of them, as tensors."""
    if isinstance(inputs, Mapping):
        return {key: as_tensor(value, f"{key!r} in {name}") for key, value in inputs.items()}
    if isinstance(inputs, tuple):
        return tuple(as_tensor(value, name) for value in inputs)
    return as_tensor(inputs, name)
