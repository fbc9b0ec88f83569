"""The optimizer, and its rate over the run."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from netslim.errors import NetslimError
from netslim.graph.cost import count_macs
from netslim.training.adam import LeanAdamW
from netslim.training.muon import Muon, affordable
from netslim.training.objective import Objective
from netslim.training.rates import Rates
from netslim.training.recipe import Recipe

_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "constant": lambda done: 1.0,
}


def make_optimizer(objective: Objective, rates: Rates, recipe: Recipe) -> Optimizer:
    """The recipe's optimizer for the model, and for the helpers that its loss trains beside it."""
    model, helpers = objective.model, objective.helpers
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise NetslimError("The model has no parameter that requires a gradient. Call requires_grad_().")
    choice = recipe.optimizer
    if isinstance(choice, str):
        return _builtin(objective, rates, recipe)
    if isinstance(choice, type):
        settings = {"lr": recipe.lr, "weight_decay": recipe.weight_decay}
        choice = functools.partial(choice, **{k: v for k, v in settings.items() if v is not None})
    optimizer = choice if isinstance(choice, Optimizer) else choice(parameters)
    if not {p for group in optimizer.param_groups for p in group["params"]} & set(parameters):
        raise NetslimError("The optimizer holds none of this model's parameters. Build it from this model.")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise NetslimError("LBFGS evaluates the loss many times a step, and the loop once. Choose another.")
    if extra := list(helpers.parameters()):
        optimizer.add_param_group({"params": extra})
    return optimizer


def _builtin(objective: Objective, rates: Rates, recipe: Recipe) -> Optimizer:
    model, sgd = objective.model, recipe.optimizer == "sgd"
    rate = recipe.lr or (sgd and (0.03 if rates.new else 0.001))
    parameters = {p: rates.adam[name] for name, p in model.named_parameters() if p.requires_grad}
    parameters |= dict.fromkeys(objective.helpers.parameters(), 4e-3)
    decay = recipe.weight_decay or 0.0
    groups = defaultdict(list)
    for parameter, default in parameters.items():
        # Rates are rounded to half octaves, since each group costs a call at every step.
        peak = rate or 2 ** (round(2 * math.log2(default)) / 2)
        groups[peak, decay if parameter.dim() > 1 else 0.0].append(parameter)
    listed = [{"params": group, "lr": lr, "weight_decay": wd} for (lr, wd), group in groups.items()]
    fused = all(p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in parameters)
    if sgd:
        return torch.optim.SGD(listed, momentum=recipe.momentum, fused=fused and not _has_sparse(model))
    betas = (min(recipe.momentum, 0.999), 0.99)
    if fused and recipe.optimizer == "muon":
        step_macs = 3 * count_macs(model, objective.inputs) * recipe.batch_size * recipe.accumulate
        lowered = objective.precision == "bfloat16"
        return cast(Optimizer, Muon(listed, betas, affordable(model, step_macs), lowered))
    if fused and (recipe.optimizer == "adamw" or not decay):
        return cast(Optimizer, LeanAdamW(listed, betas))
    return (torch.optim.Adam if recipe.optimizer == "adam" else torch.optim.AdamW)(
        listed, betas=betas, fused=fused
    )


def _has_sparse(model: nn.Module) -> bool:
    return any(
        isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse for layer in model.modules()
    )


def follow_parameters(optimizer: Optimizer) -> None:
    """Give the state its parameters' device and strides: fused kernels read both as flat memory."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            alike = isinstance(value, Tensor) and value.dim() and value.shape == parameter.shape
            if alike and (value.device, value.stride()) != (parameter.device, parameter.stride()):
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


class Schedule:
    """Sets each group's rate to its peak times a factor that depends only on the share of the run done."""

    def __init__(self, optimizer: Optimizer, recipe: Recipe) -> None:
        self.optimizer = optimizer
        self.peaks = [float(group["lr"]) for group in optimizer.param_groups]
        self.scale, self.now = recipe.lr_factor, 1.0
        self.scheduler = recipe.schedule if isinstance(recipe.schedule, LRScheduler) else None
        shape: Any = recipe.schedule or ("constant" if isinstance(recipe.optimizer, Optimizer) else "linear")
        warmup = (0.0 if shape == "constant" else 0.1) if recipe.warmup is None else recipe.warmup
        self.factor = functools.partial(_warmed, _DECAYS[shape], warmup) if isinstance(shape, str) else shape

    def set(self, fraction: float) -> None:
        if self.scheduler is None:
            self._write(self.factor(fraction) * self.scale)

    def advance(self) -> None:
        if self.scheduler is not None:
            self.scheduler.step()

    def restore(self) -> None:
        """Give the user's optimizer its own rates back, or a second run would start from zero."""
        if self.scheduler is None:
            self._write(1.0)

    def _write(self, factor: float) -> None:
        self.now = factor
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak * factor

    def state_dict(self) -> dict[str, Any]:
        return {"peaks": self.peaks, "scheduler": self.scheduler and self.scheduler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.peaks = state["peaks"]
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"])


def _warmed(decay: Callable[[float], float], warmup: float, fraction: float) -> float:
    if fraction < warmup:
        return max(fraction / warmup, 0.01)
    return decay((fraction - warmup) / (1 - warmup)) if warmup < 1 else 1.0
