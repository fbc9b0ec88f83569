"""`sweep`: accuracy against the amount pruned, for several patterns."""

import dataclasses
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

from torch import nn

from netslim import display, plots
from netslim.calls import Output
from netslim.data import Source, as_source, check
from netslim.display import Record, Rows
from netslim.errors import NetslimError
from netslim.files import PathLike
from netslim.graph.cost import count_macs, count_parameters
from netslim.pruning import SIZE_NOT_TIME, Pruner, masks_of
from netslim.pruning.request import Pattern
from netslim.training import Metric, distill, evaluate, predict, train
from netslim.training.losses import class_axis

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HELD_OUT = 0.2
_PRUNE_OPTIONS = ("criterion", "scope", "multiple", "include", "ignore", "samples")


@dataclasses.dataclass(frozen=True)
class Point:
    pattern: str
    amount: float
    score: float
    tuned: float | None
    """The score after fine-tuning, if there was any."""
    parameters: int
    """Those that are not masked."""
    macs: int


@dataclasses.dataclass(repr=False)
class Sweep(Record):
    measure: str
    """What the scores are."""
    dense: Point
    points: list[Point]
    scored_on: str

    def rows(self) -> Rows:
        def cell(score: float | None) -> str:
            return "" if score is None else format(score, ".2f" if "%" in self.measure else ".4g")

        rows = [["pattern", "amount", "parameters", "MACs", self.measure, "fine-tuned"]]
        for p in [self.dense, *self.points]:
            rows.append(
                [p.pattern, f"{p.amount:g}", f"{p.parameters:,}", f"{p.macs:,}", cell(p.score), cell(p.tuned)]
            )
        return rows if any(point.tuned is not None for point in self.points) else [row[:-1] for row in rows]

    def notes(self) -> list[str]:
        masked = any(not Pattern.parse(point.pattern).structures for point in self.points)
        return [f"Scored on {self.scored_on}.", *([SIZE_NOT_TIME] if masked else [])]

    def plot(self, path: PathLike | None = None) -> "Figure":
        """The change in score against the amount, a colour for each pattern. Saved if there is a `path`."""
        canvas, (panel,) = plots.figure(("Removed (%)", f"Change in {self.measure.replace('%', '(points)')}"))
        panel.axhline(0, color="0.5", linewidth=1)
        for pattern, colour in zip(dict.fromkeys(p.pattern for p in self.points), cycle(plots.COLOURS)):
            points = sorted((p for p in self.points if p.pattern == pattern), key=lambda p: p.amount)
            amounts, changes = [100 * p.amount for p in points], [p.score - self.dense.score for p in points]
            tuned = [p.tuned - self.dense.score for p in points if p.tuned is not None]
            panel.plot(amounts, changes, "x--" if tuned else ".-", color=colour, label=pattern)
            if tuned:
                panel.plot(amounts, tuned, ".-", color=colour, label=f"{pattern}, fine-tuned")
        if "%" in self.measure and min(p.score for p in self.points) < self.dense.score - 5:
            # A collapse would otherwise flatten the tenths of a point that decide the amount.
            panel.set_yscale("symlog", linthresh=1)
            panel.set_ylabel(f"{panel.get_ylabel()},\nlogarithmic beyond 1")
            ticks = [-100, -30, -10, -3, -1, -0.5, 0, 0.5, 1, 3, 10]
            low, high = panel.get_ylim()
            panel.set_yticks(ticks, labels=[f"{tick:g}" for tick in ticks])
            panel.set_ylim(max(low, -100), max(high, 0.2))
        panel.legend(frameon=False, fontsize="small")
        return plots.saved(canvas, path)


