"""Comparing a candidate with the original on held-out samples, with the uncertainty of that comparison."""

import dataclasses
import math

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from netslim.data import Source
from netslim.errors import NetslimError
from netslim.training import Metric
from netslim.training.losses import Task
from netslim.training.scoring import score_of

_FOLDS = 40
_TEMPERATURE = 2.0  # softens an overconfident original, so that a few samples do not decide the divergence
_BRIER_PER_ERROR = 1.45  # in a calibrated classifier. Brier scores need about half the samples
_BORDERLINE = 0.001  # the share of memorised samples that are treated as wrong, as some new ones would be

Z_MARGIN = 1.28
"""A file is accepted if its drop plus this many standard errors is within the budget: 90% confidence."""


@dataclasses.dataclass(frozen=True)
class Mark:
    score: float
    drop: float
    """Points lost against the original, on the same samples."""
    error: float
    """The standard error of `drop`."""
    divergence: float
    """How far the outputs are from the original's. It needs no labels, and is far steadier than `drop`."""
    smooth: float
    """An estimate of the drop with less noise, for steering."""
    smooth_error: float

    @property
    def bound(self) -> float:
        return self.drop + Z_MARGIN * self.error


class Exam:
    """Held-out samples, and the original's outputs for them. Without labels, those outputs are the truth."""

    def __init__(self, source: Source, reference: Tensor, metric: Metric | None, seen: bool = False) -> None:
        """`seen` means that the original may have been trained on these samples."""
        self.source, self.reference = source, reference
        labels = source.labels
        if labels is None and source.labelled:
            labels = torch.cat([batch.labels for batch in source.batches(256)])  # type: ignore[misc]
        self.task = Task(reference, labels)
        if labels is None and callable(metric):
            self.task.classifies = False
        if not (self.task.classifies or metric):
            raise NetslimError(
                f"max_drop counts points of accuracy, but there are {self.task.shapes}, which are not "
                "classes. Pass metric=, a function of (outputs, labels) for which higher is better."
            )
        answers = reference.argmax(self.task.axis) if self.task.classifies else reference
        self.labels = answers if labels is None else labels
        self.metric: Metric = metric or "top1"
        self.folds = torch.arange(len(source)) % min(_FOLDS, len(source))
        self.score = self._score(reference)
        self.jackknife = self._jackknife(reference, self.score)
        self._plain = (
            self.metric == "top1"
            and reference.dim() == 2
            and self.labels.dim() == 1
            and bool((self.labels >= 0).all())
        )
        self.handicap = 0.0
        """For memorised samples: the lead that a right answer needs, so that some are near the boundary."""
        if seen and self._plain:
            self.handicap = max(float(self._leads(reference).quantile(_BORDERLINE)), 0.0)

    @property
    def name(self) -> str:
        if callable(self.metric):
            return getattr(self.metric, "__name__", type(self.metric).__name__)
        return self.metric if self.source.labelled else f"{self.metric} agreement"

    def mark(self, outputs: Tensor) -> Mark:
        if not outputs.isfinite().all():
            return Mark(math.nan, math.inf, 0.0, math.inf, math.inf, 0.0)
        score = self._score(outputs)
        drops = self.jackknife - self._jackknife(outputs, score)
        variance = float(drops.var(correction=0)) * (len(drops) - 1)
        if self.metric in ("top1", "top5"):
            variance += (100 / len(outputs)) ** 2  # as if one more sample had changed: none seen is not none
        smooth = drop = self._drop(score), math.sqrt(variance)
        if self._plain and self.source.labelled:
            smooth = _paired((self._brier(outputs) - self._brier(self.reference)) / _BRIER_PER_ERROR)
        if self.handicap:
            old, new = ((self._leads(x) > self.handicap).float() for x in (self.reference, outputs))
            drop, smooth = (max(each, _paired(old - new)) for each in (drop, smooth))
        return Mark(score, *drop, self._divergence(outputs), *smooth)

    def noise_costing(self, drop: float) -> tuple[float, Mark]:
        """How much random noise on the original's outputs loses `drop`, as a share of their variance."""
        clean, share = self._logits(self.reference), 1e-4
        noises = [sign * noise * clean.std() for noise in torch.randn(2, *clean.shape) for sign in (1, -1)]
        while True:
            trials = [clean + noise * math.sqrt(share) for noise in noises]
            trials = [x.softmax(self.task.axis) if self.task.softmax else x for x in trials]
            lost = sum(self._drop(self._score(x)) for x in trials) / len(trials)
            if lost >= drop or share > 1:
                return share, dataclasses.replace(self.mark(trials[0]), drop=lost)
            share *= 2

    def refuse_chance(self) -> None:
        """A model that only guesses would be "compressed" into anything that guesses as well."""
        if not (self.source.labelled and self.metric == "top1" and self.labels.dim() == 1):
            return
        classes, count = self.task.classes, len(self.labels)
        answered = self.reference.argmax(1).bincount(minlength=classes) / count
        chance = float(answered @ (self.labels.clamp(min=0).bincount(minlength=classes) / count))
        slack = 3 * math.sqrt(chance * (1 - chance) / count) + 0.1 * chance
        if self.score / 100 < chance + min(slack, (1 - chance) / 2):
            raise NetslimError(
                f"The model scores {self.score:.1f}% on {self.source.name}, and guessing would give "
                f"{100 * chance:.1f}%. Check that its weights are loaded, that pixels are scaled as in its "
                "training (size, mean, std), and that the classes are in its order."
            )

    def _score(self, outputs: Tensor, chosen: Tensor | slice = slice(None)) -> float:
        value = score_of([(outputs[chosen], self.labels[chosen])], None, self.metric).metric
        assert value is not None
        return value

    def _jackknife(self, outputs: Tensor, score: float) -> Tensor:
        """The score with each fold left out. Their spread gives the variance of any metric, mean or not."""
        folds = [self.folds == fold for fold in self.folds.unique()]
        if callable(self.metric):
            return torch.tensor([self._score(outputs, ~fold) for fold in folds], dtype=torch.float64)
        shares = self.folds.bincount().double() / len(outputs)
        return (score - shares * torch.tensor([self._score(outputs, fold) for fold in folds])) / (1 - shares)

    def _drop(self, score: float) -> float:
        return score - self.score if self.metric == "loss" else self.score - score

    def _leads(self, outputs: Tensor) -> Tensor:
        """How far the right class is ahead of the next, in units of the scores' spread."""
        logits, right = self._logits(outputs).float(), one_hot(self.labels, self.task.classes).bool()
        leads = logits[right] - logits.masked_fill(right, -math.inf).amax(1)
        return leads / leads.abs().mean().clamp(min=1e-12)

    def _brier(self, outputs: Tensor) -> Tensor:
        """Each sample's squared error of probabilities, at the temperature that suits these outputs best."""
        logits, right = self._logits(outputs).float(), one_hot(self.labels, self.task.classes)
        errors = (((logits * 2 ** (step / 4)).softmax(1) - right).square().sum(1) for step in range(-8, 9))
        return min(errors, key=lambda each: float(each.sum()))

    def _logits(self, outputs: Tensor) -> Tensor:
        # An int8 softmax rounds what is below 1/256 to zero.
        return outputs.clamp(min=1 / 512).log() if self.task.softmax else outputs

    def _divergence(self, outputs: Tensor) -> float:
        if not self.task.classifies:
            return float((outputs - self.reference).square().mean() / self.reference.var())
        ours, theirs = (
            (self.task.rows(self._logits(x)) / _TEMPERATURE).log_softmax(1) for x in (outputs, self.reference)
        )
        return float((theirs.exp() * (theirs - ours)).sum(1).mean())


def _paired(differences: Tensor) -> tuple[float, float]:
    """Their mean and its standard error, in points, as if one more sample had changed."""
    count = len(differences)
    return 100 * float(differences.mean()), 100 * math.sqrt(
        float(differences.var(correction=0)) / count + count**-2
    )
