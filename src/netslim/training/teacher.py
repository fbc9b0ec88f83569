"""A teacher's outputs and inner features, each computed once where the inputs repeat."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from netslim.calls import Inputs, tensors
from netslim.data import Source

Ask = Callable[[Inputs], tuple[Tensor, ...]]

_CACHE_BYTES = 2**31


class Answers:
    """What a teacher said about each of `count` samples. With no `count`, nothing is kept."""

    def __init__(self, count: int | None) -> None:
        self.known = None if count is None else torch.zeros(count, dtype=torch.bool)
        self.kept: list[Tensor] = []
        self.shapes: list[torch.Size] = []
        self.complete = False

    @classmethod
    def given(cls, outputs: Tensor) -> "Answers":
        answers = cls(None)
        answers.kept, answers.complete = [outputs], True
        return answers

    def get(self, indices: Tensor, inputs: Inputs, ask: Ask) -> tuple[Tensor, ...]:
        """The answers for the samples at `indices`, whose `inputs` go to `ask` if any is new."""
        if (
            self.known is not None
            and any(kept.dim() > 2 for kept in self.kept)
            and _shapes(inputs) != self.shapes
        ):
            self.known, self.kept, self.complete = None, [], False  # an answer is as long as its batch
        if self.complete or (self.known is not None and bool(self.known[indices].all())):
            indices = indices.to(self.kept[0].device, non_blocking=self.kept[0].is_cuda)
            return tuple(kept.index_select(0, indices) for kept in self.kept)
        answers, self.shapes = ask(inputs), _shapes(inputs)
        if self.known is not None:
            self._keep(self.known, indices, answers)
        return answers

    def _keep(self, known: Tensor, indices: Tensor, answers: tuple[Tensor, ...]) -> None:
        if not self.kept and sum(answer[0].nbytes for answer in answers) * len(known) <= _CACHE_BYTES:
            self.kept = [answer.new_empty(len(known), *answer.shape[1:]) for answer in answers]
        if [kept.shape[1:] for kept in self.kept] != [answer.shape[1:] for answer in answers]:
            self.known, self.kept = None, []  # too large, or of another length in each batch
            return
        for kept, answer in zip(self.kept, answers, strict=True):
            kept[indices] = answer
        known[indices] = True


def _shapes(inputs: Inputs) -> list[torch.Size]:
    return [tensor.shape[1:] for tensor in tensors(inputs)]


class Teacher:
    """A model whose answers are remembered from one `distill` to the next, for the same `Source`.

    The model must not change meanwhile.
    """

    def __init__(self, model: Callable[..., Any]) -> None:
        self.model = model
        self._answers: weakref.WeakKeyDictionary[Source, dict[Hashable, Answers]] = (
            weakref.WeakKeyDictionary()
        )

    def answers(self, source: Source, question: Hashable) -> Answers:
        count = len(source) if source.repeatable else None
        return self._answers.setdefault(source, {}).setdefault(question, Answers(count))
