"""Running a model over data without changing it: its outputs, and how good they are."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from netslim import display
from netslim.calls import Inputs, Output, call, evaluating, map_tensors, pick, send
from netslim.data import Source, as_source, check
from netslim.data.probe import private_random
from netslim.errors import NetslimError, brief
from netslim.training import heap
from netslim.training.devices import Device, first_float, pick_device, placed
from netslim.training.history import Score
from netslim.training.layout import channels_last
from netslim.training.losses import Task
from netslim.training.ranks import Ranks
from netslim.training.recipe import Loss, Metric, check_metric

Model = Callable[..., Any]
Forward = Callable[[Inputs], Tensor]
Pairs = Iterable[tuple[Tensor, Tensor]]


def evaluate(
    model: Model,
    data: Any,
    *,
    metric: Metric | None = None,
    loss: Loss | None = None,
    output: Output = None,
    transform: Callable[[Any], Any] | None = None,
    batch_size: int | None = None,
    device: Device = None,
    progress: bool = False,
) -> Score:
    """Top-1 and top-5 accuracy in percent, and the mean loss, of a module or any callable on labelled data.

    A `metric` function is called once, with every output and label, and its mean becomes `Score.metric`.
    The model runs where it is unless `device` names another place, and is left as it was.
    """
    check_metric(metric)
    source = as_source(data, transform=transform, split="test", model=model)
    require_labels(source, "evaluate")
    check(model, source.unlabelled() if loss or callable(metric) else source, output, scan_seconds=0)
    with running(model, source, output, device) as forward:
        batches = _watched(source, batch_size, progress)
        score = score_of(((forward(inputs), labels) for inputs, labels in batches), loss, metric)
    if score.loss is not None and math.isnan(score.loss):
        raise NetslimError(f"The model's loss on {source.name} is NaN. Check its weights and the data.")
    return score


def predict(
    model: Model,
    data: Any,
    output: Output = None,
    *,
    transform: Callable[[Any], Any] | None = None,
    batch_size: int | None = None,
    device: Device = None,
    progress: bool = False,
) -> Tensor:
    """The model's output for every sample, in order, on the CPU."""
    source = as_source(data, transform=transform, split="test", model=model)
    with running(model, source, output, device) as forward:
        parts = [forward(batch.inputs).cpu() for batch in _watched(source, batch_size, progress)]
    if not _stackable(parts):
        raise NetslimError(
            f"The model's outputs on {source.name} change shape from batch to batch. "
            "Pad the inputs to one size, or select an output of fixed size with output=."
        )
    return torch.cat(parts)


def require_labels(source: Source, verb: str) -> None:
    if not source.labelled:
        raise NetslimError(f"{verb} needs labels, and {source.name} has none. Pass (inputs, labels).")


def probe(model: Model, source: Source) -> tuple[Inputs, Tensor | None, Any]:
    """A few inputs and labels on the model's device, and the model's result for them in eval mode."""
    if not len(source):
        raise NetslimError(f"There are no samples in {source.name}. Check the path and any selection.")
    like = first_float(model)
    with evaluating(model), private_random():
        inputs, labels = (send(part, like) for part in source.head(4))
        try:
            return inputs, labels, call(model, map_tensors(torch.clone, inputs))
        except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
            shapes = map_tensors(lambda tensor: f"{tensor.dtype}{list(tensor.shape)}", inputs)
            raise NetslimError(
                f"The model cannot run on {shapes} from {source.name} on {like.device}: {brief(error)}. "
                "Check the shape, type and device of its inputs."
            ) from error


@contextlib.contextmanager
def running(model: Model, source: Source, output: Output, device: Device) -> Iterator[Forward]:
    """Yield the model as a function from a batch's inputs to one tensor, in eval mode."""
    place = None if device is None else pick_device(device)
    with placed(model, place), evaluating(model), private_random(), heap.retained():
        inputs, _, expected = probe(model, source)
        with channels_last(model, inputs, expected) as context:
            yield forward_of(model, output, context)


