"""Translators of the layers that preprocess, reshape, merge and drop."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netslim.models.keras import functions
from netslim.models.keras.activations import ACTIVATIONS, activated
from netslim.models.keras.module import Builder, Value, allowed
from netslim.models.keras.reading import Layer
from netslim.models.keras.settings import Unsupported, per_axis, plain, planes, refuse, sized, translates

_ARITHMETIC = {
    "add": torch.add,
    "divide": torch.div,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "multiply": torch.mul,
    "subtract": torch.sub,
    "truediv": torch.div,
    "truedivide": torch.div,
}


@translates(r"(Cropping|ZeroPadding)[123]D")
def _border(b: Builder, layer: Layer, x: Value) -> Value:
    crops = layer.kind.startswith("Cropping")
    sides = np.reshape(plain(layer.config["cropping" if crops else "padding"]), (-1, 2)).tolist()
    x = planes(b, layer, x)
    allowed(
        [x.sample.shape[1], *(size + sum(pair) for size, pair in zip(x.sample.shape[2:], sides, strict=True))]
    )
    return b.call(functions.crop if crops else functions.pad, x, sides=sides)


def _interpolation(layer: Layer, nearest: str) -> str:
    mode = layer.config.get("interpolation", "nearest")
    if mode not in ("bilinear", "nearest"):
        raise Unsupported(f"interpolation={mode!r}")
    return nearest if mode == "nearest" else mode


@translates(r"UpSampling[123]D")
def _upsample(b: Builder, layer: Layer, x: Value) -> Value:
    factors = tuple(map(float, per_axis(layer, "size", x)))
    allowed([x.sample.numel(), *map(int, factors)])
    return b.call(
        F.interpolate, planes(b, layer, x), scale_factor=factors, mode=_interpolation(layer, "nearest")
    )


@translates("Resizing")
def _resize(b: Builder, layer: Layer, x: Value) -> Value:
    refuse(layer, "pad_to_aspect_ratio")
    config, mode = layer.config, _interpolation(layer, "nearest-exact")
    allowed([config["height"], config["width"], 4])
    options = {"keep_aspect": config.get("crop_to_aspect_ratio"), "mode": mode}
    options["antialias"] = bool(config.get("antialias")) and mode == "bilinear"
    return b.call(functions.resize, planes(b, layer, x), size=(config["height"], config["width"]), **options)


@translates("CenterCrop")
def _centre_crop(b: Builder, layer: Layer, x: Value) -> Value:
    size = layer.config["height"], layer.config["width"]
    allowed([*size, 4])
    return b.call(functions.centre_crop_or_resize, planes(b, layer, x), size=size)


def _affine(b: Builder, x: Value, scale: Any, offset: Any) -> Value:
    """Scale and offset broadcast against `x` as Keras lays it out."""

    def aligned(values: Any) -> Tensor:
        tensor = torch.as_tensor(values, dtype=torch.float64)
        tensor = tensor[(None,) * (x.sample.dim() - tensor.dim())] if tensor.dim() else tensor
        return tensor.movedim(-1, 1) if x.moved and tensor.dim() else tensor

    return b.layer(functions.Affine(aligned(scale), aligned(offset)), x)


@translates("Rescaling")
def _rescale(b: Builder, layer: Layer, x: Value) -> Value:
    return _affine(b, x, plain(layer.config["scale"]), plain(layer.config["offset"]))


@translates("Normalization")
def _normalise(b: Builder, layer: Layer, x: Value) -> Value:
    given = [plain(layer.config.get(key)) for key in ("mean", "variance")]
    rank = x.sample.dim()
    kept = {axis % rank for axis in np.ravel(plain(layer.config["axis"]) or []).tolist()}
    shape = [x.sample.shape[x.axis(axis)] if axis in kept else 1 for axis in range(rank)]
    mean, variance = (
        np.broadcast_to(np.float64(values), [shape[axis] for axis in sorted(kept)]).reshape(shape).copy()
        for values in (layer.weights[:2] if given[0] is None else given)
    )
    deviation = np.maximum(np.sqrt(variance), 1e-7)
    if layer.config.get("invert"):
        return _affine(b, x, deviation, mean)
    return _affine(b, x, 1 / deviation, -mean / deviation)


@translates("Add|Average|Divide|Maximum|Minimum|Multiply|Subtract|TFOpLambda|TrueDivide")
def _arithmetic(b: Builder, layer: Layer, *inputs: Any) -> Value:
    name = layer.config.get("function", layer.kind).rpartition(".")[2].lower()
    values = [item for item in inputs if isinstance(item, Value)]
    if name in ACTIVATIONS and len(inputs) == 1:
        return activated(b, layer, values[0], name, "")
    if name not in (*_ARITHMETIC, "average"):
        raise Unsupported(f"the function {name!r}")
    if len(values) < len(inputs):
        return _with_constant(b, _ARITHMETIC[name], *inputs)
    rank = max(value.sample.dim() for value in values)
    moved = any(value.moved for value in values) and all(value.sample.dim() == rank for value in values)
    values = [b.laid_out(value, moved) for value in values]
    if (
        "dtype" in layer.config and layer.kind != "TFOpLambda"
    ):  # merging layers broadcast behind the batch axis
        shapes = [(1,) * (rank - value.sample.dim()) + value.sample.shape[1:] for value in values]
        values = [
            value if value.sample.dim() == rank else b.call(functions.reshape, value, shape=shape)
            for value, shape in zip(values, shapes, strict=True)
        ]
    if name == "average":
        return b.call(functions.average, *values)
    return b.call(functions.combine, *values, operation=_ARITHMETIC[name])


def _with_constant(b: Builder, operation: Any, left: Any, right: Any) -> Value:
    x, constant = (left, np.float64(right)) if isinstance(left, Value) else (right, np.float64(left))
    if operation is torch.add:
        return _affine(b, x, 1, constant)
    if operation is torch.sub:
        return _affine(b, x, 1, -constant) if x is left else _affine(b, x, -1, constant)
    if operation is torch.mul or (operation is torch.div and x is left):
        return _affine(b, x, constant if operation is torch.mul else 1 / constant, 0)
    raise Unsupported("a constant in that place")


@translates("Concatenate")
def _concatenate(b: Builder, layer: Layer, *values: Value) -> Value:
    inputs = [b.laid_out(value, any(value.moved for value in values)) for value in values]
    return b.call(functions.concatenate, *inputs, dim=inputs[0].axis(layer.config["axis"]))


@translates("Flatten")
def _flatten(b: Builder, layer: Layer, x: Value) -> Value:
    x = b.laid_out(x, False)
    if layer.config.get("data_format") == "channels_first" and x.sample.dim() > 2:
        x = b.call(torch.movedim, x, source=1, destination=-1)
    return b.layer(nn.Flatten(), x)


@translates("Reshape")
def _reshape(b: Builder, layer: Layer, x: Value) -> Value:
    shape = plain(layer.config["target_shape"])
    if x.sample.dim() == 2 and len(shape) > 1 and set(shape[:-1]) == {1}:  # a gate, which scales channels
        y = b.call(functions.reshape, x, shape=[-1, *shape[:-1]])
        return Value(y.slot, y.sample, moved=True)
    return b.call(functions.reshape, b.laid_out(x, False), shape=shape)


@translates("Permute")
def _permute(b: Builder, layer: Layer, x: Value) -> Value:
    return b.call(torch.permute, b.laid_out(x, False), dims=(0, *plain(layer.config["dims"])))


@translates("RepeatVector")
def _repeat(b: Builder, layer: Layer, x: Value) -> Value:
    allowed([x.sample.numel(), layer.config["n"]])
    return b.call(functions.repeat, x, count=layer.config["n"])


@translates(r"Dropout|SpatialDropout[123]D")
def _dropout(b: Builder, layer: Layer, x: Value) -> Value:
    if layer.config.get("noise_shape") and layer.kind == "Dropout":  # stochastic depth, idle outside training
        return x
    if layer.kind == "Dropout":
        return b.layer(nn.Dropout(layer.config["rate"]), x)
    return b.layer(sized("Dropout", x)(layer.config["rate"]), planes(b, layer, x))


@translates(
    "ActivityRegularization|AlphaDropout|AugMix|CutMix|Gaussian(Dropout|Noise)|Identity|InputLayer|MixUp|"
    "RandAugment|Random(?!Crop)[A-Z][A-Za-z]+"
)
def _idle_outside_training(b: Builder, layer: Layer, x: Value) -> Value:
    return x
