"""What the loop minimises. This one fits labels; distillation extends it."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from netslim.calls import Inputs, call, evaluating, pick, send
from netslim.data import Source
from netslim.errors import NetslimError
from netslim.training.augment import Augment
from netslim.training.devices import first_float
from netslim.training.losses import Task
from netslim.training.precision import pick_precision
from netslim.training.ranks import Ranks
from netslim.training.recipe import Recipe
from netslim.training.scoring import Forward, probe, scoring_batch_size, widened


class Example(NamedTuple):
    """One batch on the model's device, with all that its loss needs."""

    inputs: Inputs
    labels: Tensor | None
    share: Tensor | None = None
    """Mixup's weight on `labels`; the rest goes to the labels of the sample before."""
    taught: tuple[Tensor, ...] = ()
    """A teacher's outputs, then its features."""


class Objective:
    def __init__(self, model: nn.Module, source: Source, validation: Source | None, recipe: Recipe) -> None:
        self.model, self.source, self.validation, self.recipe = model, source, validation, recipe
        self.helpers = nn.ModuleList()
        """Layers that train beside the model and are then thrown away."""
        self.smoothing, self.validation_loss = recipe.label_smoothing, recipe.loss
        self.regularises = True
        """Whether a new model gets label smoothing and strong weight decay by default."""

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Look at a few samples, once the model is on its device."""
        self.like = first_float(self.model)
        self.inputs, labels, self.result = probe(self.model, self.source)
        self.outputs = widened(pick(self.result, self.recipe.output))
        self.task = Task(self.outputs, labels, self.recipe.loss)
        if labels is not None:
            self.task.require_loss()
        if self.recipe.metric in ("top1", "top5") and not self.task.counts:
            raise NetslimError(
                f"metric={self.recipe.metric!r} cannot score {self.task.shapes}. Leave it out."
            )
        names = self.recipe.augmentations
        self.augment = Augment(names, self.inputs, labels) if names else None
        for source in (self.source, self.validation):
            self.task.check(None if source is None else source.labels)
        yield

    @functools.cached_property
    def precision(self) -> str:
        chosen = self.recipe.precision
        return chosen or pick_precision(self.model, self.inputs, self.result, self.task.classifies)

    def hesitates(self) -> bool:
        """Whether the outputs are as small as a new head's. Trained logits spread over several units."""
        outputs = self.task.logits(self.outputs) if self.task.classifies else self.outputs
        centred = outputs - outputs.mean(1, keepdim=True) if self.task.classifies else outputs
        return bool(centred.square().mean() < 0.6)

    def urgency(self) -> float:
        """From 1 down to 0.2 for a model that already gets its labels right: large steps can only harm it."""
        recipe = self.recipe
        if not self.task.counts or recipe.callbacks or recipe.penalty or recipe.l1 or recipe.l2:
            return 1.0  # these may be about to give it work
        inputs, labels = (send(part, self.like) for part in self.source.head(recipe.batch_size))
        with evaluating(self.model):
            outputs = widened(pick(call(self.model, inputs), recipe.output))
        right, _, counted = self.task.hits(outputs, labels).tolist()
        return min(max(math.sqrt(5 * (1 - right / max(counted, 1))), 0.2), 1.0)

    def identity(self) -> dict[str, Any]:
        """Settings beyond the recipe's that a resumed run must share."""
        return {}

    def prepare(self, indices: Tensor, inputs: Inputs, labels: Tensor | None) -> Example:
        """The samples at `indices`, as the source gave them, made ready for a step."""
        if self.source.labels is None:
            self.task.check(labels)
        inputs, labels = send(inputs, self.like), send(labels, self.like)
        return Example(*self.augment(inputs, labels)) if self.augment else Example(inputs, labels)

    def loss(self, outputs: Tensor, example: Example) -> Tensor:
        assert example.labels is not None
        loss = self.task.loss(outputs, example.labels, self.smoothing or 0.0)
        if example.share is None:
            return loss
        other = self.task.loss(outputs, example.labels.roll(1, 0), self.smoothing or 0.0)
        return torch.lerp(other, loss, example.share.to(loss.dtype))

    def truth(self, example: Example) -> Tensor | None:
        """What training accuracy is counted against."""
        if example.labels is None or example.share is None:
            return example.labels
        return torch.where(example.share >= 0.5, example.labels, example.labels.roll(1, 0))

    def held_out(self, forward: Forward, ranks: Ranks) -> Iterator[tuple[Tensor, Any]]:
        """(outputs, labels) for this rank's share of the validation set."""
        for _, batch in self.validation_batches(ranks):
            yield forward(batch.inputs), batch.labels

    def validation_batches(self, ranks: Ranks) -> Iterator[tuple[Tensor, Any]]:
        assert self.validation is not None
        order = torch.arange(len(self.validation))[ranks.rank :: ranks.count]
        size = scoring_batch_size(self.validation) if self.recipe.batch_size >= 32 else self.recipe.batch_size
        return zip(order.split(size), self.validation.batches(size, order), strict=False)
