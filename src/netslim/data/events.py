"""Event data in any form as a source: choosing classes, fitting it to a model, and slicing it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from netslim.data import paths, probe
from netslim.data.events_files import NMNIST_SUFFIXES, read_recording
from netslim.data.events_source import MICROSECONDS, Events, EventSource, Layout, fields_of, pack, unpack
from netslim.data.labels import read_labels, some
from netslim.data.probe import record_of
from netslim.data.source import Batch, Indices, Mapped, Source, View, as_index
from netslim.data.transforms import repeats
from netslim.errors import NetslimError

_CHECKED_EVENTS = 2**21  # read when the data is opened, so that a fault in its form shows at once
_FORMS = (
    "an SHD or SSC .h5 file, a folder of N-MNIST or DVS Gesture, a Tonic data set, or structured arrays "
    "with the fields t and x (and y and p)"
)


def read_events(
    data: Any,
    labels: Any = None,
    *,
    classes: Sequence[int | str] | int | None = None,
    split: str = "train",
    channels: int | None = None,
    sensor: Sequence[int] | None = None,
    time_unit: str | None = None,
) -> Source:
    """Event data as a source for any verb. Samples are read on demand; `source.split(0.2)` holds some out.

    `data` is a path, a Tonic data set, or a list of structured arrays, with `labels` or as (events, label).
    `classes` keeps these labels or names (or the first so many), numbered from 0 in that order. `split`
    chooses within a folder. `channels` (700), a camera's `sensor` (width, height) and `time_unit`
    ("s", "ms" or "us") are for data that does not say. Unsorted times are sorted.
    """
    if time_unit not in (None, *MICROSECONDS):
        raise NetslimError(f"time_unit={time_unit!r} is unknown. Choose from {', '.join(MICROSECONDS)}.")
    sides = np.ravel([] if sensor is None else sensor).tolist()
    sizes = sides if channels is None else [channels, *sides]
    if not all(isinstance(n, Integral) and 0 < int(n) < 2**31 for n in sizes) or len(sides) > 3:
        raise NetslimError(f"channels={channels}, sensor={sensor}: give whole numbers above 0.")
    return open_events(data, labels, classes, split, _layout(channels, sensor) | {"time_unit": time_unit}, {})


def takes_events(model: Any) -> bool:
    return "events" in record_of(model)


def for_model(data: Any, model: Any, split: str, transform: Any, learning: bool) -> Source:
    """`data` as the events that `model` was built for, narrowed to the classes that it was trained on."""
    if transform is not None:
        raise NetslimError(
            "transform= does not apply to events. Give it to a Tonic data set, or use the preset."
        )
    wanted = model.preprocessing["events"]
    source = open_events(data, None, None, split, {}, _layout(wanted["channels"], wanted["sensor"]))
    found = source.preprocessing["events"]
    if found["channels"] > wanted["channels"] or wanted["sensor"] not in (None, found["sensor"]):
        ours, theirs = (
            f"sensor={r['sensor']}" if r["sensor"] else f"channels={r['channels']}" for r in (found, wanted)
        )
        raise NetslimError(
            f"{source.name} has {ours}, and the model {theirs}. Build it with EventSSM(preset, data=data)."
        )
    known, chosen = wanted.get("chosen"), found.get("chosen")
    # Data with no more classes than the model, and too few to hold the chosen ones, is numbered as it is.
    if known and not chosen and source.labelled and class_count(source) > min(len(known), max(known)):
        source = _choose(source, known)
        found = source.preprocessing["events"]
    if known and chosen not in (None, known) and not learning:
        raise NetslimError(
            f"The model learned the classes {known}, and {source.name} was read with {chosen}. Read it alike."
        )
    # What training leaves on the model must still describe the model.
    record = source.preprocessing | {"events": found | {key: wanted[key] for key in ("channels", "sensor")}}
    return (
        source
        if record == source.preprocessing
        else Mapped(source, lambda batch: batch, preprocessing=record)
    )


def _layout(channels: int | None, sensor: Any) -> dict[str, Any]:
    """Tonic's sizes are (width, height, polarities), and (channels, 1, 1) for sound."""
    size = tuple(np.ravel([] if sensor is None else sensor).tolist())
    if size and size[1:] not in ((), (1, 1)):
        return {"sensor": size[:2]}
    return {"channels": size[0] if size else channels}


