"""A teacher's outputs and inner features, each computed once where the inputs repeat."""

import contextlib
import difflib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from netslim.calls import Inputs, map_tensors, pick
from netslim.errors import NetslimError
from netslim.training.scoring import Forward

_CACHE_BYTES = 2**31
HEAD = "<head>"
"""In place of a layer's name: what the last linear or convolutional layer reads."""


@contextlib.contextmanager
def tapped(model: Any, names: Sequence[str], role: str) -> Iterator[list[Tensor]]:
    """Yield a list that holds the named layers' outputs from the model's latest call."""
    if names and not isinstance(model, nn.Module):
        raise NetslimError(f"features= needs the {role}'s layers, and it is no module. Pass its .pt2 file.")
    layers = dict(model.named_modules()) if names else {}
    taps = [torch.empty(0) for _ in names]
    with contextlib.ExitStack() as stack:
        for index, name in enumerate(names):
            # A copy, since the next layer may work in place.
            def keep(_: nn.Module, args: Any, result: Any, index: int = index, name: str = name) -> None:
                taps[index] = pick(args if name == HEAD else result).clone()

            if name == HEAD:
                hooked = [x for x in layers.values() if isinstance(x, nn.Linear | nn.modules.conv._ConvNd)]
            else:
                hooked = [layers[name]] if name in layers else []
            if not hooked:
                close = ", ".join(difflib.get_close_matches(name, layers, cutoff=0.0))
                raise NetslimError(f"features=: the {role} has no layer {name!r}. The closest are {close}.")
            stack.enter_context(hooked[-1].register_forward_hook(keep))
        yield taps


class Lessons:
    """The teacher's answers for the samples of one source. With `count`, they are kept by index."""

    def __init__(self, forward: Forward, taps: list[Tensor], count: int | None, device: torch.device) -> None:
        self.forward, self.taps, self.device = forward, taps, device
        self.known = None if count is None else torch.zeros(count, dtype=torch.bool)
        self.kept: list[Tensor] = []
        self.complete = False

    def fill(self, outputs: Tensor) -> None:
        """Take every output from the caller, so that the teacher is never run."""
        self.kept, self.complete = [outputs.detach().to(self.device)], True

    def __call__(self, indices: Tensor, inputs: Inputs) -> tuple[Tensor, ...]:
        if self.complete or (self.known is not None and bool(self.known[indices].all())):
            indices = indices.to(self.device, non_blocking=True)
            return tuple(kept.index_select(0, indices) for kept in self.kept)
        with torch.no_grad():
            outputs = self.forward(map_tensors(torch.clone, inputs))
        answers = tuple(answer.to(self.device) for answer in (outputs, *self.taps))
        if self.known is not None:
            self._keep(indices, answers)
        return answers

    def _keep(self, indices: Tensor, answers: tuple[Tensor, ...]) -> None:
        assert self.known is not None
        if not self.kept and sum(answer[0].nbytes for answer in answers) * len(self.known) <= _CACHE_BYTES:
            self.kept = [answer.new_empty(len(self.known), *answer.shape[1:]) for answer in answers]
        if [kept.shape[1:] for kept in self.kept] != [answer.shape[1:] for answer in answers]:
            self.known, self.kept = None, []  # too large, or of another length in each batch
            return
        for kept, answer in zip(self.kept, answers, strict=True):
            kept[indices] = answer
        self.known[indices] = True
