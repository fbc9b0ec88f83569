"""The PyTorch module that a Keras model becomes, and the builder that layers add their steps to."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from netslim.errors import NetslimError

Shape = tuple[int | None, ...]
MAX_VALUES = 2**28
"""The most values that one sample may have at any layer. An 8K image has a third of that."""


def allowed(sizes: list[int]) -> list[int]:
    """`sizes`, which a file only claims, unless a tensor of them would be too large to make."""
    if math.prod(sizes) > MAX_VALUES:
        raise NetslimError(
            f"it claims tensors of {math.prod(sizes):,} values, over the limit of {MAX_VALUES:,}."
        )
    return sizes


class KerasModel(nn.Module):
    """Ordinary layers under their Keras names. Inputs and outputs keep Keras's layout and structure.

    Inside, images are channels-first, as PyTorch's layers want them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.input_shapes: dict[str, Shape] = {}
        self.preprocessing: dict[str, Any] = {}
        # The inputs fill the first slots and each step the next: (a layer's name or a function, its slots).
        self.steps: list[tuple[str | Callable[..., Tensor], tuple[int, ...]]] = []
        self.output_slots: Any = None

    def forward(self, x: Tensor | None = None, *others: Tensor, **named: Tensor) -> Any:
        inputs = () if x is None else (x, *others)
        given = dict(zip(self.input_shapes, inputs, strict=False)) | named
        if len(inputs) + len(named) != len(self.input_shapes) or set(given) != set(self.input_shapes):
            raise NetslimError(
                f"This Keras model takes the inputs {list(self.input_shapes)}. Pass each once."
            )
        slots = {
            i: _fitted(name, given[name], shape) for i, (name, shape) in enumerate(self.input_shapes.items())
        }
        last_read = {slot: step for step, (_, reads) in enumerate(self.steps) for slot in reads}
        last_read |= dict.fromkeys(pytree.tree_leaves(self.output_slots), -1)
        for step, (operation, reads) in enumerate(self.steps):
            function = self.get_submodule(operation) if isinstance(operation, str) else operation
            slots[len(given) + step] = function(*(slots[slot] for slot in reads))
            slots = {slot: value for slot, value in slots.items() if last_read.get(slot) != step}
        return pytree.tree_map(slots.__getitem__, self.output_slots)


def _fitted(name: str, x: Tensor, shape: Shape) -> Tensor:
    if shape[-1] == 1 and x.dim() == len(shape) - 1:  # Keras adds a missing channel axis too
        x = x.unsqueeze(-1)
    sizes = zip(shape[1:], x.shape[1:], strict=False)
    if x.dim() != len(shape) or any(size is not None and size != given for size, given in sizes):
        raise NetslimError(
            f"Input {name!r} of this Keras model has shape {shape}, but got {tuple(x.shape)}. "
            "Pass inputs as Keras takes them, with the channels last."
        )
    return x


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the model being built. `moved`: the axis that Keras has last is here the second."""

    slot: int
    sample: Tensor
    moved: bool

    def axis(self, keras_axis: int) -> int:
        rank = self.sample.dim()
        axis = keras_axis % rank
        return axis if not self.moved or axis == 0 else 1 if axis == rank - 1 else axis + 1


class Builder:
    """Adds steps to a model, and runs each on a sample so that later layers know their input's shape."""

    def __init__(self, shapes: dict[str, Shape]) -> None:
        self.model = KerasModel()
        self.model.input_shapes = shapes
        self.fixed = all(None not in shape[1:] for shape in shapes.values())
        self.inputs = [
            Value(slot, torch.zeros(1, *allowed([size or 256 for size in shape[1:]])), False)
            for slot, shape in enumerate(shapes.values())
        ]
        self.scope: tuple[str, ...] = ()
        self._names: dict[tuple[str, ...], str] = {}
        self._twins: dict[Value, Value] = {}

    def call(self, function: Callable[..., Tensor], *values: Value, **options: Any) -> Value:
        """Apply a function. The result has the layout of the first value."""
        function = functools.partial(function, **options)
        return self._step(function, function, values)

    def layer(self, module: nn.Module, x: Value, suffix: str = "") -> Value:
        """Apply a module, named after the Keras layer in scope. A layer that is called twice stays one."""
        path = (*self.scope[:-1], self.scope[-1] + suffix)
        parent: nn.Module = self.model
        for depth in range(1, len(path) + 1):
            if path[:depth] not in self._names:
                name = re.sub(r"\W", "_", path[depth - 1])
                while hasattr(parent, name):
                    name += "_"
                parent.add_module(name, module.eval() if depth == len(path) else nn.Module())
                self._names[path[:depth]] = name
            parent = parent.get_submodule(self._names[path[:depth]])
        name = ".".join(self._names[path[: depth + 1]] for depth in range(len(path)))
        return self._step(name, parent, (x,))

    def laid_out(self, x: Value, moved: bool) -> Value:
        """`x` with its channels second if `moved`, and else as Keras has it."""
        if x.moved == moved or x.sample.dim() < 3:
            return dataclasses.replace(x, moved=False) if x.moved and not moved else x
        if x not in self._twins:
            inner = range(1, x.sample.dim())
            order = (0, inner[-1], *inner[:-1]) if moved else (0, *inner[1:], 1)
            self._twins[x] = dataclasses.replace(self.call(torch.permute, x, dims=order), moved=moved)
        return self._twins[x]

    def _step(self, operation: Any, function: Callable[..., Tensor], values: tuple[Value, ...]) -> Value:
        with torch.no_grad():
            sample = function(*(value.sample for value in values))
        self.model.steps.append((operation, tuple(value.slot for value in values)))
        return Value(
            len(self.inputs) + len(self.model.steps) - 1, sample, values[0].moved and sample.dim() > 2
        )
