"""`compare`: several models or exported files in one table."""

import dataclasses
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from netslim import runtimes
from netslim.data import as_source
from netslim.display import Record, Rows, size_text
from netslim.errors import NetslimError
from netslim.report.summary import summarise
from netslim.training import evaluate


@dataclasses.dataclass
class Compared:
    top1: float | None
    loss: float | None
    bytes: int
    zipped_bytes: int
    weights: int | None = None
    """Those that are not zero. Like `macs`, they are counted for modules and not for files."""
    macs: int | None = None
    ms: float | None = None
    speedup: float | None = None


@dataclasses.dataclass(repr=False)
class Comparison(Record):
    models: dict[str, Compared]
    samples: int
    timing: str | None

    def __getitem__(self, name: str) -> Compared:
        return self.models[name]

    def rows(self) -> Rows:
        first = next(iter(self.models.values()))

        def count(each: Compared, key: str) -> str:
            value, whole = getattr(each, key), getattr(first, key)
            fewer = f" ({whole / value:.1f}x fewer)" if value and whole and whole > 1.05 * value else ""
            return "" if value is None else f"{value:,}{fewer}"

        def cells(each: Compared) -> dict[str, str]:
            return {
                "top-1 %": "" if each.top1 is None else f"{each.top1:.2f}",
                "loss": f"{each.loss:.4g}" if each.top1 is None else "",
                "non-zero weights": count(each, "weights"),
                "MACs": count(each, "macs"),
                "size": size_text(each.bytes),
                "zipped": size_text(each.zipped_bytes),
                "ms": f"{each.ms:.4g}" if each.ms else "",
                "speed": f"{each.speedup:.2f}x" if each.speedup else "",
            }

        table = {name: cells(each) for name, each in self.models.items()}
        titles = [title for title in cells(first) if any(row[title] for row in table.values())]
        return [["", *titles], *([name, *map(row.__getitem__, titles)] for name, row in table.items())]

    def notes(self) -> list[str]:
        return [f"Scored on {self.samples:,} samples." + (f" Timed {self.timing}." if self.timing else "")]


def compare(models: Mapping[str, Any], data: Any, batch_size: int | None = None) -> Comparison:
    """Accuracy, weights, MACs and sizes of modules or exported files, with ratios to the first.

    With `batch_size` they are also timed on a batch of that size, in turns. `data` is labelled, and is
    read as `evaluate` reads it.

        print(compare({"dense": model, "pruned": small, "int8": "small.onnx"}, test_data, batch_size=64))
    """
    if not isinstance(models, Mapping) or not models:
        raise NetslimError('compare takes models by name, such as {"dense": model, "small": "small.onnx"}.')
    opened = {name: _opened(name, model) for name, model in models.items()}
    sources = {name: as_source(data, split="test", model=model) for name, model in opened.items()}
    source, found, timing = next(iter(sources.values())), {}, None
    for name, model in opened.items():
        score = evaluate(model, sources[name])
        if isinstance(model, nn.Module):
            totals = summarise(model, sources[name].example(2), with_reasons=False)
            sizes = totals.bytes, totals.zipped_bytes, totals.weights - totals.zero_weights, totals.macs
            found[name] = Compared(score.top1, score.loss, *sizes)
        else:
            zipped = sum(len(zlib.compress(file.read_bytes())) for file in model.files)
            found[name] = Compared(score.top1, score.loss, model.size, zipped)
    if batch_size is not None:
        timings = runtimes.benchmark(opened, source.example(batch_size))
        timing = f"at batch {batch_size} on {timings.notes()[0]}"
        for name, each in found.items():
            each.ms, each.speedup = timings[name].ms, timings[name].ratio
    return Comparison(found, len(source), timing)


def _opened(name: str, model: Any) -> Any:
    if isinstance(model, nn.Module | runtimes.Runner):
        return model
    if Path(str(model)).suffix.lower() not in runtimes.SUFFIXES:
        raise NetslimError(f"compare: {name!r} is no module or exported file. Open it with netslim.load.")
    return runtimes.open_file(model)
