"""Reading a model's inner features, and comparing a student's with a teacher's (Romero et al. 2015)."""

import collections
import contextlib
import difflib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from netslim.calls import pick
from netslim.errors import NetslimError

LAST = "<last>"
"""In place of a layer's name: the last feature map or sequence, or else what the last linear layer reads."""
INPUT = ":input"
"""After a layer's name: what it reads, such as a residual sum, which is no layer's output."""


@contextlib.contextmanager
def tapped(model: Any, names: Sequence[str], role: str) -> Iterator[list[Tensor]]:
    """Yield a list that holds the named layers' outputs from the model's latest call."""
    if names and not isinstance(model, nn.Module):
        raise NetslimError(f"features= needs the {role}'s layers, and it is no module. Pass its .pt2 file.")
    layers = dict(model.named_modules()) if names else {}
    taps = [torch.empty(0) for _ in names]

    def keep(index: int, _: nn.Module, args: Any, result: Any = None) -> None:
        taps[index] = pick(args if result is None else result).clone()  # the next layer may work in place

    with contextlib.ExitStack() as stack:
        for index, name in enumerate(names):
            if name in layers:
                stack.enter_context(layers[name].register_forward_hook(functools.partial(keep, index)))
            elif (reader := layers.get(name.removesuffix(INPUT))) is not None:
                stack.enter_context(reader.register_forward_pre_hook(functools.partial(keep, index)))
            elif name != LAST:
                close = ", ".join(difflib.get_close_matches(name, layers, cutoff=0.0))
                raise NetslimError(f"features=: the {role} has no layer {name!r}. The closest are {close}.")
            elif any(isinstance(x, nn.modules.conv._ConvNd | nn.Embedding) for x in layers.values()):
                watcher = _LastMap(model, taps, index)
                stack.enter_context(model.register_forward_pre_hook(watcher.begin))
                stack.enter_context(model.register_forward_hook(watcher.end, always_call=True))
            elif linear := [layer for layer in layers.values() if isinstance(layer, nn.Linear)]:
                stack.enter_context(linear[-1].register_forward_pre_hook(functools.partial(keep, index)))
        yield taps


class _LastMap(TorchFunctionMode):
    """Finds the last tensor with both channels and positions. It is often no layer's output, but a sum."""

    def __init__(self, model: nn.Module, taps: list[Tensor], index: int) -> None:
        super().__init__()
        self.taps, self.index = taps, index
        self.weights = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self.recent: collections.deque[Tensor] = collections.deque(maxlen=32)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = args[0] if args else None
        known = id(first) in self.weights or (self.recent and self.recent[-1] is first)
        if isinstance(first, Tensor) and not known:
            self.recent.append(first)
        return func(*args, **(kwargs or {}))

    def begin(self, *_: Any) -> None:
        self.__enter__()

    def end(self, *_: Any) -> None:
        self.__exit__(None, None, None)
        maps = [x for x in self.recent if x.is_floating_point() and sum(n > 1 for n in x.shape[1:]) > 1]
        self.taps[self.index] = maps[-1] if maps else torch.empty(0)
        self.recent.clear()


class Match(nn.Module):
    """The squared error between two features, as a share of the teacher's mean square.

    Where the widths differ, a linear map of the student's is learned. It starts as the least-squares fit
    to the samples given here, so that it passes no noise back into a trained student.
    """

    def __init__(self, ours: Tensor, theirs: Tensor) -> None:
        super().__init__()
        self.pooled = ours.dim() != theirs.dim()
        differ = [axis for axis, (a, b) in enumerate(zip(ours.shape, theirs.shape, strict=False)) if a != b]
        self.axis = differ[0] if len(differ) == 1 and not self.pooled else None
        self.adapter: nn.Module = nn.Identity()
        ours, theirs = (x.detach().flatten(0, -2) for x in self._aligned(ours, theirs))
        self.scale = max(float(theirs.square().mean()), 1e-12)
        if ours.shape[1] != theirs.shape[1]:
            self.adapter = _fitted(ours.cpu().double(), theirs.cpu().double())

    def _aligned(self, ours: Tensor, theirs: Tensor) -> list[Tensor]:
        """Both with their channels last and the same positions."""
        if self.axis is None and ours.dim() == theirs.dim() > 3 and ours.shape[2:] != theirs.shape[2:]:
            theirs = functional.interpolate(theirs, ours.shape[2:], mode="area")
        moved = [x.movedim(self.axis or (1 if x.dim() > 3 else -1), -1) for x in (ours, theirs)]
        if moved[0].shape[:-1] == moved[1].shape[:-1]:
            return moved
        return [x.flatten(1, -2).mean(1) if x.dim() > 2 else x for x in moved]

    def forward(self, ours: Tensor, theirs: Tensor) -> Tensor:
        ours, theirs = self._aligned(ours, theirs)
        return functional.mse_loss(self.adapter(ours), theirs) / self.scale


def _fitted(inputs: Tensor, targets: Tensor) -> nn.Linear:
    """Ridge regression, damped more where there are few rows for the width."""
    centred = inputs - inputs.mean(0)
    gram = centred.T @ centred
    gram.diagonal().add_(gram.diagonal().mean() * (0.01 + len(gram) / len(inputs)) + 1e-12)
    weight = torch.linalg.solve(gram, centred.T @ targets).T
    layer = nn.Linear(inputs.shape[1], targets.shape[1])
    layer.load_state_dict({"weight": weight, "bias": targets.mean(0) - weight @ inputs.mean(0)})
    return layer
