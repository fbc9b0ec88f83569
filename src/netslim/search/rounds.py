"""What both searches share: a round makes a move, recovers from it, and enters the result in the contest."""

import copy
import dataclasses
import math
import time
from collections.abc import Hashable

from netslim import graph
from netslim.graph import Network
from netslim.graph.cost import BATCH_NORMS, WEIGHTED, widths
from netslim.graph.positions import without_unread_positions
from netslim.search.contest import Contest, Outcome
from netslim.search.moves import Move, Moves
from netslim.search.recovery import Recovery
from netslim.search.steering import LASTING


@dataclasses.dataclass
class Trial:
    """A network that has been trained and scored."""

    network: Network
    outcome: Outcome
    moves: dict[str, float] = dataclasses.field(default_factory=dict)
    """By kind, the predicted gain of all the moves that led here."""
    key: Hashable = None
    """Of the last move."""
    retrained: int = 0


class Rounds:
    def __init__(self, contest: Contest, resumed: Outcome | None) -> None:
        self.contest, self.options, self.deadline = contest, contest.options, contest.deadline
        self.moves, self.judging, self.count = Moves(contest), 0.0, 0
        self.deadline.reserve, dense = contest.closing_seconds, contest.bench.dense
        self.deadline.check()
        lean = without_unread_positions(dense.network)
        self.recovery = Recovery(self._copy(lean, fold=True), contest)
        start = self._copy(lean, fold=False) if self.recovery.keeps_norms else self.recovery.original
        self.first = Trial(start, Outcome(self.options.cost(dense.candidate), contest.exact, True))
        if resumed and contest.best.network is not dense.network:
            self.first = Trial(contest.best.network, resumed, contest.best.candidate.moves)
        elif lean is not dense.network:
            self.first.moves = {"positions": self.moves.total(dense.network) / self.moves.total(lean)}
            self._enter(lean, "unread positions removed", self.first.moves)
        elif not resumed:
            self._enter(dense.network, "the original", {})

    def _copy(self, network: Network, fold: bool) -> Network:
        network = copy.deepcopy(network)
        vars(network).pop("int8_ranges", None)  # they hold for the weights that they were learnt with
        norms = [name for name, layer in network.named_modules() if isinstance(layer, BATCH_NORMS)]
        if fold and not any(map(self.options.selection.ignores, norms)):
            graph.fold_batch_norms(network)
        return network

    def overhead(self, kept: float) -> float:
        """The seconds outside training that the round after this one will take."""
        return (1.6 * self.moves.seconds + self.judging) * kept**0.7

    def further(self, trial: Trial) -> Move:
        return Move(trial.key, lambda: copy.deepcopy(trial.network), {})

    def play(self, base: Trial, move: Move, network: Network, seconds: float) -> Trial | None:
        """Train and judge the move's network in this time."""
        self.count += 1
        moves = {
            kind: base.moves.get(kind, 1) * move.factors.get(kind, 1) for kind in base.moves | move.factors
        }
        judging = self.judging * max(move.kept, 0.5)
        self.recovery.train(network, seconds - judging, 1 / math.prod(moves.values()))
        title = f"{', '.join(move.factors)}; {_shape(network)}" if move.factors else "trained further"
        outcome = self._enter(network, f"round {self.count} ({title})", moves)
        retrained = 0 if move.factors else base.retrained + 1
        return Trial(network, outcome, moves, move.key, retrained) if outcome else None

    def scout(self, base: Trial, moves: list[Move], seconds: float) -> tuple[Move, Network]:
        """Train each move briefly, and take the one that adds least divergence for what it saves."""
        networks = [move.make() for move in moves]
        if len(moves) == 1:
            return moves[0], networks[0]
        prices = []
        for move, network in zip(moves, networks, strict=True):
            self.recovery.train(network, seconds / len(moves), move.kept / math.prod(base.moves.values()))
            divergence = self.contest.measure(network).divergence
            prices.append(max(divergence - LASTING * base.outcome.mark.divergence, 0) / -math.log(move.kept))
        best = prices.index(min(prices))
        return moves[best], networks[best]

    def _enter(self, network: Network, made_by: str, moves: dict[str, float]) -> Outcome | None:
        began = time.monotonic()
        outcome = self.contest.enter(network, made_by, moves)
        self.judging = time.monotonic() - began
        self.deadline.reserve = self.contest.closing_seconds
        return outcome


def _shape(network: Network) -> str:
    outputs = [widths(layer)[1] for layer in network.modules() if isinstance(layer, WEIGHTED)]
    return "-".join(map(str, outputs)) if len(outputs) <= 6 else f"{len(outputs)} layers"
