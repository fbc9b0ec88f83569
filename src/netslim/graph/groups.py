"""Finding the channels that can only be removed together."""

import collections
import dataclasses
from typing import Literal

import torch
from torch import Tensor, fx

from netslim.graph.network import Network
from netslim.graph.plan import Analysis
from netslim.graph.rules import Rule
from netslim.graph.sizes import is_tensor, shape

Role = Literal["writers", "readers", "norms"]
_NONE, _PINNED = -1, 0


@dataclasses.dataclass(frozen=True)
class Group:
    """Units of one width, such as a residual stream's channels or an attention layer's heads.

    Each map gives, for every output channel of a layer (for readers: every input channel), its unit or -1.
    Zeroing a unit's columns in all readers leaves it unread, so that `shrink` removes it everywhere.
    """

    name: str
    kind: Literal["channels", "heads"]
    size: int
    writers: dict[str, Tensor] = dataclasses.field(repr=False)
    readers: dict[str, Tensor] = dataclasses.field(repr=False)
    norms: dict[str, Tensor] = dataclasses.field(repr=False)


def groups(network: Network) -> list[Group]:
    """The network's prunable groups, in the order of their first writers."""
    return _coupled(network).groups()


def fixed_widths(network: Network) -> dict[str, str]:
    """For each layer that can lose no output channel, the reason of the operator that holds them."""
    return _coupled(network, blaming=True).fixed


def _coupled(network: Network, blaming: bool = False) -> "Coupling":
    analysis = Analysis(network)
    coupling = Coupling(analysis)
    for node, rule in analysis.rules.items():
        if not analysis.is_static(node) and (labels := rule.couple(coupling)) is not None:
            coupling.by_node[node] = labels
        if blaming:
            coupling.blame(rule)
    return coupling


class Coupling:
    """Numbers each layer's output channels, follows them through the graph and joins them into units."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.by_node: dict[fx.Node, Tensor] = {}
        self.heads: list[Tensor | None] = []
        self.fixed: dict[str, str] = {}
        self._sets = _Sets()
        self._count = 1
        self._roles: dict[Role, dict[str, Tensor]] = {"writers": {}, "readers": {}, "norms": {}}
        self._shared: dict[tuple[Role, fx.Node], Tensor] = {}

    def labels(self, node: fx.Node) -> Tensor:
        return self.by_node.get(node, torch.full([1] * (len(shape(node)) if is_tensor(node) else 0), _NONE))

    def write(self, node: fx.Node, width: int) -> Tensor:
        """New numbers for a layer's output channels."""
        if width == 1:
            return torch.tensor([_NONE])
        self._count += width
        numbers = torch.arange(self._count - width, self._count)
        self.record("writers", node, numbers)
        return numbers

    def record(self, role: Role, node: fx.Node, numbers: Tensor) -> None:
        first = self._shared.setdefault((role, self.analysis.sharers(node)[0]), numbers)
        if len(first) != len(numbers):  # an embedding's features are the inputs of a linear layer tied to it
            self.pin(torch.cat([first, numbers]))
        elif first is not numbers:
            # Where one use of a shared weight has no unit, the other use's unit cannot go either.
            self.join([first.clamp(min=_PINNED), numbers.clamp(min=_PINNED)])
        self._roles[role][str(node.target)] = numbers

    def merge(self, labels: Tensor, axis: int) -> Tensor:
        """Join the units along an axis. If that leaves a single one, nothing can be removed from it."""
        top = labels.amax(axis, keepdim=True)
        pairs = torch.stack([labels, top.expand_as(labels)]).flatten(1)
        for a, b in pairs[:, (pairs[0] != _NONE) & (pairs[0] != pairs[1])].T.tolist():
            self._sets.unite(a, b)
        if top.numel() > 1:
            return top
        self.pin(top)
        return torch.full_like(top, _NONE)

    def join(self, parts: list[Tensor]) -> Tensor:
        """Join the units that meet when `parts` are broadcast together."""
        return self.merge(torch.stack(torch.broadcast_tensors(*parts)), 0)[0]

    def pin(self, labels: Tensor) -> None:
        for number in labels[labels != _NONE].unique().tolist():
            self._sets.unite(_PINNED, number)

    def blame(self, rule: Rule) -> None:
        """Note the layers whose last free channel `rule` has just pinned."""
        for name, numbers in self._roles["writers"].items():
            if name not in self.fixed and all(self._sets.find(n) == _PINNED for n in numbers.numpy()):
                self.fixed[name] = rule.reason

    def groups(self) -> list[Group]:
        # Index -1 lands on the extra last entry.
        unit_of = torch.tensor([*map(self._sets.find, range(self._count)), _PINNED])
        read = {unit for numbers in self._roles["readers"].values() for unit in unit_of[numbers].tolist()} - {
            _PINNED
        }
        families = _Sets()
        for numbers in self._roles["writers"].values():
            units = sorted(read.intersection(unit_of[numbers].tolist()))
            for unit in units:
                families.unite(units[0], unit)
        members = collections.defaultdict(list)
        for unit in sorted(read):
            members[families.find(unit)].append(unit)

        family_of, position = torch.full((2, self._count), _NONE)
        for family, units in members.items():
            family_of[units], position[units] = family, torch.arange(len(units))
        maps: dict[int, dict[Role, dict[str, Tensor]]] = {
            f: {role: {} for role in self._roles} for f in members
        }
        for role, layers in self._roles.items():
            for name, numbers in layers.items():
                owners = family_of[unit_of[numbers]]
                for family in owners[owners != _NONE].unique().tolist():
                    maps[family][role][name] = position[unit_of[numbers]].where(owners == family, _NONE)
        heads = {
            f
            for labels in self.heads
            if labels is not None
            for f in family_of[unit_of[labels]].flatten().tolist()
        }
        return [
            Group(
                next(iter(maps[family]["writers"])),
                "heads" if family in heads else "channels",
                len(units),
                **maps[family],
            )
            for family, units in members.items()
            if len(units) > 1
        ]


class _Sets:
    """Union-find, where a set is named by its smallest member."""

    def __init__(self) -> None:
        self._parent: dict[int, int] = {}

    def find(self, item: int) -> int:
        while (parent := self._parent.get(item, item)) != item:
            self._parent[item] = self._parent.get(parent, parent)
            item = parent
        return item

    def unite(self, a: int, b: int) -> None:
        low, high = sorted((self.find(a), self.find(b)))
        self._parent[high] = low
