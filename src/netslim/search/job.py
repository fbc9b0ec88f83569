"""A request to `compress`, checked, with its data divided by use."""

import dataclasses
import time
from collections.abc import Callable
from numbers import Real
from typing import Any

from torch import nn

from netslim.calls import Output
from netslim.data import Source, as_source, check, remember
from netslim.errors import NetslimError
from netslim.pruning.selection import Selection
from netslim.runtimes.targets import Runtime
from netslim.search.deadline import Deadline
from netslim.search.exam import Exam
from netslim.training import Metric, predict
from netslim.training.recipe import METRICS, check_choice, check_number, is_count

_MOST_HELD_OUT = 12_000
_LEAST_HELD_OUT = 6
_SELECTION_SHARE = 0.3
_SCORING_SHARE = 0.05  # of the time, for one pass of the original over the held-out samples
_MOST_OUTPUT_BYTES = 2**29


@dataclasses.dataclass(frozen=True)
class Options:
    max_drop: float
    minutes: float
    runtime: Runtime
    objective: str
    batch_size: int
    threads: int
    metric: Metric | None
    output: Output
    selection: Selection
    seed: int
    progress: bool

    def __post_init__(self) -> None:
        check_number("max_drop", self.max_drop, "a number of points from 0", lambda value: value >= 0)
        check_number("minutes", self.minutes, "a number above 0", lambda value: value > 0)
        for name in ("batch_size", "threads"):
            check_number(name, getattr(self, name), "a whole number from 1", is_count)
        check_number("seed", self.seed, "a whole number from 0", lambda value: is_count(value + 1))
        check_choice("objective", self.objective, ("latency", "size"))
        check_choice("metric", self.metric, METRICS)


@dataclasses.dataclass(frozen=True)
class Data:
    training: Source
    held_out: Source
    shared: bool
    """Whether both came from `data`, which the model may have been trained on."""


def read(
    model: nn.Module, data: Any, validation: Any, transform: Callable[[Any], Any] | None, options: Options
) -> Data:
    """The checked data. `model`, a private copy, takes on its class names and pixel scale."""
    source = as_source(data, transform=transform, model=model)
    check(model, source, options.output)
    remember(model, source.preprocessing)
    shared = validation is None or isinstance(validation, Real)
    if shared:
        share = min(0.3, _MOST_HELD_OUT / len(source)) if validation is None else float(validation)
        source, held_out = source.split(share, options.seed)
    else:
        held_out = as_source(validation, transform=transform, split="validation", model=model)
        check(model, held_out, options.output)
    if len(held_out) < _LEAST_HELD_OUT:
        raise NetslimError(
            f"Only {len(held_out)} samples of {held_out.name} can be held out, too few to measure a drop. "
            "Give more data: a budget of 1 point needs a few thousand."
        )
    return Data(source, held_out, shared)


def exams(model: nn.Module, held_out: Source, options: Options, deadline: Deadline) -> tuple[Exam, Exam]:
    """Separate samples to steer the search and to confirm its files, as many as there is time to score."""
    for size in (2, 16, 128, 1024):  # until the call's fixed costs no longer hide the pace
        began = time.perf_counter()
        outputs = predict(model, held_out.sample(size), options.output)
        if (seconds := time.perf_counter() - began) > 0.25 and size > 2:
            break
    affordable = _SCORING_SHARE * deadline.seconds * len(outputs) / seconds
    count = min(max(affordable, 300), _MOST_OUTPUT_BYTES // outputs[0].nbytes)
    if count < len(held_out):
        held_out = held_out.sample(max(int(count), _LEAST_HELD_OUT), options.seed)
    confirming, selecting = held_out.split(_SELECTION_SHARE, options.seed)
    selection, confirmation = (
        Exam(part, predict(model, part, options.output), options.metric) for part in (selecting, confirming)
    )
    confirmation.refuse_chance()
    return selection, confirmation
