"""The search under limits: cut until the file fits, then train it for all the time that is left."""

import math
import time

from netslim.graph import Network
from netslim.search.costs import MEMORY_POWER
from netslim.search.moves import DEEPEST_CUT, Move
from netslim.search.rounds import Rounds, Trial

_AIM = 0.96  # of the limit, since timings vary
_CORRECTIONS = 4
_RUINOUS = 0.1  # of the outputs' variance
_MOST_ROUNDS = 12


def squeeze(rounds: Rounds) -> None:
    contest, deadline, trial = rounds.contest, rounds.deadline, rounds.first
    if contest.answered and not trial.moves.keys() - {"positions"}:
        return  # the original fits, at most in int8
    if not contest.answered:
        rounds.moves.probe(trial.network)
    for _ in range(_MOST_ROUNDS):
        if contest.answered:
            break
        move, network = _step(rounds, trial)
        if not move or not network:
            return
        seconds = max(0.08 * deadline.left(), min(2 * rounds.judging, deadline.left() / 3))
        trial = rounds.play(trial, move, network, seconds) or trial
    for share in (0.25, 1.0) if contest.answered else ():
        move = rounds.further(trial)
        trial = rounds.play(trial, move, move.make(), share * deadline.left()) or trial


def _step(rounds: Rounds, base: Trial) -> tuple[Move | None, Network | None]:
    """An even share of the way to the limit that is missed by most."""
    options, moves, deadline = rounds.options, rounds.moves, rounds.deadline
    latest = min((x for x in rounds.contest.candidates if x.moves in (base.moves, {})), key=options.excess)
    moves.name, power = options.tightest(latest), 1
    if moves.name == "peak_ram":
        power = MEMORY_POWER
    needed = _AIM / options.excess(latest)
    affordable = max(deadline.left() / (4 * rounds.overhead(1) + 1e-9), 1)
    steps = int(min(math.ceil(math.log(needed) / math.log(2 * DEEPEST_CUT)), affordable))
    keep = needed ** (power / steps)
    cut, merges = moves.keeping(base.network, keep), moves.merges(base.network)[:1]
    # A merged pool must be relearnt, but so must a ruinous cut.
    merges *= rounds.recovery.relearns or not cut or cut.kept > 1.2 * keep or cut.error > _RUINOUS
    if steps > 1 or merges:
        offers = [*filter(None, [cut]), *merges]
        return rounds.scout(base, offers, 0.1 * deadline.left()) if offers else (None, None)
    return _fitted(rounds, base, keep, power)


def _fitted(rounds: Rounds, base: Trial, keep: float, power: int) -> tuple[Move | None, Network | None]:
    """The cut that comes closest under the limit, found by measuring untrained files."""
    options, moves, deadline = rounds.options, rounds.moves, rounds.deadline
    tried: list[tuple[float, Move, Network]] = []
    for _ in range(_CORRECTIONS):
        began = time.monotonic()
        move = moves.keeping(base.network, min(keep, 0.98))
        if not move or any(move.key == other.key for _, other, _ in tried):
            break
        network = move.make()
        entries = moves.bench.rough(network)
        excess = min((options.excess(entry.candidate) for entry in entries), default=1.0)
        tried.append((excess, move, network))
        if 0.9 <= excess <= 0.99 or time.monotonic() - began > 0.05 * deadline.left():
            break
        keep = move.kept * (_AIM / excess) ** (power * 1.2)
    # The largest that fits, or else the smallest.
    return min(tried, key=lambda x: (x[0] > 0.99, abs(x[0] - 0.99)))[1:] if tried else (None, None)
