"""The arithmetic of int8 that every runtime shares: activation ranges, weight rounding, bias correction."""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

Range = tuple[float, float]
Key = TypeVar("Key")

INT8_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
"""Transposed ones stay in float."""

WEIGHT_LIMIT = 64
"""The largest weight where x86 without VNNI adds pairs of products in 16 bits: 2 * 255 * 64 < 2**15."""

_BINS = 2048
_VALUES_PER_BATCH = 2**17


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What a runtime's quantizer is told."""

    batches: Sequence[list[np.ndarray]]
    """Calibration data, exactly as the float file takes it."""
    keep_float: Collection[str]
    ranges: Mapping[str, Range]
    """Learned ranges of layers' inputs, by layer name."""
    dynamic: bool
    """Whether activations get their ranges at each call, which suits attention and recurrent layers."""

    def corrects(self, name: str) -> bool:
        """Whether to correct a layer's bias. One that was trained through rounding has done so itself."""
        return layer_of(name) not in self.ranges


def weighted_layers(model: nn.Module) -> dict[str, Any]:
    """The layers that int8 speeds up, by name."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, (nn.Linear, *INT8_CONVOLUTIONS))
    }


def fingerprint(weight: Tensor) -> Tensor:
    """A number for each filter that survives conversion, which reorders its weights and scales them."""
    sizes = weight.detach().cpu().abs().flatten(1)
    return sizes.sum(1, dtype=torch.float64) / sizes.amax(1).clamp(min=1e-30)


def learned_ranges(model: nn.Module) -> dict[str, Range]:
    """What `QuantizationAware` left, for the layers that have not been trained or pruned since."""
    layers = weighted_layers(model)
    return {
        name: (low, high)
        for name, (low, high, mark) in getattr(model, "int8_ranges", {}).items()
        if name in layers and math.isclose(fingerprint(layers[name].weight).sum(), mark, rel_tol=1e-6)
    }


def layer_of(name: str) -> str:
    """The PyTorch layer behind a name in a file, which is `layer#number` so that shared layers differ."""
    return name.partition("#")[0]


@dataclasses.dataclass
class Observer:
    """What calibration keeps of one tensor: its extremes, a histogram for each batch, and its mean sample."""

    low: float = 0.0
    high: float = 0.0
    histograms: list[tuple[Tensor, Tensor]] = dataclasses.field(default_factory=list)
    total: Tensor | None = None
    count: int = 0

    def add(self, values: Tensor, mean: bool = False) -> None:
        if not values.numel():
            return
        low, high = map(float, torch.aminmax(values))
        if not np.isfinite([low, high]).all():  # attention masks hold infinities
            return self.add(values[values.isfinite()])
        self.low, self.high = min(self.low, low), max(self.high, high)
        step = values.numel() // _VALUES_PER_BATCH
        while step > 1 and np.gcd(step, values.numel()) > 1:  # so that every channel and position is visited
            step += 1
        bins = (values.flatten()[:: max(step, 1)].float() - low).div_((high - low) or 1).mul_(_BINS)
        counts = bins.short().clamp_(max=_BINS - 1).bincount(minlength=_BINS).float()  # 4x as fast as histc
        counts *= values.numel() / counts.sum()
        counts[[0, -1]] = counts[[0, -1]].clamp(min=1)  # the sample may have skipped the extremes
        self.histograms.append((torch.linspace(low, high, 2 * _BINS + 1)[1::2], counts))
        if mean and (self.total is None or self.total.shape == values.shape[1:]):
            self.total = values.sum(0) + (0 if self.total is None else self.total)
            self.count += len(values)

    @property
    def mean(self) -> Tensor:
        assert self.total is not None
        return self.total / self.count

    @property
    def extremes(self) -> Range:
        return self.low, self.high

    def best_range(self) -> Range:
        """The range whose 256 levels give the least squared error: clipping weighed against rounding."""
        if self.low == self.high:
            return self.extremes
        centres, counts = (torch.cat(parts).double().numpy() for parts in zip(*self.histograms, strict=True))
        counts, edges = np.histogram(centres, _BINS, self.extremes, weights=counts)
        centres = (edges[1:] + edges[:-1]) / 2
        shares = np.geomspace(1, 1 / 32, 48)[:, None]
        lows, highs = self.low * shares, self.high * shares
        below = np.maximum(lows - centres, 0) ** 2 @ counts
        above = np.maximum(centres - highs, 0) ** 2 @ counts
        # Zero is always a level, so the zeros behind a ReLU do not round.
        rounded = counts[np.abs(centres) > edges[1] - edges[0]].sum()
        error = below[:, None] + above + rounded * ((highs.T - lows) / 255) ** 2 / 12
        i, j = np.unravel_index(error.argmin(), error.shape)
        return float(lows[i, 0]), float(highs[j, 0])


def observe(
    batches: Iterable[Mapping[Key, np.ndarray]], averaged: Collection[Key] = ()
) -> dict[Key, Observer]:
    """Watch each tensor over all batches. Those in `averaged` also keep their mean sample."""
    observers: dict[Key, Observer] = collections.defaultdict(Observer)
    for batch in batches:
        for key, values in batch.items():
            observers[key].add(torch.from_numpy(values), mean=key in averaged)
    return dict(observers)


def choose_ranges(
    observers: Mapping[Key, Observer],
    sources: Mapping[Key, Key],
    peaks: Collection[Key],
    unclipped: Collection[Key],
    learned: Mapping[Key, Range],
) -> dict[Key, Range]:
    """A range for each tensor: the learned one, else the one with the least error.

    sources: for a tensor that only moves another's values, that other. They share a range, so that nothing
    between them rescales. peaks: those of them that keep only the largest values, and so need more room.
    unclipped: inputs and scores, whose extremes matter most.
    """
    families = collections.defaultdict(list)
    for key in observers:
        root = key
        while root in sources and sources[root] in observers:
            root = sources[root]
        families[root].append(key)
    ranges: dict[Key, Range] = {}
    for root, family in families.items():
        spans = [learned[key] for key in family if key in learned]
        if not spans and any(key in unclipped for key in family):
            spans = [observers[root].extremes]
        spans = spans or [observers[key].best_range() for key in family if key == root or key in peaks]
        ranges |= dict.fromkeys(family, union(spans))
    return ranges


def union(spans: Iterable[Range]) -> Range:
    lows, highs = zip(*spans, strict=True)
    return min(lows), max(highs)


def weight_steps(weight: Tensor, limit: int) -> Tensor:
    """The size of one integer step for each output channel, which is the first axis."""
    return weight.abs().amax(tuple(range(1, weight.dim())), keepdim=True).clamp(min=1e-30) / limit


def rounded_weight(weight: Tensor, limit: int) -> Tensor:
    """`weight` on the grid of whole steps from `-limit` to `limit`. Zeros stay zero.

    Neighbouring pixels are alike, so what a kernel's errors add up to matters most. Its closest calls are
    rounded the other way until they cancel (Guo et al. 2022, "SQuant"), which is worth one more bit.
    """
    steps = weight_steps(weight, limit)
    exact = (weight / steps).reshape(*weight.shape[:2], -1)
    levels = exact.round()
    if exact.shape[2] > 1:
        missing = (exact - levels).sum(2, keepdim=True).round()
        closest = ((exact - levels) * missing.sign()).argsort(2, descending=True)
        chosen = torch.arange(exact.shape[2], device=weight.device) < missing.abs()
        levels = levels.scatter_add(2, closest, chosen * missing.sign())
    return levels.reshape(weight.shape) * steps


def rounding_shift(error: Tensor, mean: Tensor, padding: Sequence[int] = ()) -> Tensor:
    """How much each output channel falls on average when its weights lose `error`. The bias can undo that.

    error: (out, in / groups, *kernel). mean: the mean input, (in, *space), or (..., in) for a dense layer.
    After Nagel et al. 2019, "Data-free quantization", with measured means.
    """
    if error.dim() == 2:
        return error @ mean.reshape(-1, error.shape[1]).mean(0)
    # Near a padded border, a tap of the kernel sees zeros part of the time: average what each tap sees.
    seen = F.pad(mean, [side for size in reversed(padding) for side in (size, size)])
    for axis, taps in enumerate(error.shape[2:], start=1):
        seen = seen.unfold(axis, max(seen.shape[axis] - taps + 1, 1), 1).mean(-1)
    groups = len(mean) // error.shape[1]
    return (error.unflatten(0, (groups, -1)) * seen.unflatten(0, (groups, 1, -1))).flatten(2).sum(2).flatten()
