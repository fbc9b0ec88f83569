"""Sources that read one sample at a time: data sets, loaders, streams, and lists of files or sentences."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import data as torch_data

from netslim.calls import map_tensors, tensors
from netslim.data.arrays import as_tensor
from netslim.data.collate import Collate
from netslim.data.source import Batch, Indices, Source, View, as_index, chunks
from netslim.errors import NetslimError


class Listed(Source):
    """Image files, images or sentences in a list, with their labels in a tensor."""

    lazy = True

    def __init__(self, items: Sequence[Any], labels: Tensor | None, collate: Collate) -> None:
        if labels is not None and len(labels) != len(items):
            raise NetslimError(
                f"{collate.name} has {len(items)} inputs and {len(labels)} labels. Give one label for each."
            )
        self.items, self.collate, self.name = items, collate, collate.name
        self.labels, self.labelled = labels, labels is not None

    def __len__(self) -> int:
        return len(self.items)

    def take(self, indices: Indices) -> Batch:
        index = as_index(indices)
        inputs = self.collate.inputs([self.items[place] for place in index.tolist()])
        return Batch(inputs, None if self.labels is None else self.labels[index])

    def lengths_of(self, indices: Indices) -> Tensor | None:
        return self.collate.lengths([self.items[place] for place in as_index(indices).tolist()])


class Indexed(Source):
    """Anything with a length and samples by index."""

    lazy = True

    def __init__(self, dataset: Any, collate: Collate, workers: Mapping[str, Any]) -> None:
        self.dataset, self.collate, self.workers, self.name = dataset, collate, workers, collate.name

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, indices: Indices) -> Batch:
        places = as_index(indices).tolist()
        many = getattr(self.dataset, "__getitems__", None)
        return self.collate(many(places) if many else [self.dataset[place] for place in places])

    def batches(self, batch_size: int, order: Indices | None = None) -> Iterator[Batch]:
        if not self.workers:
            return super().batches(batch_size, order)
        places = range(len(self)) if order is None else as_index(order).tolist()
        # Workers' seeds come from the global generator only if augmentation needs new ones at each pass.
        loader = torch_data.DataLoader(
            self.dataset,
            batch_sampler=[list(chunk) for chunk in chunks(places, batch_size)],
            collate_fn=self.collate,
            generator=torch.Generator() if self.repeatable else None,
            **self.workers,
        )
        return iter(loader)


class Cached(View):
    """Keeps what a slow but repeatable source gives, so that later passes cut batches from one tensor."""

    def __init__(self, base: Source, like: Batch) -> None:
        super().__init__(base)
        self.store = map_tensors(lambda tensor: tensor.new_empty(len(base), *tensor.shape[1:]), like)
        self.known = torch.zeros(len(base), dtype=torch.bool)

    def __len__(self) -> int:
        return len(self.base)

    def take(self, indices: Indices) -> Batch:
        index = as_index(indices)
        if len(missing := index[~self.known[index]]):
            for kept, fresh in zip(tensors(self.store), tensors(self.base.take(missing)), strict=True):
                kept[missing] = fresh
            self.known[missing] = True
        return map_tensors(lambda tensor: tensor.index_select(0, index), self.store)


class Stream(Source):
    """Samples that can only be read from the start. `samples()` begins a pass."""

    streamed, lazy, repeatable = True, True, False

    def __init__(self, samples: Callable[[], Iterable[Any]], collate: Collate) -> None:
        self.samples, self.collate, self.name = samples, collate, collate.name
        self.count: int | None = None

    def __len__(self) -> int:
        if self.count is None:
            self.count = sum(1 for _ in self.samples())
        return self.count

    def _at(self, places: list[int]) -> Iterator[tuple[int, Any]]:
        wanted = torch.bincount(as_index(places)).numpy()
        for (place, sample), times in zip(enumerate(self.samples()), wanted, strict=False):
            yield from itertools.repeat((place, sample), times)

    def take(self, indices: Indices) -> Batch:
        places = as_index(indices).tolist()
        found = dict(self._at(places))
        return self.collate([found[place] for place in places])

    def head(self, count: int) -> Batch:
        return self.collate(list(itertools.islice(self.samples(), count)))

    def batches(self, batch_size: int, order: Indices | None = None) -> Iterator[Batch]:
        """As for any source, but the samples that `order` names come in the stream's own order."""
        chosen = self.samples() if order is None else (each for _, each in self._at(as_index(order).tolist()))
        samples = iter(chosen)
        while group := list(itertools.islice(samples, batch_size)):
            yield self.collate(group)


def is_batch(item: Any, collate: Collate) -> bool:
    """Whether an iterable's item is a whole batch: it has a label for each row, or the axes of one."""
    inputs, labels = collate.separate(item)
    first = next(iter(inputs.values()), None) if isinstance(inputs, Mapping) else inputs
    shape, label_shape = (tuple(getattr(each, "shape", ())) for each in (first, labels))
    if labels is not None:
        if len(shape) == 3 and label_shape == (3,) and as_tensor(labels, collate.name).is_floating_point():
            return False  # one colour image, with three targets
        return 0 < len(label_shape) < len(shape) and label_shape[0] == shape[0]
    return len(shape) == (2 if isinstance(inputs, Mapping) and "input_ids" in inputs else 4)


def unbatch(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping):
        return (dict(zip(batch, row, strict=True)) for row in zip(*map(unbatch, batch.values()), strict=True))
    if isinstance(batch, tuple | list) and not isinstance(batch[0], str):
        return zip(*map(unbatch, batch), strict=True)
    return iter(batch)
