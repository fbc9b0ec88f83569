"""The table of translators, each `(builder, layer, *inputs) -> output`, and how they read a layer."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from netslim.models.keras.module import Builder, Value
from netslim.models.keras.reading import Layer

_TRANSLATORS: dict[str, Callable[..., Value]] = {}


class Unsupported(Exception):
    """A setting of a known layer that has no translation."""


def translator(kind: str) -> Any:
    return next((found for pattern, found in _TRANSLATORS.items() if re.fullmatch(pattern, kind)), None)


def translates(pattern: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    return lambda function: _TRANSLATORS.setdefault(pattern, function)


def refuse(layer: Layer, *keys: str) -> None:
    for key in keys:
        if layer.config.get(key):
            raise Unsupported(f"{key}={layer.config[key]!r}")


def plain(setting: Any) -> Any:
    """A setting without the wrappers that Keras puts around tuples and arrays."""
    if isinstance(setting, dict):
        config = setting.get("config", setting)
        return plain(config.get("value", config.get("items")))
    return [plain(item) for item in setting] if isinstance(setting, list) else setting


def per_axis(layer: Layer, key: str, x: Value) -> list[Any]:
    """A setting for each spatial axis."""
    setting = plain(layer.config.get(key)) or 1
    return setting if isinstance(setting, list) else [setting] * (x.sample.dim() - 2)


def only_axis(layer: Layer) -> int:
    axes = np.ravel(plain(layer.config["axis"])).tolist()
    if len(axes) != 1:
        raise Unsupported(f"axis={axes}")
    return axes[0]


def weights_of(layer: Layer) -> list[Tensor]:
    refuse(layer, "quantization_config", "lora_rank")
    if any(array.dtype.kind != "f" for array in layer.weights[:1]):
        raise Unsupported("quantized weights")
    return [torch.tensor(np.asarray(array, np.float32)) for array in layer.weights]


def holding(module: Any, **values: Tensor | None) -> nn.Module:
    for name, value in values.items():
        if value is not None:
            getattr(module, name).data.copy_(value.reshape(getattr(module, name).shape))
    return module


def planes(b: Builder, layer: Layer, x: Value) -> Value:
    return b.laid_out(x, layer.config.get("data_format") != "channels_first")


def sized(family: str, x: Value) -> Any:
    return getattr(nn, f"{family}{x.sample.dim() - 2}d")
