"""One translator for each family of Keras layers: (builder, layer, *inputs) -> output."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netslim.models.keras import functions
from netslim.models.keras.module import Builder, Value
from netslim.models.keras.reading import Layer

_TRANSLATORS: dict[str, Callable[..., Value]] = {}
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "celu": nn.CELU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "hard_sigmoid": nn.Hardsigmoid,
    "hard_silu": nn.Hardswish,
    "hard_swish": nn.Hardswish,
    "hard_tanh": nn.Hardtanh,
    "leaky_relu": lambda: nn.LeakyReLU(0.2),
    "log_sigmoid": nn.LogSigmoid,
    "mish": nn.Mish,
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "selu": nn.SELU,
    "sigmoid": nn.Sigmoid,
    "silu": nn.SiLU,
    "softplus": nn.Softplus,
    "softsign": nn.Softsign,
    "swish": nn.SiLU,
    "tanh": nn.Tanh,
}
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


class Unsupported(Exception):
    """A setting of a known layer that has no translation."""


def translator(kind: str) -> Any:
    return next((found for pattern, found in _TRANSLATORS.items() if re.fullmatch(pattern, kind)), None)


def _translates(pattern: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    return lambda function: _TRANSLATORS.setdefault(pattern, function)


def _refuse(layer: Layer, *keys: str) -> None:
    for key in keys:
        if layer.config.get(key):
            raise Unsupported(f"{key}={layer.config[key]!r}")


def _plain(setting: Any) -> Any:
    """A setting without the wrappers that Keras puts around tuples and arrays."""
    if isinstance(setting, dict):
        config = setting.get("config", setting)
        return _plain(config.get("value", config.get("items")))
    return [_plain(item) for item in setting] if isinstance(setting, list) else setting


def _each(layer: Layer, key: str, x: Value) -> list[Any]:
    """A setting for each spatial axis."""
    setting = _plain(layer.config.get(key)) or 1
    return setting if isinstance(setting, list) else [setting] * (x.sample.dim() - 2)


def _weights(layer: Layer) -> list[Tensor]:
    _refuse(layer, "quantization_config", "lora_rank")
    if any(array.dtype.kind != "f" for array in layer.weights[:1]):
        raise Unsupported("quantized weights")
    return [torch.tensor(np.asarray(array, np.float32)) for array in layer.weights]


def _holding(module: Any, **values: Tensor | None) -> nn.Module:
    for name, value in values.items():
        if value is not None:
            getattr(module, name).data.copy_(value.reshape(getattr(module, name).shape))
    return module


def _planes(b: Builder, layer: Layer, x: Value) -> Value:
    return b.laid_out(x, layer.config.get("data_format") != "channels_first")


def _sized(family: str, x: Value) -> Any:
    return getattr(nn, f"{family}{x.sample.dim() - 2}d")


def _activated(b: Builder, layer: Layer, x: Value, name: Any = None, suffix: str = "_activation") -> Value:
    name = name or layer.config.get("activation") or "linear"
    if isinstance(name, dict) and name.get("class_name") == "function" and "keras" in name["module"]:
        name = name["config"]
    if isinstance(name, dict) and name.get("class_name") in ("ELU", "LeakyReLU", "ReLU"):
        b.scope = (*b.scope[:-1], b.scope[-1] + suffix)
        return _rectifier(b, Layer(name["class_name"], "", name["config"], layer.version, [], [], None), x)
    if name == "linear":
        return x
    if name in ("softmax", "log_softmax"):
        return b.layer((nn.Softmax if name == "softmax" else nn.LogSoftmax)(x.axis(-1)), x, suffix)
    if name == "exponential":
        return b.call(torch.exp, x)
    if name == "hard_sigmoid" and layer.version == 2:
        return b.call(functions.hard_sigmoid_of_keras_2, x)
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise Unsupported(f"the activation {name.get('class_name') if isinstance(name, dict) else name!r}")
    return b.layer(_ACTIVATIONS[name](), x, suffix)


@_translates("Activation")
def _activation(b: Builder, layer: Layer, x: Value) -> Value:
    return _activated(b, layer, x, suffix="")


@_translates("ELU|LeakyReLU|ReLU")
def _rectifier(b: Builder, layer: Layer, x: Value) -> Value:
    config = {key: _plain(value) for key, value in layer.config.items() if key != "dtype"}
    slope = config.get("negative_slope", config.get("alpha", 0.0))
    top, threshold = config.get("max_value"), config.get("threshold", 0.0)
    if layer.kind == "ELU":
        return b.layer(nn.ELU(slope), x)
    if threshold or (slope and top is not None):
        return b.call(functions.general_relu, x, top=top, slope=slope, threshold=threshold)
    return b.layer(nn.LeakyReLU(slope) if slope else nn.ReLU() if top is None else nn.Hardtanh(0.0, top), x)


@_translates("PReLU")
def _prelu(b: Builder, layer: Layer, x: Value) -> Value:
    (slopes,) = _weights(layer)
    if slopes.numel() != slopes.shape[-1]:
        raise Unsupported("a slope for each position")
    return b.layer(_holding(nn.PReLU(slopes.numel()), weight=slopes), b.laid_out(x, True))


@_translates("Softmax")
def _softmax(b: Builder, layer: Layer, x: Value) -> Value:
    return b.layer(nn.Softmax(x.axis(_only_axis(layer))), x)


def _only_axis(layer: Layer) -> int:
    axes = np.ravel(_plain(layer.config["axis"])).tolist()
    if len(axes) != 1:
        raise Unsupported(f"axis={axes}")
    return axes[0]


@_translates("Dense")
def _dense(b: Builder, layer: Layer, x: Value) -> Value:
    weights = _weights(layer)
    bias = weights[1] if layer.config["use_bias"] else None
    linear = _holding(nn.Linear(*weights[0].shape, bias is not None), weight=weights[0].T, bias=bias)
    return _activated(b, layer, b.layer(linear, b.laid_out(x, False)))


@_translates("Embedding")
def _embedding(b: Builder, layer: Layer, x: Value) -> Value:
    _refuse(layer, "mask_zero")
    (table,) = _weights(layer)
    ids = b.call(torch.Tensor.long, b.laid_out(x, False))
    return b.layer(nn.Embedding.from_pretrained(table, freeze=False), ids)


def _padded(
    b: Builder, layer: Layer, x: Value, spans: list[int], mode: str
) -> tuple[Value, list[int] | None]:
    """`x` and the padding for PyTorch's layer; or, where the two sides differ, `x` padded and None."""
    strides, none = _each(layer, "strides", x), [0] * len(spans)
    if layer.config["padding"] == "causal":
        return b.call(functions.pad, x, sides=[(spans[0] - 1, 0)]), none
    if layer.config["padding"] == "valid":
        return x, none
    sides = functions.same_padding(x.sample.shape[2:], spans, strides)
    certain = b.fixed or all(1 in pair for pair in zip(spans, strides, strict=True))
    if certain and all(before == after for before, after in sides):
        return x, [before for before, _ in sides]
    if mode == "average":
        return x, None
    return b.call(functions.pad_same, x, spans=spans, strides=strides, mode=mode), none


