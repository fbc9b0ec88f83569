"""The plot of what `compress` tried: accuracy against latency or size."""

from typing import TYPE_CHECKING, Any

from netslim import plots
from netslim.errors import NetslimError
from netslim.files import PathLike
from netslim.search.result import LIMITS, Candidate, Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COSTS = {"ms": ("Latency (ms)", 1), "bytes": ("Size (KiB)", 2**10), "peak_ram": ("RAM (KiB)", 2**10)}


def plot_candidates(result: Result, path: PathLike | None = None, cost: str = "ms") -> "Figure":
    """Every file that `compress` tried, with the budget. `cost` is "ms", "bytes" or "peak_ram"."""
    if cost not in _COSTS or getattr(result.after, cost) is None:
        raise NetslimError(f'cost={cost!r} was not measured. Use "ms", "bytes" or, in LiteRT, "peak_ram".')
    label, unit = _COSTS[cost]
    canvas, (panel,) = plots.figure((label, measure_of(result)))
    sign, base = 1 if result.metric == "loss" else -1, result.before.score or 0.0
    # Files that collapsed sit at the edge, so that they do not flatten the rest.
    worst = 5 * max(result.max_drop, result.after.drop or 0.0) or float("inf")

    def place(each: Candidate) -> tuple[float, float]:
        return getattr(each, cost) / unit, base + sign * min(drop_of(each) or 0.0, worst)

    def mark(files: list[Candidate], title: str, **style: Any) -> None:
        if files:
            panel.plot(*zip(*map(place, files), strict=True), linestyle="", label=title, **style)

    scored = [each for each in result.candidates if drop_of(each) is not None]
    beyond = [each for each in scored if (drop_of(each) or 0.0) > worst]
    for precision, colour, marker in zip(("float", "int8"), plots.COLOURS, "os", strict=False):
        alike = [each for each in scored if each.precision == precision and each not in beyond]
        confirmed = [x for x in alike if x.drop is not None]
        mark(confirmed, precision, marker=marker, color=colour)
        for each in confirmed:
            panel.errorbar(*place(each), yerr=each.drop_error, color=colour, linewidth=1, zorder=1)
        estimated = [x for x in alike if x.drop is None]
        mark(estimated, f"{precision}, estimate", marker=marker, color=colour, markerfacecolor="none")
    mark(beyond, "off the scale", marker="v" if sign < 0 else "^", color="0.4")
    if timed := [getattr(each, cost) / unit for each in result.candidates if drop_of(each) is None]:
        edge = panel.get_xaxis_transform()
        panel.plot(timed, [0.02] * len(timed), "|", color="0.4", transform=edge, label="not scored")
    mark([result.after], "chosen", marker="o", markersize=14, markerfacecolor="none", color=plots.COLOURS[2])
    panel.axhline(base, color="0.6", linewidth=0.8, zorder=1, label="original")
    budget: dict[str, Any] = {"color": "0.2", "linestyle": "--", "linewidth": 1}
    if not result.limits:
        panel.axhline(base + sign * result.max_drop, label="budget", **budget)
    for name, limit in result.limits.items():
        if LIMITS[name] == cost:
            panel.axvline(limit / unit, label="limit", **budget)
    _logarithmic(panel)
    canvas.legend(loc="outside lower center", ncols=4, frameon=False, fontsize="small", columnspacing=1)
    return plots.saved(canvas, path)


def drop_of(candidate: Candidate) -> float | None:
    """On the confirmation samples if the file got that far, and else on those that steer the search."""
    return candidate.selection_drop if candidate.drop is None else candidate.drop


def measure_of(result: Result) -> str:
    """The title of the score, with its unit."""
    titles = {"top1": "Accuracy (%)", "top5": "Top-5 accuracy (%)", "top1 agreement": "Agreement (%)"}
    return titles.get(result.metric, result.metric)


def _logarithmic(panel: "Axes") -> None:
    from matplotlib import ticker

    panel.set_xscale("log")
    panel.margins(0.08)
    panel.ticklabel_format(axis="y", useOffset=False)
    low, high = panel.get_xlim()
    steps = (1, 2, 5) if high < 300 * low else (1,)
    panel.xaxis.set_major_locator(ticker.MaxNLocator(5) if high < 8 * low else ticker.LogLocator(subs=steps))
    panel.xaxis.set_major_formatter("{x:,g}")
    panel.xaxis.set_minor_locator(ticker.NullLocator())
