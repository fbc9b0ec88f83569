"""The options that `train` and `distill` share, checked when they are built."""

import contextlib
import dataclasses
import difflib
import inspect
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader

from netslim.calls import Output
from netslim.data import Batch
from netslim.errors import NetslimError
from netslim.files import PathLike
from netslim.training.callbacks import Callback

Loss = Callable[[Tensor, Tensor], Tensor]
Metric = str | Callable[[Tensor, Tensor], Tensor | float]
"""One of `METRICS`, or a function of (outputs, labels) for which higher is better."""

METRICS = ("top1", "top5", "loss")
AUGMENTATIONS = ("crop", "flip", "mixup")
_CHOICES = {
    "optimizer": ("adamw", "adam", "sgd", "muon"),
    "schedule": ("linear", "cosine", "constant"),
    "precision": ("float32", "bfloat16"),
    "on_interrupt": ("return", "raise"),
}
_KINDS: dict[str, Any] = {
    "optimizer": (str, Optimizer, Callable),
    "schedule": (str, LRScheduler, Callable, type(None)),
    "augment": (Sequence, Callable),
    "precision": str | None,
    "checkpoint": str | os.PathLike | None,
}
_COUNTS = ("epochs", "batch_size", "accumulate")
_POSITIVE = ("seconds", "lr", "lr_factor", "clip", "checkpoint_seconds")
_SHARES = ("warmup", "label_smoothing", "momentum")
_WEIGHTS = ("weight_decay", "l1", "l2")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """docs/training.md describes each option. None means that a rule chooses."""

    epochs: int | None = None
    seconds: float | None = None
    batch_size: int = 64
    accumulate: int = 1
    optimizer: str | Optimizer | Callable[..., Optimizer] = "adamw"
    lr: float | None = None
    lr_factor: float = 1.0
    momentum: float = 0.9
    weight_decay: float | None = None
    schedule: str | Callable[[float], float] | LRScheduler | None = None
    warmup: float | None = None
    clip: float | None = None
    loss: Loss | None = None
    metric: Metric | None = None
    label_smoothing: float | None = None
    l1: float = 0.0
    l2: float = 0.0
    penalty: Callable[[nn.Module], Tensor] | None = None
    augment: str | Sequence[str] | Callable[[Batch], Batch] = ()
    callbacks: Sequence[Callback] = ()
    checkpoint: PathLike | None = None
    checkpoint_seconds: float = 60.0
    seed: int = 0
    device: str | torch.device | None = None
    precision: str | None = None
    compile: bool = False
    cuda_graphs: bool = True
    output: Output = None
    progress: bool = True
    on_interrupt: str = "return"

    def __post_init__(self) -> None:
        for name, kinds in _KINDS.items():
            if not isinstance(value := getattr(self, name), kinds):
                raise NetslimError(
                    f"{name}={value!r} is of the wrong kind. See docs/training.md for its forms."
                )
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        check_metric(self.metric)
        for name in self.augmentations:
            check_choice("augment", name, AUGMENTATIONS)
        for name in _COUNTS:
            check_number(name, getattr(self, name), "a whole number from 1", is_count)
        for name in _POSITIVE:
            check_number(name, getattr(self, name), "a number above 0", lambda value: value > 0)
        for name in _SHARES:
            check_number(name, getattr(self, name), "a share from 0 to 1", lambda value: 0 <= value <= 1)
        for name in _WEIGHTS:
            check_number(name, getattr(self, name), "a number from 0", lambda value: value >= 0)
        check_number("seed", self.seed, "a whole number from 0", lambda value: is_count(value + 1))
        self._check_objects()

    def _check_objects(self) -> None:
        for name in ("loss", "penalty"):
            if (value := getattr(self, name)) is not None and (
                not callable(value) or isinstance(value, type)
            ):
                raise NetslimError(f"{name}={value!r} is no function. Pass one, or a module's instance.")
        listed = isinstance(self.callbacks, Sequence)
        if not listed or not all(isinstance(callback, Callback) for callback in self.callbacks):
            raise NetslimError("callbacks= takes a list of netslim.training.Callback. Subclass it.")
        if isinstance(self.optimizer, Optimizer) and (self.lr, self.weight_decay) != (None, None):
            raise NetslimError("The optimizer has its own lr and weight_decay. Set them there, not here.")
        if isinstance(self.schedule, ReduceLROnPlateau):
            raise NetslimError("schedule= is stepped at every update, without a score. Choose another one.")
        if isinstance(self.schedule, LRScheduler) and self.schedule.optimizer is not self.optimizer:
            raise NetslimError("schedule= belongs to another optimizer. Pass that one as optimizer=.")

    @property
    def augmentations(self) -> Sequence[str]:
        """The names of the built-in augmentations that are on."""
        if callable(self.augment):
            return ()
        return self.augment.replace(",", " ").split() if isinstance(self.augment, str) else self.augment


def recipe_for(model: object, data: object, options: Mapping[str, Any]) -> Recipe:
    """The user's options, over the model's `training_defaults(given)` if it has them, over ours."""
    if not isinstance(model, nn.Module):
        raise NetslimError(
            f"A {type(model).__name__} cannot be trained. Pass a torch.nn.Module, or load a .pt2 file."
        )
    known = [field.name for field in dataclasses.fields(Recipe)]
    if unknown := sorted(options.keys() - known):
        close = difflib.get_close_matches(unknown[0], known, 1)
        remedy = f"Did you mean {close[0]}=?" if close else f"The options are {', '.join(known)}."
        raise NetslimError(f"Training has no option {unknown[0]}=. {remedy}")
    given = {name: _native(value) for name, value in options.items() if value is not None}
    if isinstance(data, DataLoader) and data.batch_size:
        given.setdefault("batch_size", data.batch_size)
    recipe = Recipe(**given)
    if hasattr(model, "training_defaults"):
        defaults = dict(model.training_defaults(given))  # type: ignore[operator]
        if "seconds" in given:
            defaults.pop("epochs", None)
        recipe = Recipe(**defaults | given)
    return recipe if recipe.epochs or recipe.seconds else dataclasses.replace(recipe, epochs=3)


def _native(value: Any) -> Any:
    """NumPy's numbers as Python's, which generators and checkpoints need."""
    return value.item() if isinstance(value, np.generic) else value


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if isinstance(value, str) and value not in choices:
        raise NetslimError(f"{name}={value!r} is not known. Choose from {', '.join(choices)}.")


def check_metric(metric: Metric | None) -> None:
    """Now, since a metric is first called when an epoch or a whole data set has been run."""
    check_choice("metric", metric, METRICS)
    try:
        with contextlib.suppress(ValueError):  # built-in functions have no signature
            if not isinstance(metric, str | None):
                inspect.signature(metric).bind("outputs", "labels")
    except TypeError as error:
        raise NetslimError(f"metric= cannot be called: {error}. It must take (outputs, labels).") from error


def check_number(name: str, value: Any, wanted: str, holds: Callable[[Any], bool]) -> None:
    if value is not None and not (isinstance(value, Real) and math.isfinite(value) and holds(value)):
        raise NetslimError(f"{name}={value!r} is out of range. Give {wanted}.")


def is_count(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) >= 1
