"""The one timer. Candidates take turns, so a busy or throttling machine slows them all alike."""

import contextlib
import dataclasses
import functools
import math
import os
import platform
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from netslim import graph
from netslim.calls import Inputs, call, evaluating, move_to, seeded, tensors
from netslim.display import Record, Rows
from netslim.errors import NetslimError, brief
from netslim.runtimes.runner import Runner
from netslim.runtimes.targets import open_file

_TURN_SECONDS = 0.004  # long enough to dwarf the clock, short enough for many rounds
_LEAST_ROUNDS = 5


@dataclasses.dataclass(frozen=True)
class Timing:
    """Milliseconds a call (the median), its spread, and the speed as a multiple of the first entry's.

    The spread is the range of the middle half of the rounds, as a share of the median.
    """

    ms: float
    spread: float
    ratio: float


@dataclasses.dataclass(frozen=True, repr=False)
class Timings(Record, Mapping[str, Timing]):
    """A `Timing` for each name."""

    timings: dict[str, Timing]
    cpu: str
    threads: int
    rounds: int

    def __getitem__(self, name: str) -> Timing:
        return self.timings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.timings)

    def __len__(self) -> int:
        return len(self.timings)

    def rows(self) -> Rows:
        body = [(name, f"{t.ms:.4g}", f"{t.spread:.0%}", f"{t.ratio:.2f}x") for name, t in self.items()]
        return [("", "Median ms", "Spread", "Speed"), *body]

    def notes(self) -> list[str]:
        return [f"{self.cpu}, {self.threads} thread{'s' * (self.threads > 1)}, {self.rounds} rounds"]


@functools.cache
def cpu_name() -> str:
    """The processor that figures are measured on."""
    if platform.system() == "Darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    info = Path("/proc/cpuinfo")
    found = re.search(r"^(?:model name|Model)\s*: (.+)", info.read_text(), re.M) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def benchmark(models: Any, example: Inputs, threads: int = 1, seconds: float = 2.0) -> Timings:
    """Time modules, exported files and callables on `example`, interleaved, for about `seconds` in all.

    `models` maps names to them; a single one may be given bare. Files are timed in their runtime alone,
    without the conversion of tensors. Slow models overrun `seconds`, since each gets five rounds.
    """
    if not isinstance(models, Mapping):
        models = {Path(models).name if isinstance(models, str | os.PathLike) else "model": models}
    if not models or threads < 1 or seconds <= 0:
        raise NetslimError("benchmark needs at least one model, and threads and seconds above zero.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(seeded())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        calls = [_ready(name, model, example, threads, stack) for name, model in models.items()]
        rounds = _race(calls, seconds)
    low, median, high = np.percentile(rounds, [25, 50, 75], axis=0).tolist()
    ratios = np.median(rounds[:, :1] / rounds, axis=0).tolist()  # within a round, so drift cancels
    timings = {
        name: Timing(1e3 * median[i], (high[i] - low[i]) / median[i], ratios[i])
        for i, name in enumerate(models)
    }
    return Timings(timings, cpu_name(), threads, len(rounds))


def _ready(name: str, model: Any, example: Inputs, threads: int, stack: contextlib.ExitStack) -> Callable:
    """A call that has run once, so that nothing is left to allocate or compile."""
    if isinstance(model, Runner) and model.threads != threads:
        model = model.path
    if isinstance(model, str | os.PathLike):
        model = graph.load(model) if Path(model).suffix == ".pt2" else open_file(model, threads)
    if isinstance(model, Runner):
        return model.prepare(example)
    stack.enter_context(evaluating(model))
    inputs = move_to(model, example)
    devices = {tensor.device for tensor in tensors(inputs) if tensor.device.type != "cpu"}

    def run() -> None:
        call(model, inputs)
        for device in devices:
            torch.accelerator.synchronize(device)

    try:
        run()
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise NetslimError(f"{name} fails on the example: {brief(error)}. Pass inputs it accepts.") from error
    return run


def _race(calls: list[Callable], seconds: float) -> np.ndarray:
    """Seconds a call, as (rounds, candidates)."""
    repeats = [math.ceil(_TURN_SECONDS / max(_turn(run, 1), 1e-6)) for run in calls]
    order = np.random.default_rng(0)
    rounds: list[np.ndarray] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < _LEAST_ROUNDS or time.perf_counter() < deadline:
        rounds.append(np.empty(len(calls)))
        for i in order.permutation(len(calls)):
            if repeats[i] > 1:
                calls[i]()  # refill the caches that the previous candidate emptied
            rounds[-1][i] = _turn(calls[i], repeats[i])
    return np.array(rounds)


def _turn(run: Callable, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats
