"""`distill`: the loop on a teacher's outputs (Hinton et al. 2015) and inner features."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from netslim.calls import Inputs, call, evaluating, map_tensors, send
from netslim.data import Source, record_of, remember
from netslim.errors import NetslimError
from netslim.training.checkpoint import digest
from netslim.training.clock import Clock
from netslim.training.features import LAST, Match, tapped
from netslim.training.fitting import fit
from netslim.training.history import History
from netslim.training.layout import CopyingViews
from netslim.training.losses import Task
from netslim.training.objective import Example, Objective
from netslim.training.precision import Computing, pick_precision
from netslim.training.ranks import Ranks, unwrapped
from netslim.training.recipe import Recipe, check_number, recipe_for
from netslim.training.scoring import Forward, Model, probe, running, scoring_batch_size
from netslim.training.supervised import read
from netslim.training.teacher import Answers, Teacher

Features = bool | str | Sequence[str] | Mapping[str, str]


def distill(
    student: nn.Module,
    teacher: Model | Teacher | Tensor,
    data: Any,
    epochs: int | None = None,
    validation: Any = None,
    *,
    temperature: float | None = None,
    label_weight: float | None = None,
    features: Features = False,
    feature_weight: float = 10.0,
    transform: Callable[[Any], Any] | None = None,
    **options: Any,
) -> History:
    """Train `student` in place to answer as `teacher` does. The data needs no labels.

    `teacher` is any callable, which is never changed, or its outputs for `data` from `predict`.
    `temperature` follows the size of the teacher's logits unless it is given, and `label_weight` is the
    labels' share of the loss. `features` also matches inner layers: their names, a dict from the student's
    names to the teacher's, or True for the last feature map. The rest is as in `train`; without labels,
    validation scores agreement with the teacher.
    """
    student = unwrapped(student)
    recipe = recipe_for(student, data, options | {"epochs": epochs})
    clock = Clock(recipe.seconds)
    check_number("temperature", temperature, "a number above 0", lambda value: value > 0)
    check_number("label_weight", label_weight, "a share from 0 to 1", lambda value: 0 <= value <= 1)
    check_number("feature_weight", feature_weight, "a number from 0", lambda value: value >= 0)
    if not isinstance(teacher, Tensor | Teacher):
        teacher = Teacher(teacher)
    if isinstance(teacher, Teacher):
        _check_model(student, teacher.model)
        remember(student, record_of(teacher.model))  # both get the same inputs, so the teacher's
    elif recipe.augment or features or isinstance(validation, Real):
        raise NetslimError(
            "augment=, features= and a held-out share need the teacher, not its outputs. Pass it."
        )
    source, validation = read(student, data, validation, transform, recipe)
    if isinstance(teacher, Tensor):
        _check_outputs(teacher, source, validation)
    if label_weight and not source.labelled:
        raise NetslimError(f"label_weight={label_weight} needs labels, and {source.name} has none. Omit it.")
    if label_weight is None:
        label_weight = 0.1 if source.labelled else 0.0
    mix = _Mix(
        temperature and float(temperature), float(label_weight), _pairs(features), float(feature_weight)
    )
    return fit(Distillation(student, source, validation, recipe, teacher, mix), clock)


def _check_model(student: nn.Module, teacher: object) -> None:
    if not callable(teacher):
        raise NetslimError(f"The teacher is a {type(teacher).__name__}. Pass a model or its outputs.")
    storage = {p.data_ptr() for p in teacher.parameters()} if isinstance(teacher, nn.Module) else ()
    if any(parameter.data_ptr() in storage for parameter in student.parameters() if parameter.numel()):
        raise NetslimError(
            "The student shares layers with the teacher, which training would change. "
            "Build the student from copy.deepcopy(teacher)."
        )


def _check_outputs(outputs: Tensor, source: Source, validation: Source | None) -> None:
    if outputs.shape[:1] != (len(source),):
        raise NetslimError(
            f"The teacher's outputs have shape {tuple(outputs.shape)}, but {source.name} has "
            f"{len(source)} samples. Compute them with predict on the same data."
        )
    if source.reshuffles:
        raise NetslimError(f"{source.name} comes in a new order at each pass. Pass the teacher itself.")
    if validation is not None and not validation.labelled:
        raise NetslimError("Validation without labels needs the teacher, not its outputs. Pass it.")


def _pairs(features: Features) -> dict[str, str]:
    if isinstance(features, Mapping):
        return dict(features)
    names = [LAST] if features is True else [features] if isinstance(features, str) else features or []
    return {name: name for name in names}


def _divergence(ours: Tensor, theirs: Tensor, temperature: float) -> Tensor:
    """Kullback-Leibler, times the temperature squared, which keeps the gradient's size the same."""
    target = (theirs / temperature).softmax(1)
    total = (target.xlogy(target) - target * (ours / temperature).log_softmax(1)).sum()
    return total * (temperature**2 / len(ours))


