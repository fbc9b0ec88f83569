"""What can be learnt about the inputs that a model wants, by looking at it and by calling it."""

import contextlib
import inspect
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from netslim.calls import Inputs, call, evaluating, map_tensors, move_to, seeded, unwrapped
from netslim.data.pixels import CHANNEL_COUNTS, LAYOUTS
from netslim.errors import NetslimError

_SOUND: dict[str, Callable[[Any], bool]] = {
    "size": lambda size: len(size) == 2 and all(isinstance(side, int) and 0 < side <= 2**14 for side in size),
    "channels": lambda count: count > 0,
    "layout": lambda layout: layout in LAYOUTS,
    "divisor": lambda divisor: divisor > 0,
    "mean": lambda mean: len(mean) > 0 and all(map(math.isfinite, mean)),
    "std": lambda std: min(std) > 0,
    "resize": lambda resize: resize in ("crop", "stretch"),
    "crop": lambda share: share > 0.05,
    "interpolation": lambda name: str(name).upper() in Image.Resampling.__members__,
    "classes": lambda names: names is None or all(isinstance(name, str) for name in names),
    "columns": lambda names: isinstance(names, list) and all(isinstance(name, str) for name in names),
}
"""People edit records by hand, in a model's attribute or in the file beside an export."""


@contextlib.contextmanager
def private_random() -> Iterator[None]:
    """`seeded`, which also covers the two other global generators that augmentations draw from."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with seeded():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def random_state() -> tuple[Any, ...]:
    """A value that changes whenever something draws from a global generator."""
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position, torch.get_rng_state().numpy().tobytes()


def run(model: Any, inputs: Inputs) -> Any:
    """The model's result, leaving the model, the inputs and the random state as they were."""
    with seeded(), evaluating(model):
        return call(model, move_to(model, map_tensors(torch.clone, inputs)))


def record_of(model: Any) -> dict[str, Any]:
    """A copy of the model's `preprocessing`. The name may also be a layer's, which is no record."""
    found = (getattr(each, "preprocessing", None) for each in (model, unwrapped(model)))
    record = next((dict(record) for record in found if isinstance(record, dict)), {})
    for key in record.keys() & _SOUND:
        try:
            sound = _SOUND[key](record[key])
        except (TypeError, ValueError):
            sound = False
        if not sound:
            raise NetslimError(
                f"The model's preprocessing has {key}={record[key]!r}, which is not valid. Correct it in the "
                "file's .json record, or set it with the options of netslim.load."
            )
    return record


def remember(model: Any, record: dict[str, Any]) -> None:
    """Keep `record` as the model's `preprocessing`, unless its author gave that name to something else."""
    if record and isinstance(getattr(model, "preprocessing", None) or {}, dict):
        model.preprocessing = record


def _parameters(model: Any) -> list[inspect.Parameter]:
    model = unwrapped(model)
    try:
        found = inspect.signature(model.forward if isinstance(model, nn.Module) else model).parameters
    except (TypeError, ValueError):
        return []
    return [each for each in found.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def argument_names(model: Any) -> list[str]:
    ports = () if isinstance(model, nn.Module) else getattr(model, "inputs", ())  # an exported file's
    return [each.name for each in _parameters(model) or ports]


def arity(model: Any) -> int:
    """How many arguments the model needs, or 0 if it does not say."""
    return sum(parameter.default is parameter.empty for parameter in _parameters(model))


def layers(model: Any, *kinds: type[nn.Module]) -> list[Any]:
    return (
        [each for each in model.modules() if isinstance(each, kinds)] if isinstance(model, nn.Module) else []
    )


def image_shape(model: Any) -> dict[str, Any]:
    """The `channels` and `size` of the images that the model reads, as far as its layers or ports tell."""
    shapes = [shape for shape in getattr(model, "input_shapes", {}).values() if len(shape) == 4]
    found: dict[str, Any] = {"channels": channels} if (channels := image_channels(model)) else {}
    if len(shapes) == 1:
        _, *sizes = shapes[0]
        channels = sizes.pop(2 if sizes[2] in CHANNEL_COUNTS and sizes[0] not in CHANNEL_COUNTS else 0)
        found |= {"channels": channels} if channels in CHANNEL_COUNTS else {}
        found |= {"size": sizes} if all(sizes) else {}
    return found


def image_channels(model: Any) -> int | None:
    """The channels that the model's first convolution reads, if they could be an image's."""
    counts = [layer.in_channels for layer in layers(model, nn.Conv2d)[:1]]
    return next((count for count in counts if count in CHANNEL_COUNTS), None)
