"""Running the original and the pruned network side by side, pausing at each layer that is refitted.

The whole repair so costs two forward passes. Only the values that cross the current layer are held, and
only for as many batches as fit in `STATE_BYTES`.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from netslim.calls import rebatch, tensors
from netslim.graph import Network
from netslim.pruning.calibration import Calibration, Sample
from netslim.training.heap import trimmed

STATE_BYTES = 3 * 2**29


@dataclasses.dataclass
class State:
    """One batch on its way: the live values of both networks, and how many nodes each has run."""

    batch: Sample
    dense: dict[fx.Node, Any] = dataclasses.field(default_factory=dict)
    pruned: dict[fx.Node, Any] = dataclasses.field(default_factory=dict)
    done: tuple[int, int] = (0, 0)


class Walk:
    def __init__(self, calibration: Calibration, pruned: Network, dropped: Collection[str]) -> None:
        self.calibration, self.dropped = calibration, set(dropped)
        assert isinstance(calibration.model, Network)
        self.network = calibration.model
        graph = self.network.graph
        self.nodes = list(graph.nodes)
        self.position = {node: index for index, node in enumerate(self.nodes)}
        self.dense, self.pruned = (fx.Interpreter(root, graph=graph) for root in (self.network, pruned))
        self.expired: dict[fx.Node, list[fx.Node]] = {}
        for node in self.nodes:
            self.expired.setdefault(max(node.users, key=self.position.__getitem__, default=node), []).append(
                node
            )

    def through(self, stops: Sequence[fx.Node], batches: Sequence[Sample]) -> Iterator[tuple[fx.Node, Any]]:
        """At each stop, the batches with the original just past it and the pruned network just before it."""
        states = [State(batch) for batch in batches]
        for node, count in trimmed(zip(stops, self._affordable(stops, batches), strict=True)):
            yield node, (self._advance(state, self.position[node]) for state in trimmed(states[:count]))
        for state in states:  # for the last batch norm's statistics
            if state.done[0]:
                self._run(self.pruned, state, state.pruned, state.done[1], len(self.nodes) - 1)
            state.dense, state.pruned = {}, {}

    def _affordable(self, stops: Sequence[fx.Node], batches: Sequence[Sample]) -> list[int]:
        """How many batches fit at each stop and all later ones, so that none is ever computed twice.

        Large early activations leave some batches to join later; those layers have many rows a sample.
        """
        largest = max(batches, key=lambda batch: sum(tensor.nbytes for tensor in tensors(batch.inputs)))
        state, start, counts = State(Sample(rebatch(largest.inputs, 2), 2)), 0, []
        for node in stops:
            before = _bytes(self._run(self.dense, state, state.dense, start, self.position[node]))
            start = self.position[node] + 1
            after = _bytes(self._run(self.dense, state, state.dense, start - 1, start))
            counts.append(max(2 * STATE_BYTES // ((before + after) * largest.size + 1), 1))
        return list(itertools.accumulate(counts[::-1], min))[::-1]

    def _advance(self, state: State, stop: int) -> State:
        self._run(self.dense, state, state.dense, state.done[0], stop + 1)
        self._run(self.pruned, state, state.pruned, state.done[1], stop)
        state.done = stop + 1, stop
        return state

    def _run(self, runner: fx.Interpreter, state: State, values: dict, start: int, stop: int) -> dict:
        if not start:
            placeholders = (node for node in self.nodes if node.op == "placeholder")
            values.update(
                zip(placeholders, self.network.flatten(self.calibration.inputs(state.batch)), strict=True)
            )
        runner.env = values
        for node in self.nodes[start:stop]:
            if runner is self.pruned and node.name in self.dropped:
                values[node] = torch.zeros(())
            elif node.op != "placeholder":
                values[node] = runner.run_node(node)
            for old in self.expired.get(node, ()):
                if old is not node:
                    del values[old]
        runner.env = {}
        return values


def _bytes(values: dict) -> int:
    held = tensors([value for node, value in values.items() if node.op != "get_attr"])
    return sum(tensor.nbytes for tensor in held)
