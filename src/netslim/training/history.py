"""What scoring and training report."""

import dataclasses
from typing import TYPE_CHECKING

from netslim import plots
from netslim.display import Record, Rows
from netslim.files import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TITLES = {"top1": "top-1 %", "top5": "top-5 %", "loss": "loss", "metric": "metric"}


@dataclasses.dataclass(frozen=True, repr=False)
class Score(Record):
    """`top1` and `top5` are percentages, and None where the labels are not classes."""

    top1: float | None
    top5: float | None
    loss: float | None
    samples: int
    metric: float | None = None
    """The value of `metric=`, if one was given."""

    def cells(self) -> dict[str, str]:
        """Each figure that there is, by its title."""
        values = {title: getattr(self, name) for name, title in _TITLES.items()}
        return {k: format(v, ".2f" if "%" in k else ".4g") for k, v in values.items() if v is not None}

    def rows(self) -> Rows:
        return [["samples", *self.cells()], [f"{self.samples:,}", *self.cells().values()]]


@dataclasses.dataclass(frozen=True)
class Epoch:
    number: int
    seconds: float
    """Since the run began."""
    train: Score
    """Averaged over the epoch's batches as they were trained on, with dropout and augmentation."""
    validation: Score | None

    def cells(self) -> dict[str, str]:
        held = self.validation.cells() if self.validation else {}
        scores = self.train.cells() | {f"val {title}": cell for title, cell in held.items()}
        return {"epoch": str(self.number), **scores, "seconds": f"{self.seconds:.1f}"}


@dataclasses.dataclass(repr=False)
class History(Record):
    epochs: list[Epoch] = dataclasses.field(default_factory=list)
    best_epoch: int | None = None
    """The number of the epoch whose weights the model holds, if validation chose one."""
    steps: int = 0
    seconds: float = 0.0
    interrupted: bool = False
    device: str = "cpu"
    precision: str = "float32"

    @property
    def best(self) -> Score | None:
        """The validation score of the weights that were kept."""
        return None if self.best_epoch is None else self.epochs[self.best_epoch - 1].validation

    def rows(self) -> Rows:
        cells = [epoch.cells() for epoch in self.epochs]
        header = list(cells[0]) if cells else ["epoch"]
        return [header, *([row.get(title, "") for title in header] for row in cells)]

    def notes(self) -> list[str]:
        kept = f"epoch {self.best_epoch}" if self.best_epoch else "the last weights"
        ended = "Interrupted after " if self.interrupted else ""
        return [
            f"{ended}{self.steps:,} steps in {self.seconds:.1f} s "
            f"on {self.device} in {self.precision}; kept {kept}."
        ]

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Each figure by epoch, for training and validation. Saved if there is a `path`."""
        parts = {
            "training": [epoch.train for epoch in self.epochs],
            "validation": [epoch.validation for epoch in self.epochs if epoch.validation],
        }
        scores = [*parts["training"], *parts["validation"]]
        names = [name for name in _TITLES if any(getattr(s, name) is not None for s in scores)] or ["loss"]
        labels = [_TITLES[name].replace("%", "(%)").capitalize() for name in names]
        canvas, panels = plots.figure(*(("Epoch", label) for label in labels))
        for name, panel in zip(names, panels, strict=True):
            for (label, part), colour in zip(parts.items(), plots.COLOURS, strict=False):
                if part and getattr(part[0], name) is not None:
                    values = [getattr(score, name) for score in part]
                    panel.plot(range(1, len(part) + 1), values, ".-", color=colour, label=label)
            if self.best_epoch:
                panel.axvline(self.best_epoch, color="0.5", linestyle=":", label="kept")
            panel.locator_params(axis="x", integer=True)
        if self.epochs:
            panels[0].legend(frameon=False)
        return plots.saved(canvas, path)
