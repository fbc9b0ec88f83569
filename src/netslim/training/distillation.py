"""`distill`: the loop on a teacher's outputs (Hinton et al. 2015) and features (Romero et al. 2015)."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from netslim.calls import Inputs, map_tensors
from netslim.data import Source, as_source
from netslim.errors import NetslimError
from netslim.training.clock import Clock
from netslim.training.history import History
from netslim.training.loop import fit
from netslim.training.losses import Task
from netslim.training.objective import Example, Objective
from netslim.training.ranks import Ranks
from netslim.training.recipe import Recipe, check_number, recipe_for
from netslim.training.scoring import Forward, Model, running, scoring_batch_size
from netslim.training.teacher import HEAD, Lessons, tapped

Features = bool | str | Sequence[str] | Mapping[str, str]


def distill(
    student: nn.Module,
    teacher: Model | Tensor,
    data: Any,
    epochs: int | None = None,
    validation: Any = None,
    *,
    temperature: float = 2.0,
    label_weight: float | None = None,
    features: Features = False,
    feature_weight: float = 1.0,
    transform: Callable[[Any], Any] | None = None,
    **options: Any,
) -> History:
    """Train `student` in place to answer as `teacher` does. The data needs no labels.

    `teacher` is any callable, which is never changed, or its outputs for `data` from `predict`.
    `label_weight` is the labels' share of the loss. `features` also matches inner layers: their names,
    a dict from the student's names to the teacher's, or True for what the last layer reads.
    The rest is as in `train`; without labels, validation scores agreement with the teacher.
    """
    recipe = recipe_for(student, options | {"epochs": epochs})
    clock = Clock(recipe.seconds)
    check_number("temperature", temperature, "a number above 0", lambda value: value > 0)
    check_number("label_weight", label_weight, "a share from 0 to 1", lambda value: 0 <= value <= 1)
    check_number("feature_weight", feature_weight, "a number from 0", lambda value: value >= 0)
    knows_inputs = student if hasattr(student, "preprocessing") or isinstance(teacher, Tensor) else teacher
    source = as_source(data, transform=transform, model=knows_inputs)
    if label_weight and not source.labelled:
        raise NetslimError(f"label_weight={label_weight} needs labels, and {source.name} has none. Omit it.")
    _check_teacher(student, teacher, source, validation, recipe)
    if isinstance(validation, Real):
        source, validation = source.split(float(validation), recipe.seed)
    elif validation is not None:
        validation = as_source(validation, transform=transform, split="validation", model=knows_inputs)
    if isinstance(teacher, Tensor) and validation is not None and not validation.labelled:
        raise NetslimError("Validation without labels needs the teacher itself, not its outputs. Pass it.")
    if label_weight is None:
        label_weight = 0.1 if source.labelled else 0.0
    mix = _Mix(temperature, label_weight, _pairs(features), feature_weight)
    return fit(Distillation(student, source, validation, recipe, teacher, mix), clock)


def _check_teacher(student: nn.Module, teacher: Any, source: Source, validation: Any, recipe: Recipe) -> None:
    if isinstance(teacher, Tensor):
        if teacher.shape[:1] != (len(source),):
            raise NetslimError(
                f"The teacher's outputs have shape {tuple(teacher.shape)}, but {source.name} has "
                f"{len(source)} samples. Compute them with predict on the same data."
            )
        if recipe.augment or isinstance(validation, Real):
            raise NetslimError("augment= and a held-out share need the teacher, not its outputs. Pass it.")
    elif not callable(teacher):
        raise NetslimError(f"The teacher is a {type(teacher).__name__}. Pass a model or its outputs.")
    elif isinstance(teacher, nn.Module):
        storage = {parameter.data_ptr() for parameter in teacher.parameters()}
        if any(p.requires_grad and p.data_ptr() in storage for p in student.parameters()):
            raise NetslimError(
                "The student shares weights with the teacher, which training would change. "
                "Build the student from copy.deepcopy(teacher)."
            )


def _pairs(features: Features) -> dict[str, str]:
    if isinstance(features, Mapping):
        return dict(features)
    names = [HEAD] if features is True else [features] if isinstance(features, str) else features or []
    return {name: name for name in names}


@dataclasses.dataclass(frozen=True)
class _Mix:
    temperature: float
    label_weight: float
    features: dict[str, str]
    feature_weight: float


class Distillation(Objective):
    def __init__(
        self,
        student: nn.Module,
        source: Source,
        validation: Source | None,
        recipe: Recipe,
        teacher: Model | Tensor,
        mix: _Mix,
    ) -> None:
        super().__init__(student, source, validation, recipe)
        self.teacher, self.mix = teacher, mix
        self.smoothing = recipe.label_smoothing or 0.0

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            self.taps = stack.enter_context(tapped(self.model, list(self.mix.features), "student"))
            stack.enter_context(super().opened())
            taps = stack.enter_context(tapped(self.teacher, list(self.mix.features.values()), "teacher"))
            device, teacher = self.like.device, self.teacher
            forward: Any = None
            if not isinstance(teacher, Tensor):
                forward = stack.enter_context(running(teacher, self.source, self.recipe.output, device))
                stack.enter_context(torch.enable_grad())
            repeats = self.source.repeatable and not self.recipe.augment
            self.lessons = Lessons(forward, taps, len(self.source) if repeats else None, device)
            if self.validation is not None:
                count = len(self.validation) if self.validation.repeatable else None
                self.exam = Lessons(forward, [], count, device)
            if isinstance(teacher, Tensor):
                self.lessons.fill(teacher.to(self.outputs.dtype))
                self._meet(teacher[: len(self.outputs)].to(device), [])
            else:
                self._meet(forward(map_tensors(torch.clone, self.inputs)).detach().to(device), taps)
                if repeats and self.recipe.seconds is None and self.recipe.epochs != 1:
                    self._study()
            yield

    def _meet(self, outputs: Tensor, taps: list[Tensor]) -> None:
        """Check that the two models can be compared, and build the adapters between their features."""
        if outputs.shape != self.outputs.shape:
            raise NetslimError(
                f"The student's outputs have shape {tuple(self.outputs.shape)} and the teacher's "
                f"{tuple(outputs.shape)}. Give them the same classes, or select with output=."
            )
        self.teaching = Task(outputs, None)
        self.teaching.axis = self.task.axis
        self.soft = self.task.classifies and (self.source.labelled or self.recipe.loss is None)
        self.task.classifies = self.soft
        self.helpers = nn.ModuleList()
        for name, ours, theirs in zip(self.mix.features, self.taps, taps, strict=True):
            if not (ours.numel() and theirs.numel()):
                raise NetslimError(f"features=: the layer {name!r} is never called. Name another.")
            self.helpers.append(_Match(ours, theirs).to(self.like))

    def _study(self) -> None:
        """Ask the teacher everything now, in larger batches, and in an order that resuming repeats."""
        size = scoring_batch_size(self.source)
        everything = torch.arange(len(self.source)).split(size)
        for indices, batch in zip(everything, self.source.batches(size), strict=True):
            self.lessons(indices, batch.inputs)
            if self.lessons.known is None:
                return
        self.lessons.complete = True

    def identity(self) -> dict[str, Any]:
        return dataclasses.asdict(self.mix)

    def prepare(self, indices: Tensor, inputs: Inputs, labels: Tensor | None) -> Example:
        example = super().prepare(indices, inputs, labels)
        return example._replace(taught=self.lessons(indices, example.inputs))

    def loss(self, outputs: Tensor, example: Example) -> Tensor:
        taught, *features = example.taught
        mix = self.mix
        if self.soft:
            ours = (self.task.logits(outputs) / mix.temperature).log_softmax(1)
            theirs = (self.teaching.logits(taught) / mix.temperature).softmax(1).to(ours.dtype)
            # The square keeps the gradient's size the same at every temperature.
            loss = functional.kl_div(ours, theirs, reduction="batchmean") * mix.temperature**2
        else:
            loss = (self.recipe.loss or functional.mse_loss)(outputs, taught.to(outputs.dtype)).mean()
        if mix.label_weight:
            loss = torch.lerp(loss, super().loss(outputs, example), mix.label_weight)
        for match, ours, theirs in zip(self.helpers.children(), self.taps, features, strict=True):
            loss = loss + mix.feature_weight * match(ours.to(outputs.dtype), theirs.to(outputs.dtype))
        return loss

    def truth(self, example: Example) -> Tensor | None:
        return example.taught[0] if example.labels is None else super().truth(example)

    def held_out(self, forward: Forward, ranks: Ranks) -> Iterator[tuple[Tensor, Any]]:
        for indices, (inputs, labels) in self.validation_batches(ranks):
            if labels is None:
                (labels,) = self.exam(indices, inputs)
                if self.soft and not self.teaching.softmax:
                    labels = labels.softmax(self.task.axis)
            yield forward(inputs), labels


class _Match(nn.Module):
    """The squared error between two features, as a share of the teacher's mean square.

    Where the widths differ, a linear map of the student's is learned. It starts at zero, so that it
    passes no noise back into a trained student.
    """

    def __init__(self, ours: Tensor, theirs: Tensor) -> None:
        super().__init__()
        self.pooled = ours.dim() != theirs.dim()
        widths = [self._channels_last(x).shape[-1] for x in (ours, theirs)]
        self.adapter: nn.Module = nn.Identity()
        if widths[0] != widths[1]:
            self.adapter = nn.Linear(*widths)
            for parameter in self.adapter.parameters():
                nn.init.zeros_(parameter)

    def _channels_last(self, x: Tensor) -> Tensor:
        x = x.movedim(1, -1) if x.dim() > 3 else x
        return x.flatten(1, -2).mean(1) if self.pooled and x.dim() > 2 else x

    def forward(self, ours: Tensor, theirs: Tensor) -> Tensor:
        if ours.dim() == theirs.dim() > 3 and ours.shape[2:] != theirs.shape[2:]:
            theirs = functional.interpolate(theirs, ours.shape[2:], mode="area")
        ours, theirs = self.adapter(self._channels_last(ours)), self._channels_last(theirs)
        return functional.mse_loss(ours, theirs) / theirs.square().mean().clamp_min(1e-12)
