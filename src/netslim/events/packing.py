"""From a batch of events to the packed sequences that the layers work on."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from netslim.errors import NetslimError
from netslim.events.presets import Preset
from netslim.events.scan import Starts

TIME_FLOOR_US = 1e-3  # added to the gaps that weight a mean, so that simultaneous events have one


class Packed(NamedTuple):
    """Samples one after another, with no padding."""

    features: Tensor
    """(positions, width), or a table of the distinct ones when `rows` is given."""
    gaps: Tensor
    """(positions,), in microseconds: whole numbers, so that pooling them is exact."""
    starts: Starts
    rows: Tensor | None = None

    def owners(self) -> Tensor:
        """Each position's sample."""
        lengths = torch.from_numpy(np.diff(self.starts)).to(self.gaps.device, non_blocking=True)
        return torch.repeat_interleave(lengths, output_size=len(self.gaps))


def check(preset: Preset, lengths: Tensor, times: Tensor, channels: Tensor) -> Tensor:
    """Refuse a malformed batch, naming the sample. Returns the time from each event to the next."""
    given = lengths, times, channels
    if any(not isinstance(part, Tensor) or part.dim() != 1 or part.is_floating_point() for part in given):
        raise NetslimError(
            "Event-SSM takes three integer vectors: lengths, times in microseconds and channels. "
            "netslim.events.read makes them from files and arrays."
        )
    counts = lengths.tolist()
    if not counts or min(counts) < 1 or not sum(counts) == len(times) == len(channels):
        raise NetslimError(
            f"Sample lengths {counts[:8]} do not describe {len(times)} times and {len(channels)} channels. "
            "Give every sample at least one event, and every event a time and a channel."
        )
    ends = lengths.cumsum(0)
    steps = torch.empty(len(times), dtype=torch.float32, device=times.device)
    steps[:-1] = times[1:] - times[:-1]
    steps[ends - 1] = 0
    low, high = channels.aminmax()
    if (low < 0) | (high >= preset.channels) | (steps.amin() < 0):
        event = int(((channels < 0) | (channels >= preset.channels) | (steps < 0)).nonzero()[0])
        fault = (
            "times that go backwards. Sort its events, as netslim.events.read does"
            if steps[event] < 0
            else f"channel {int(channels[event])}, but the model has {preset.channels}. Build it with data="
        )
        raise NetslimError(f"Sample {int((ends <= event).sum())} of the batch has {fault}.")
    return steps


def sequences(
    preset: Preset, lengths: Tensor, times: Tensor, channels: Tensor
) -> tuple[Tensor, Tensor, Starts]:
    """Tokens, gaps and starts, with each sample cut to whole windows of the last stage.

    The model discards an incomplete last window in any case. A sample shorter than one window has its
    events repeated evenly, with no time between the copies, until it fills one.
    """
    steps = check(preset, lengths, times, channels)
    after, window = preset.gaps == "after", preset.window
    if not after:
        steps = steps.roll(1)
    tokens, gaps, first = [], [], 0
    for count in lengths.tolist():
        kept = (count - after) // window * window
        if kept:
            tokens.append(channels[first : first + kept])
            gaps.append(steps[first : first + kept])
        else:
            source = first + torch.arange(window, device=times.device) * max(count - after, 1) // window
            edge = torch.ones(1, dtype=torch.bool, device=times.device)
            distinct = torch.cat([source.diff() > 0, edge] if after else [edge, source.diff() > 0])
            tokens.append(channels[source])
            gaps.append(steps[source] * distinct)
        first += count
    return torch.cat(tokens).int(), torch.cat(gaps), np.cumsum([0, *map(len, gaps)])
