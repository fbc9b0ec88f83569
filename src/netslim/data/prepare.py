"""Fit a source's batches to a model: argument names, dtypes, pixel scale, axis order and label indices.

Everything is decided once, from the first samples and from one trial call of the model.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from netslim.calls import map_tensors, pick, rebatch, tensors
from netslim.data import labels as label_forms
from netslim.data import pixels, probe
from netslim.data.scale import BYTES, UNIT, expected_scale, images_in
from netslim.data.source import Batch, Mapped, Preprocessing, Source
from netslim.errors import NetslimError

Convert = Callable[[Any], Any]


def prepare(
    source: Source, head: Batch, model: Any, record: Preprocessing, floats_ready: bool, learning: bool
) -> Source:
    """`head` holds the source's first samples. With `floats_ready`, values in [0, 1] are left as they are."""
    fitted, accepted = _fit(source, head, model, record, floats_ready, learning)
    if not accepted or any(key in record for key in UNIT) or probe.record_of(model).get("divisor") == 1:
        return fitted
    # Nobody has said how to scale pixels. Whole numbers have gone to [0, 1], and floats are as they came.
    images, divided = images_in(fitted.head(16).inputs), "divisor" in fitted.preprocessing
    if images is None or not (divided or _look_raw(images)):
        return fitted
    scale = expected_scale(model, fitted, UNIT if divided else BYTES, use_answers=not learning)
    if scale is UNIT or "transform" in record:
        return fitted
    return _fit(source, head, model, record | BYTES, floats_ready, learning)[0]


def _look_raw(images: Tensor) -> bool:
    low, high = (float(bound) for bound in images.aminmax())
    if torch.equal(images, images.round()):
        return low >= 0 and high > 127 and (high <= 255 or images.dim() == 4)
    return images.dim() == 4 and low > -32 and 64 < high < 288  # resampling overshoots


def _fit(
    source: Source, head: Batch, model: Any, record: Preprocessing, floats_ready: bool, learning: bool
) -> tuple[Source, bool]:
    """The fitted source, and whether the model ran on it and returned tensors."""
    options = list(_options(head.inputs, model, record, floats_ready))
    (convert, record), outputs = options[0], None
    for option, described in options if callable(model) else ():
        try:
            result = probe.run(model, option(rebatch(head.inputs, 2)))
        except Exception:  # if no option fits, `check` reports what the model says about the first
            continue
        convert, record, outputs = option, described, pick(result).shape if tensors(result) else None
        break

    width = outputs[1] if outputs is not None and len(outputs) == 2 else None
    table, classes = label_forms.agree(source, record, width, learning)
    labels, form = source.labels, None
    if head.labels is not None:
        form = label_forms.form(head.labels if labels is None else labels, outputs, source.name)

    def indices(found: Tensor) -> Tensor:
        found = form(found) if form else found
        return found if table is None or found.is_floating_point() else _look_up(table, found)

    def ready(batch: Batch) -> Batch:
        if source.lazy:
            refuse_nan(batch, source.name)
        return Batch(convert(batch.inputs), None if batch.labels is None else indices(batch.labels))

    if classes != record.get("classes"):
        record = {key: value for key, value in record.items() if key != "class_ids"} | {"classes": classes}
    fitted = Mapped(
        source,
        ready,
        labelled=head.labels is not None,
        labels=None if labels is None else indices(labels),
        classes=classes,
        by_name=source.by_name and table is None,
        preprocessing=record,
    )
    return fitted, outputs is not None


def _look_up(table: Tensor, labels: Tensor) -> Tensor:
    """Labels outside the table stay as they are, for `check` to report."""
    return torch.where((labels >= 0) & (labels < len(table)), table[labels.clamp(0, len(table) - 1)], labels)


def refuse_nan(batch: Batch, name: str, whole: bool = False) -> None:
    """With `whole`, the batch is all the data, so that a row's number is the sample's."""
    for part, tree in zip(("inputs", "labels"), batch, strict=True):
        for tensor in tensors(tree):
            if not tensor.is_floating_point() or not tensor.numel():
                continue
            low, high = (float(bound) for bound in tensor.aminmax())
            masks = not isinstance(tree, Tensor)  # one of several inputs may be a mask that holds -inf
            if math.isfinite(high) and (masks or math.isfinite(low)):
                continue
            bad = ~(tensor.isfinite() | (tensor.isneginf() & masks))
            place = f"sample {int(bad.reshape(len(bad), -1).any(1).nonzero()[0])}" if whole else "a sample"
            raise NetslimError(f"The {part} of {place} in {name} hold NaN or infinity. Fix or remove it.")


