"""One sample's events, checked and numbered, and the source that packs samples into batches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from netslim.data.source import Batch, Indices, Source, as_index
from netslim.errors import NetslimError, brief

CACHE_BYTES = 2**28
"""Decoded samples are kept up to this size. The rest are read again at each use."""
MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1.0}

_NAMES = {
    "t": ("t", "time", "times", "timestamp", "ts"),
    "x": ("x",),
    "y": ("y",),
    "p": ("p", "polarity"),
    "channel": ("channel", "channels", "unit", "units"),
}


class Events(NamedTuple):
    times: NDArray[np.int64]
    """Microseconds."""
    channels: NDArray[np.int32]

    def at(self, index: Any) -> "Events":
        return Events(self.times[index], self.channels[index])

    def sorted(self) -> "Events":
        """By time. Simultaneous events keep their order."""
        return (
            self.at(self.times.argsort(kind="stable")) if (self.times[1:] < self.times[:-1]).any() else self
        )


class Layout(NamedTuple):
    """What a sample's numbers mean."""

    channels: int = 700
    """The default is the cochlea of the Heidelberg data sets."""
    sensor: tuple[int, int] | None = None
    time_unit: str | None = None


def pixel_channels(x: Any, y: Any, polarity: Any, sensor: tuple[int, int]) -> Any:
    """One channel for each pixel and polarity."""
    return x + sensor[0] * (y + sensor[1] * polarity)


def joined(*parts: Events) -> Events:
    return Events(
        np.concatenate([part.times for part in parts]), np.concatenate([part.channels for part in parts])
    )


def pack(samples: Sequence[Events]) -> dict[str, Tensor]:
    """A batch as the model's keyword arguments."""
    times, channels = map(torch.from_numpy, joined(*samples))
    return {
        "lengths": torch.tensor([len(each.times) for each in samples]),
        "times": times,
        "channels": channels,
    }


def unpack(inputs: Any) -> list[Events]:
    ends = inputs["lengths"].cumsum(0)[:-1].numpy()
    times, channels = (np.split(inputs[key].numpy(), ends) for key in ("times", "channels"))
    return list(map(Events, times, channels))


def fields_of(sample: Any) -> dict[str, NDArray]:
    """A structured array's or a dict's columns under our names; empty if it holds no events."""
    names = sample if isinstance(sample, Mapping) else getattr(getattr(sample, "dtype", None), "names", None)
    spelt = {str(name).lower(): name for name in names or ()}
    found = {
        ours: np.asarray(sample[spelt[n]]) for ours, usual in _NAMES.items() for n in usual if n in spelt
    }
    return found if "t" in found and found.keys() & {"x", "channel"} else {}


def decode(sample: Any, layout: Layout, place: str, empty: bool = False) -> Events:
    """Sorted events from a structured array or a dict. `place` names the sample in errors."""
    fields = fields_of(sample)
    if not fields or any(
        c.dtype.kind not in "biuf" or c.shape != (fields["t"].size,) for c in fields.values()
    ):
        raise NetslimError(
            f"{place} is not a list of events. Give a structured array or a dict with numeric columns of one "
            "length: t and x, or for a camera t, x, y and p."
        )
    if not len(fields["t"]) and not empty:
        raise NetslimError(f"{place} has no events. Remove it from the data.")
    times = _microseconds(fields["t"], layout.time_unit, place)
    if layout.sensor and "y" in fields and "x" in fields:
        x, y = (
            _address(fields[k], size, k, "sensor=", place)
            for k, size in zip("xy", layout.sensor, strict=True)
        )
        polarity = fields.get("p", np.zeros(len(x)))
        polarity = _address(np.where(polarity == -1, 0, polarity), 2, "polarity", "", place)
        channels = pixel_channels(x, y, polarity, layout.sensor)
    elif "y" in fields and fields["y"].any():
        raise NetslimError(f"{place} comes from a camera of unknown size. Give sensor=(width, height).")
    else:
        channels = _address(
            fields.get("channel", fields.get("x")), layout.channels, "channel", "channels=", place
        )
    return Events(times, channels).sorted()


