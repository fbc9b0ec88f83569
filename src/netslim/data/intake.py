"""Every form of data that users pass, turned into one source."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from netslim.data import pixels
from netslim.data.arrays import Arrays, as_tensor, as_tensors
from netslim.data.source import Batch, Mapped, Source


def as_source(
    data: Any, *, transform: Callable[[Any], Any] | None = None, split: str = "train", model: Any = None
) -> Source:
    """`data` as a source of batches that are ready for `model`. A source passes through."""
    if isinstance(data, Source):
        return data
    if isinstance(data, Mapping):
        inputs, labels = {key: data[key] for key in data if key != "labels"}, data.get("labels")
    else:
        inputs, labels = data if isinstance(data, tuple | list) and len(data) == 2 else (data, None)
    source = Arrays(as_tensors(inputs, "the data"), None if labels is None else as_tensor(labels, "labels"))
    source.preprocessing = dict(getattr(model, "preprocessing", None) or {})
    source.classes = source.preprocessing.get("classes")
    if not isinstance(source.inputs, torch.Tensor) or source.inputs.dtype != torch.uint8:
        return source
    record = {"layout": "NCHW", "divisor": 255, "mean": [0.0], "std": [1.0]} | source.preprocessing
    convert = pixels.Normalise(record, pixels.layout_of(source.inputs, record))
    labels = None if source.labels is None else source.labels.long()
    source.labels = labels
    return Mapped(source, lambda batch: Batch(convert(batch[0]), batch.labels), preprocessing=record)