def _options(
    inputs: Any, model: Any, record: Preprocessing, floats_ready: bool
) -> Iterator[tuple[Convert, Any]]:
    """Ways to feed inputs like these to the model, the likeliest first, each with its record."""
    weights = model.parameters() if isinstance(model, nn.Module) else ()
    precision = torch.float64 if any(weight.dtype == torch.float64 for weight in weights) else torch.float32

    def cast(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return tensor.to(precision)
        return tensor if tensor.dtype == torch.bool or tensor.is_complex() else tensor.long()

    def alone(tensor: Tensor) -> Iterator[tuple[Convert, Any]]:
        return _tensor_options(tensor, model, record, floats_ready, cast, precision)

    def together(select: Convert) -> Iterator[tuple[Convert, Any]]:
        """Several inputs: the images among them as if alone, and the others as indices or else as floats."""
        place = next((at for at, tensor in enumerate(tensors(select(inputs))) if _holds_images(tensor)), None)
        for pictures, described in (
            [(cast, record)] if place is None else alone(tensors(select(inputs))[place])
        ):
            for others in (cast, lambda tensor: tensor.to(precision)):
                yield functools.partial(_convert_each, select, place, pictures, others), described

    if isinstance(inputs, Tensor):
        yield from alone(inputs)
        return
    if isinstance(inputs, tuple):
        yield from together(tuple)
        return
    named = [key for key in inputs if key in probe.argument_names(model)]
    keys = named or [key for key in inputs if key not in ("id", "idx", "index")] or list(inputs)
    if len(keys) > 1:
        yield from together(lambda batch: {key: batch[key] for key in keys})
        yield from together(dict)  # for a model with **kwargs
        return
    options = list(alone(inputs[keys[0]]))
    if named or not probe.argument_names(model):
        for convert, described in options:
            yield (lambda batch, convert=convert: {keys[0]: convert(batch[keys[0]])}), described  # type: ignore[misc]
    for convert, described in options:
        yield (lambda batch, convert=convert: convert(batch[keys[0]])), described  # type: ignore[misc]


def _holds_images(tensor: Tensor) -> bool:
    if tensor.is_floating_point():
        return tensor.dim() == 4
    return tensor.dim() in (3, 4) and tensor.dtype == torch.uint8 and bool(tensor.max() > 1)  # else a mask


def _convert_each(select: Convert, place: int | None, pictures: Convert, others: Convert, batch: Any) -> Any:
    places = itertools.count()
    return map_tensors(lambda tensor: (pictures if next(places) == place else others)(tensor), select(batch))


def _tensor_options(
    inputs: Tensor,
    model: Any,
    record: Preprocessing,
    floats_ready: bool,
    cast: Convert,
    precision: torch.dtype,
) -> Iterator[tuple[Convert, Any]]:
    tokens = "tokenizer" in record or bool(probe.layers(model, nn.Embedding, nn.EmbeddingBag))
    if inputs.is_complex() or (tokens and not inputs.is_floating_point() and inputs.dim() < 4):
        yield cast, record
        return
    pictured = pixels.may_be_images(inputs, record)
    stored = pixels.layout_of(inputs, record)
    layouts = [record["layout"]] if "layout" in record else pixels.LAYOUTS
    shape = pixels.to_planes(inputs, stored, record).shape if pictured else None
    if shape and (peak := _peak(inputs, record, floats_ready)):
        found = {"channels": shape[1], "size": list(shape[2:])}
        sized = found | record if "resize" in record else record | found
        for layout in layouts:
            described = sized | UNIT | sized | {"layout": layout}
            yield pixels.Normalise(described, stored, peak, resize="resize" in record), described
        channels = record.get("channels") or probe.image_channels(model)
        if channels and channels != shape[1] and shape[1] in pixels.CHANNEL_COUNTS:  # as for image files
            described = sized | UNIT | sized | {"layout": layouts[0], "channels": channels}
            yield pixels.Normalise(described, stored, peak, resize=True), described
        return

    if not pictured or not _within(inputs, record):  # the record's scale is not how these were made
        record = {key: value for key, value in record.items() if key not in UNIT}
    if shape and "size" in record:
        record = record | {"size": list(shape[2:])}
    if not inputs.is_floating_point() and not isinstance(model, nn.Module):
        yield cast, record
    yield lambda batch: batch.to(precision), record
    for layout in layouts if pictured else ():
        yield (
            lambda batch, layout=layout: pixels.from_planes(  # type: ignore[misc]
                pixels.to_planes(batch, stored, record), layout, precision
            ),
            record,
        )
    yield cast, record


def _peak(inputs: Tensor, record: Preprocessing, floats_ready: bool) -> float | None:
    """The value of white, if these are raw pixels."""
    declared = any(key in record for key in UNIT)
    low, high = (float(bound) for bound in inputs.float().aminmax())
    if low < 0:
        return None
    if high > 255:
        if record.get("divisor", 255) > 255:  # the divisor is for values like these
            return 255
        deep = not inputs.is_floating_point() and 2**15 <= high < 2**16 and inputs.dim() > 2
        return 2**16 - 1 if deep and record.get("divisor") != 1 else None
    if not inputs.is_floating_point():
        if high == 1 and inputs.dtype != torch.uint8:
            return 1 if declared else None
        return 255 if declared or inputs.dim() > 2 or inputs.dtype == torch.uint8 or high > 200 else None
    if not declared or _within(inputs, record):
        return None
    if high > 1:
        return 255 if high > 16 else None
    levels = inputs.float() * 255
    return 1 if not floats_ready and torch.allclose(levels, levels.round(), rtol=0, atol=0.07) else None


def _within(inputs: Tensor, record: Preprocessing) -> bool:
    """Whether these values look like the result of the record's scaling."""
    scale = UNIT | record
    mean, std = torch.tensor(scale["mean"]), torch.tensor(scale["std"])
    black, white = float((-mean / std).min()), float(((255 / scale["divisor"] - mean) / std).max())
    low, high = (float(bound) for bound in inputs.float().aminmax())
    margin = (white - black) / 4  # resampling overshoots
    return (
        black - margin <= low
        and high <= white + margin
        and (low < 0 or black >= 0)
        and high - low > margin / 4
    )