def _microseconds(times: NDArray, unit: str | None, place: str) -> NDArray[np.int64]:
    if times.dtype.kind != "f" and unit in (None, "us"):
        return times.astype(np.int64)
    # Widened first: a million times a float16 overflows. PyTorch converts float16 several times faster.
    wide = torch.tensor(times).double().numpy() if times.dtype == np.float16 else times.astype(np.float64)
    wide *= MICROSECONDS[unit or "us"]
    if len(wide) and not -(2.0**62) < wide.min() <= wide.max() < 2.0**62:
        event = int(np.argmin(abs(wide) < 2.0**62))
        raise NetslimError(
            f"{place} has the time {times[event]} at event {event}. Times must not be NaN or infinite."
        )
    whole = np.rint(wide)
    if unit is None and (whole != wide).any():
        raise NetslimError(
            f'{place} has fractional times, so their unit is unclear. Give time_unit="s", "ms" or "us".'
        )
    return whole.astype(np.int64)


def _address(values: Any, size: int, what: str, option: str, place: str) -> NDArray[np.int32]:
    fractional = values.dtype.kind == "f" and (values != np.floor(values)).any()
    if len(values) and (fractional or values.min() < 0 or values.max() >= size):
        event = int(np.argmin((values >= 0) & (values < size) & (values == np.floor(values))))
        raise NetslimError(
            f"{place} has {what} {values[event]} at event {event}, outside 0 to {size - 1}. "
            f"Correct the sample{f', or give the true {option}' if option else ''}."
        )
    return values.astype(np.int32)


class EventSource(Source):
    """Samples that `read(index)` gives on demand as `(events, label)`. `labels` overrides the latter."""

    lazy = True
    layout = Layout()
    declared = False
    """Whether the data itself says what its layout is."""
    sample_names: Sequence[Any] = ()

    def __init__(
        self, name: str, count: int, read: Callable[[int], tuple[Any, Any]], labels: Tensor | None = None
    ) -> None:
        self.name, self.count, self.read, self.labels = name, count, read, labels
        self.labelled = labels is not None
        self._cache: dict[int, tuple[Events, Any]] = {}
        self._room = CACHE_BYTES
        if not count:
            raise NetslimError(f"There are no samples in {name}. Give at least one.")
        if labels is not None and len(labels) != count:
            raise NetslimError(f"{name} has {count} samples and {len(labels)} labels. Give one label each.")

    def __len__(self) -> int:
        return self.count

    def describe(self, layout: Layout, classes: list[str] | None) -> "EventSource":
        sensor = layout.sensor
        self.layout = layout._replace(channels=2 * sensor[0] * sensor[1]) if sensor else layout
        self.classes = classes
        record = {"channels": self.layout.channels, "sensor": sensor and list(sensor)}
        self.preprocessing = {"events": record} | ({"classes": classes} if classes else {})
        return self

    def take(self, indices: Indices) -> Batch:
        index = as_index(indices)
        samples, labels = zip(*map(self._sample, index.tolist()), strict=True)
        if self.labels is not None:
            return Batch(pack(samples), self.labels[index])
        return Batch(pack(samples), torch.from_numpy(np.stack(labels)) if self.labelled else None)

    def _sample(self, index: int) -> tuple[Events, Any]:
        if index in self._cache:
            return self._cache[index]
        if not -self.count <= index < self.count:
            raise NetslimError(f"{self.name} has no sample {index}. Choose from 0 to {self.count - 1}.")
        place = f"Sample {index} of {self.name}" + (
            f" ({self.sample_names[index]})" if self.sample_names else ""
        )
        try:
            raw, label = self.read(index)
        except (EOFError, OSError, ValueError) as error:
            raise NetslimError(
                f"{place} cannot be read: {brief(error)}. It may be damaged or cut off."
            ) from error
        if self.labelled and self.labels is None:
            label = np.asarray(label)
            label = label.astype(np.float32 if label.dtype.kind == "f" and label.ndim else np.int64)
        events = decode(raw, self.layout, place)
        size = events.times.nbytes + events.channels.nbytes
        if self.repeatable and size <= self._room:
            self._cache[index], self._room = (events, label), self._room - size
        return events, label
