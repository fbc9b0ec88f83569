"""The ways to make a network cheaper, priced by the error that they add for the cost that they save."""

import dataclasses
import functools
import math
import random
import time
from collections.abc import Callable, Hashable, Iterator

from netslim import graph, pruning
from netslim.errors import NetslimError
from netslim.graph import Network
from netslim.graph.cost import layer_costs
from netslim.graph.merge import merge_pool, pooled_convolutions
from netslim.graph.positions import without_unread_positions
from netslim.graph.resolution import at_resolution, lower_resolutions
from netslim.pruning.choose import Choice, Cost, least_within, savings
from netslim.pruning.survey import FORMS, STRUCTURES, Survey
from netslim.search import costs
from netslim.search.contest import Contest
from netslim.training import as_logits, predict

DEEPEST_CUT = 0.25
"""The least share of its cost that a network keeps in one round."""

_SMALLEST_CUT = 0.96
_BLOCK_BIAS = 0.5  # later layers repair a dropped block about twice as well as the survey predicts
_RESOLUTION_SAMPLES = 64


@dataclasses.dataclass
class Move:
    key: Hashable
    make: Callable[[], Network]
    factors: dict[str, float]
    """By kind of change, the factor by which it is predicted to lower the cost."""
    error: float = 0.0
    """The survey's prediction; 0 for moves that it does not cover."""
    choice: Choice | None = None

    @property
    def kept(self) -> float:
        return 1 / math.prod(self.factors.values())


@dataclasses.dataclass(frozen=True)
class _Resolution:
    size: tuple[int, int] | None
    error: float
    kept: float