def open_events(
    data: Any, labels: Any, classes: Any, split: str, given: dict[str, Any], usual: dict[str, Any]
) -> Source:
    """The layout is what is `given`, else what the data declares, else what is `usual` for the model."""
    if isinstance(data, Source):
        source, opened = data, False
    else:
        source, opened = (
            _from_path(data, split) if isinstance(data, str | os.PathLike) else _from_samples(data, labels),
            True,
        )
    if not isinstance(source, Source) or "events" not in source.preprocessing:
        raise NetslimError(f"{getattr(source, 'name', data)} is not event data. Give {_FORMS}.")
    if opened:
        assert isinstance(source, EventSource)
        # The only files that do not declare their size hold sound, so a camera model's says nothing of them.
        known = source.declared or (isinstance(data, str | os.PathLike) and usual.get("sensor"))
        changes = ({} if known else usual) | {key: value for key, value in given.items() if value}
        source.describe(source.layout._replace(**changes), source.classes)
    if classes is not None:
        source = _choose(source, range(classes) if isinstance(classes, int) else classes)
    seen = 0
    with probe.private_random():
        for batch in source.batches(8) if opened else ():
            if (seen := seen + len(batch.inputs["times"])) > _CHECKED_EVENTS:  # type: ignore[call-overload, index]
                break
    return source


def _from_path(place: Any, split: str) -> Any:
    path = Path(place).expanduser()
    return (
        read_recording(path)
        if path.suffix in NMNIST_SUFFIXES and path.is_file()
        else paths.read(place, split)[0]
    )


def _from_samples(data: Any, labels: Any) -> EventSource:
    if isinstance(data, tuple) and len(data) == 2 and labels is None and not _is_sample(data[1]):
        data, labels = data
    labels = [labels] if isinstance(labels, Integral | str) else labels
    if isinstance(data, Mapping) and "lengths" in data:
        data = [{"t": times, "channel": channels} for times, channels in unpack(data)]
    elif fields_of(data) and np.ndim(fields_of(data)["t"]) == 1:
        data = [data]
    if isinstance(data, DataLoader | Tensor | Mapping) or not hasattr(data, "__getitem__"):
        raise NetslimError(f"A {type(data).__name__} is not event data. Give {_FORMS}.")

    def read(index: int) -> tuple[Any, Any]:
        item = data[index]
        return (item[0], item[1]) if isinstance(item, tuple | list) and len(item) == 2 else (item, None)

    owner = data  # the data set that knows the sensor, under PyTorch's subsets and Tonic's caches
    while not hasattr(owner, "sensor_size") and hasattr(owner, "dataset"):
        owner = owner.dataset
    name = "the data" if isinstance(owner, list | tuple | np.ndarray) else type(owner).__name__
    names = getattr(owner, "classes", None) if getattr(owner, "target_transform", None) is None else None
    classes = None if names is None else np.asarray(list(names)).astype(str).tolist()
    with probe.private_random():
        labelled = len(data) > 0 and read(0)[1] is not None
        labels = _labels(data, read) if labels is None and labelled else labels
    if labels is not None:
        labels, classes, _ = read_labels(labels, classes, name)
        labels = labels.reshape(len(labels), -1).squeeze(1)
        labels = labels.long() if labels.dim() == 1 and (labels == labels.long()).all() else labels
    source = EventSource(name, len(data), read, labels)
    source.labelled |= labelled
    # A transform may be random, and then its results must not be kept.
    source.repeatable = getattr(owner, "transform", None) is None and repeats(lambda: _columns(read(0)[0]))
    source.declared = getattr(owner, "sensor_size", None) is not None
    return source.describe(Layout(**_layout(700, getattr(owner, "sensor_size", None))), classes)


