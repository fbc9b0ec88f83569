"""Every form of data that users pass, turned into one source."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data as torch_data

from netslim.calls import tensors
from netslim.data import events, images, keys, paths, probe, splits, tables
from netslim.data.arrays import Arrays, as_tensors
from netslim.data.collate import Collate
from netslim.data.datasets import Cached, Indexed, Listed, Stream, is_batch, unbatch
from netslim.data.events_source import EventSource
from netslim.data.labels import read_labels, vocabulary
from netslim.data.prepare import prepare, refuse_nan
from netslim.data.source import Batch, Raw, Source
from netslim.data.transforms import repeats, same, transformed
from netslim.errors import NetslimError, brief

CACHE_BYTES = 2**30

_KEPT_WITH_TRANSFORM = ("classes", "class_ids", "columns", "tokenizer")


def as_source(
    data: Any,
    *,
    transform: Callable[[Any], Any] | None = None,
    split: str = "train",
    model: Any = None,
    learning: bool = False,
) -> Source:
    """`data` as a source of batches that are ready for `model`. A source passes through.

    `transform` takes one sample's inputs and replaces the model's own preprocessing. `split` chooses the
    part of data that has several. A model that is `learning` takes on the data's class names and scale.
    """
    if events.takes_events(model):
        return events.for_model(data, model, split, transform, learning)
    name = "the data"
    if isinstance(data, str | os.PathLike):
        data, name = paths.read(data, split)
        if isinstance(data, EventSource) and "size" in probe.record_of(model):
            raise NetslimError(f"{name} holds events, and the model takes images. Use an Event-SSM.")
    else:
        data = _part_of(data, split, name)
    if isinstance(data, Source):
        return data

    record = probe.record_of(model)
    decoding = probe.image_shape(model) | record
    collate = Collate(name, decoding, probe.argument_names(model), probe.arity(model), transform)
    with probe.private_random():
        try:
            if _is_array(data) and hasattr(data, "columns"):
                data = _from_frame(data, collate)
            if isinstance(data, Raw) and data.columns:
                data = tables.in_known_order(data, record.get("columns"), name, learning)
                record |= {"columns": data.columns}
            source = _open(data, collate)
            head = _head(source)
        except NetslimError:
            raise
        except Exception as error:  # from the user's data set or transform
            raise NetslimError(
                f"Reading the first samples of {name} raised {type(error).__name__}: {brief(error)}. "
                "Check the data set, and that a transform takes one sample's inputs."
            ) from error
        if transform and not _raw_pixels(head.inputs):
            kept = {key: record[key] for key in _KEPT_WITH_TRANSFORM if key in record}
            record = kept | {"transform": " ".join(repr(transform).split())}
        return prepare(source, head, model, record, learning and name == "the data", learning)


def own_validation(
    data: Any, *, transform: Callable[[Any], Any] | None = None, model: Any = None
) -> Source | None:
    """The validation split that `data` holds beside its training split, if any. Never its test split."""
    found = paths.splits_of(data) if isinstance(data, str | os.PathLike) else set()
    if isinstance(data, Mapping):
        found = {splits.within(str(key))[0] for key in data}
    if not {"train", "validation"} <= found:
        return None
    return as_source(data, transform=transform, split="validation", model=model)


def _part_of(data: Any, split: str, name: str) -> Any:
    """The wanted split of data in memory that holds several; any other data as it is."""
    if isinstance(data, tuple) and len(data) == 2:
        if all(isinstance(part, tuple) and len(part) == 2 and _is_array(part[1]) for part in data):
            data = {"train": data[0], "test": data[1]}  # as Keras's `load_data` returns them
        elif all(isinstance(part, str | os.PathLike) and str(part).endswith(".npy") for part in data):
            return Raw(*(paths.read(part, split)[0].inputs for part in data))  # type: ignore[union-attr]
    if not isinstance(data, Mapping):
        return data
    if keys.has_splits(data):
        return keys.from_keys(data, split, name)
    parts = {splits.named(str(key)): key for key in data if splits.named(str(key))}
    if "train" in parts or 0 < len(parts) == len(data):
        return data[splits.choose(parts, split, name)[1]]
    return data


def _raw_pixels(inputs: Any) -> bool:
    return isinstance(inputs, Tensor) and inputs.dtype == torch.uint8


def _head(source: Source) -> Batch:
    """Enough samples to tell their range and their labels' form."""
    if source.lazy:
        return source.head(16)
    size = sum(tensor.nbytes for tensor in tensors(source.head(1)))
    count = min(len(source), max(2**20 // max(size, 1), 8))
    return source.take(torch.linspace(0, len(source) - 1, count, dtype=torch.float64).long())


def _open(data: Any, collate: Collate) -> Source:
    if isinstance(data, Raw):
        return _from_parts(data, collate)
    if isinstance(data, torch_data.DataLoader):
        return _from_loader(data, collate)
    if isinstance(data, Mapping) or _is_array(data) or _is_pair(data):
        return _from_parts(Raw(*collate.separate(data)), collate)
    if isinstance(data, Iterator):
        data = list(data)  # it can be read only once, and every verb reads more often
    if isinstance(data, torch_data.IterableDataset) or not hasattr(data, "__getitem__"):
        if not isinstance(data, Iterable):
            raise NetslimError(
                f"Cannot use this {type(data).__name__} as data. Pass (inputs, labels), inputs alone, "
                "a Dataset, a DataLoader, a path or a data set's name."
            )
        return _from_stream(data, collate, {})
    if isinstance(data, list) and _are_sentence_pairs(data):
        return _from_parts(Raw(list(map(tuple, data))), collate)
    if isinstance(data, list | tuple) and data and is_batch(data[0], collate):
        data = [sample for batch in data for sample in unbatch(batch)]
    return _from_dataset(data, collate, {})


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, Image.Image)


def _is_pair(data: Any) -> bool:
    """Whether this is `(inputs, labels)` and not a few samples. Loaders yield such pairs as lists."""
    if isinstance(data, list) and len(data) == 2 and all(map(_is_array, data)):
        return len(data[0]) == len(data[1]) and data[0].shape != data[1].shape
    if isinstance(data, list) and len(data) == 2 and isinstance(data[1], list) and len(data[1]) > 2:
        return len(data[0]) == len(data[1]) and np.isscalar(data[1][0]) and np.ndim(data[0][0]) > 0
    return isinstance(data, tuple) and bool(data) and not isinstance(data[0], str)


def _are_sentence_pairs(rows: list[Any]) -> bool:
    """Whether each row is two texts, and not a text and its class: names are short, and they repeat."""
    if not rows or not all(
        isinstance(row, tuple | list) and list(map(type, row)) == [str, str] for row in rows
    ):
        return False
    seconds = {second for _, second in rows}
    wordy = 2 * sum(len(second.split()) > 2 for second in seconds) > len(seconds)
    return wordy and 2 * len(seconds) > len(rows) and not images.is_image(rows[0][0])


def _refuse_empty(empty: bool, name: str) -> None:
    if empty:
        raise NetslimError(f"There are no samples in {name}. Give at least one.")


def _from_frame(frame: Any, collate: Collate) -> Raw:
    """A pandas table: a column of labels, and either text or one vector of numbers a row."""
    columns, labels = collate.separate(dict(frame.items()))
    if any(map(_is_listed, columns.values())):
        return Raw(columns, labels)
    headed = all(isinstance(heading, str) for heading in columns)
    return Raw(frame[list(columns)], labels, columns=list(columns) if headed else None)


def _from_parts(raw: Raw, collate: Collate) -> Source:
    inputs, labels, classes, by_name = raw.inputs, None, raw.classes, False
    if raw.labels is not None:
        labels, classes, by_name = read_labels(raw.labels, classes, collate.name)
    if isinstance(inputs, Mapping) and any(map(_is_listed, inputs.values())):
        inputs = [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]
    source: Source
    if _is_listed(inputs):
        source = Listed(inputs if isinstance(inputs, list) else list(inputs), labels, collate)
        _settle_channels(source.items, collate)
        source.repeatable = not collate.transform or repeats(lambda: source.head(4))
    else:
        source = Arrays(as_tensors(inputs, collate.name), labels, collate.name)
        _refuse_empty(not len(source) or not all(map(Tensor.numel, tensors(source.inputs))), collate.name)
    refuse_nan(Batch(getattr(source, "inputs", ()), labels), collate.name, whole=True)
    source.classes, source.by_name = classes, by_name
    if collate.transform and isinstance(source, Arrays):
        return transformed(source, collate.transform, dataclasses.replace(collate, transform=None))
    return source


def _is_listed(inputs: Any) -> bool:
    """Whether these must be converted one by one: text, images, or rows of unequal length."""
    if isinstance(inputs, Tensor | Mapping | tuple) or getattr(inputs, "ndim", 1) != 1:
        return False
    first = next(iter(inputs), None) if isinstance(inputs, Iterable) else None
    if isinstance(first, str | os.PathLike | Image.Image | Mapping | tuple):
        return True
    return hasattr(first, "__len__") and len({np.shape(row) for row in inputs}) > 1


def _settle_channels(first: Iterable[Any], collate: Collate) -> None:
    """Where the model does not say, images are grey if the first ones all are."""
    found = [collate.content(item) for item in itertools.islice(first, 16)]
    pictures = [item for item in found if isinstance(item, images.ImageFile | Image.Image)]
    if pictures and "channels" not in collate.record:
        grey = all(images.open_image(picture, None).mode == "L" for picture in pictures)
        collate.record = collate.record | {"channels": 1 if grey else 3}


def _from_loader(loader: Any, collate: Collate) -> Source:
    """A loader's data set, `collate_fn`, subset and workers count. Its batch size and order do not."""
    options = ("num_workers", "worker_init_fn", "prefetch_factor", "multiprocessing_context", "timeout")
    workers = {key: getattr(loader, key) for key in options} if loader.num_workers else {}
    if loader.batch_sampler is None:  # the data set makes its own batches
        return _from_stream(loader, collate, {})
    transform = None
    if loader.collate_fn is not torch_data.default_collate:
        transform, collate.transform, collate.custom = collate.transform, None, loader.collate_fn
    source: Source
    if isinstance(loader.dataset, torch_data.IterableDataset):
        source = _from_stream(loader.dataset, collate, workers)
    else:
        source = _from_sampler(loader, collate, workers)
    return transformed(source, transform, dataclasses.replace(collate, custom=None)) if transform else source


def _from_sampler(loader: Any, collate: Collate, workers: Mapping[str, Any]) -> Source:
    # The loop shuffles and shards for itself. Any other sampler may be what keeps two splits apart.
    whole = (torch_data.SequentialSampler, torch_data.RandomSampler, torch_data.DistributedSampler)
    if loader.batch_size and isinstance(loader.sampler, whole):
        return _from_dataset(loader.dataset, collate, workers)
    places, again = (sorted(map(int, itertools.chain(*loader.batch_sampler))) for _ in range(2))
    if loader.batch_size and loader.drop_last:
        places, again = (sorted(map(int, loader.sampler)) for _ in range(2))
    _refuse_empty(not places, collate.name)
    if places == again:
        return _from_dataset(loader.dataset, collate, workers).subset(places)
    # It draws anew at each pass, as when it balances classes, so only a stream is faithful to it.
    batches = torch_data.DataLoader(
        loader.dataset, batch_sampler=loader.batch_sampler, collate_fn=_unchanged, **workers
    )
    return _from_samples(lambda: itertools.chain.from_iterable(batches), loader.dataset, collate)


def _from_dataset(dataset: Any, collate: Collate, workers: Mapping[str, Any]) -> Source:
    if not hasattr(dataset, "__len__"):
        return _from_stream(dataset, collate, {})
    _refuse_empty(not len(dataset), collate.name)
    if type(dataset) is torch_data.Subset:
        return _from_dataset(dataset.dataset, collate, workers).subset(dataset.indices)
    if type(dataset) is torch_data.TensorDataset and not collate.custom:
        return _from_parts(Raw(*collate.separate(dataset.tensors)), collate)
    source = Indexed(dataset, collate, workers)
    _describe(source, dataset, lambda: (dataset[place] for place in range(len(dataset))))
    source.repeatable = repeats(lambda: source.head(4))
    first = source.head(16)
    targets = getattr(dataset, "targets", None)  # torchvision's data sets list their labels
    if (
        isinstance(targets, list | Tensor | np.ndarray)
        and len(targets) == len(dataset)
        and not source.by_name
    ):
        plain = getattr(dataset, "target_transform", None) is None
        if plain and first.labels is not None and np.array_equal(targets[:16], first.labels):
            source.labels = torch.as_tensor(targets)
    # A data set that converts one array of its own, sample by sample, need not do so at every epoch.
    held = isinstance(getattr(dataset, "data", None), Tensor | np.ndarray) and not collate.custom
    size = sum(tensor[0].nbytes for tensor in tensors(first)) * len(dataset)
    return Cached(source, first) if held and source.repeatable and size <= CACHE_BYTES else source


def _unchanged(sample: Any) -> Any:
    return sample


def _from_stream(iterable: Any, collate: Collate, workers: Mapping[str, Any]) -> Source:
    if workers:
        iterable = torch_data.DataLoader(iterable, batch_size=None, collate_fn=_unchanged, **workers)
    first = next(iter(iterable), None)
    _refuse_empty(first is None, collate.name)
    if not collate.custom and is_batch(first, collate):
        return _from_samples(lambda: itertools.chain.from_iterable(map(unbatch, iterable)), iterable, collate)
    return _from_samples(lambda: iterable, iterable, collate)


def _from_samples(samples: Callable[[], Iterable[Any]], dataset: Any, collate: Collate) -> Source:
    source = Stream(samples, collate)
    _describe(source, dataset, samples)
    source.reshuffles = not same(source.head(16), source.head(16))
    return source


def _describe(source: Indexed | Stream, dataset: Any, samples: Callable[[], Iterable[Any]]) -> None:
    """Find the class names, from torchvision's `classes`, Hugging Face's `features` or the labels."""
    collate = source.collate
    features = getattr(dataset, "features", None)
    column = collate.separate(features)[1] if isinstance(features, Mapping) else None
    names = getattr(column, "names", None) or getattr(dataset, "classes", None)
    if isinstance(names, list | tuple) and getattr(dataset, "target_transform", None) is None:
        source.classes = [str(name) for name in names]
    if collate.custom:
        return
    _settle_channels((collate.separate(sample)[0] for sample in samples()), collate)
    if isinstance(collate.separate(next(iter(samples())))[1], str):
        source.by_name = source.classes is None
        source.classes = source.classes or vocabulary(collate.separate(sample)[1] for sample in samples())
        collate.classes = source.classes
