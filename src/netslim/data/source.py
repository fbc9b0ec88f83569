"""The one batch source that every verb reads, and the views that narrow or convert it."""

import abc
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from netslim.calls import Inputs, rebatch
from netslim.errors import NetslimError

Indices = Tensor | Sequence[int]
Preprocessing = dict[str, Any]
"""JSON values that say how raw data becomes a model's inputs. docs/data.md lists the keys."""


class Batch(NamedTuple):
    inputs: Inputs
    labels: Tensor | None


class Raw(NamedTuple):
    """What a file holds, in the forms that a user could have passed."""

    inputs: Any
    labels: Any = None
    classes: list[str] | None = None
    """For numeric labels, their names. For labels that are names, more classes that other splits have."""
    columns: list[str] | None = None
    """The headings of a table of numbers."""


class Source(abc.ABC):
    """Samples that come out in batches, on the CPU. A subclass gives `__len__` and `take`."""

    name: str = "the data"
    """Where the samples come from, for messages."""
    labelled: bool = False
    labels: Tensor | None = None
    """Every label, if they are known without reading the inputs."""
    classes: list[str] | None = None
    preprocessing: Preprocessing = {}  # noqa: RUF012  (replaced, never edited)
    repeatable: bool = True
    """Whether sample i has the same inputs at each read."""
    streamed: bool = False
    """Whether reading only goes forwards, so that `take` and the first `len` each cost a pass."""
    reshuffles: bool = False
    """Whether a stream's samples differ from pass to pass, so that a position names no sample."""
    by_name: bool = False
    """Whether the labels are only places in `classes`, in an order that no one chose."""
    lazy: bool = False
    """Whether samples are read on demand, so that a faulty one has not been seen yet."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def take(self, indices: Indices) -> Batch:
        """These samples as one batch."""

    def batches(self, batch_size: int, order: Indices | None = None) -> Iterator[Batch]:
        """One pass over every sample, or over those in `order`. The last batch may be short."""
        return map(self.take, chunks(range(len(self)) if order is None else order, batch_size))

    @functools.cached_property
    def lengths(self) -> Tensor | None:
        """Tokens in each sample, where a batch is only as long as its longest: like lengths batch best."""
        return None if self.streamed else self.lengths_of(range(len(self)))

    def lengths_of(self, indices: Indices) -> Tensor | None:
        return None

    def subset(self, indices: Indices) -> "Source":
        return Subset(self, as_index(indices))

    def sample(self, count: int, seed: int = 0) -> "Source":
        """At most `count` samples, drawn without replacement."""
        index = shuffled(len(self), seed)[:count]
        return self.subset(index.sort().values if self.streamed else index)

    def split(self, share: float, seed: int = 0) -> tuple["Source", "Source"]:
        """`(rest, held_out)`, with `share` of the samples held out and at least one in each."""
        if self.reshuffles:
            raise NetslimError(
                f"Cannot hold out a share of {self.name}: it yields other samples at each pass, so held-out "
                "ones would be trained on. Pass separate data as validation=."
            )
        if not 0 < share < 1 or len(self) < 2:
            raise NetslimError(
                f"Cannot hold out {share} of the {len(self)} samples in {self.name}. "
                "Give a share between 0 and 1, and at least two samples."
            )
        order, count = shuffled(len(self), seed), min(max(round(share * len(self)), 1), len(self) - 1)
        return self.subset(order[count:].sort().values), self.subset(order[:count].sort().values)

    def head(self, count: int) -> Batch:
        """The first `count` samples, or all if there are fewer."""
        return self.take(range(min(count, len(self))))

    def example(self, size: int = 1) -> Inputs:
        """The inputs of the first `size` samples, repeated if there are fewer."""
        if self.streamed:
            return rebatch(self.head(size).inputs, size)
        return self.take([index % len(self) for index in range(size)]).inputs

    def unlabelled(self) -> "Source":
        return Mapped(self, lambda batch: Batch(batch.inputs, None), labelled=False, labels=None)

    def __repr__(self) -> str:
        count = "a stream of" if self.streamed else f"{len(self):,}"
        return f"Source({count} {'labelled' if self.labelled else 'unlabelled'} samples from {self.name})"


class View(Source):
    """A source that reads another, and has its attributes unless `changes` replace them."""

    def __init__(self, base: Source, **changes: Any) -> None:
        self.base = base
        for key in Source.__annotations__:
            setattr(self, key, changes.get(key, getattr(base, key)))


class Subset(View):
    def __init__(self, base: Source, index: Tensor) -> None:
        super().__init__(base, labels=None if base.labels is None else base.labels[index])
        self.index = index

    def __len__(self) -> int:
        return len(self.index)

    def take(self, indices: Indices) -> Batch:
        return self.base.take(self.index[as_index(indices)])

    def lengths_of(self, indices: Indices) -> Tensor | None:
        return self.base.lengths_of(self.index[as_index(indices)])

    def batches(self, batch_size: int, order: Indices | None = None) -> Iterator[Batch]:
        return self.base.batches(batch_size, self.index if order is None else self.index[as_index(order)])


class Mapped(View):
    """Another source with `convert` applied to each batch."""

    def __init__(self, base: Source, convert: Callable[[Batch], Batch], **changes: Any) -> None:
        super().__init__(base, **changes)
        self.convert = convert

    def __len__(self) -> int:
        return len(self.base)

    def take(self, indices: Indices) -> Batch:
        return self.convert(self.base.take(indices))

    def lengths_of(self, indices: Indices) -> Tensor | None:
        return self.base.lengths_of(indices)

    def batches(self, batch_size: int, order: Indices | None = None) -> Iterator[Batch]:
        return map(self.convert, self.base.batches(batch_size, order))

    def head(self, count: int) -> Batch:
        return self.convert(self.base.head(count))


def as_index(indices: Indices) -> Tensor:
    if isinstance(indices, range):
        return torch.arange(indices.start, indices.stop, indices.step) if indices else as_index([])
    return torch.as_tensor(indices, dtype=torch.long, device="cpu")


def chunks(indices: Indices, size: int) -> Iterator[Indices]:
    if size < 1:
        raise NetslimError(f"batch_size={size} holds no samples. Give 1 or more.")
    return (indices[start : start + size] for start in range(0, len(indices), size))


def shuffled(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))
