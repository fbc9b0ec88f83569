"""One update: forward, loss, backward and the optimizer."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from netslim.calls import call, pick
from netslim.errors import NetslimError, brief
from netslim.training.ledger import Figures
from netslim.training.losses import penalty_of
from netslim.training.objective import Example, Objective
from netslim.training.precision import Computing
from netslim.training.ranks import Ranks
from netslim.training.scoring import widened


class _Measured(nn.Module):
    """The model with its loss, as one module, so that DistributedDataParallel sees all that is trained."""

    def __init__(self, objective: Objective, context: Callable[[], Any]) -> None:
        super().__init__()
        self.model, self.helpers, self.objective = objective.model, objective.helpers, objective
        self.context, self.penalty = context, penalty_of(objective.model, objective.recipe)
        self.first, self.computing = True, Computing(objective.precision, objective.like)
        self.run: Callable[..., Any] = functools.partial(call, self.model)
        if objective.recipe.compile:
            self.run = torch.compile(self.run)

    def forward(self, example: Example) -> tuple[Tensor, Figures]:
        objective = self.objective
        with self.computing(), self.context():
            result = self.run(example.inputs)
        outputs = widened(pick(result, objective.recipe.output))
        if self.first:  # some models end in softmax only in eval mode
            objective.task.see(outputs)
            self.first = False
        loss = objective.loss(outputs, example)
        if not loss.requires_grad:
            raise NetslimError(
                "The loss has no gradient. Look for argmax or detach in the model and in loss=."
            )
        if self.penalty is not None:
            with self.context():
                loss = loss + self.penalty()
        truth = objective.truth(example) if objective.task.counts else None
        return loss, (loss.detach(),) if truth is None else (loss.detach(), outputs.detach(), truth)


class Step:
    def __init__(
        self, objective: Objective, optimizer: Optimizer, context: Callable[[], Any], ranks: Ranks
    ) -> None:
        self.model, self.recipe, self.optimizer = objective.model, objective.recipe, optimizer
        self.measured: Any = _Measured(objective, context)
        self.parameters = [parameter for parameter in self.measured.parameters() if parameter.requires_grad]
        self.proven = False
        self.unsynced: Callable[[], Any] = contextlib.nullcontext
        if ranks.count > 1:
            self.measured = DistributedDataParallel(self.measured, find_unused_parameters=True)
            self.unsynced = self.measured.no_sync

    def __call__(
        self, examples: Sequence[Example], weights: Sequence[float], fraction: float
    ) -> list[Figures]:
        """Update the weights from these batches, each with its weight. Returns each one's figures."""
        self.clear()
        figures = []
        for example, weight in zip(examples, weights, strict=True):
            with contextlib.nullcontext() if example is examples[-1] else self.unsynced():
                figures.append(self._gradients(example, weight))
        if self.recipe.clip:
            nn.utils.clip_grad_norm_(self.parameters, self.recipe.clip)
        for callback in self.recipe.callbacks:
            callback.before_step(self.model, fraction)
        self.optimizer.step()
        return figures

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _gradients(self, example: Example, weight: float) -> Figures:
        try:
            loss, figures = self.measured(example)
            (loss if weight == 1 else loss * weight).backward()
        except torch.OutOfMemoryError as error:
            raise NetslimError(
                f"A batch of {self.recipe.batch_size} does not fit in memory: {brief(error)}. "
                "Lower batch_size=, and raise accumulate= to match."
            ) from error
        except (RuntimeError, ValueError) as error:
            if self.proven:  # the model and the options are sound, so the remedy below would mislead
                raise
            raise NetslimError(
                f"The first training step failed: {brief(error)}. "
                f"Check that the model runs in training mode on batches of {self.recipe.batch_size}."
            ) from error
        self.proven = True
        return figures
