"""A deployed file, called like the model it came from."""

import abc
import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from netslim.calls import Inputs, arguments
from netslim.errors import NetslimError, brief
from netslim.graph.sizes import evaluate
from netslim.stored import check_version

FORMAT = 1
METADATA_KEY = "netslim"

Arrays = list[np.ndarray]


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or output of a file. A size of None can vary; a scale marks a quantized port."""

    name: str
    shape: tuple[int | None, ...]
    dtype: np.dtype
    scale: float = 0.0
    zero_point: int = 0

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether samples of this shape fit, whatever their number."""
        return len(shape) == len(self.shape) and all(
            size in (None, given) for size, given in zip(self.shape[1:], shape[1:], strict=True)
        )

    def encode(self, values: np.ndarray) -> np.ndarray:
        if self.scale and values.dtype != self.dtype:
            limits = np.iinfo(self.dtype)
            values = np.clip(np.rint(values / self.scale) + self.zero_point, limits.min, limits.max)
        return np.asarray(values, self.dtype, order="C")

    def decode(self, values: np.ndarray) -> np.ndarray:
        return (
            (values.astype(np.float32) - self.zero_point) * np.float32(self.scale) if self.scale else values
        )

    def __str__(self) -> str:
        return f"{self.name} ({', '.join('any' if size is None else str(size) for size in self.shape)})"


def leaves(inputs: Any) -> list[tuple[str | None, Any]]:
    """A call's values in order, each with the name its keyword gives it, or None if it is positional."""
    args, kwargs = arguments(inputs)
    named = pytree.tree_flatten_with_path(kwargs)[0]
    return [(None, leaf) for leaf in pytree.tree_leaves(args)] + [(name_of(at), leaf) for at, leaf in named]


def name_of(path: Sequence[Any]) -> str:
    """A place in a nested structure, as an identifier."""
    return "_".join(str(step).strip("[].'") for step in path)


def array_of(value: Tensor | np.ndarray) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def read_versioned(text: str | bytes | Literal[False] | None, path: Path) -> dict[str, Any]:
    """What netslim noted in or beside a file. Files from other tools have nothing."""
    notes = json.loads(text) if isinstance(text, str | bytes) else {}
    check_version(notes.get("format", FORMAT), FORMAT, path)
    return notes