@_translates(r"(Depthwise|Separable)?Conv[123]D")
def _convolution(b: Builder, layer: Layer, x: Value) -> Value:
    x, weights = _planes(b, layer, x), _weights(layer)
    bias = weights[1 + layer.kind.startswith("Separable")] if layer.config["use_bias"] else None
    channels, dilation = x.sample.shape[1], _each(layer, "dilation_rate", x)
    spans = [(size - 1) * rate + 1 for size, rate in zip(weights[0].shape, dilation, strict=False)]
    x, padding = _padded(b, layer, x, spans, "constant")

    def convolve(x: Value, kernel: Tensor, bias: Tensor | None, suffix: str = "", **options: Any) -> Value:
        weight = kernel.movedim((-1, -2), (0, 1))  # from (*kernel, in, out)
        width = x.sample.shape[1]
        options |= {"groups": width // weight.shape[1], "bias": bias is not None}
        module = _sized("Conv", x)(width, len(weight), tuple(weight.shape[2:]), **options)
        return b.layer(_holding(module, weight=weight, bias=bias), x, suffix)

    kernel = weights[0] if layer.kind.startswith("Conv") else weights[0].flatten(-2).unsqueeze(-2)
    if channels % kernel.shape[-2]:
        raise ValueError(f"the weights of layer {layer.name!r} do not fit its input")
    options = {"stride": _each(layer, "strides", x), "padding": padding, "dilation": dilation}
    if layer.kind.startswith("Separable"):
        return _activated(
            b, layer, convolve(convolve(x, kernel, None, "_depthwise", **options), weights[1], bias)
        )
    return _activated(b, layer, convolve(x, kernel, bias, **options))


@_translates(r"Conv[123]DTranspose")
def _transposed(b: Builder, layer: Layer, x: Value) -> Value:
    _refuse(layer, "output_padding")
    x, weights = _planes(b, layer, x), _weights(layer)
    weight = weights[0].movedim((-1, -2), (0, 1))  # from (*kernel, out, in)
    bias = weights[1] if layer.config["use_bias"] else None
    strides, dilation = _each(layer, "strides", x), _each(layer, "dilation_rate", x)
    overlaps = [(k - 1) * d + 1 - s for k, d, s in zip(weight.shape[2:], dilation, strides, strict=True)]
    extra = [max(-overlap, 0) for overlap in overlaps]
    module = _sized("ConvTranspose", x)(
        *weight.shape[:2],
        tuple(weight.shape[2:]),
        strides,
        0,
        extra,
        bias=bias is not None,
        dilation=dilation,
    )
    x = b.layer(_holding(module, weight=weight, bias=bias), x)
    if layer.config["padding"] == "same" and max(overlaps) > 0:
        x = b.call(functions.crop, x, sides=[(max(n, 0) // 2, (max(n, 0) + 1) // 2) for n in overlaps])
    return _activated(b, layer, x)


def _gain_and_shift(layer: Layer) -> tuple[Tensor | None, Tensor | None, list[Tensor]]:
    _refuse(layer, "renorm", "rms_scaling")
    weights = _weights(layer)
    gain = weights.pop(0) if layer.config["scale"] else None
    return gain, weights.pop(0) if layer.config["center"] else None, weights


@_translates("BatchNormalization")
def _batch_norm(b: Builder, layer: Layer, x: Value) -> Value:
    rank = x.sample.dim()
    axis = _only_axis(layer) % rank
    if axis not in (1, rank - 1):
        raise Unsupported(f"axis={axis}")
    gain, shift, (mean, variance) = _gain_and_shift(layer)
    kind = getattr(nn, f"BatchNorm{max(rank - 2, 1)}d")
    norm = kind(mean.numel(), layer.config["epsilon"], 1 - layer.config["momentum"])
    norm = _holding(norm, weight=gain, bias=shift, running_mean=mean, running_var=variance)
    return b.layer(norm, b.laid_out(x, axis == rank - 1))


@_translates("(Group|Layer)Normalization")
def _sample_norm(b: Builder, layer: Layer, x: Value) -> Value:
    if _only_axis(layer) not in (-1, x.sample.dim() - 1):
        raise Unsupported(f"axis={layer.config['axis']}")
    gain, shift, _ = _gain_and_shift(layer)
    width, epsilon, groups = x.sample.shape[x.axis(-1)], layer.config["epsilon"], layer.config.get("groups")
    norm = (
        nn.GroupNorm(width if groups < 0 else groups, width, epsilon)
        if groups
        else nn.LayerNorm(width, epsilon)
    )
    return b.layer(_holding(norm, weight=gain, bias=shift), b.laid_out(x, bool(groups)))


@_translates(r"(Average|Max)Pooling[123]D")
def _pool(b: Builder, layer: Layer, x: Value) -> Value:
    x = _planes(b, layer, x)
    spans, strides = _each(layer, "pool_size", x), _each(layer, "strides", x)
    # A repeated border changes no maximum, and unlike minus infinity it has an int8 form.
    x, padding = _padded(b, layer, x, spans, "replicate" if layer.kind.startswith("Max") else "average")
    if padding is None:
        return b.call(functions.average_same, x, spans=spans, strides=strides)
    if layer.kind.startswith("Max"):
        return b.layer(_sized("MaxPool", x)(spans, strides, padding), x)
    return b.layer(_sized("AvgPool", x)(spans, strides, padding, count_include_pad=not any(padding)), x)


@_translates(r"Global(Average|Max)Pooling[123]D")
def _global_pool(b: Builder, layer: Layer, x: Value) -> Value:
    x = _planes(b, layer, x)
    if "Max" in layer.kind:
        x = b.call(torch.amax, x, dim=tuple(range(2, x.sample.dim())), keepdim=True)
    else:
        x = b.layer(_sized("AdaptiveAvgPool", x)(1), x)
    return x if layer.config.get("keepdims") else b.call(torch.flatten, x, start_dim=1)


@_translates(r"(Cropping|ZeroPadding)[123]D")
def _border(b: Builder, layer: Layer, x: Value) -> Value:
    crops = layer.kind.startswith("Cropping")
    sides = np.reshape(_plain(layer.config["cropping" if crops else "padding"]), (-1, 2)).tolist()
    return b.call(functions.crop if crops else functions.pad, _planes(b, layer, x), sides=sides)


def _interpolation(layer: Layer, nearest: str) -> str:
    mode = layer.config.get("interpolation", "nearest")
    if mode not in ("bilinear", "nearest"):
        raise Unsupported(f"interpolation={mode!r}")
    return nearest if mode == "nearest" else mode


@_translates(r"UpSampling[123]D")
def _upsample(b: Builder, layer: Layer, x: Value) -> Value:
    factors = tuple(map(float, _each(layer, "size", x)))
    return b.call(
        F.interpolate, _planes(b, layer, x), scale_factor=factors, mode=_interpolation(layer, "nearest")
    )


@_translates("Resizing")
def _resize(b: Builder, layer: Layer, x: Value) -> Value:
    _refuse(layer, "pad_to_aspect_ratio")
    config, mode = layer.config, _interpolation(layer, "nearest-exact")
    options = {"keep_aspect": config.get("crop_to_aspect_ratio"), "mode": mode}
    options["antialias"] = bool(config.get("antialias")) and mode == "bilinear"
    return b.call(functions.resize, _planes(b, layer, x), size=(config["height"], config["width"]), **options)


@_translates("CenterCrop")
def _centre_crop(b: Builder, layer: Layer, x: Value) -> Value:
    size = layer.config["height"], layer.config["width"]
    return b.call(functions.centre_crop_or_resize, _planes(b, layer, x), size=size)


def _affine(b: Builder, x: Value, scale: Any, offset: Any) -> Value:
    """Scale and offset broadcast against `x` as Keras lays it out."""

    def aligned(values: Any) -> Tensor:
        tensor = torch.as_tensor(values, dtype=torch.float64)
        tensor = tensor[(None,) * (x.sample.dim() - tensor.dim())] if tensor.dim() else tensor
        return tensor.movedim(-1, 1) if x.moved and tensor.dim() else tensor

    return b.layer(functions.Affine(aligned(scale), aligned(offset)), x)


@_translates("Rescaling")
def _rescale(b: Builder, layer: Layer, x: Value) -> Value:
    return _affine(b, x, _plain(layer.config["scale"]), _plain(layer.config["offset"]))


@_translates("Normalization")
def _normalise(b: Builder, layer: Layer, x: Value) -> Value:
    given = [_plain(layer.config.get(key)) for key in ("mean", "variance")]
    rank = x.sample.dim()
    kept = {axis % rank for axis in np.ravel(_plain(layer.config["axis"]) or []).tolist()}
    shape = [x.sample.shape[x.axis(axis)] if axis in kept else 1 for axis in range(rank)]
    mean, variance = (
        np.broadcast_to(np.float64(values), [shape[axis] for axis in sorted(kept)]).reshape(shape).copy()
        for values in (layer.weights[:2] if given[0] is None else given)
    )
    deviation = np.maximum(np.sqrt(variance), 1e-7)
    if layer.config.get("invert"):
        return _affine(b, x, deviation, mean)
    return _affine(b, x, 1 / deviation, -mean / deviation)


@_translates("Add|Average|Divide|Maximum|Minimum|Multiply|Subtract|TFOpLambda|TrueDivide")
def _arithmetic(b: Builder, layer: Layer, *inputs: Any) -> Value:
    name = layer.config.get("function", layer.kind).rpartition(".")[2].lower()
    values = [item for item in inputs if isinstance(item, Value)]
    if name in _ACTIVATIONS and len(inputs) == 1:
        return _activated(b, layer, values[0], name, "")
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


@_translates("Concatenate")
def _concatenate(b: Builder, layer: Layer, *values: Value) -> Value:
    inputs = [b.laid_out(value, any(value.moved for value in values)) for value in values]
    return b.call(functions.concatenate, *inputs, dim=inputs[0].axis(layer.config["axis"]))


@_translates("Flatten")
def _flatten(b: Builder, layer: Layer, x: Value) -> Value:
    x = b.laid_out(x, False)
    if layer.config.get("data_format") == "channels_first" and x.sample.dim() > 2:
        x = b.call(torch.movedim, x, source=1, destination=-1)
    return b.layer(nn.Flatten(), x)


@_translates("Reshape")
def _reshape(b: Builder, layer: Layer, x: Value) -> Value:
    shape = _plain(layer.config["target_shape"])
    if x.sample.dim() == 2 and len(shape) > 1 and set(shape[:-1]) == {1}:  # a gate, which scales channels
        y = b.call(functions.reshape, x, shape=[-1, *shape[:-1]])
        return Value(y.slot, y.sample, moved=True)
    return b.call(functions.reshape, b.laid_out(x, False), shape=shape)


@_translates("Permute")
def _permute(b: Builder, layer: Layer, x: Value) -> Value:
    return b.call(torch.permute, b.laid_out(x, False), dims=(0, *_plain(layer.config["dims"])))


@_translates("RepeatVector")
def _repeat(b: Builder, layer: Layer, x: Value) -> Value:
    return b.call(functions.repeat, x, count=layer.config["n"])


@_translates(r"Dropout|SpatialDropout[123]D")
def _dropout(b: Builder, layer: Layer, x: Value) -> Value:
    if layer.config.get("noise_shape") and layer.kind == "Dropout":  # stochastic depth, idle outside training
        return x
    if layer.kind == "Dropout":
        return b.layer(nn.Dropout(layer.config["rate"]), x)
    return b.layer(_sized("Dropout", x)(layer.config["rate"]), _planes(b, layer, x))


@_translates(
    "ActivityRegularization|AlphaDropout|AugMix|CutMix|Gaussian(Dropout|Noise)|Identity|InputLayer|MixUp|"
    "RandAugment|Random(?!Crop)[A-Z][A-Za-z]+"
)
def _idle_outside_training(b: Builder, layer: Layer, x: Value) -> Value:
    return x
