"""Translators of weighted, normalising and pooling layers."""

from typing import Any

import torch
from torch import Tensor, nn

from netslim.models.keras import functions
from netslim.models.keras.activations import activated
from netslim.models.keras.module import Builder, Value
from netslim.models.keras.reading import Layer
from netslim.models.keras.settings import (
    Unsupported,
    holding,
    only_axis,
    per_axis,
    planes,
    refuse,
    sized,
    translates,
    weights_of,
)


@translates("Dense")
def _dense(b: Builder, layer: Layer, x: Value) -> Value:
    weights = weights_of(layer)
    bias = weights[1] if layer.config["use_bias"] else None
    linear = holding(
        nn.Linear(len(weights[0]), weights[0].shape[1], bias is not None), weight=weights[0].T, bias=bias
    )
    return activated(b, layer, b.layer(linear, b.laid_out(x, False)))


@translates("Embedding")
def _embedding(b: Builder, layer: Layer, x: Value) -> Value:
    refuse(layer, "mask_zero")
    (table,) = weights_of(layer)
    ids = b.call(torch.Tensor.long, b.laid_out(x, False))
    return b.layer(nn.Embedding.from_pretrained(table, freeze=False), ids)


def _padded(
    b: Builder, layer: Layer, x: Value, spans: list[int], mode: str
) -> tuple[Value, list[int] | None]:
    """`x` and the padding for PyTorch's layer; or, where the two sides differ, `x` padded and None."""
    strides, none = per_axis(layer, "strides", x), [0] * len(spans)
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


@translates(r"(Depthwise|Separable)?Conv[123]D")
def _convolution(b: Builder, layer: Layer, x: Value) -> Value:
    x, weights = planes(b, layer, x), weights_of(layer)
    bias = weights[1 + layer.kind.startswith("Separable")] if layer.config["use_bias"] else None
    channels, dilation = x.sample.shape[1], per_axis(layer, "dilation_rate", x)
    spans = [(size - 1) * rate + 1 for size, rate in zip(weights[0].shape, dilation, strict=False)]
    x, padding = _padded(b, layer, x, spans, "constant")

    def convolve(x: Value, kernel: Tensor, bias: Tensor | None, suffix: str = "", **options: Any) -> Value:
        weight = kernel.movedim((-1, -2), (0, 1))  # from (*kernel, in, out)
        width = x.sample.shape[1]
        options |= {"groups": width // weight.shape[1], "bias": bias is not None}
        module = sized("Conv", x)(width, len(weight), tuple(weight.shape[2:]), **options)
        return b.layer(holding(module, weight=weight, bias=bias), x, suffix)

    kernel = weights[0] if layer.kind.startswith("Conv") else weights[0].flatten(-2).unsqueeze(-2)
    if channels % kernel.shape[-2]:
        raise ValueError(f"the weights of layer {layer.name!r} do not fit its input")
    options: Any = {"stride": per_axis(layer, "strides", x), "padding": padding, "dilation": dilation}
    if layer.kind.startswith("Separable"):
        return activated(
            b, layer, convolve(convolve(x, kernel, None, "_depthwise", **options), weights[1], bias)
        )
    return activated(b, layer, convolve(x, kernel, bias, **options))


@translates(r"Conv[123]DTranspose")
def _transposed(b: Builder, layer: Layer, x: Value) -> Value:
    refuse(layer, "output_padding")
    x, weights = planes(b, layer, x), weights_of(layer)
    weight = weights[0].movedim((-1, -2), (0, 1))  # from (*kernel, out, in)
    bias = weights[1] if layer.config["use_bias"] else None
    strides, dilation = per_axis(layer, "strides", x), per_axis(layer, "dilation_rate", x)
    overlaps = [(k - 1) * d + 1 - s for k, d, s in zip(weight.shape[2:], dilation, strides, strict=True)]
    extra = [max(-overlap, 0) for overlap in overlaps]
    module = sized("ConvTranspose", x)(
        *weight.shape[:2],
        tuple(weight.shape[2:]),
        strides,
        0,
        extra,
        bias=bias is not None,
        dilation=dilation,
    )
    x = b.layer(holding(module, weight=weight, bias=bias), x)
    if layer.config["padding"] == "same" and max(overlaps) > 0:
        x = b.call(functions.crop, x, sides=[(max(n, 0) // 2, (max(n, 0) + 1) // 2) for n in overlaps])
    return activated(b, layer, x)


def _gain_and_shift(layer: Layer) -> tuple[Tensor | None, Tensor | None, list[Tensor]]:
    refuse(layer, "renorm", "rms_scaling")
    weights = weights_of(layer)
    gain = weights.pop(0) if layer.config["scale"] else None
    return gain, weights.pop(0) if layer.config["center"] else None, weights


@translates("BatchNormalization")
def _batch_norm(b: Builder, layer: Layer, x: Value) -> Value:
    rank = x.sample.dim()
    axis = only_axis(layer) % rank
    if axis not in (1, rank - 1):
        raise Unsupported(f"axis={axis}")
    gain, shift, (mean, variance) = _gain_and_shift(layer)
    kind = getattr(nn, f"BatchNorm{max(rank - 2, 1)}d")
    norm = kind(mean.numel(), layer.config["epsilon"], 1 - layer.config["momentum"])
    norm = holding(norm, weight=gain, bias=shift, running_mean=mean, running_var=variance)
    return b.layer(norm, b.laid_out(x, axis == rank - 1))


@translates("(Group|Layer)Normalization")
def _sample_norm(b: Builder, layer: Layer, x: Value) -> Value:
    if only_axis(layer) not in (-1, x.sample.dim() - 1):
        raise Unsupported(f"axis={layer.config['axis']}")
    gain, shift, _ = _gain_and_shift(layer)
    width, epsilon, groups = x.sample.shape[x.axis(-1)], layer.config["epsilon"], layer.config.get("groups")
    norm = (
        nn.GroupNorm(width if groups < 0 else groups, width, epsilon)
        if groups
        else nn.LayerNorm(width, epsilon)
    )
    return b.layer(holding(norm, weight=gain, bias=shift), b.laid_out(x, bool(groups)))


@translates(r"(Average|Max)Pooling[123]D")
def _pool(b: Builder, layer: Layer, x: Value) -> Value:
    x = planes(b, layer, x)
    spans, strides = per_axis(layer, "pool_size", x), per_axis(layer, "strides", x)
    # A repeated border changes no maximum, and unlike minus infinity it has an int8 form.
    x, padding = _padded(b, layer, x, spans, "replicate" if layer.kind.startswith("Max") else "average")
    if padding is None:
        return b.call(functions.average_same, x, spans=spans, strides=strides)
    if layer.kind.startswith("Max"):
        return b.layer(sized("MaxPool", x)(spans, strides, padding), x)
    return b.layer(sized("AvgPool", x)(spans, strides, padding, count_include_pad=not any(padding)), x)


@translates(r"Global(Average|Max)Pooling[123]D")
def _global_pool(b: Builder, layer: Layer, x: Value) -> Value:
    x = planes(b, layer, x)
    if "Max" in layer.kind:
        x = b.call(torch.amax, x, dim=tuple(range(2, x.sample.dim())), keepdim=True)
    else:
        x = b.layer(sized("AdaptiveAvgPool", x)(1), x)
    return x if layer.config.get("keepdims") else b.call(torch.flatten, x, start_dim=1)
