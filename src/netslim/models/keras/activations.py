"""Translators of activations, whether they are layers or a layer's setting."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from netslim.models.keras import functions
from netslim.models.keras.module import Builder, Value
from netslim.models.keras.reading import Layer
from netslim.models.keras.settings import Unsupported, holding, only_axis, plain, translates, weights_of

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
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


def activated(b: Builder, layer: Layer, x: Value, name: Any = None, suffix: str = "_activation") -> Value:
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
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise Unsupported(f"the activation {name.get('class_name') if isinstance(name, dict) else name!r}")
    return b.layer(ACTIVATIONS[name](), x, suffix)


@translates("Activation")
def _activation(b: Builder, layer: Layer, x: Value) -> Value:
    return activated(b, layer, x, suffix="")


@translates("ELU|LeakyReLU|ReLU")
def _rectifier(b: Builder, layer: Layer, x: Value) -> Value:
    config = {key: plain(value) for key, value in layer.config.items() if key != "dtype"}
    slope = config.get("negative_slope", config.get("alpha", 0.0))
    top, threshold = config.get("max_value"), config.get("threshold", 0.0)
    if layer.kind == "ELU":
        return b.layer(nn.ELU(slope), x)
    if threshold or (slope and top is not None):
        return b.call(functions.general_relu, x, top=top, slope=slope, threshold=threshold)
    return b.layer(nn.LeakyReLU(slope) if slope else nn.ReLU() if top is None else nn.Hardtanh(0.0, top), x)


@translates("PReLU")
def _prelu(b: Builder, layer: Layer, x: Value) -> Value:
    (slopes,) = weights_of(layer)
    if slopes.numel() != slopes.shape[-1]:
        raise Unsupported("a slope for each position")
    return b.layer(holding(nn.PReLU(slopes.numel()), weight=slopes), b.laid_out(x, True))


@translates("Softmax")
def _softmax(b: Builder, layer: Layer, x: Value) -> Value:
    return b.layer(nn.Softmax(x.axis(only_axis(layer))), x)
