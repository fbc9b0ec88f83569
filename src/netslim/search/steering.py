"""How far the next candidate may stray from the original, learnt from the candidates so far."""

import math

from netslim.search.exam import Z_MARGIN, Exam, Mark

_CAUTION = 0.25  # standard errors beyond the margin, so that a candidate on target usually passes


class Steering:
    """Steers by divergence, since a drop of a point is lost in the noise of a few thousand labels.

    Drops grow in proportion to divergence, and their standard errors with its square root. Both factors
    start from random noise on the original's outputs, and then follow real candidates.
    """

    def __init__(self, selection: Exam, confirming: int, max_drop: float) -> None:
        self.max_drop = max_drop
        self.scale = math.sqrt(len(selection.source) / confirming)  # of standard errors, when confirming
        # A drop of a sample or two would be luck, and say nothing about the slope.
        least = 400 / len(selection.source) if selection.metric in ("top1", "top5") else 0
        error, prior = selection.noise_costing(max(max_drop, least))
        self.marks = [prior]
        self.growth = prior.divergence / error / 2
        """Divergence after training, for each unit of error that the survey predicts before it."""
        self.passed, self.failed = 0.0, math.inf

    def allowed(self) -> float:
        """The largest divergence that is likely to be confirmed."""
        total = sum(mark.divergence for mark in self.marks) or 1e-12
        slope = max(sum(mark.drop for mark in self.marks), self.marks[0].drop / 4, 1e-12) / total
        spread = (
            (Z_MARGIN + _CAUTION) * self.scale * math.sqrt(sum(mark.error**2 for mark in self.marks) / total)
        )
        # slope * d + spread * sqrt(d) = max_drop
        root = (math.sqrt(spread**2 + 4 * slope * self.max_drop) - spread) / (2 * slope)
        ceiling = math.sqrt(self.failed * max(min(self.passed, self.failed), self.failed / 2))  # bisection
        return min(max(root**2, self.passed * 1.25), ceiling)

    def observe(self, mark: Mark, accepted: bool | None) -> None:
        """`mark` is from the selection samples. Of the confirmation, only the verdict is known here."""
        if math.isfinite(mark.divergence) and mark.drop < 5 * self.max_drop + 3 * mark.error:
            self.marks.append(mark)
        if accepted:
            self.passed = max(self.passed, mark.divergence)
        elif accepted is False:
            self.failed = min(self.failed, mark.divergence)

    def learn(self, predicted: float, added: float) -> None:
        """A cut with this predicted error added this much divergence, after training."""
        if predicted > 0 and math.isfinite(added):
            self.growth = max(added / predicted, self.growth / 4)
