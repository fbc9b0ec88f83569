"""Exporting networks in each precision, and timing the files in the target runtime."""

import dataclasses
import itertools
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from netslim import runtimes
from netslim.calls import Inputs
from netslim.data import Source
from netslim.errors import NetslimError
from netslim.graph import Network
from netslim.graph.cost import LayerCost, layer_costs
from netslim.runtimes import Runner
from netslim.runtimes.int8 import calibration_batches
from netslim.runtimes.simulation import rank_layers
from netslim.search.costs import Latency
from netslim.search.deadline import Deadline
from netslim.search.job import Options
from netslim.search.precisions import PRECISIONS, Precisions
from netslim.search.result import Candidate, Precision


@dataclasses.dataclass(eq=False)
class Entry:
    network: Network
    runner: Runner
    candidate: Candidate
    layers: list[LayerCost]


class Bench:
    """Every file is timed beside `anchor`, whose time is known, so that the machine's drift cancels."""

    def __init__(
        self,
        original: Network,
        training: Source,
        example: Inputs,
        options: Options,
        scratch: Path,
        deadline: Deadline,
    ) -> None:
        self.training, self.example, self.options = training, example, options
        self.scratch, self.deadline = scratch, deadline
        self.latency = {precision: Latency(options.batch_size, precision) for precision in PRECISIONS}
        self.precisions = Precisions()
        self._numbers = itertools.count()
        began, runner = time.monotonic(), self._export(original)
        took = time.monotonic() - began
        self.seconds: dict[Precision, float] = {"float": took, "int8": 2 * took}
        """That the latest export in each precision took, or is expected to."""
        self.tracing = 2 * took
        """About the seconds that saving the original as a .pt2 takes."""
        ms = runtimes.benchmark(runner, example, options.threads, self._timing_seconds)["model"].ms
        self.dense = self.anchor = self._entry(original, "the original", {}, "float", runner, ms)

    def made(
        self,
        network: Network,
        made_by: str,
        moves: dict[str, float],
        precisions: Collection[Precision],
        rough: bool = False,
    ) -> list[Entry]:
        """The network's timed files, the cheapest first. A `rough` one is only good for timing."""
        runners: dict[Precision, Runner] = {}
        for precision in precisions:
            self.deadline.check(self.seconds[precision])
            began = time.monotonic()
            try:
                runners[precision] = self._export(
                    network, **self._int8(network, rough) if precision == "int8" else {}
                )
            except NetslimError as error:
                if isinstance(error.__cause__, OSError):
                    raise
                if not rough:
                    self.deadline.say(f"{made_by} has no {precision} form: {str(error).split(': ', 1)[-1]}")
            self.seconds[precision] = time.monotonic() - began
        return self.timed(network, made_by, moves, runners, 0.3 if rough else 1)

    def rough(self, network: Network) -> list[Entry]:
        """An untrained cut in the planned precision, to learn what it costs."""
        return self.made(network, "A trial cut", {}, [self.precisions.planned], rough=True)

    def timed(
        self,
        network: Network,
        made_by: str,
        moves: dict[str, float],
        runners: Mapping[Precision, Runner],
        effort: float = 1,
    ) -> list[Entry]:
        if not runners:
            return []
        files = dict([("anchor", self.anchor.runner), *runners.items()])
        timings = runtimes.benchmark(files, self.example, self.options.threads, effort * self._timing_seconds)
        anchor = self.anchor.candidate.ms
        entries = [
            self._entry(network, made_by, moves, precision, runner, anchor / timings[precision].ratio)
            for precision, runner in runners.items()
        ]
        return sorted(entries, key=lambda entry: self.options.cost(entry.candidate))

    def layer_ms(self, entry: Entry) -> dict[str, float]:
        """The file's time, divided among its layers by the fitted costs."""
        cost = self.latency[entry.candidate.precision]
        costs = {x.name: cost(x, x.inputs, x.outputs) for x in entry.layers if x.inputs}
        return {name: entry.candidate.ms * each / sum(costs.values()) for name, each in costs.items()}

    def new_path(self) -> Path:
        return self.scratch / f"{next(self._numbers)}{self.options.runtime.suffix}"

    def keep_only(self, entries: Collection[Entry]) -> None:
        """Delete the files that lost, which can be hundreds of megabytes each."""
        kept = {entry.runner.path.stem for entry in (self.dense, self.anchor, *entries)}
        for file in self.scratch.glob("[0-9]*"):
            if file.is_file() and file.name.partition(".")[0] not in kept:
                file.unlink()

    @property
    def _timing_seconds(self) -> float:
        return min(max(0.002 * self.deadline.seconds, 0.2), 1.0)

    def _int8(self, network: Network, rough: bool) -> dict[str, Any]:
        if rough:
            return {"int8": self.training, "samples": 4, "keep_float": ()}
        if not self.precisions.careful:
            return {"int8": self.training}
        ranked = rank_layers(network, calibration_batches(self.training, 64))
        return {"int8": self.training, "keep_float": ranked[: max(len(ranked) // 4, 1)]}

    def _export(self, network: Network, **int8: Any) -> Runner:
        size = self.options.batch_size
        path = runtimes.export(
            network, self.example, self.new_path(), batch_size=size, progress=False, **int8
        )
        return runtimes.open_file(path, self.options.threads)

    def _entry(
        self,
        network: Network,
        made_by: str,
        moves: dict[str, float],
        precision: Precision,
        runner: Runner,
        ms: float,
    ) -> Entry:
        layers = list(layer_costs(network, self.example).values())
        if any(layer.inputs for layer in layers):
            self.latency[precision].observe(layers, ms)
        parameters, macs = (sum(getattr(layer, key) for layer in layers) for key in ("parameters", "macs"))
        candidate = Candidate(
            made_by, precision, ms, runner.size, parameters, macs, runner.peak_ram, moves=moves
        )
        return Entry(network, runner, candidate, layers)