class Runner(abc.ABC):
    """A file in its runtime. It takes and returns float tensors in the model's own structure and layout.

    Fixed batch sizes, int8 inputs and outputs, and channels-last images are handled here. A runtime's
    subclass fills in the ports and `notes` and implements `run`.
    """

    inputs: list[Port]
    outputs: list[Port]
    notes: dict[str, Any]

    def __init__(self, path: Path, threads: int | None) -> None:
        self.path = path
        self.threads = threads
        self.preprocessing: dict[str, Any] = {}

    @abc.abstractmethod
    def run(self, feeds: Arrays) -> Arrays:
        """One call of the runtime, on arrays exactly as the ports describe them."""

    @property
    def files(self) -> list[Path]:
        """The files that the runtime reads."""
        return [self.path]

    @property
    def input_shapes(self) -> dict[str, tuple[int | None, ...]]:
        return {port.name: port.shape for port in self.inputs}

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @property
    def peak_ram(self) -> int | None:
        """Bytes of working memory on a microcontroller, for formats that run on one."""
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arrays = self.arrange(leaves(args) + leaves(kwargs))
        results = [torch.from_numpy(result) for result in self.compute(arrays)]
        if (mask := kwargs.get("attention_mask")) is not None and mask.ndim == 2:  # undo `_pad_tokens`
            padded = mask.shape[1] + self._missing_tokens({"attention_mask": mask})
            results = [y[:, : mask.shape[1]] if y.dim() > 2 and y.shape[1] == padded else y for y in results]
        named = {port.name: result for port, result in zip(self.outputs, results, strict=True)}
        if "outputs" in self.notes:
            return _fill(self.notes["outputs"], named)
        return results[0] if len(results) == 1 else named

    def compute(self, arrays: Arrays) -> Arrays:
        """The outputs, in port order, for any number of samples."""
        try:
            parts = [self.run(feeds) for feeds in self.feeds(arrays)]
        except Exception as error:  # each runtime has its own exception classes
            shapes = ", ".join(str(array.shape) for array in arrays)
            raise NetslimError(
                f"{self.path.name} failed on inputs of shape {shapes}: {brief(error)}. "
                "Give it inputs like those it was exported with."
            ) from error
        results = parts[0]
        if self._fixed_batch(arrays):
            if any(result.shape[:1] != self.inputs[0].shape[:1] for result in results):
                raise NetslimError(
                    f"{self.path.name} has a fixed batch and an output that is not per sample. "
                    f"Give it batches of {self.inputs[0].shape[0]}."
                )
            results = [np.concatenate(pieces)[: len(arrays[0])] for pieces in zip(*parts, strict=True)]
        moved = self.notes.get("channels_last", ())
        return [
            np.moveaxis(port.decode(result), -1, 1) if port.name in moved else port.decode(result)
            for port, result in zip(self.outputs, results, strict=True)
        ]

    def prepare(self, inputs: Inputs) -> Callable[[], Any]:
        """A call with the conversions done beforehand, so that a timer sees only the runtime."""
        arrays = self.arrange(leaves(inputs))
        self.compute(arrays)
        calls = self.feeds(arrays)
        return lambda: [self.run(feeds) for feeds in calls]

    def arrange(self, values: list[tuple[str | None, Any]]) -> Arrays:
        """One array for each input port, in the port's layout."""
        given = [(name, array_of(value)) for name, value in values if isinstance(value, Tensor | np.ndarray)]
        constants = sorted(
            repr(x) for _, x in values if x is not None and not isinstance(x, Tensor | np.ndarray)
        )
        if constants and constants != (built_in := self.notes.get("constants", [])):
            raise NetslimError(
                f"{self.path.name} was exported with the arguments {built_in} built in, "
                f"not {constants}. Export it again with these."
            )
        # A keyword stays valid when the port was given another name.
        renamed = self.notes.get("keywords", {})
        unnamed = (port.name for port in self.inputs)
        by_name = {renamed.get(name, name) or next(unnamed, ""): array for name, array in given}
        if len(given) == len(self.inputs) == 1:
            by_name = {self.inputs[0].name: given[0][1]}
        if len(given) != len(self.inputs) or set(by_name) != {port.name for port in self.inputs}:
            raise NetslimError(
                f"{self.path.name} takes {', '.join(map(str, self.inputs))}, but got "
                f"{[name or tuple(array.shape) for name, array in given]}. Pass exactly those inputs."
            )
        padding = self._missing_tokens(by_name)
        arrays = [self._oriented(port, _pad_tokens(by_name[port.name], padding)) for port in self.inputs]
        self._check_conditions(arrays)
        return arrays

    def _missing_tokens(self, by_name: dict[str, np.ndarray]) -> int:
        """How far a batch of sentences falls short of a fixed length. A mask hides the padding."""
        mask = next((port for port in self.inputs if port.name == "attention_mask"), None)
        if mask is None or len(mask.shape) != 2 or by_name[mask.name].ndim != 2:
            return 0
        return max((mask.shape[1] or 0) - by_name[mask.name].shape[1], 0)

    def _check_conditions(self, arrays: Arrays) -> None:
        for condition in self.notes.get("conditions", ()):
            axes = zip(self.notes["axes"], arrays, strict=True)
            sizes = {name: array.shape[int(axis)] for free, array in axes for axis, name in free.items()}
            if evaluate(condition, sizes) is False:
                raise NetslimError(
                    f"{self.path.name} is right only where {condition}, but got {sizes}. "
                    "Export the model again with an example like this input."
                )

    def feeds(self, arrays: Arrays) -> list[Arrays]:
        """The inputs of each call of `run`. A fixed batch is filled up by repeating samples."""
        arrays = [port.encode(array) for port, array in zip(self.inputs, arrays, strict=True)]
        size = self._fixed_batch(arrays)
        if not size:
            return [arrays]
        count = len(arrays[0])
        batches = [np.arange(start, start + size) % count for start in range(0, count, size)]
        return [[x[rows] if x.shape[:1] == (count,) else x for x in arrays] for rows in batches]

    def _fixed_batch(self, arrays: Arrays) -> int | None:
        """The file's batch size, if it has one and these arrays have another."""
        size = self.inputs[0].shape[0] if self.inputs[0].shape else None
        return size if size and size != len(arrays[0]) else None

    def _oriented(self, port: Port, array: np.ndarray) -> np.ndarray:
        layouts = [array]
        if array.ndim > 2 and port.name in self.notes.get("channels_last", ()):
            layouts = [np.moveaxis(array, 1, -1), array]
        elif array.ndim == 4:
            layouts += [np.moveaxis(array, 1, -1), np.moveaxis(array, -1, 1)]
        if array.dtype.kind == "f" and port.dtype.kind in "iu" and not port.scale and (array % 1).any():
            raise NetslimError(f"{self.path.name} takes whole numbers for {port}. Pass them unscaled.")
        for layout in layouts:
            if port.fits(layout.shape):
                return layout
        raise NetslimError(
            f"{self.path.name} takes {port}, but got shape {array.shape}. "
            "Resize the inputs, or export the model again with an example of this shape."
        )

    def __repr__(self) -> str:
        return f"{self.path.name}: {', '.join(map(str, self.inputs))} -> {', '.join(map(str, self.outputs))}"


def _pad_tokens(array: np.ndarray, count: int) -> np.ndarray:
    return np.pad(array, ((0, 0), (0, count))) if count and array.ndim == 2 else array


def _fill(template: Any, named: dict[str, Tensor]) -> Any:
    if isinstance(template, dict):
        return {key: _fill(item, named) for key, item in template.items()}
    if isinstance(template, list):
        return tuple(_fill(item, named) for item in template)
    return named.get(template)