def _temperature(logits: Tensor) -> float:
    """One at which the teacher's first choice leads its second by 5, on average.

    A teacher that has memorised its data needs softening to say anything about the other classes. One that
    hedges needs none, and a small student would spend its capacity on those classes.
    """
    best, second = logits.topk(2).values.unbind(1)
    return round(min(max(float((best - second).mean().nan_to_num()) / 5, 0.5), 4.0), 1)


@dataclasses.dataclass(frozen=True)
class _Mix:
    temperature: float | None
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
        teacher: Teacher | Tensor,
        mix: _Mix,
    ) -> None:
        super().__init__(student, source, validation, recipe)
        self.teacher, self.mix = teacher, mix
        self.regularises = False  # the teacher has done that already

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(super().opened())
            self.taps = stack.enter_context(tapped(self.model, list(self.mix.features), "student"))
            if isinstance(self.teacher, Tensor):
                self.answers = Answers.given(send(self.teacher.detach(), self.outputs))
                self._meet(self.answers.kept[0][: self.recipe.batch_size])
            else:
                self._engage(self.teacher, stack)
            yield

    def _engage(self, teacher: Teacher, stack: contextlib.ExitStack) -> None:
        recipe, names, device = self.recipe, tuple(self.mix.features.values()), self.like.device
        self.teacher_taps = stack.enter_context(tapped(teacher.model, names, "teacher"))
        self.forward = stack.enter_context(running(teacher.model, self.source, recipe.output, device))
        stack.enter_context(torch.enable_grad())
        if self.validation is not None:
            self.exam = teacher.answers(self.validation, ((), recipe.output, device))
        inputs = send(self.source.head(recipe.batch_size).inputs, self.like)
        outputs, *features = self._ask(inputs, exact=True)
        self._meet(outputs)
        precision = self._precision_of(teacher.model)
        self.computing = Computing(precision, self.like)
        question = (names, recipe.output, device, precision)
        self.answers = Answers(None) if recipe.augment else teacher.answers(self.source, question)
        if names:
            with evaluating(self.model):
                call(self.model, map_tensors(torch.clone, inputs))
            for name, ours, theirs in zip(self.mix.features, self.taps, features, strict=True):
                if not (ours.numel() and theirs.numel()):
                    raise NetslimError(f"features=: a call does not reach {name!r}. Name another layer.")
                self.helpers.append(Match(ours, theirs).to(self.like))
        if recipe.seconds is None and recipe.epochs != 1:
            self._study()

    def _precision_of(self, teacher: Model) -> str:
        """Beside a student in bfloat16, a float32 teacher would take most of each step."""
        if self.precision != "bfloat16" or not isinstance(teacher, nn.Module):
            return "float32"
        with CopyingViews():  # it is channels-last by now
            inputs, _, result = probe(teacher, self.source)
        return pick_precision(teacher, inputs, result, self.task.classifies)

    def _ask(self, inputs: Inputs, exact: bool = False) -> tuple[Tensor, ...]:
        with torch.no_grad(), contextlib.nullcontext() if exact else self.computing():
            outputs = self.forward(map_tensors(torch.clone, inputs))
        return tuple(send(answer, self.outputs) for answer in (outputs, *self.teacher_taps))

    def _meet(self, outputs: Tensor) -> None:
        """Check that the two models can be compared, and choose how."""
        axis = self.task.axis  # positions may differ from batch to batch, but never classes
        if outputs.dim() != self.outputs.dim() or (
            outputs.dim() > 1 and outputs.shape[axis] != self.outputs.shape[axis]
        ):
            raise NetslimError(
                f"The student's outputs have shape {tuple(self.outputs.shape[1:])} and the teacher's "
                f"{tuple(outputs.shape[1:])}. Give them the same classes, or select with output=."
            )
        self.teaching = Task(outputs, None)
        self.teaching.axis = self.task.axis
        if self.task.classifies:
            self.temperature = self.mix.temperature or _temperature(self.teaching.logits(outputs))
        # Without labels to tell, a loss of the user's means that the outputs are values and not classes.
        own = self.recipe.loss is not None and not self.task.takes_logits
        if own and not self.source.labelled:
            self.task.classifies = self.task.counts = False
        if self.validation is not None and not self.validation.labelled and self.task.classifies:
            self.validation_loss = None

    def _study(self) -> None:
        """Ask the teacher everything now, in larger batches, and in an order that resuming repeats."""
        size = scoring_batch_size(self.source)
        batches = self.source.batches(size)
        for indices in torch.arange(len(self.source)).split(size):
            if self.answers.known is None or self.answers.complete:
                return
            self.answers.get(indices, next(batches).inputs, self._ask)
        self.answers.complete = self.answers.known is not None

    def urgency(self) -> float:
        return 1.0  # the teacher holds a student in place

    def identity(self) -> dict[str, Any]:
        teacher: Any = self.teacher if isinstance(self.teacher, Tensor) else self.teacher.model
        values = list(teacher.parameters()) if isinstance(teacher, nn.Module) else teacher
        return dataclasses.asdict(self.mix) | {"digest of the teacher": digest(values)}

    def prepare(self, indices: Tensor, inputs: Inputs, labels: Tensor | None) -> Example:
        example = super().prepare(indices, inputs, labels)
        return example._replace(taught=self.answers.get(indices, example.inputs, self._ask))

    def loss(self, outputs: Tensor, example: Example) -> Tensor:
        taught, *features = example.taught
        mix = self.mix
        if self.task.classifies:
            loss = _divergence(self.task.logits(outputs), self.teaching.logits(taught), self.temperature)
        else:
            own = None if self.source.labelled else self.recipe.loss  # one for labels may not suit outputs
            loss = (own or functional.mse_loss)(outputs, taught).mean()
        if mix.label_weight:
            loss = torch.lerp(loss, super().loss(outputs, example), mix.label_weight)
        for match, ours, theirs in zip(self.helpers, self.taps, features, strict=True):
            loss = loss + mix.feature_weight * match(ours.to(outputs.dtype), theirs.to(outputs.dtype))
        return loss

    def truth(self, example: Example) -> Tensor | None:
        return example.taught[0] if example.labels is None else super().truth(example)

    def held_out(self, forward: Forward, ranks: Ranks) -> Iterator[tuple[Tensor, Any]]:
        for indices, (inputs, labels) in self.validation_batches(ranks):
            if labels is None:
                (labels,) = self.exam.get(indices, inputs, lambda batch: self._ask(batch, exact=True)[:1])
                if self.task.classifies and not self.teaching.softmax:
                    labels = labels.softmax(self.task.axis)
            yield forward(inputs), labels
