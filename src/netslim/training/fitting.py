"""Lending a model to the loop, and giving it back as it came but for its weights."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from netslim.training import checkpoint, heap, randomness
from netslim.training.clock import Clock
from netslim.training.devices import pick_device, placed
from netslim.training.history import History
from netslim.training.layout import channels_last
from netslim.training.loop import Run
from netslim.training.objective import Objective
from netslim.training.optimizers import follow_parameters
from netslim.training.ranks import join


def fit(objective: Objective, clock: Clock) -> History:
    """Train the objective's model in place. It comes back with its own device, layout and modes."""
    model, recipe = objective.model, objective.recipe
    device = pick_device(recipe.device)
    ranks = join(device)
    with contextlib.ExitStack() as stack:
        if recipe.checkpoint is not None and ranks.rank == 0:
            stack.enter_context(checkpoint.claimed(recipe.checkpoint))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if isinstance(recipe.optimizer, torch.optim.Optimizer):
            stack.callback(follow_parameters, recipe.optimizer)
        stack.enter_context(randomness.repeatable(recipe.seed, device))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(heap.retained())
        stack.enter_context(placed(model, device, widen=True))
        stack.enter_context(_training(model))
        for callback in recipe.callbacks:
            callback.start(model)
            stack.callback(callback.finish, model)
        stack.enter_context(objective.opened())
        context = stack.enter_context(channels_last(model, objective.inputs, objective.result))
        run = Run(objective, context, clock, ranks)
        stack.callback(run.step.clear)
        stack.callback(run.schedule.restore)
        return run.finish()


@contextlib.contextmanager
def _training(model: nn.Module) -> Iterator[None]:
    """Training mode with gradients, but for frozen batch norms that the user has set to eval."""
    modes = {layer: layer.training for layer in model.modules()}
    try:
        model.train()
        for layer, training in modes.items():
            norm = isinstance(layer, nn.modules.batchnorm._BatchNorm)
            if norm and not training and (own := list(layer.parameters())) and not own[0].requires_grad:
                layer.eval()
        with torch.enable_grad():
            yield
    finally:
        for layer in model.modules():
            layer.training = modes.get(layer, modes[model])
