"""The search: rounds that each cut the best network so far, distil it and enter it in the contest."""

import copy
import dataclasses
import functools
import math
import random
import time
from collections.abc import Callable, Hashable

from torch.nn.functional import mse_loss

from netslim import pruning
from netslim.graph import Network
from netslim.graph.cost import WEIGHTED, layer_costs
from netslim.graph.cost import widths as widths_of
from netslim.graph.merge import merge_pool, pooled_convolutions
from netslim.pruning.choose import Choice, Cost
from netslim.pruning.survey import Survey
from netslim.search.contest import Contest
from netslim.search.latency import parameters
from netslim.search.steering import Steering
from netslim.training import Teacher, distill, predict

_MOST_ROUNDS = 8
# A round trains for at least this many times its fixed costs, by whether the network relearns.
_TRAINING_PER_OVERHEAD = {False: 4, True: 2}
_DEEPEST_CUT = 0.35  # the least share of its cost that a network keeps in one round
_MULTIPLE = 8
_BLOCK_BIAS = 0.5  # later layers repair a dropped block about twice as well as the survey predicts
_LASTING = 0.9  # the share of a network's divergence that is still there after the next round
_RELEARNING_SAMPLES = 300_000  # about what a small network needs to be trained anew


@dataclasses.dataclass
class Trial:
    """A network that has been trained and scored."""

    network: Network
    cost: float
    divergence: float
    accepted: bool
    near_miss: bool = False
    key: Hashable = None
    """Of the move that made it."""
    survey: Survey | None = None


@dataclasses.dataclass
class Move:
    key: Hashable
    make: Callable[[], Network]
    kept: float
    """The share of the cost that is predicted to be left."""
    error: float = 0.0
    """The survey's prediction; 0 for moves that it does not cover."""
    title: str = ""


