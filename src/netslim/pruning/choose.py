"""From a survey to widths and dropped blocks: least predicted error for a share of a cost."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from netslim.graph.cost import LayerCost
from netslim.pruning.forms import Form
from netslim.pruning.survey import Curve, Survey

Cost = Callable[[LayerCost, int, int], float]
"""What a layer costs with these input and output widths. The costs of layers add."""

_MAX_OPTIONS = 64


@dataclasses.dataclass(frozen=True)
class Choice:
    widths: dict[str, int]
    """The units that each group keeps. A group that is not named keeps all."""
    dropped: tuple[str, ...] = ()
    kept: float = 1.0
    """The share of the cost that is left. It is above the target only if that cannot be met."""
    error: float = 0.0
    forms: dict[str, Form] = dataclasses.field(default_factory=dict)


def unit_step(curve: Curve, multiple: int) -> int:
    """The number of units that makes a multiple of `multiple` channels. Heads go one by one."""
    written = [int(units[units >= 0].bincount().max()) for units in curve.group.writers.values()]
    return 1 if curve.group.kind == "heads" else multiple // math.gcd(multiple, min(written, default=1))


def choose(
    survey: Survey, cost: Cost | None, keep: float, multiple: int = 8, *, block_bias: float = 1.0
) -> Choice:
    """The widths and dropped blocks that keep at most the share `keep` of `cost`, by default of MACs.

    Narrowed widths are multiples of `multiple`, and no group is emptied. The errors of dropped blocks are
    multiplied by `block_bias`: below 1 favours dropping, and infinity forbids it.
    """
    plan = _Plan(survey, cost or LayerCost.macs_at, multiple, block_bias)
    full = plan.total()
    if keep < 1 and full > 0:
        # One Lagrange multiplier prices cost in error; the smallest that meets the target is bisected.
        low, high = -40.0, 40.0
        for _ in range(24):
            middle = (low + high) / 2
            plan.settle(math.exp(middle) / full)
            low, high = (low, middle) if plan.total() <= keep * full else (middle, high)
        # The cost jumps at that multiplier. Approach the target from both sides, and take the better.
        ends = []
        for exponent in (low, high):
            plan.settle(math.exp(exponent) / full)
            plan.trim(keep * full)
            plan.refill(keep * full)
            ends.append(plan.choice(full))
        return min(ends, key=lambda choice: (max(choice.kept, keep), choice.error))
    return plan.choice(full)


def least_within(survey: Survey, cost: Cost, error: float, multiple: int, block_bias: float) -> float:
    """About the least share of `cost` that can be kept with at most this predicted error."""
    plan, low, high, kept = _Plan(survey, cost, multiple, block_bias), -40.0, 40.0, 1.0
    full = plan.total()
    for _ in range(14 if full > 0 else 0):
        middle = (low + high) / 2
        plan.settle(math.exp(middle) / full)
        if (choice := plan.choice(full)).error <= error:
            low, kept = middle, choice.kept
        else:
            high = middle
    return kept


def savings(survey: Survey, cost: Cost, choice: Choice, multiple: int) -> dict[str, float]:
    """The factor by which each kind of change in `choice` lowers the cost, if they are made in turn."""
    plan, factors = _Plan(survey, cost, multiple, 1.0), dict[str, float]()

    def make(kind: str, change: Callable[..., None], *args: Any) -> None:
        before = plan.total()
        change(*args)
        factors[kind] = factors.get(kind, 1.0) * before / max(plan.total(), 1e-30)

    for block in choice.dropped:
        make("blocks", plan.switch, block, True)
    for group, width in choice.widths.items():
        make(survey.curves[group].group.kind, plan.pick, group, plan.options[group].index(width))
    for name, form in choice.forms.items():
        make(form.kind, plan.reform, name, form)
    return {kind: factor for kind, factor in factors.items() if factor != 1}


def least_share(survey: Survey, multiple: int) -> float:
    """The share of the MACs left when everything is as small as it may be."""
    plan = _Plan(survey, LayerCost.macs_at, multiple, 1.0)
    full = plan.total()
    for group, options in plan.options.items():
        plan.pick(group, len(options) - 1)
    for block in plan.members:
        plan.switch(block, True)
    return plan.choice(full).kept


class _Plan:
    """A width for each group, a switch for each block and a form for each layer, improved one at a time."""

    def __init__(self, survey: Survey, cost: Cost, multiple: int, block_bias: float) -> None:
        self.layers = survey.costs
        self.offers = {name: [None, *forms] for name, forms in survey.forms.items()}

        @functools.cache
        def price(name: str, form: Form | None, inputs: int, outputs: int) -> float:
            plain = survey.costs[name], inputs, outputs
            return sum(cost(*layer) for layer in (form.layers(*plain) if form else [plain]))

        self.price = price
        self.options: dict[str, list[int]] = {}
        self.errors: dict[str, np.ndarray] = {}
        self.cuts: dict[str, dict[str, np.ndarray]] = {}  # group, layer: [option, (inputs, outputs) removed]
        for name, curve in survey.curves.items():
            size, step = curve.group.size, unit_step(curve, multiple)
            step *= -(-size // (step * _MAX_OPTIONS))
            self.options[name] = [size, *range((size - 1) // step * step, 0, -step)]
            counts = size - np.array(self.options[name])
            self.errors[name] = curve.errors.numpy()[counts]
            self.cuts[name] = {}
            for side, layers in enumerate((curve.group.readers, curve.group.writers)):
                for layer, units in layers.items():
                    if layer in self.layers and self.layers[layer].inputs:
                        lost = units[units >= 0].bincount(minlength=size)[curve.order].cumsum(0)
                        cut = self.cuts[name].setdefault(layer, np.zeros((len(counts), 2), int))
                        cut[:, side] = np.append(0, lost.numpy())[counts]
            for layer in curve.group.writers.keys() - curve.group.readers.keys():
                if layer in self.cuts[name] and self.layers[layer].groups > 1:
                    cut = self.cuts[name][layer]  # a grouped layer loses its inputs with its outputs
                    cut[:, 0] = cut[:, 1] * self.layers[layer].inputs // self.layers[layer].outputs
        droppable = survey.blocks if math.isfinite(block_bias) else {}
        self.block_errors = {name: survey.block_errors[name] * block_bias for name in droppable}
        self.members = {name: set(block.layers) & self.layers.keys() for name, block in droppable.items()}
        self.inner = {
            name: [g for g, curve in survey.curves.items() if curve.group.readers.keys() <= members]
            for name, members in self.members.items()
        }
        self.reset()

    def reset(self) -> None:
        self.picked = dict.fromkeys(self.options, 0)
        self.widths = {name: np.array([layer.inputs, layer.outputs]) for name, layer in self.layers.items()}
        self.dropped: set[str] = set()
        self.gone: set[str] = set()
        self.forms: dict[str, Form | None] = {}

    def cost(self, layers: set[str]) -> float:
        return sum(self.price(name, self.forms.get(name), *self.widths[name].tolist()) for name in layers)

    def total(self) -> float:
        return self.cost(self.layers.keys() - self.gone)

    def costs(self, group: str) -> np.ndarray:
        """For each of the group's options, the cost of the layers that it touches."""
        total = np.zeros(len(self.options[group]))
        for name, cut in self.cuts[group].items():
            if name not in self.gone:
                total += [
                    self.price(name, self.forms.get(name), *pair)
                    for pair in (self.widths[name] + cut[self.picked[group]] - cut).tolist()
                ]
        return total

    def pick(self, group: str, option: int) -> None:
        for name, cut in self.cuts[group].items():
            self.widths[name] += cut[self.picked[group]] - cut[option]
        self.picked[group] = option

    def switch(self, block: str, drop: bool) -> None:
        (self.dropped.add if drop else self.dropped.discard)(block)
        self.gone = set().union(*(self.members[name] for name in self.dropped))

    def reform(self, name: str, form: Form | None) -> None:
        self.forms[name] = form

    def reforms(self, name: str) -> list[tuple[float, float, Form | None]]:
        """Each form of a layer, as (error added, cost saved, the form)."""
        widths, now, error = self.widths[name].tolist(), self.cost({name}), self.form_errors({name})
        return [
            ((form.error if form else 0) - error, now - self.price(name, form, *widths), form)
            for form in self.offers[name]
        ]

    def form_errors(self, layers: Iterable[str]) -> float:
        return sum(form.error for name in layers if (form := self.forms.get(name)))

    def active(self) -> list[str]:
        idle = {group for block in self.dropped for group in self.inner[block]}
        return [group for group in self.options if group not in idle]

    def saving(self, block: str) -> tuple[float, float]:
        """The error added and the cost saved by dropping a block, against keeping it as it is now."""
        narrowed = sum(self.errors[group][self.picked[group]] for group in self.inner[block])
        narrowed += self.form_errors(self.members[block])
        return self.block_errors[block] - narrowed, self.cost(self.members[block])

    def settle(self, multiplier: float) -> None:
        """Coordinate descent on error + multiplier x cost."""
        self.reset()
        for _ in range(4):
            before = dict(self.picked), set(self.dropped), dict(self.forms)
            for group in self.active():
                self.pick(group, int(np.argmin(self.errors[group] + multiplier * self.costs(group))))
            for name in self.offers.keys() - self.gone:
                self.reform(name, min(self.reforms(name), key=lambda x: x[0] - multiplier * x[1])[2])
            for block in self.members:
                added, saved = self.saving(block)
                self.switch(block, added < multiplier * saved)
            if before == (self.picked, self.dropped, self.forms):
                break

    def moves(self) -> list[tuple[float, float, Callable[[], None]]]:
        """Every single change, as (error added, cost saved, the change)."""
        found: list[tuple[float, float, Callable[[], None]]] = []
        for group in self.active():
            now, costs, errors = self.picked[group], self.costs(group), self.errors[group]
            for option in range(len(costs)):
                change = functools.partial(self.pick, group, option)
                found.append((errors[option] - errors[now], costs[now] - costs[option], change))
        for block in self.members:
            (added, saved), sign = self.saving(block), -1 if block in self.dropped else 1
            found.append((sign * added, sign * saved, functools.partial(self.switch, block, sign > 0)))
        for name in (name for name in self.offers if name not in self.gone):
            found += [(a, b, functools.partial(self.reform, name, form)) for a, b, form in self.reforms(name)]
        return found

    def trim(self, budget: float) -> None:
        """Get under the budget by the cheapest steps. Saving more than is needed earns nothing."""
        while (excess := self.total() - budget) > 0 and (moves := [m for m in self.moves() if m[1] > 0]):
            min(moves, key=lambda move: (move[0] / min(move[1], excess), move[1]))[2]()

    def refill(self, budget: float) -> None:
        """Spend what is left of the budget where it removes most error."""
        while True:
            slack = budget - self.total()
            if not (moves := [m for m in self.moves() if m[0] < 0 and -m[1] <= slack]):
                return
            min(moves, key=lambda move: move[0] / max(-move[1], 1e-30))[2]()

    def choice(self, full: float) -> Choice:
        widths = {group: self.options[group][self.picked[group]] for group in self.active()}
        error = sum(self.errors[group][self.picked[group]] for group in widths)
        error += sum(self.block_errors[block] for block in self.dropped)
        dropped = tuple(block for block in self.members if block in self.dropped)
        forms = {
            name: form for name in self.offers if name not in self.gone and (form := self.forms.get(name))
        }
        error += self.form_errors(forms)
        return Choice(widths, dropped, self.total() / full if full else 1.0, float(error), forms)
