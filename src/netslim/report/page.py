"""The HTML report of a `compress` run: one file that loads nothing and runs no script."""

import json
from pathlib import Path

from netslim import plots
from netslim.calls import Output, seeded
from netslim.display import say, size_text
from netslim.errors import brief
from netslim.files import atomic
from netslim.pruning import Selection
from netslim.report.answers import answers, data_address
from netslim.report.candidates import drop_of, measure_of, plot_candidates
from netslim.report.layers import changes, obstacles
from netslim.report.snippet import snippet
from netslim.report.templating import render
from netslim.search.result import LIMITS, Result


def add_report(result: Result, selection: Selection, output: Output) -> None:
    """Write the page beside the result's file, and name it in the result and its record.

    The search may have taken an hour, so a failure here is only reported.
    """
    path = result.path.with_suffix(".html")
    try:
        record = json.loads(result.record_path.read_bytes())
        with seeded():
            page = _page(result, selection, output, (record["int8"] or {}).get("kept_float", []))
        with atomic(path) as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")
        result.report_path = path
        record["compress"]["report_path"] = str(path)
        with atomic(result.record_path) as draft:
            draft.write_text(json.dumps(record, indent=2))
    except (Exception, KeyboardInterrupt) as error:
        say(f"The report {path} was not finished: {brief(error)}. The model's files are complete.")


def _page(result: Result, selection: Selection, output: Output, kept_float: list[str]) -> str:
    costs = ["ms", *["bytes"] * (result.objective == "size"), *map(LIMITS.__getitem__, result.limits)]
    charts = [plots.encoded(plot_candidates(result, cost=cost), "svg") for cost in dict.fromkeys(costs)]
    layers = changes(result)
    verdict, held = _verdict(result)
    return render(
        "page.html",
        result=result,
        headline=_headline(result),
        verdict=verdict,
        held=held,
        # The notes that name files are left out: a shared page should not give away the user's folders.
        notes=[note for note in result.notes() if str(result.path.with_suffix("")) not in note],
        measure=measure_of(result),
        charts=[data_address("image/svg+xml", chart) for chart in charts],
        drop_of=drop_of,
        layers=layers,
        obstacles=obstacles(result, layers, selection),
        kept_float=kept_float,
        answers=answers(result),
        snippet=snippet(result.path, None if callable(output) else output, result.evidence.classifies),
        files=[Path(path).name for path in (result.path, result.record_path, result.trainable_path)],
    )


def _headline(result: Result) -> str:
    if result.after is result.before:
        return "The original stays"
    ratios = {"faster": result.speedup, "smaller": result.before.bytes / result.after.bytes}
    gains = " and ".join(f"{ratio:,.1f}× {word}" for word, ratio in ratios.items() if ratio >= 1.05)
    if result.speedup < 0.95:  # a search for size may cost time
        gains += f"{' but ' * bool(gains)}{1 / result.speedup:,.1f}× slower"
    drop = result.after.drop or 0.0
    lost = format(drop, ".2f" if result.metric.startswith("top") else ".2g")
    return f"{gains or 'A little better'}, " + (
        f"losing {lost} points" if drop > 0 else "with no drop measured"
    )


def _verdict(result: Result) -> tuple[str, bool]:
    """A few words on the budget or the limits, and whether they are good news."""
    limits = [
        f"{limit:.3g} ms" if name == "max_ms" else size_text(limit) + " of RAM" * (name == "max_ram")
        for name, limit in result.limits.items()
    ]
    if limits:  # a run that misses one raises
        return f"The most accurate file found within {' and '.join(limits)}", True
    budget = f"the budget of {result.max_drop:g} point{'s' * (result.max_drop != 1)}"
    improved = result.after is not result.before
    return f"Confirmed within {budget}" if improved else f"Nothing better within {budget}", improved
