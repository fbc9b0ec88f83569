"""A preset's optimiser, schedule and augmentation, as options of `train`."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from netslim.events.augment import augment, is_augmented
from netslim.events.presets import Preset
from netslim.training.adam import LeanAdamW


def defaults(model: nn.Module, preset: Preset, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` holds the user's options. Their `lr` is the rate of λ and B, in place of the scaled one."""
    samples = given.get("batch_size", preset.batch_size) * given.get("accumulate", preset.accumulate)
    rate, decay = given.get("lr", preset.base_lr * samples), given.get("weight_decay", preset.weight_decay)
    # A share, so that a shorter run has a shorter warm-up.
    warmup = given.get("warmup", min(preset.warmup_epochs / preset.epochs, 0.5))
    return {
        "epochs": preset.epochs,
        "batch_size": preset.batch_size,
        "accumulate": preset.accumulate,
        "optimizer": lambda _: optimizer(model, rate, preset.lr_ratio, decay),
        "schedule": functools.partial(schedule, warmup),
        "augment": functools.partial(augment, preset) if is_augmented(preset) else (),
        "label_smoothing": 0.0,
        "precision": "float32",
        "cuda_graphs": False,  # every batch has another length
    }


def optimizer(model: nn.Module, rate: float, ratio: float, decay: float) -> Any:
    """λ and B move at `rate` with no decay; everything else `ratio` times faster, with decay."""
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    slow = {name for name in named if name.endswith((".eigenvalues", ".B"))}
    groups = [
        {"params": [named[name] for name in named if name in slow], "lr": rate, "weight_decay": 0.0},
        {
            "params": [named[name] for name in named if name not in slow],
            "lr": rate * ratio,
            "weight_decay": decay,
        },
    ]
    fused = all(parameter.device.type in ("cpu", "cuda") for parameter in named.values())
    return (LeanAdamW if fused else torch.optim.AdamW)(groups, betas=(0.9, 0.999))


def schedule(warmup: float, fraction: float) -> float:
    """Linear from zero over the share `warmup` of the run, then half a cosine."""
    if fraction < warmup or warmup == 1:
        return fraction / warmup
    return (1 + math.cos(math.pi * (fraction - warmup) / (1 - warmup))) / 2
