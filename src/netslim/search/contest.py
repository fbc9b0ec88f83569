"""Exporting networks, timing and scoring the files, and keeping the best one that holds the budget."""

import dataclasses
import itertools
import time
from pathlib import Path
from typing import Any

from netslim import runtimes
from netslim.calls import Inputs
from netslim.data import Source
from netslim.display import say, size_text
from netslim.errors import NetslimError
from netslim.graph import Network
from netslim.graph.cost import LayerCost, layer_costs
from netslim.runtimes import Runner
from netslim.search.deadline import Deadline
from netslim.search.exam import Exam, Mark
from netslim.search.folder import Folder
from netslim.search.job import Options
from netslim.search.latency import Latency
from netslim.search.result import Candidate, Evidence, Precision
from netslim.training import predict

_GAIN = 0.99  # a new answer must cost less than this share of the old one; less is timing noise
_CLOSER = 0.92  # of a rejected file's divergence


@dataclasses.dataclass
class Entry:
    network: Network
    runner: Runner
    candidate: Candidate


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a network's best form did. `accepted` is None if it was not put to the test."""

    cost: float
    mark: Mark
    accepted: bool | None


class Contest:
    """It starts with the original in float, so there is always an answer."""

    def __init__(
        self,
        original: Network,
        training: Source,
        exams: tuple[Exam, Exam],
        options: Options,
        folder: Folder,
        deadline: Deadline,
    ) -> None:
        self.training, self.options, self.folder, self.deadline = training, options, folder, deadline
        self.selection, self.confirmation = exams
        self.example: Inputs = training.example(options.batch_size)
        self.latency = {precision: Latency(options.batch_size) for precision in ("float", "int8")}
        self.precision: Precision = "float"
        """The form that has been the better one lately, which the search plans for."""
        self.candidates: list[Candidate] = []
        self._numbers = itertools.count()
        self._quantizing = 0.0  # seconds that it took last time
        self._rejected: Mark | None = None  # at selection, of the last file that failed its confirmation
        runner = self._export(original)
        ms = runtimes.benchmark(runner, self.example, options.threads, 0.3)["model"].ms
        layers = list(layer_costs(original, self.example).values())
        candidate = self._candidate("the original", "float", ms, runner, layers)
        candidate.score, candidate.verdict = self.confirmation.score, "accepted"
        candidate.selection_drop = candidate.drop = candidate.drop_error = 0.0
        self.latency["float"].observe(layers, ms)
        self.dense = self.best = Entry(original, runner, candidate)
        self._note(candidate)
        self.folder.publish(runner.path, {"after": dataclasses.asdict(candidate)})

    def cost(self, candidate: Candidate) -> float:
        return candidate.ms if self.options.objective == "latency" else candidate.bytes

    def enter(self, network: Network, made_by: str) -> Outcome | None:
        """Try the network in each precision, the better one first, until one is accepted."""
        outcomes: list[Outcome] = []
        for entry in sorted(self._timed(network, made_by), key=lambda entry: self.cost(entry.candidate)):
            improves = self.cost(entry.candidate) < _GAIN * self.cost(self.best.candidate)
            if (improves or not outcomes) and not any(outcome.accepted for outcome in outcomes):
                outcomes.append(self._judge(entry, improves))
                # Once the drop is measured, a slower form helps only if int8 itself was the harm.
                if len(outcomes) == 1 or outcomes[1].mark.divergence < outcomes[0].mark.divergence / 2:
                    self.precision, result = entry.candidate.precision, outcomes[-1]
            self._note(entry.candidate)
        self._sweep()
        return result if outcomes else None

    def probe(self, network: Network) -> None:
        """Time a network that is no candidate, to learn what its layers cost."""
        self._timed(network, "probe", only=self.precision)
        self._sweep()

    def evidence(self) -> Evidence:
        exam = self.confirmation
        after = (
            exam.reference
            if self.best is self.dense
            else predict(self.best.runner, exam.source, self.options.output)
        )
        shares = []
        for entry in (self.dense, self.best):
            cost, layers = self.latency[entry.candidate.precision], layer_costs(entry.network, self.example)
            costs = {name: cost(x, x.inputs, x.outputs) for name, x in layers.items() if x.inputs}
            shares.append({name: entry.candidate.ms * x / sum(costs.values()) for name, x in costs.items()})
        return Evidence(
            self.dense.network,
            self.example,
            exam.source,
            exam.labels,
            exam.reference,
            after,
            exam.task.classifies,
            (shares[0], shares[1]),
        )

    def _timed(self, network: Network, made_by: str, only: Precision | None = None) -> list[Entry]:
        runners: dict[Precision, Runner] = {}
        if only != "int8" and network is not self.dense.network:
            runners["float"] = self._export(network)
        if only != "float" and (quantized := self._quantize(network, rough=bool(only))):
            runners["int8"] = quantized
        if not runners:
            return []
        # Beside the best file so far, whose time is known, so that the machine's drift cancels.
        seconds = min(max(0.004 * self.deadline.seconds, 0.2), 1.5) / (3 if only else 1)
        timings = runtimes.benchmark(
            {"best": self.best.runner, **runners}, self.example, self.options.threads, seconds
        )
        layers = list(layer_costs(network, self.example).values())
        entries = []
        for precision, runner in runners.items():
            ms = self.best.candidate.ms / timings[precision].ratio
            self.latency[precision].observe(layers, ms)
            entries.append(Entry(network, runner, self._candidate(made_by, precision, ms, runner, layers)))
        return entries

    def _judge(self, entry: Entry, improves: bool) -> Outcome:
        candidate, budget = entry.candidate, self.options.max_drop
        mark = self._mark(self.selection, entry.runner)
        candidate.selection_drop, accepted = mark.drop, None
        if mark.drop - mark.error > budget:
            candidate.verdict, accepted = "over budget", False
        elif improves and not self._beats_rejected(mark):
            candidate.verdict, accepted = "no closer to the original than a rejected file", False
        elif improves:
            final = self._mark(self.confirmation, entry.runner)
            candidate.score, candidate.drop, candidate.drop_error = final.score, final.drop, final.error
            accepted = final.bound <= budget
            candidate.verdict = "accepted" if accepted else "not confirmed within the budget"
            self._rejected = self._rejected if accepted else mark
        if accepted:
            self.best = entry
            self.folder.publish(entry.runner.path, {"after": dataclasses.asdict(candidate)})
        return Outcome(self.cost(candidate), mark, accepted)

    def _beats_rejected(self, mark: Mark) -> bool:
        """Whether a file is clearly unlike one that failed. Testing its likes would let one pass by luck."""
        other = self._rejected
        return not other or mark.divergence < _CLOSER * other.divergence or mark.bound < other.drop

    def _mark(self, exam: Exam, runner: Runner) -> Mark:
        wide = runtimes.open_file(runner.path)  # on all cores, unlike the deployment

        def run(*args: Any, **kwargs: Any) -> Any:
            self.deadline.check()
            return wide(*args, **kwargs)

        return exam.mark(predict(run, exam.source, self.options.output))

    def _path(self) -> Path:
        return self.folder.scratch / f"{next(self._numbers)}{self.options.runtime.suffix}"

    def _export(self, network: Network, **int8: Any) -> Runner:
        size = self.options.batch_size
        path = runtimes.export(network, self.example, self._path(), batch_size=size, progress=False, **int8)
        return runtimes.open_file(path, self.options.threads)

    def _quantize(self, network: Network, rough: bool) -> Runner | None:
        """A `rough` file is only good for timing."""
        self.deadline.check(self._quantizing)
        began = time.monotonic()
        try:
            return self._export(
                network, int8=self.training, **{"samples": 4, "keep_float": ()} if rough else {}
            )
        except NetslimError as error:
            if isinstance(error.__cause__, OSError):
                raise
            if not rough:
                self._say(f"No int8 form: {str(error).split(': ', 1)[-1]}")
            return None
        finally:
            self._quantizing = self._quantizing if rough else time.monotonic() - began

    def _candidate(
        self, made_by: str, precision: Precision, ms: float, runner: Runner, layers: list[LayerCost]
    ) -> Candidate:
        parameters, macs = (sum(getattr(layer, key) for layer in layers) for key in ("parameters", "macs"))
        return Candidate(made_by, precision, ms, runner.size, parameters, macs, runner.peak_ram)

    def _note(self, candidate: Candidate) -> None:
        candidate.seconds = self.deadline.elapsed()
        self.candidates.append(candidate)
        drop = candidate.selection_drop if candidate.drop is None else candidate.drop
        facts = [
            f"{candidate.ms:.3g} ms",
            size_text(candidate.bytes),
            *([] if drop is None else [f"drop {drop:.2f}"]),
        ]
        self._say(f"{candidate.made_by}, {candidate.precision}: {', '.join(facts)}: {candidate.verdict}")

    def _say(self, line: str) -> None:
        if self.options.progress:
            minutes, seconds = divmod(round(self.deadline.elapsed()), 60)
            say(f"[{minutes}:{seconds:02}] {line}")

    def _sweep(self) -> None:
        """Delete the files that lost, which can be hundreds of megabytes each."""
        kept = {entry.runner.path.stem for entry in (self.dense, self.best)}
        for file in self.folder.scratch.iterdir():
            if file.is_file() and file.name.partition(".")[0] not in kept:
                file.unlink()