class Moves:
    """Holds the survey of one network at a time, since its statistics are as large as several models."""

    def __init__(self, contest: Contest) -> None:
        self.contest, self.bench = contest, contest.bench
        self.options, self.deadline = contest.options, contest.deadline
        self.name = self.options.cost_name
        """The field of a candidate to lower."""
        self.seconds = 0.0
        """That the latest survey took."""
        self._surveyed: tuple[Network, Survey, list[_Resolution]] | None = None

    @property
    def cost(self) -> Cost:
        if self.name == "ms":
            return self.bench.latency[self.bench.precisions.planned]
        return costs.stored_bytes if self.name == "bytes" else costs.working_memory

    @property
    def _multiple(self) -> int:
        return 8 if self.name == "ms" else 1  # kernels compute blocks of channels

    def total(self, network: Network) -> float:
        return sum(
            self.cost(x, x.inputs, x.outputs) for x in layer_costs(network, self.bench.example).values()
        )

    def probe(self, network: Network) -> None:
        """Time a few cuts of different kinds, unrepaired, so that the latency model can tell them apart."""
        survey = dataclasses.replace(self._survey(network)[0], refit=None)
        sizes = {name: curve.group.size for name, curve in survey.curves.items()}
        inner = {name for name, curve in survey.curves.items() if len(curve.group.writers) == 1}
        draw, end = random.Random(self.options.seed), time.monotonic() + 0.015 * self.deadline.left()
        for share in (0.5, 0.25, 0.75, None, None, None) if self.name == "ms" and sizes else ():
            widths = {
                name: min(math.ceil(size * (share or draw.uniform(0.1, 1)) / 8) * 8, size)
                for name, size in sizes.items()
                if name in inner or share != 0.5
            }
            self.bench.rough(pruning.apply(survey, Choice(widths)))
            if time.monotonic() > end:
                break
        self.bench.keep_only(self.contest.finalists)

    def within(self, network: Network, error: float) -> Move | None:
        """The deepest cut whose predicted error is at most this, or failing that the smallest step."""
        survey, resolutions = self._survey(network)
        with self.deadline.enforced():
            keep = min(
                lower.kept * least_within(survey, self.cost, error - lower.error, self._multiple, _BLOCK_BIAS)
                for lower in resolutions
                if lower.error <= error
            )
        return self.keeping(network, min(max(keep * 1.001, DEEPEST_CUT), _SMALLEST_CUT))

    def keeping(self, network: Network, keep: float) -> Move | None:
        """The cut to this share of the cost, or as near as it gets, with the least predicted error."""
        survey, resolutions = self._survey(network)
        best: tuple[Choice, _Resolution] | None = None
        for lower in resolutions:
            if best and best[0].kept * best[1].kept <= keep and lower.error >= best[0].error + best[1].error:
                continue
            with self.deadline.enforced():
                choice = pruning.choose(
                    survey, self.cost, keep / lower.kept, self._multiple, block_bias=_BLOCK_BIAS
                )
            best = min(
                filter(None, (best, (choice, lower))),
                key=lambda x: (max(x[0].kept * x[1].kept, keep * 1.001), x[0].error + x[1].error),
            )
        assert best
        choice, lower = best
        factors = savings(survey, self.cost, choice, self._multiple)
        factors |= {"resolution": 1 / lower.kept} if lower.size else {}
        key = (
            id(network),
            tuple(choice.widths.items()),
            choice.dropped,
            tuple(choice.forms.items()),
            lower.size,
        )
        make = functools.partial(self._cut, survey, choice, lower.size)
        move = Move(key, make, factors, choice.error + lower.error, choice)
        return move if move.kept < 0.99 else None

    def distrust(self, network: Network, move: Move, factor: float) -> None:
        """The move did this many times more harm than foreseen. Price its parts so, and others get a turn."""
        if not (move.choice and self._surveyed and self._surveyed[0] is network):
            return
        survey = self._surveyed[1]
        for name, width in move.choice.widths.items():
            curve = survey.curves[name]
            curve.errors[curve.group.size - width :] *= factor if width < curve.group.size else 1
        for name in move.choice.dropped:
            survey.block_errors[name] *= factor
        for name, chosen in move.choice.forms.items():
            forms = survey.forms[name]
            forms[forms.index(chosen)] = dataclasses.replace(chosen, error=factor * chosen.error)

    def merges(self, network: Network) -> list[Move]:
        """The pools worth merging into their convolutions, best first. Each has to be relearnt."""
        moves, before = [], self.total(network)
        for name in pooled_convolutions(network):
            if name in self.options.selection:
                merge = functools.partial(merge_pool, network, name)
                moves.append(Move(name, merge, {"strides": before / self.total(merge())}))
        return sorted((move for move in moves if move.kept < 0.9), key=lambda move: move.kept)

    def _cut(self, survey: Survey, choice: Choice, size: tuple[int, int] | None) -> Network:
        with self.deadline.enforced():
            network = pruning.apply(survey, choice)
        if size:
            network = graph.capture(at_resolution(network, size), survey.example)
        return without_unread_positions(network)

    def _survey(self, network: Network) -> tuple[Survey, list[_Resolution]]:
        if not self._surveyed or self._surveyed[0] is not network:
            self._surveyed, began = None, time.monotonic()
            with self.deadline.enforced():
                survey = pruning.survey(
                    network,
                    self.bench.training,
                    structures=STRUCTURES + FORMS,
                    ignore=self.options.selection,
                    output=self.options.output,
                    deadline=time.monotonic() + 0.06 * self.deadline.left(),
                    seed=self.options.seed,
                )
                survey.costs = layer_costs(network, self.bench.example)  # at the deployment's sizes
                self._surveyed = network, survey, [_Resolution(None, 0.0, 1.0), *self._resolutions(network)]
            self.seconds = time.monotonic() - began
        return self._surveyed[1:]

    def _resolutions(self, network: Network) -> Iterator[_Resolution]:
        """Each lower resolution at which the network still runs, with its error in the survey's unit."""
        if self.name == "bytes" or not (sizes := lower_resolutions(network)):
            return
        samples, output = self.bench.training.sample(_RESOLUTION_SAMPLES), self.options.output
        wanted = as_logits(predict(network, samples, output))
        for size in sizes:
            lower = at_resolution(network, size)
            try:
                found = as_logits(predict(lower, samples, output))
            except (NetslimError, RuntimeError):  # a dense layer reads a fixed number of positions
                return
            if found.shape == wanted.shape:
                error = float((found - wanted).square().mean() / wanted.var())
                yield _Resolution(size, error, self.total(lower) / self.total(network))
