"""Deciding which units stay: a forward pass finds the constant ones, and a backward pass the unread ones."""

import collections
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from netslim.graph.network import Network
from netslim.graph.nodes import constant_values
from netslim.graph.normalize import has_effect
from netslim.graph.rules import Rule, Step, Weighted, rule_for
from netslim.graph.sizes import is_tensor, shape
from netslim.graph.units import GATHER_MACS, Index, Keep, doubles, indices, live, narrowed, union, unit_axes


class Analysis:
    """Each node's rule and known constants. It depends on the weights as they are now."""

    def __init__(self, network: Network) -> None:
        self.network = network
        nodes = list(network.graph.nodes)
        self.constant = constant_values({str(n.target): network.part(n) for n in nodes if n.op == "get_attr"})
        self._uses: dict[int, list[fx.Node]] = collections.defaultdict(list)
        layers = {node.target: network.part(node) for node in nodes if node.op == "call_module"}
        self._anchors: dict[fx.Node, int] = {}
        for node in nodes:
            if node.op in ("call_module", "get_attr"):
                # Reading any of a layer's tensors directly counts as sharing its weight.
                owner = layers.get(str(node.target).rpartition(".")[0]) if node.op == "get_attr" else None
                self._anchors[node] = id(_weight_of(owner or network.part(node)))
                self._uses[self._anchors[node]].append(node)
        self.rules: dict[fx.Node, Rule] = {}
        self._known: dict[fx.Node, Tensor] = {}
        self._ties: dict[Hashable, Index] = {}
        with torch.no_grad():
            for node in nodes:
                self.rules[node] = rule = rule_for(node, self)
                if is_tensor(node) and not self.is_static(node):
                    self._known[node] = rule.known()

    def is_static(self, node: fx.Node) -> bool:
        """Whether the node is computed from weights alone. Those are cut to size where they are read."""
        return self.constant(node) is not None

    def known(self, node: fx.Node) -> Tensor:
        if node in self._known:
            return self._known[node]
        value = self.constant(node)
        return live(value.dim()) if value.is_complex() else doubles(value)

    def axes(self, node: fx.Node) -> list[int]:
        """The node's unit axes."""
        if not is_tensor(node):
            return []
        return unit_axes(self._known[node] if node in self._known else self.constant(node))

    def sharers(self, node: fx.Node) -> list[fx.Node]:
        """Every node that reads this layer's weight, itself included."""
        return self._uses[self._anchors[node]]

    def tie(self, node: fx.Node, index: Index) -> Index:
        """The union of what all users of a shared weight have asked for."""
        if len(sharers := self.sharers(node)) > 1:
            index = self._ties[sharers[0]] = np.union1d(self._ties.get(sharers[0], index), index)
        return index

    def steps(self, outputs: dict[fx.Node, Keep] | None = None) -> dict[fx.Node, Step]:
        """What each needed node computes and reads. `outputs` narrows the network's own outputs."""
        while True:
            before = sum(map(len, self._ties.values()))
            steps = self._backward(outputs or {})
            if sum(map(len, self._ties.values())) == before:
                return steps

    def _backward(self, outputs: dict[fx.Node, Keep]) -> dict[fx.Node, Step]:
        demand: dict[fx.Node, Keep] = {}
        measured: set[fx.Node] = set()  # read for their size only
        steps = {}
        for node in reversed(self.network.graph.nodes):
            if node in measured:
                demand.setdefault(node, {axis: np.arange(1) for axis in self.axes(node)})
            if self.is_static(node) or not (node in demand or has_effect(node)):
                continue
            step = self.rules[node].step(self._without_constants(node, demand.get(node, {})))
            if node.op == "output":
                step = Step({}, [(source, outputs.get(source, {})) for source, _ in step.reads])
            steps[node] = step
            for source, read in step.reads:
                if node.target is torch.ops.aten.sym_size.int:
                    measured.add(source)
                elif read is not None:
                    asked = {axis: np.unique(read[axis]) for axis in self.axes(source) if axis in read}
                    asked = union(demand[source], asked) if source in demand else asked
                    demand[source] = narrowed(asked, shape(source)) if asked else {}
        return dict(reversed(steps.items()))

    def _without_constants(self, node: fx.Node, keep: Keep) -> Keep:
        """Leave constant units for the reader to fill in, where that is cheaper than computing them."""
        users = list(node.users)
        continues = len(users) == 1 and self.rules[users[0]].elementwise_in is node
        if continues or len(self.axes(node)) != 1 or any(user.op == "output" for user in users):
            return keep
        producer = self.rules[node]
        while (source := producer.elementwise_in) and len(source.users) == 1:
            producer = self.rules[source]
        (axis,) = self.axes(node)
        wanted = indices(keep, axis, shape(node))
        alive = wanted[self.known(node).flatten().isnan().numpy()[wanted]]
        if isinstance(producer, Weighted) and producer.row_macs * (
            len(wanted) - len(alive)
        ) > GATHER_MACS * len(wanted):
            return {axis: alive if len(alive) else wanted[:1]}
        return keep


def _weight_of(part: Any) -> Any:
    """What two nodes have in common if they share weights."""
    weight = getattr(part, "weight", None) if isinstance(part, nn.Module) else None
    return part if weight is None else weight