def sweep(
    model: nn.Module,
    data: Any,
    amounts: Sequence[float] = (0.3, 0.5, 0.7, 0.9),
    patterns: Sequence[str] = ("weights", "channels"),
    *,
    validation: Any = None,
    epochs: int = 0,
    metric: Metric | None = None,
    loss: Callable[..., Any] | None = None,
    output: Output = None,
    transform: Callable[..., Any] | None = None,
    seed: int = 0,
    progress: bool = True,
    **options: Any,
) -> Sweep:
    """Prune by each amount with each pattern, and score the results. A pattern calibrates only once.

    With `epochs` or `seconds=`, each result is also scored after that much fine-tuning on `data`. Scores
    come from `validation`, which is data or a share of `data` to hold out, by default a fifth. Without
    labels they are the agreement with `model`. `options` go to `prune` (criterion, scope, multiple,
    include, ignore, samples) or to `train`.
    """
    pruning = {key: options.pop(key) for key in _PRUNE_OPTIONS if key in options}
    patterns = [patterns] if isinstance(patterns, str) else list(patterns)
    if not patterns or not hasattr(amounts, "__len__") or not len(amounts):
        raise NetslimError(
            "There is nothing to sweep. Give lists, such as amounts=[0.5, 0.9], patterns=['weights']."
        )
    tunes = bool(epochs or options.get("seconds"))
    if options and not tunes:
        raise NetslimError(
            f"sweep has no use for {', '.join(options)}. Training options need epochs= or seconds=."
        )
    source = as_source(data, transform=transform, model=model)
    if validation is None or isinstance(validation, float):
        source, held = source.split(validation or _HELD_OUT, seed)
        scored_on = (
            f"{len(held):,} samples held out of the data; a model that was trained on them scores too well"
        )
    else:
        held = as_source(validation, transform=transform, split="validation", model=model)
        scored_on = f"{len(held):,} validation samples"

    runs: list[tuple[str, Pruner, float]] = []
    for pattern in patterns:
        ratio = Pattern.parse(pattern)
        own = {key: value for key, value in pruning.items() if key != "multiple" or ratio.structures}
        pruner = Pruner(model, source, pattern=pattern, output=output, seed=seed, progress=False, **own)
        for amount in [1 - ratio.n / ratio.m] if ratio.m else amounts:
            pruner.request.check(model, amount, None)
            runs.append((pattern, pruner, float(amount)))
    del pruner  # so that a pattern's statistics are freed with its last run

    measure, score = _scorer(model, held, metric, loss, output)
    example = held.example(2)

    def point(pattern: str, amount: float, result: nn.Module, tune: bool) -> Point:
        masked = sum(int((~mask).sum()) for mask in masks_of(result).values())
        before, size = score(result), (count_parameters(result) - masked, count_macs(result, example))
        if tune:
            recipe = {"output": output, "seed": seed, "progress": False, "on_interrupt": "raise", **options}
            if source.labelled:
                train(result, source, epochs or None, loss=loss, **recipe)
            else:
                distill(result, model, source, epochs or None, **recipe)
        return Point(pattern, amount, before, score(result) if tune else None, *size)

    found = Sweep(measure, point("dense", 0.0, model, False), [], scored_on)
    with display.progress("Sweeping", len(runs), progress) as update:
        while runs:
            pattern, pruner, amount = runs.pop(0)
            update(len(found.points), f"{pattern} {amount:g}")
            found.points.append(point(pattern, amount, pruner(amount), tunes))
    return found


def _scorer(
    model: nn.Module, held: Source, metric: Metric | None, loss: Any, output: Output
) -> tuple[str, Callable[[nn.Module], float]]:
    """The name of the measure, and a function that takes it."""
    if not held.labelled:
        check(model, held, output)
        original = predict(model, held, output=output)
        axis = class_axis(original)
        if original.dim() < 2 or original.shape[axis] < 2:
            return "squared error", lambda m: float(
                (predict(m, held, output=output) - original).square().mean()
            )

        def agreement(other: nn.Module) -> float:
            return 100 * float(
                (predict(other, held, output=output).argmax(axis) == original.argmax(axis)).double().mean()
            )

        return "agreement %", agreement
    first = evaluate(model, held.sample(8), metric=metric, loss=loss, output=output)
    field = "metric" if callable(metric) else metric or ("loss" if first.top1 is None else "top1")
    title = {"top1": "top-1 %", "top5": "top-5 %"}.get(field, field)
    return title, lambda m: getattr(evaluate(m, held, metric=metric, loss=loss, output=output), field)
