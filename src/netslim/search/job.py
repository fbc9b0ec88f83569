"""A request to `compress`, checked, with its data divided by use."""

import dataclasses
import hashlib
import time
from collections.abc import Callable
from numbers import Real
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from netslim.calls import Inputs, Output, call, evaluating, move_to, rebatch, tensors
from netslim.data import Source, as_source, check, own_validation, record_of, remember
from netslim.errors import NetslimError, brief
from netslim.graph import Network
from netslim.graph.cost import WEIGHTED
from netslim.pruning.selection import Selection
from netslim.runtimes.targets import Runtime
from netslim.search.deadline import Deadline
from netslim.search.exam import Exam
from netslim.search.result import LIMITS, Candidate
from netslim.training import Metric, predict
from netslim.training.checkpoint import digest
from netslim.training.losses import class_axis
from netslim.training.recipe import METRICS, check_choice, check_number, is_count

_MOST_HELD_OUT = 12_000
_LEAST_HELD_OUT = 6
_PLENTY = 10_000
_SELECTION_SHARE = 0.25
_SCORING_SHARE = 0.07  # of the time, for one pass of the original over the held-out samples
_MOST_OUTPUT_BYTES = 2**29


@dataclasses.dataclass(frozen=True)
class Options:
    max_drop: float
    minutes: float
    runtime: Runtime
    objective: str
    limits: dict[str, float]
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
        for name, limit in self.limits.items():
            check_number(name, limit, "a number above 0", lambda value: value > 0)
        if "max_ram" in self.limits and not self.runtime.full_integer:
            raise NetslimError(
                f'max_ram is known only for .tflite files, not for {self.runtime.name}. Add target="litert".'
            )

    @property
    def cost_name(self) -> str:
        """The field of a candidate that the search lowers first."""
        if self.limits:
            return LIMITS[next(iter(self.limits))]
        return "ms" if self.objective == "latency" else "bytes"

    def cost(self, candidate: Candidate) -> float:
        return self.excess(candidate) if self.limits else getattr(candidate, self.cost_name)

    def excess(self, candidate: Candidate) -> float:
        """The file as a multiple of its tightest limit."""
        return max(self._shares(candidate).values(), default=0.0)

    def tightest(self, candidate: Candidate) -> str:
        shares = self._shares(candidate)
        return max(shares, key=shares.__getitem__)

    def _shares(self, candidate: Candidate) -> dict[str, float]:
        return {LIMITS[name]: getattr(candidate, LIMITS[name]) / limit for name, limit in self.limits.items()}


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
    if validation is None:
        validation = own_validation(data, transform=transform, model=model)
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
    return Data(_as_long_as(source, held_out), held_out, shared)


def timed_on(model: nn.Module, source: Source, example: Inputs | None, batch_size: int) -> Inputs:
    """One batch of the deployment. Where samples differ in length, it has the median one."""
    if example is None:
        if (lengths := source.lengths) is None:
            return source.example(batch_size)
        return source.take(lengths.median(0).indices.repeat(batch_size)).inputs
    example = rebatch(example, batch_size)
    try:
        with evaluating(model):
            call(model, move_to(model, example))
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise NetslimError(
            f"The model fails on example=: {brief(error)}. Give inputs that it accepts."
        ) from error
    return example


def identity(model: nn.Module, parts: Data, example: Inputs, options: Options) -> str:
    """A name for the job, which a run must share to resume another. The minutes are no part of it."""
    settings = [
        options.max_drop,
        options.objective,
        options.limits,
        options.threads,
        options.output,
        options.seed,
    ]
    code = getattr(options.metric, "__code__", None)
    named = isinstance(options.metric, str | None)
    metric = (
        options.metric if named else (code.co_code, code.co_names) if code else type(options.metric).__name__
    )
    shapes = [tuple(tensor.shape) for tensor in tensors(example)]
    described = (
        settings,
        metric,
        sorted(options.selection.ignored),
        shapes,
        len(parts.training),
        len(parts.held_out),
    )
    values = list(model.state_dict().values()), parts.held_out.sample(16).head(16), parts.held_out.labels
    return hashlib.sha256(repr((described, digest(values))).encode()).hexdigest()[:16]


def exams(
    model: Network, parts: Data, options: Options, deadline: Deadline, count: int | None
) -> tuple[Exam, Exam]:
    """Separate samples to steer the search and to confirm its files: `count`, or as many as time allows."""
    held_out, count = parts.held_out, count or _affordable(model, parts.held_out, options.output, deadline)
    if count < len(held_out):
        held_out = held_out.sample(count, options.seed)
    confirming, selecting = held_out.split(_SELECTION_SHARE, options.seed)
    confirming, selecting = _by_length(confirming), _by_length(selecting)
    answers = {part: predict(model, part, options.output) for part in (selecting, confirming)}
    embeds = not (options.metric or held_out.labelled) and _embeds(model, answers[selecting])
    selection, confirmation = (
        Exam(part, outputs, cosine if embeds else options.metric, parts.shared)
        for part, outputs in answers.items()
    )
    confirmation.refuse_chance()
    return selection, confirmation


def _by_length(source: Source) -> Source:
    """Texts of like length then share a batch, which holds little padding."""
    return source if source.lengths is None else source.subset(source.lengths.argsort(stable=True))


def _as_long_as(source: Source, held_out: Source) -> Source:
    """Without texts shorter than nearly all held-out ones, if plenty are left. Fragments calibrate poorly."""
    if source.lengths is None or held_out.lengths is None:
        return source
    long = (source.lengths >= held_out.lengths.float().quantile(0.15)).nonzero()[:, 0]
    return source.subset(long) if _PLENTY <= len(long) < 0.7 * len(source) else source


def _embeds(model: Network, outputs: Tensor) -> bool:
    """Whether the outputs are features and not class scores: of unit length, or many and behind a norm."""
    if outputs.dim() < 2 or (width := outputs.shape[class_axis(outputs)]) < 8:
        return False
    layers = [model.part(node) for node in model.graph.find_nodes(op="call_module")]
    weighted = [layer for layer in layers if any(True for _ in layer.parameters())]
    normed = bool(weighted) and not isinstance(weighted[-1], WEIGHTED) and "classes" not in record_of(model)
    lengths = outputs.norm(dim=class_axis(outputs))
    unit = bool((lengths - 1).abs().max() < 1e-3) and bool(outputs.min() < 0)
    return unit or (normed and width >= 32)


def cosine(outputs: Tensor, originals: Tensor) -> Tensor:
    return 100 * cosine_similarity(outputs, originals, class_axis(outputs)).mean()


def _affordable(model: nn.Module, held_out: Source, output: Output, deadline: Deadline) -> int:
    enough = max(0.25, deadline.seconds / 800)  # the next size then takes at most 0.5% of the time
    for size in (2, 8, 32, 128, 512, 2048):  # until the call's fixed costs no longer hide the pace
        began = time.perf_counter()
        outputs = predict(model, held_out.sample(size), output)
        if (seconds := time.perf_counter() - began) > enough and size > 2:
            break
    affordable = _SCORING_SHARE * deadline.seconds * len(outputs) / seconds
    return max(int(min(max(affordable, 300), _MOST_OUTPUT_BYTES // outputs[0].nbytes)), _LEAST_HELD_OUT)