def forward_of(model: Model, output: Output, context: Callable[[], Any]) -> Forward:
    like = first_float(model)

    def forward(inputs: Inputs) -> Tensor:
        inputs = send(inputs, like)
        with context():
            result = call(model, inputs)
        return widened(pick(result, output))

    return forward


def widened(outputs: Tensor) -> Tensor:
    """As a loss or metric expects them: at least float32, and fit for `view`."""
    return (outputs.float() if outputs.dtype in (torch.float16, torch.bfloat16) else outputs).contiguous()


def scoring_batch_size(source: Source) -> int:
    """Large enough to hide each call's overhead, and small enough for activations to stay in the cache."""
    inputs = source.head(1).inputs
    if not isinstance(inputs, Tensor):
        return 32
    return max(1, min(256, max(2**17 // max(inputs.numel(), 1), min(8, 2**21 // max(inputs.numel(), 1)))))


def _watched(source: Source, batch_size: int | None, show: bool) -> Iterator[Any]:
    size = scoring_batch_size(source) if batch_size is None else batch_size
    with display.progress("Scoring", len(source), show) as update:
        for index, batch in enumerate(source.batches(size), 1):
            yield batch
            update(index * size)


def _stackable(parts: list[Tensor]) -> bool:
    return len({part.shape[1:] for part in parts}) == 1


@dataclasses.dataclass
class Tally:
    """Sums over samples, so that neither batches nor ranks change a score."""

    samples: int = 0
    loss: float = 0.0
    weight: float = 0.0
    top1: float = 0.0
    top5: float = 0.0
    counted: float = 0.0

    def add(self, samples: int, loss: float | None, hits: list[float]) -> None:
        top1, top5, counted = hits or (0, 0, 0)
        self.samples += samples
        if loss is not None and (weight := counted if hits else samples):
            self.loss, self.weight = self.loss + loss * weight, self.weight + weight
        self.top1, self.top5, self.counted = self.top1 + top1, self.top5 + top5, self.counted + counted

    def score(self, ranks: Ranks) -> Score:
        parts = ranks.gather(dataclasses.astuple(self))
        total = Tally(*(sum(values) for values in zip(*parts, strict=True)))
        top1, top5 = (100 * n / total.counted if total.counted else None for n in (total.top1, total.top5))
        return Score(top1, top5, total.loss / total.weight if total.weight else None, total.samples)


def score_of(pairs: Pairs, loss: Loss | None, metric: Metric | None, ranks: Ranks = Ranks()) -> Score:  # noqa: B008
    """The score of this rank's batches of (outputs, labels), joined with those of the other ranks."""
    tally, task, kept = Tally(), None, []
    for outputs, labels in pairs:
        if task is None:
            task = Task(outputs, labels, loss)
            if not callable(metric):
                task.require_loss()
        task.check(labels)
        if callable(metric):
            kept.append((outputs.cpu(), labels.cpu()))
        labels = send(labels, outputs)
        mean = float(task.loss(outputs, labels)) if task.has_loss else None
        tally.add(len(outputs), mean, task.hits(outputs, labels).tolist() if task.counts else [])
    score = tally.score(ranks)
    if callable(metric):
        value = _measure(metric, [pair for part in ranks.gather(kept) for pair in part])
        return dataclasses.replace(score, metric=value)
    if metric and getattr(score, metric) is None:
        raise NetslimError(f'metric={metric!r} needs class labels. Pass metric="loss" or a function.')
    return dataclasses.replace(score, metric=getattr(score, metric)) if metric else score


def _measure(metric: Callable[[Tensor, Tensor], Any], pairs: list[tuple[Tensor, Tensor]]) -> float:
    """On all samples at once, since F1 and IoU are not means; batch by batch only if their shapes differ."""
    outputs, labels = map(list, zip(*pairs, strict=True))
    if _stackable(outputs) and _stackable(labels):
        pairs = [(torch.cat(outputs), torch.cat(labels))]
    values = [
        float(torch.as_tensor(metric(*pair), dtype=torch.float64).mean()) * len(pair[0]) for pair in pairs
    ]
    return sum(values) / sum(map(len, outputs))