class Descent:
    """Each round starts from trained weights, so no training is lost unless a cut goes too far."""

    def __init__(self, contest: Contest) -> None:
        self.contest, self.options, self.deadline = contest, contest.options, contest.deadline
        self.original = contest.dense.network
        self.teacher = Teacher(self.original)
        self.steering = Steering(contest.selection, len(contest.confirmation.source), self.options.max_drop)
        self.trials = [Trial(self.original, contest.cost(contest.dense.candidate), 0.0, True)]
        self.made: dict[Hashable, Trial] = {}
        self.judging = self.surveying = 0.0  # seconds that the latest of each took
        # Samples a second in the latest training. A step costs about three of the file's passes.
        self.pace = 1e3 * self.options.batch_size / (3 * contest.dense.candidate.ms)

    @property
    def relearns(self) -> bool:
        """Whether there is time to learn the task anew, and not only to recover what a cut disturbed."""
        return self.pace * self.deadline.seconds >= _RELEARNING_SAMPLES

    def run(self) -> None:
        self._enter(self.original, "the original")
        self._probe(self._survey(self.trials[0]))
        for done in range(_MOST_ROUNDS):
            # Repairing takes about as long as surveying. Both get quicker as the network shrinks.
            overhead = 2 * self.surveying + self.judging
            length = overhead * (1 + _TRAINING_PER_OVERHEAD[self.relearns])
            rounds = int(min(max(self.deadline.left() / length, 1), _MOST_ROUNDS - done))
            # Cut early, so that most training goes to the final shape. Smaller networks need longer.
            share = 1.0 if rounds == 1 else 0.9 * math.sqrt((done + 1) / (done + rounds - 1))
            share *= 0.7 if (done, rounds) == (0, 1) else 1  # the only try, with nothing learnt to aim by
            weights = range(done + 3, done + rounds + 3)
            end = time.monotonic() + self.deadline.left() * weights[0] / sum(weights)
            if not self._round(share, end, done) or rounds == 1:
                break

    def _round(self, share: float, end: float, number: int) -> bool:
        """One move and its training, until `end`. False if there is nothing left to gain."""
        allowed, last = self.steering.allowed(), self.trials[-1]
        if last.near_miss and not self.relearns:  # a short recovery still gains from more training
            base, moves = last, [self._further(last)]
        else:
            sound = (trial for trial in self.trials if trial.accepted or trial.divergence <= allowed)
            base = min(sound, key=lambda trial: (trial.cost, trial.divergence))
            moves = self._moves(base, max(share * allowed - _LASTING * base.divergence, 0))
            moves = [self._further(self.made[move.key]) if move.key in self.made else move for move in moves]
        if not moves:
            return False
        move, network = self._scout(moves, base, end)
        self._train(network, end - time.monotonic() - self.judging, number)
        if trial := self._enter(network, f"round {number + 1} ({move.title or _widths(network)})"):
            trial.key, self.made[move.key] = move.key, trial
            trial.near_miss &= move.error > 0
            self.steering.learn(move.error, trial.divergence - _LASTING * base.divergence)
        return True

    def _further(self, trial: Trial) -> Move:
        kept = min(trial.cost / self.contest.cost(self.contest.best.candidate), 0.99)
        return Move(trial.key, lambda: copy.deepcopy(trial.network), kept, title="trained further")

    def _enter(self, network: Network, made_by: str) -> Trial | None:
        began = time.monotonic()
        outcome = self.contest.enter(network, made_by)
        self.judging = time.monotonic() - began
        if outcome is None:
            return None
        self.steering.observe(outcome.mark, outcome.accepted)
        if network is self.original:
            if outcome.accepted is False:  # int8 alone spends the budget
                self.contest.precision = "float"
            return None
        near_miss = outcome.accepted is False and outcome.mark.drop < self.options.max_drop
        self.trials.append(
            Trial(network, outcome.cost, outcome.mark.divergence, bool(outcome.accepted), near_miss)
        )
        return self.trials[-1]

    def _cost(self) -> Cost:
        return (
            self.contest.latency[self.contest.precision]
            if self.options.objective == "latency"
            else parameters
        )

    def _survey(self, trial: Trial) -> Survey:
        if trial.survey is None:
            for other in self.trials:
                other.survey = None  # each holds statistics as large as several models
            began = time.monotonic()
            with self.deadline.enforced():
                trial.survey = pruning.survey(
                    trial.network,
                    self.contest.training,
                    ignore=self.options.selection,
                    output=self.options.output,
                    deadline=time.monotonic() + 0.08 * self.deadline.left(),
                    seed=self.options.seed,
                )
            self.surveying = time.monotonic() - began
        return trial.survey

    def _probe(self, survey: Survey) -> None:
        """Time a few cuts of different kinds, unrepaired, so that the latency model can tell them apart."""
        plain, draw = dataclasses.replace(survey, refit=None), random.Random(self.options.seed)
        end = time.monotonic() + 0.025 * self.deadline.left()
        for share in (0.5, 0.75, 0.25, None, None, None) if self.options.objective == "latency" else ():
            if time.monotonic() > end or not survey.curves:
                return
            sizes = {name: curve.group.size for name, curve in survey.curves.items()}
            inner = {name for name, curve in survey.curves.items() if len(curve.group.writers) == 1}
            widths = {
                name: min(math.ceil(size * (share or draw.uniform(0.1, 1)) / _MULTIPLE) * _MULTIPLE, size)
                for name, size in sizes.items()
                if name in inner or share != 0.5
            }
            self.contest.probe(pruning.apply(plain, Choice(widths)))

    def _moves(self, base: Trial, headroom: float) -> list[Move]:
        """The deepest narrowing that should add no more than `headroom`, and the pools worth merging."""
        survey, cost = self._survey(base), self._cost()
        with self.deadline.enforced():
            choice = self._deepest(survey, cost, headroom / self.steering.growth)

        def narrow() -> Network:
            with self.deadline.enforced():
                return pruning.apply(survey, choice)

        key = id(base.network), tuple(choice.widths.items()), choice.dropped
        moves = [Move(key, narrow, choice.kept, choice.error)] if choice.kept < 0.99 else []
        return moves + self._merges(base.network, cost)

    def _deepest(self, survey: Survey, cost: Cost, error: float) -> Choice:
        """The cheapest choice within this predicted error, or failing that the smallest step."""
        choose = functools.partial(pruning.choose, survey, cost, multiple=_MULTIPLE, block_bias=_BLOCK_BIAS)
        low, high = _DEEPEST_CUT, 0.95
        if (deepest := choose(low)).error <= error:
            return deepest
        choice = choose(high)
        for _ in range(5):
            keep = math.sqrt(low * high)
            if (deeper := choose(keep)).error <= error:
                high, choice = keep, deeper
            else:
                low = keep
        return choice

    def _merges(self, network: Network, cost: Cost) -> list[Move]:
        """A merged pool has to be relearnt, so it is offered only where training is quick."""
        if not self.relearns:
            return []

        def total(network: Network) -> float:
            return sum(
                cost(x, x.inputs, x.outputs) for x in layer_costs(network, self.contest.example).values()
            )

        moves, before = [], total(network)
        for name in pooled_convolutions(network):
            if name in self.options.selection and name not in self.made:
                merge = functools.partial(merge_pool, network, name)
                moves.append(Move(name, merge, total(merge()) / before, title=f"{name} strides"))
        return sorted((move for move in moves if move.kept < 0.9), key=lambda move: move.kept)[:1]

    def _scout(self, moves: list[Move], base: Trial, end: float) -> tuple[Move, Network]:
        """Train each move briefly, and take the one that adds least divergence for the time that it saves."""
        networks = [move.make() for move in moves]
        if len(moves) == 1:
            return moves[0], networks[0]
        seconds, prices, exam = (end - time.monotonic() - self.judging) / 4, [], self.contest.selection
        for move, network in zip(moves, networks, strict=True):
            self._train(network, seconds, len(self.trials))
            divergence = exam.mark(predict(network, exam.source, self.options.output)).divergence
            prices.append(max(divergence - _LASTING * base.divergence, 0) / -math.log(move.kept))
        best = prices.index(min(prices))
        return moves[best], networks[best]

    def _train(self, network: Network, seconds: float, seed: int) -> None:
        if seconds <= 0:
            return
        source, began = self.contest.training, time.monotonic()
        classifies = self.contest.selection.task.classifies
        history = distill(
            network,
            self.teacher,
            source,
            seconds=seconds,
            loss=None if classifies else mse_loss,
            label_weight=None if classifies else 0,
            features=not self.relearns,  # they guide a short recovery, but tie a long one to the original
            output=self.options.output,
            seed=self.options.seed + seed,
            device=next(network.parameters()).device,
            progress=self.options.progress,
            on_interrupt="raise",
        )
        self.pace = sum(epoch.train.samples for epoch in history.epochs) / (time.monotonic() - began)


def _widths(network: Network) -> str:
    widths = [widths_of(layer)[1] for layer in network.modules() if isinstance(layer, WEIGHTED)]
    return "-".join(map(str, widths)) if len(widths) <= 6 else f"{len(widths)} layers"