def _is_sample(item: Any) -> bool:
    return bool(fields_of(item[0] if isinstance(item, tuple) and item else item))


def _columns(sample: Any) -> list[Tensor]:
    return [torch.from_numpy(np.frombuffer(c.tobytes(), np.uint8).copy()) for c in fields_of(sample).values()]


def _labels(data: Any, read: Any) -> Any:
    """Every label, unless that would mean reading every sample of a data set."""
    if isinstance(data, list | tuple) or isinstance(read(0)[1], str):
        return [read(index)[1] for index in range(len(data))]
    base: Any
    base, index = (data.dataset, data.indices) if isinstance(data, Subset) else (data, range(len(data)))
    targets = getattr(base, "targets", ())
    if getattr(base, "target_transform", None) is None and len(targets) == len(base):
        return [targets[place] for place in index]
    return None


def _all_labels(source: Source) -> Tensor:
    if not source.labelled:
        raise NetslimError(f"{source.name} has no labels to choose classes by. Leave classes= out.")
    known = source.labels
    return torch.cat([batch.labels for batch in source.batches(8)]) if known is None else known  # type: ignore[misc]


def class_count(source: Source) -> int:
    if source.classes:
        return len(source.classes)
    labels = _all_labels(source)
    return int(labels.max()) + 1 if labels.dim() == 1 else labels.shape[1]


def _choose(source: Source, classes: Iterable[Any]) -> Source:
    classes = [each if isinstance(each, str) else int(each) for each in classes]
    labels, names = _all_labels(source), source.classes or []
    present = labels.unique().tolist()
    chosen = [names.index(each) if each in names else each for each in classes]
    unknown = [each for each in chosen if each not in present and each not in range(len(names))]
    if unknown or not set(chosen) & set(present) or len(set(chosen)) != len(chosen) or labels.dim() != 1:
        raise NetslimError(
            f"Cannot choose the classes {list(classes)} from {source.name}. "
            f"Name each once, from {some(names or present, 12)}."
        )
    wanted = torch.tensor(chosen)

    def renumber(old: Any) -> Tensor:
        return (old[:, None] == wanted).int().argmax(1)

    index = torch.isin(labels, wanted).nonzero()[:, 0]
    names = [names[number] if names else str(number) for number in wanted.tolist()]
    record, earlier = source.preprocessing["events"], source.preprocessing["events"].get("chosen")
    original = [earlier[number] if earlier else number for number in wanted.tolist()]
    return Mapped(
        source.subset(index),
        lambda batch: Batch(batch.inputs, renumber(batch.labels)),
        labels=renumber(labels[index]),
        classes=names,
        preprocessing={"events": record | {"chosen": original}, "classes": names},
    )


def sliced(source: Source, size: int) -> Source:
    """Each recording as slices of `size` events that overlap by half. A shorter one stays whole."""
    lengths = torch.cat([batch.inputs["lengths"] for batch in source.batches(8)])  # type: ignore[call-overload, index]
    return source if lengths.max() <= size else _Slices(source, lengths, size)


class _Slices(View):
    def __init__(self, base: Source, lengths: Tensor, size: int) -> None:
        self.size, step = size, max(size // 2, 1)
        counts = (lengths - size).clamp_min(0) // step + 1
        self.owners = torch.repeat_interleave(counts)
        self.firsts = (torch.arange(len(self.owners)) - (counts.cumsum(0) - counts)[self.owners]) * step
        super().__init__(base, labels=None if base.labels is None else base.labels[self.owners])

    def __len__(self) -> int:
        return len(self.owners)

    def take(self, indices: Indices) -> Batch:
        index = as_index(indices)
        inputs, labels = self.base.take(self.owners[index])
        slices = []
        for events, first in zip(unpack(inputs), self.firsts[index].tolist(), strict=True):
            first = min(first, max(len(events.times) - self.size, 0))  # a random transform may shorten it
            times, channels = events.at(slice(first, first + self.size))
            slices.append(Events(times - times[0], channels))  # from zero, so that CutMix overlaps them
        return Batch(pack(slices), labels)
