"""Classifying events as they arrive."""

import copy
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from netslim.data.events_source import Events, Layout, decode, joined, pack
from netslim.errors import NetslimError
from netslim.events.model import EventSSM
from netslim.events.scan import Starts, as_complex, as_planes, scan

_PIECE = 4096  # events run at once, which bounds the memory whatever a chunk's size


class Stream:
    """Feed one recording in chunks of any size; `logits` is what the model gives for all of it so far.

    It works on a copy of the model in eval mode, and holds only each layer's state, the head's running
    sum and the events that do not fill a window yet.

        stream = Stream(model)
        for times, channels in sensor:
            print(stream.feed(times, channels).argmax())
    """

    def __init__(self, model: EventSSM) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self.reset()

    def reset(self) -> None:
        """Start a new recording."""
        self.events = 0
        self._waiting = Events(np.empty(0, np.int64), np.empty(0, np.int32))
        self._latest = self._before = 0  # the times of the last event that was fed, and that was run
        self._states: dict[int, Tensor] = {}
        self._sum: Tensor | None = None
        self._weight: Any = 0.0

    def feed(self, times: Any, channels: Any = None) -> Tensor:
        """Add times in microseconds with their channels, or one structured array. Returns `logits`."""
        preset = self.model.preset
        given = times if channels is None else {"t": np.atleast_1d(times), "channel": np.atleast_1d(channels)}
        new = decode(given, Layout(preset.channels, preset.sensor), "The chunk", empty=True)
        if not len(new.times):
            return self.logits
        if not self.events:
            self._before = self._latest = int(new.times[0])
        if new.times[0] < self._latest:
            raise NetslimError(
                f"The chunk starts at {new.times[0]} µs, before the stream's last event at {self._latest}. "
                "Feed chunks in order, or call reset() for a new recording."
            )
        self.events, self._latest = self.events + len(new.times), int(new.times[-1])
        after = preset.gaps == "after"  # an event then waits for the next one's time
        piece = max(_PIECE // preset.window, 1) * preset.window
        for first in range(0, len(new.times), piece):
            part = new.at(slice(first, first + piece))
            held = joined(self._waiting, part)
            ready = (len(held.times) - after) // preset.window * preset.window
            if ready:
                gaps = np.diff(held.times) if after else np.diff(held.times, prepend=self._before)
                self._run(held.channels[:ready], gaps[:ready])
                self._before = int(held.times[ready - 1])
            self._waiting = Events(held.times[ready:].copy(), held.channels[ready:].copy())
        return self.logits

    @property
    def logits(self) -> Tensor:
        """One for each class; all zero before the first event."""
        head = self.model.head
        if self._sum is not None:
            return head((self._sum / self._weight).to(head.weight.dtype))[0]
        if not self.events:
            return torch.zeros_like(head.bias)
        return self.model(
            **{key: part.to(head.weight.device) for key, part in pack([self._waiting]).items()}
        )[0]

    @property
    def prediction(self) -> int:
        return int(self.logits.argmax())

    def _run(self, channels: np.ndarray, gaps: np.ndarray) -> None:
        model = self.model
        solvers = [functools.partial(self._resume, index) for index in range(len(model.layers))]
        parts = (torch.from_numpy(part).to(model.embedding.device) for part in (channels, gaps))
        sums, weight = model.gather(model.encode(next(parts), next(parts), np.array([0, len(gaps)]), solvers))
        if sums.device.type != "mps":  # float32 sums would stop growing after 16 million windows
            sums, weight = sums.double(), weight.double()
        if self._sum is not None and model.preset.head != "last":
            sums, weight = sums + self._sum, weight + self._weight
        self._sum, self._weight = sums, weight

    def _resume(
        self,
        layer: int,
        values: Tensor,
        rate: Tensor,
        gaps: Tensor,
        starts: Starts,
        *,
        rows: Tensor | None,
        stride: int,
        hold: bool,
        **options: Any,
    ) -> Tensor:
        """`scan`, with the layer's carried state entering as part of the first input."""
        values = values.contiguous() if rows is None else values.index_select(0, rows)
        if hold:
            values = as_planes(as_complex(values) * (gaps[:, None] * as_complex(rate)).expm1())
        if layer in self._states:
            state = as_complex(self._states[layer])
            values[0] += as_planes(state + state * (gaps[0] * as_complex(rate)).expm1())
        states = scan(values, rate, gaps, starts, **options)
        self._states[layer] = states[-1].clone()
        return states[::stride]
