"""An epoch's training loss and accuracy, worked out many steps at a time: singly they slow small models."""

import math

import torch
from torch import Tensor

from netslim.training.losses import Task
from netslim.training.scoring import Tally

Figures = tuple[Tensor, ...]
"""One batch's loss; then, if there are classes, its outputs and labels."""

_MOST_VALUES = 2**16


class Ledger:
    def __init__(self, task: Task) -> None:
        self.task, self.tally, self.latest = task, Tally(), math.nan
        self.unread: list[tuple[int, int, Tensor]] = []
        self.uncounted: list[list[Tensor]] = []

    def add(self, step: int, samples: int, figures: Figures) -> None:
        loss, *pair = figures
        self.unread.append((step, samples, loss))
        if pair:
            if self.uncounted and _form(pair) != _form(self.uncounted[-1]):
                self.count()
            self.uncounted.append(pair)
            if len(self.uncounted) * pair[0].numel() > _MOST_VALUES:
                self.count()

    def count(self) -> Tally:
        """Bring the accuracy up to date."""
        pairs, self.uncounted = self.uncounted, []
        if pairs:
            self.tally.add(0, None, self.task.hits(*map(torch.cat, zip(*pairs, strict=True))).tolist())
        return self.tally

    def read(self) -> float:
        """Bring the loss up to date. Returns the first step at which it was not finite, or infinity."""
        unread, self.unread, failed = self.unread, [], math.inf
        for step, samples, loss in unread:
            self.latest = loss.item()
            self.tally.add(samples, self.latest, [])
            failed = failed if math.isfinite(self.latest) else min(failed, step)
        return failed


def _form(pair: list[Tensor]) -> list[torch.Size]:
    """It changes with the length of a text, and between hard and soft labels."""
    return [tensor.shape[1:] for tensor in pair]
