"""Scoring files, and keeping the best one that meets the request."""

import dataclasses
from typing import Any

from torch import Tensor

from netslim import graph, runtimes
from netslim.display import size_text
from netslim.graph import Network
from netslim.search.bench import Bench, Entry
from netslim.search.exam import Exam, Mark
from netslim.search.folder import Earlier, Folder
from netslim.search.precisions import other_than
from netslim.search.result import ACCEPTED, Candidate, Evidence
from netslim.training import predict

_GAIN = 0.99  # a new answer must cost less than this share of the old one; less is timing noise
_CLOSER = 0.94  # of a rejected file's divergence
_FINALISTS = 3


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a network's best form did. `accepted` is None if it was not put to the test."""

    cost: float
    mark: Mark
    accepted: bool | None


class Contest:
    """It starts with the original in float, so within a budget there is always an answer."""

    def __init__(self, bench: Bench, exams: tuple[Exam, Exam], folder: Folder) -> None:
        self.bench, self.folder = bench, folder
        self.options, self.deadline, self.precisions = bench.options, bench.deadline, bench.precisions
        self.selection, self.confirmation = exams
        self.best = dense = bench.dense
        self.finalists: list[Entry] = []
        """The latest files that were confirmed, the best one last."""
        self.candidates: list[Candidate] = []
        self.exact = self.selection.mark(self.selection.reference)
        """The original's own mark."""
        self._mark, self._outputs = self.exact, self.confirmation.reference  # of the best file
        self._rejected: Mark | None = None  # at selection, of the last file that failed its confirmation
        self._published: Entry | None = None
        self._confirming = 0.0  # seconds that it took last time
        dense.candidate.score = self.confirmation.score
        dense.candidate.selection_drop = dense.candidate.drop = dense.candidate.drop_error = 0.0
        dense.candidate.verdict = ACCEPTED if self.answered else "over the limit"
        self._note(dense.candidate)

    @property
    def answered(self) -> bool:
        return self.options.excess(self.best.candidate) <= 1

    @property
    def closing_seconds(self) -> float:
        """What `enter_twin` and saving the original will take."""
        twin = 1.5 * self._confirming + min(self.bench.seconds.values()) if self._wants_twin else 0.0
        return twin + self.bench.tracing * (self.best.network is self.bench.dense.network)

    @property
    def _wants_twin(self) -> bool:
        timed = self.options.cost_name == "ms" and len(self.options.limits) < 2
        return timed and self.best is not self.bench.dense

    def begin(self, earlier: Earlier | None) -> Outcome | None:
        """Publish the first answer: an earlier run's, timed again on this machine, or else the original."""
        if earlier is None or earlier.best == earlier.candidates[0]:
            self.publish()
            return None
        bench, dense, old = self.bench, self.bench.dense, earlier.best
        network = dense.network
        if earlier.trainable:
            network = graph.load(earlier.trainable).to(next(network.parameters()).device)
        runner = runtimes.open_file(
            runtimes.copy_export(earlier.path, bench.new_path()), self.options.threads
        )
        (entry,) = bench.timed(network, old.made_by, old.moves, {old.precision: runner})
        scale = dense.candidate.ms / earlier.candidates[0].ms
        self.candidates += [
            dataclasses.replace(x, ms=x.ms * scale) for x in earlier.candidates[1:] if x != old
        ]
        self.precisions.planned = old.precision
        self.deadline.say(f"Resuming from {earlier.path}.")
        mark = self.selection.mark(self._answers(self.selection, entry, in_time=False))
        final, outputs = self._confirm(entry, in_time=False)
        entry.candidate.selection_drop = mark.drop
        if self._holds(final) and self.options.excess(entry.candidate) <= 1:
            self._accept(entry, mark, outputs)
            return Outcome(self.options.cost(entry.candidate), mark, True)
        entry.candidate.verdict = "not confirmed on this machine"
        self._note(entry.candidate)
        self.publish()
        return None

    def enter(self, network: Network, made_by: str, moves: dict[str, float]) -> Outcome | None:
        """Try the network in each precision, the cheaper one first, until one is accepted."""
        bench, exact = self.bench, moves.keys() <= {"positions"}
        skipped = "float" if exact else self.precisions.skipped
        entries = bench.made(network, made_by, moves, other_than(skipped))
        if not entries and skipped and network is not bench.dense.network:
            entries = bench.made(network, made_by, moves, [skipped])
        if not entries:
            return None
        outcome, forms = self._judge(entries[0]), [bench.dense] * exact + entries
        costs = {x.candidate.precision: self.options.cost(x.candidate) for x in forms}
        self.precisions.compare(costs, slow=max(bench.seconds.values()) > 1)
        if self._rounding_harmed(entries[0], outcome):
            outcome = self._round_less(entries[0]) or outcome
            if not (outcome.accepted or entries[1:] or exact):
                entries += bench.made(network, made_by, moves, ["float"])
        for other in entries[1:]:
            if not outcome.accepted and self._improves(other.candidate):
                second = self._judge(other)
                outcome = second if second.accepted or self.precisions.planned == "float" else outcome
            else:
                self._note(other.candidate)
        self.bench.keep_only(self.finalists)
        return outcome

    def _rounding_harmed(self, entry: Entry, outcome: Outcome) -> bool:
        """Whether a rejected int8 file spent much of the budget, and its network is far closer in float."""
        mark, failed = outcome.mark, outcome.accepted is False and entry.candidate.precision == "int8"
        if not failed or self.options.limits or mark.smooth - mark.smooth_error < self.options.max_drop / 2:
            return False
        return self.measure(entry.network).divergence < mark.divergence / 2

    def _round_less(self, entry: Entry) -> Outcome | None:
        """Try int8 with the most sensitive layers in float, once. Unless that passes, plan for float."""
        tried = self.precisions.careful
        self.precisions.distrust_int8()
        if tried or self.options.runtime.full_integer:
            return None
        title = f"{entry.candidate.made_by}, sensitive layers in float"
        for mixed in self.bench.made(entry.network, title, entry.candidate.moves, ["int8"]):
            if (outcome := self._judge(mixed)).accepted:
                self.precisions.planned = "int8"
                return outcome
        return None

    def measure(self, network: Network) -> Mark:
        """The network in PyTorch, on the selection samples."""
        with self.deadline.enforced():
            return self.selection.mark(predict(network, self.selection.source, self.options.output))

    def enter_twin(self) -> None:
        """The best network in the other precision, which may be the faster one on another CPU."""
        best = self.best.candidate
        if not self._wants_twin:
            return
        for twin in self.bench.made(self.best.network, best.made_by, best.moves, other_than(best.precision)):
            final, _ = self._confirm(twin)
            holds = self._holds(final)
            twin.candidate.verdict = "a finalist" if holds else "not confirmed within the budget"
            self._note(twin.candidate)
            self.finalists[-1:-1] = [twin] * holds

    def evidence(self) -> Evidence:
        exam, bench = self.confirmation, self.bench
        return Evidence(
            bench.dense.network,
            bench.example,
            exam.source,
            exam.labels,
            exam.reference,
            self._outputs,
            exam.task.classifies,
            (bench.layer_ms(bench.dense), bench.layer_ms(self.best)),
        )

    def _improves(self, candidate: Candidate) -> bool:
        """Whether the file would be the new answer, if it scored well enough."""
        if self.options.limits:
            return self.options.excess(candidate) <= 1
        return self.options.cost(candidate) < _GAIN * self.options.cost(self.best.candidate)

    def _judge(self, entry: Entry) -> Outcome:
        candidate, limited = entry.candidate, bool(self.options.limits)
        mark = self.selection.mark(self._answers(self.selection, entry))
        candidate.selection_drop, accepted = mark.drop, None
        if limited and not self._improves(candidate):
            candidate.verdict = "over the limit"
        elif limited and self.answered and mark.smooth >= self._mark.smooth:
            candidate.verdict, accepted = "no more accurate than the best so far", False
        elif not limited and mark.smooth - mark.smooth_error > self.options.max_drop:
            candidate.verdict, accepted = "over budget", False
        elif self._improves(candidate) and not self._beats_rejected(mark):
            candidate.verdict, accepted = "no closer to the original than a rejected file", False
        elif self._improves(candidate):
            final, outputs = self._confirm(entry)
            if accepted := self._holds(final):
                self._accept(entry, mark, outputs)
            else:
                candidate.verdict, self._rejected = "not confirmed within the budget", mark
        if not accepted:
            self._note(candidate)
        return Outcome(self.options.cost(candidate), mark, accepted)

    def _holds(self, final: Mark) -> bool:
        return bool(self.options.limits) or final.bound <= self.options.max_drop

    def _beats_rejected(self, mark: Mark) -> bool:
        """Whether a file is clearly unlike one that failed. Testing its likes would let one pass by luck."""
        other = self._rejected
        return (
            not other
            or mark.divergence < _CLOSER * other.divergence
            or mark.smooth < other.smooth - mark.smooth_error / 2
        )

    def _confirm(self, entry: Entry, in_time: bool = True) -> tuple[Mark, Tensor]:
        began, outputs = self.deadline.elapsed(), self._answers(self.confirmation, entry, in_time)
        self._confirming = self.deadline.elapsed() - began
        mark, candidate = self.confirmation.mark(outputs), entry.candidate
        candidate.score, candidate.drop, candidate.drop_error = mark.score, mark.drop, mark.error
        return mark, outputs

    def _accept(self, entry: Entry, mark: Mark, outputs: Tensor) -> None:
        entry.candidate.verdict = ACCEPTED
        self._note(entry.candidate)
        self.best = self.bench.anchor = entry
        self._mark, self._outputs = mark, outputs
        # A network that was only trained further outdoes its earlier self on any CPU.
        others = [
            x
            for x in self.finalists
            if (x.candidate.macs, x.candidate.precision) != (entry.candidate.macs, entry.candidate.precision)
        ]
        self.finalists = [*others, entry][-_FINALISTS:]
        self.publish()

    def publish(self) -> None:
        """Bring the output folder up to date, if it is not."""
        if self.answered and self._published is not self.best:
            record = {"after": self.best.candidate, "candidates": self.candidates}
            changed = self.best.network is not self.bench.dense.network
            self.folder.publish(self.best, record, self.bench.example if changed else None)
            self._published = self.best

    def _answers(self, exam: Exam, entry: Entry, in_time: bool = True) -> Tensor:
        wide = runtimes.open_file(entry.runner.path)  # on all cores, unlike the deployment

        def run(*args: Any, **kwargs: Any) -> Any:
            if in_time:
                self.deadline.check()
            return wide(*args, **kwargs)

        # A transformer finds its int8 ranges anew for each batch, so the batch must be the deployment's.
        size = (
            self.options.batch_size
            if wide.notes.get("dynamic_int8") and entry.candidate.precision == "int8"
            else None
        )
        return predict(run, exam.source, self.options.output, batch_size=size)

    def _note(self, candidate: Candidate) -> None:
        candidate.seconds = self.deadline.elapsed()
        self.candidates.append(candidate)
        drop = candidate.selection_drop if candidate.drop is None else candidate.drop
        facts = [
            f"{candidate.ms:.3g} ms",
            size_text(candidate.bytes),
            *([] if drop is None else [f"drop {drop:.2f}"]),
        ]
        self.deadline.say(
            f"{candidate.made_by}, {candidate.precision}: {', '.join(facts)}: {candidate.verdict}"
        )
