"""What `compress` returns and records."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from netslim.calls import Inputs
from netslim.data import Source
from netslim.display import Record, Rows, size_text
from netslim.graph import Network

Precision = Literal["float", "int8"]

ACCEPTED = "accepted"
LIMITS = {"max_ms": "ms", "max_bytes": "bytes", "max_ram": "peak_ram"}
"""The field of a candidate that each limit applies to."""


@dataclasses.dataclass
class Candidate:
    """One exported file. Latencies are scaled to one timing of the original, so that drift cancels."""

    made_by: str
    precision: Precision
    ms: float
    bytes: int
    parameters: int
    macs: int
    peak_ram: int | None = None
    selection_drop: float | None = None
    score: float | None = None
    """On the confirmation samples, as are `drop` and `drop_error`."""
    drop: float | None = None
    drop_error: float | None = None
    verdict: str = "no better than the best so far"
    seconds: float = 0.0
    """Into the run."""
    moves: dict[str, float] = dataclasses.field(default_factory=dict)
    """By kind, the predicted gain of the moves that made the network."""


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What the verdict rests on, for the report: the confirmation samples and both models' outputs."""

    original: Network
    example: Inputs
    """One batch of the deployment."""
    source: Source
    labels: Tensor
    """The original's answers, if the data has no labels."""
    before: Tensor
    after: Tensor
    classifies: bool
    layer_ms: tuple[dict[str, float], dict[str, float]]
    """Each layer's share of the measured latency, before and after, as the fitted cost model divides it."""


@dataclasses.dataclass(repr=False)
class Result(Record):
    """The best file within the budget, beside the original as a float file in the same runtime."""

    model: nn.Module = dataclasses.field(repr=False)
    """The smaller network, in float and ready to train."""
    path: Path
    trainable_path: Path
    record_path: Path
    before: Candidate
    after: Candidate
    metric: str
    max_drop: float
    limits: dict[str, float]
    """If there are any, the file is the most accurate within them, and `max_drop` does not apply."""
    samples: dict[str, int]
    """How many trained, steered the search and confirmed the file."""
    held_out_of_training: bool
    memorised: bool
    """Whether the original knew those samples too well, so that the drop was measured with a handicap."""
    target: str
    objective: str
    batch_size: int
    threads: int
    cpu: str
    seconds: float
    preprocessing: dict[str, Any]
    candidates: list[Candidate]
    steps: dict[str, float]
    """The factor that each kind of move contributed. Their product is measured; a cost model divides it."""
    finalists: Path | None
    evidence: Evidence = dataclasses.field(repr=False)
    report_path: Path | None = None

    @property
    def speedup(self) -> float:
        return self.before.ms / self.after.ms

    def rows(self) -> Rows:
        old, new = self.before, self.after
        percent = self.metric.startswith("top")
        title = {"top1": "Accuracy", "top1 agreement": "Agreement"}.get(self.metric, self.metric)
        scores = [f"{x.score:.2f}%" if percent else f"{x.score:.4g}" for x in (old, new)]

        def row(name: str, key: str, text: Any, word: str) -> tuple[str, ...]:
            a, b = getattr(old, key), getattr(new, key)
            return name, text(a), text(b), f"{a / b:.2f}x {word}" if a > b > 0 else "" if a == b else "more"

        return [
            ("", "Before", "After", "Change"),
            (title, *scores, f"{(new.score or 0) - (old.score or 0):+.2f} points"),
            row("Latency", "ms", "{:.3g} ms".format, "faster"),
            row("Size", "bytes", size_text, "smaller"),
            *([row("RAM", "peak_ram", size_text, "less")] if old.peak_ram and new.peak_ram else []),
            row("Parameters", "parameters", "{:,}".format, "fewer"),
            row("MACs", "macs", "{:,}".format, "fewer"),
            ("Precision", old.precision, new.precision, ""),
        ]

    def notes(self) -> list[str]:
        drop, half = self.after.drop or 0.0, 1.96 * (self.after.drop_error or 0.0)
        asked = (
            ", ".join(f"{name}={value:g}" for name, value in self.limits.items())
            or f"budget {self.max_drop:g}"
        )
        lines = [
            f"Drop {drop:.2f} points (95% interval {drop - half:.2f} to {drop + half:.2f}, "
            f"{asked}) on {self.samples['confirmation']:,} held-out samples.",
            f"Timed in {self.target} at batch {self.batch_size}, threads {self.threads}, on {self.cpu}.",
        ]
        if self.steps:
            lines.append("Gains: " + ", ".join(f"{kind} {x:.2f}x" for kind, x in self.steps.items()) + ".")
        if self.after is self.before and not self.limits:
            lines.append(
                "Nothing better was confirmed within the budget. Give more minutes, data or max_drop."
            )
        if self.memorised:
            lines.append(
                "The samples came from data=, which the model knows by heart, so narrow wins counted as "
                "errors. With validation= the search can go further."
            )
        elif self.held_out_of_training:
            lines.append(
                "The samples came from data=. If the model was trained on them, validation= is more exact."
            )
        return [
            *lines,
            f"File: {self.path}",
            f"Trainable: {self.trainable_path}",
            f"Record: {self.record_path}",
            *([f"Finalists: {self.finalists}"] if self.finalists else []),
            *([f"Report: {self.report_path}"] if self.report_path else []),
        ]
