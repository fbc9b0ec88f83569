"""How far the next candidate may stray from the original, learnt from the candidates so far."""

import math
from statistics import NormalDist

from netslim.search.exam import Z_MARGIN, Exam, Mark

LASTING = 0.85
"""The share of a network's divergence that is still there after the next round."""

_CAUTION = 0.1  # standard errors beyond the margin, so that a candidate on target usually passes
_INHERITED = 0.8  # the share of a candidate's luck on the confirming samples that its successor has too


class Steering:
    """Steers by divergence, since a drop of a point is lost in the noise of a few thousand labels.

    Drops grow in proportion to divergence, and their standard errors with its square root. Random noise on
    the original's outputs gives both factors. It overstates the drop, since a trained network's departures
    are often right, so each candidate's own drop is weighed in.
    """

    def __init__(self, selection: Exam, confirming: int, max_drop: float, gain: float) -> None:
        """`gain` is what training is expected to add to the original's score."""
        self.max_drop, self.gain = max_drop, gain
        self.scale = math.sqrt(len(selection.source) / confirming)  # of standard errors, when confirming
        # A drop of a sample or two would be luck, and say nothing about the slope.
        least = 800 / len(selection.source) if selection.metric in ("top1", "top5") else 0
        error, self.prior = selection.noise_costing(max(max_drop, least))
        self.slope = max(self.prior.drop, 1e-12) / max(self.prior.divergence, 1e-12)
        self.growth = max(self.prior.divergence, 1e-12) / error / 2
        """Divergence after training, for each unit of error that the survey predicts before it."""
        self.failed = math.inf
        self._passed: set[Mark] = set()

    def headroom(self, mark: Mark) -> float:
        """The divergence that can be added to this candidate's, and still be likely to be confirmed."""
        drop, now = self._drop(mark), mark.divergence
        slope = self.slope * (min(max(drop / (self.slope * now), 0.4), 1.5) if now else 0.7)
        squares = (self.prior.error**2 + mark.error**2) / (self.prior.divergence + now + 1e-12)
        spread = (Z_MARGIN + _CAUTION) * self.scale * math.sqrt(squares)
        # drop + slope * (d - now) + spread * sqrt(d) = max_drop
        room = max(self.max_drop - drop + slope * now, 0)
        root = (math.sqrt(spread**2 + 4 * slope * room) - spread) / (2 * slope)
        return min(root**2, (now + max(self.failed, now)) / 2) - now

    def near(self, mark: Mark) -> bool:
        """Whether more training may bring a rejected candidate within the budget."""
        return self._drop(mark) < self.max_drop + self.gain

    def learn(self, before: Mark, predicted: float, after: Mark, accepted: bool | None) -> None:
        """The marks are from the selection samples. Of the confirmation, only the verdict is known here."""
        if accepted:
            self._passed.add(after)
        if accepted is False:
            self.failed = min(self.failed, after.divergence)
        elif accepted and after.divergence >= 0.85 * self.failed:
            self.failed = math.inf  # it was for want of training
        if predicted > 0:
            added = min(after.divergence - LASTING * before.divergence, 1e6)
            self.growth = max(added / predicted, self.growth / 4)

    def _drop(self, mark: Mark) -> float:
        """The measured drop and the one that its divergence suggests, each weighted by its precision."""
        if not mark.divergence:  # the original
            return -self.gain
        harm = 0.7 * self.slope * mark.divergence
        suggested, doubt = harm - self.gain, (0.7 * harm + self.gain + 0.05 * self.max_drop) ** 2
        trust = doubt / (doubt + mark.smooth_error**2 + 1e-24)
        drop = suggested + trust * (mark.smooth - suggested)
        if mark not in self._passed:
            return drop
        # Having passed, it scored below a known line: take the mean of a normal that is cut off there.
        error = self.scale * mark.error
        spread = math.sqrt(error**2 + trust * mark.smooth_error**2 + 1e-24)
        line = max((self.max_drop - Z_MARGIN * error - drop) / spread, -3)
        return drop - _INHERITED * spread * NormalDist().pdf(line) / NormalDist().cdf(line)
