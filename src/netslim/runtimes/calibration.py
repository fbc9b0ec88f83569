"""The arithmetic of int8 that every runtime shares: activation ranges, weight rounding, bias correction."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Range = tuple[float, float]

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
        counts = torch.histc(values.flatten()[:: max(step, 1)], _BINS, low, high)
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


def weight_steps(weight: Tensor, limit: int) -> Tensor:
    """The size of one integer step for each output channel, which is the first axis."""
    return weight.abs().amax(tuple(range(1, weight.dim())), keepdim=True).clamp(min=1e-30) / limit


def rounded_weight(weight: Tensor, limit: int) -> Tensor:
    steps = weight_steps(weight, limit)
    return (weight / steps).round() * steps


def rounding_shift(weight: Tensor, limit: int, mean: Tensor, padding: Sequence[int] = ()) -> Tensor:
    """How much rounding `weight` lowers each output channel on average; adding it to the bias undoes that.

    weight: (out, in / groups, *kernel). mean: the mean input, (in, *space), or (..., in) for a dense layer.
    After Nagel et al. 2019, "Data-free quantization", with measured means.
    """
    error = weight - rounded_weight(weight, limit)
    if weight.dim() == 2:
        return error @ mean.reshape(-1, weight.shape[1]).mean(0)
    # Near a padded border, a tap of the kernel sees zeros part of the time: average what each tap sees.
    seen = F.pad(mean, [side for size in reversed(padding) for side in (size, size)])
    for axis, taps in enumerate(weight.shape[2:], start=1):
        seen = seen.unfold(axis, max(seen.shape[axis] - taps + 1, 1), 1).mean(-1)
    groups = len(mean) // weight.shape[1]
    return (error.unflatten(0, (groups, -1)) * seen.unflatten(0, (groups, 1, -1))).flatten(2).sum(2).flatten()
