"""The search within an accuracy budget: cut the best network so far as deeply as seems safe."""

from netslim.graph import Network
from netslim.search.moves import Move
from netslim.search.rounds import Rounds, Trial
from netslim.search.steering import LASTING, Steering

# Of the time that is left, for each round. Early rounds are short, so most training goes to the final shape.
_SHARES = (0.07, 0.09, 0.12, 0.16, 0.22, 0.3, 0.45, 1.0)
_FIRST_AIM = 0.55  # of the headroom, while nothing is known about how well cuts heal
_UNHEALED = 0.4  # the share of a fresh cut's divergence that training leaves
_TRAINING_PER_OVERHEAD = 4.5
_SMALL_STEP = 0.9  # of the cost; one that fails is not worth more training while others are untried


def descend(rounds: Rounds) -> None:
    """Each round starts from trained weights, so no training is lost unless a cut goes too far."""
    contest, deadline = rounds.contest, rounds.deadline
    steering = Steering(
        contest.selection, len(contest.confirmation.source), rounds.options.max_drop, rounds.recovery.gain
    )
    trials = [rounds.first]
    rounds.moves.probe(rounds.first.network)
    for share in _SHARES:
        base, moves = _next(rounds, steering, trials)
        if not moves:
            return
        kept, left = min(move.kept for move in moves), deadline.left()
        # A deep cut is likely to be followed by another, so it gets less time than a last correction.
        later = rounds.overhead(kept)
        seconds = max(share * left, min(later * (1 + _TRAINING_PER_OVERHEAD * kept), left / 2))
        last = left - seconds < (1 + _TRAINING_PER_OVERHEAD / 2) * later or share == 1
        last &= len(trials) > 1 or left < 2 * later  # a first try is too blind to be the only one
        seconds = left if last else seconds
        move, network = rounds.scout(base, moves, 0.4 * seconds)
        seconds -= left - deadline.left()
        if len(trials) == 1 and not rounds.recovery.relearns:
            move, network = _checked(rounds, steering, base, move, network)
        if trial := rounds.play(base, move, network, min(seconds, deadline.left())):
            trials.append(trial)
            steering.learn(base.outcome.mark, move.error, trial.outcome.mark, trial.outcome.accepted)
            if trial.outcome.accepted is False and move.kept > _SMALL_STEP:
                rounds.moves.distrust(base.network, move, 4)
        if last or not trial:
            return


def _checked(
    rounds: Rounds, steering: Steering, base: Trial, move: Move, network: Network
) -> tuple[Move, Network]:
    """The first cut, or a milder one if it is plainly too deep. A lost round would cost far more."""
    healed = _UNHEALED * (1 - rounds.recovery.label_weight) * rounds.contest.measure(network).divergence
    room = base.outcome.mark.divergence + steering.headroom(base.outcome.mark)
    if not healed > 1.2 * room > 0:
        return move, network
    # The survey has just proved wrong, so it is not asked how far. Divergence grows faster than depth.
    milder = rounds.moves.keeping(base.network, move.kept ** ((0.7 * room / healed) ** 0.6))
    return (milder, milder.make()) if milder and milder.key != move.key else (move, network)


def _next(rounds: Rounds, steering: Steering, trials: list[Trial]) -> tuple[Trial, list[Move]]:
    """The network to go on from, and the moves to choose among."""
    sound = [
        x
        for x in trials
        if x.outcome.accepted or (x.outcome.accepted is None and steering.headroom(x.outcome.mark) > 0)
    ]
    base, last = (
        min(sound[1:] or sound, key=lambda x: (x.outcome.cost, x.outcome.mark.divergence)),
        trials[-1],
    )
    promising = last.outcome.accepted is False and steering.near(last.outcome.mark)
    promising &= last.outcome.cost < _SMALL_STEP * base.outcome.cost
    if promising and last.retrained < 2:
        return last, [rounds.further(last)]
    if len(trials) > 1 and rounds.deadline.left() < rounds.overhead(1):  # too late for another cut
        return last, [rounds.further(last)] * (last.outcome.accepted is False)
    # With no cut accepted and half the time gone, a sure gain is worth more than a large one.
    late = rounds.deadline.left() < rounds.deadline.seconds / 2
    aim = _FIRST_AIM if base is trials[0] and (len(trials) == 1 or late) else 1.0
    added = aim * max(steering.headroom(base.outcome.mark), 0) + (1 - LASTING) * base.outcome.mark.divergence
    made = {trial.key: trial for trial in trials}
    cut = rounds.moves.within(base.network, added / steering.growth)
    merges = rounds.moves.merges(base.network) if rounds.recovery.relearns else []
    moves = [*filter(None, [cut]), *[move for move in merges if move.key not in made][:1]]
    if fresh := [move for move in moves if move.key not in made]:
        return base, fresh
    # Nothing new is left, but more training may yet save the nearest miss.
    missed = [x for x in made.values() if x.outcome.accepted is False and x.outcome.cost < base.outcome.cost]
    nearest = min(missed, key=lambda x: x.outcome.mark.smooth, default=None)
    return (nearest, [rounds.further(nearest)]) if nearest else (base, [])
