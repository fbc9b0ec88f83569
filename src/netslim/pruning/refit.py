"""Sequential repair: refit each layer, on what the pruned network feeds it, to the original's outputs.

Both networks advance through the graph together, so the whole repair costs two forward passes. Only the
values that cross the current layer are held, and only for as many batches as fit in `STATE_BYTES`.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from netslim.calls import rebatch, tensors
from netslim.graph import Network, shape
from netslim.graph.blocks import calls_by_layer, is_sum
from netslim.graph.cost import BATCH_NORMS
from netslim.pruning.calibration import Calibration, Sample
from netslim.pruning.masks import tied_parameters
from netslim.pruning.matrix import Matrix
from netslim.pruning.moments import Moments, Regression, precise

STATE_BYTES = 3 * 2**29
_NORM_VALUES, _NORM_SAMPLES = 8192, 128  # enough to estimate a batch norm's statistics

Solver = Callable[[str, Regression, Tensor, Tensor], Tensor]
"""From a layer's name, its regression, its best dense weight and its old one to the weight that it gets."""


def norm_behind(model: nn.Module, name: str, calls: Mapping[str, list[fx.Node]]) -> Any:
    """The batch norm that alone reads the layer's output, if there is one."""
    if len(calls.get(name, ())) != 1 or len(calls[name][0].users) != 1:
        return None
    node = calls[name][0]
    user = next(iter(node.users))
    if user.op != "call_module" or len(calls[user.target]) != 1:
        return None
    norm = model.get_submodule(str(user.target))
    same_axis = len(shape(node)) + Matrix(model.get_submodule(name)).axis == 1
    return norm if isinstance(norm, BATCH_NORMS) and norm.running_mean is not None and same_axis else None


class Refit:
    """Repairs copies of a calibrated model. Without a graph, each layer is solved from its own moments."""

    def __init__(self, calibration: Calibration) -> None:
        self.calibration, self.dense = calibration, calibration.model
        self.calls = calls_by_layer(self.dense) if isinstance(self.dense, Network) else {}
        tied = tied_parameters(self.dense)
        self.layers = {
            name for name, matrix in calibration.matrices.items() if matrix.layer.weight not in tied
        }
        """Those that may be refitted: a tied weight also serves another layer."""

    def sequential(self, name: str) -> bool:
        """Whether the layer can be fitted where it runs: once, and in one piece."""
        once = name in self.layers and len(self.calls.get(name, ())) == 1
        return once and self.calibration.matrices[name].splits == 1

    def centred(self, name: str) -> bool:
        """Whether a bias, or a batch norm's mean, can take an intercept."""
        has_bias = self.calibration.matrices[name].layer.bias is not None
        return has_bias or norm_behind(self.dense, name, self.calls) is not None

    def regression(self, name: str) -> Regression:
        """That of the layer in the original model."""
        return self.calibration.moments[name].regression(self.centred(name))

    def store(self, pruned: nn.Module, name: str, weight: Tensor, x_mean: Tensor, shift: Any = 0) -> None:
        """Give a layer a new weight, and move its mean output by `shift` only."""
        matrix = Matrix(pruned.get_submodule(name))
        shift = (shift - matrix.response(weight - precise(matrix.weight()), x_mean)).to(matrix.layer.weight)
        matrix.layer.weight.copy_(matrix.unfold(weight))
        if matrix.layer.bias is not None:
            matrix.layer.bias += shift
        elif (norm := norm_behind(pruned, name, self.calls)) is not None:
            norm.running_mean -= shift

    def run(
        self,
        pruned: Network,
        layers: Mapping[str, Tensor | None],
        batches: Sequence[Sample],
        dropped: Collection[str] = (),
        solver: Solver | None = None,
        update: Callable[[float], None] = lambda done: None,
    ) -> None:
        """Refit `layers`, each from the input channels in its mask. `dropped` nodes give zero."""
        walk = _Walk(self.calibration, pruned, dropped)
        stops = sorted((self.calls[name][0] for name in layers), key=walk.position.__getitem__)
        norms = filter(None, (norm_behind(pruned, name, self.calls) for name in layers))
        statistics = [_NormStatistics(norm) for norm in norms if norm.affine]
        for done, (node, states) in enumerate(walk.through(stops, batches)):
            self._fit(pruned, node, layers[str(node.target)], states, solver)
            update((done + 1) / len(stops))
        for norm in statistics:
            norm.adopt()

    def _fit(
        self,
        pruned: Network,
        node: fx.Node,
        live: Tensor | None,
        states: Iterator["_State"],
        solver: Solver | None,
    ) -> None:
        name = str(node.target)
        matrix = Matrix(pruned.get_submodule(name))
        weight, source = matrix.weight().float(), node.all_input_nodes[0]
        used = slice(None) if live is None else matrix.per_feature(live).any(0).nonzero()[:, 0]
        prior = weight[..., used]
        shortcut, gain = self._shortcut(node)
        moments = Moments()
        for state in states:
            rows, weights = state.batch.rows[name]
            y = state.dense[node]
            x = matrix.patches(state.pruned[source], y, rows)[..., used].float()
            target = matrix.rows(y)[rows].float()
            if matrix.layer.bias is not None:
                target -= matrix.layer.bias
            if shortcut in state.pruned and state.dense[shortcut].shape == y.shape:
                carried = state.pruned[shortcut]  # a scalar zero, if it is a dropped branch
                carried = matrix.rows(carried)[rows] if carried.dim() else carried
                target += gain * (matrix.rows(state.dense[shortcut])[rows] - carried)
            moments.add(x, weights, target.view(len(rows), matrix.parts, -1).transpose(0, 1) - x @ prior.mT)
        regression = moments.regression(self.centred(name))
        best = precise(prior) + regression.correction()
        fitted, x_mean = best.new_zeros(weight.shape), best.new_zeros(matrix.parts, matrix.features)
        fitted[..., used] = solver(name, regression, best, precise(prior)) if solver else best
        x_mean[:, used] = regression.x_mean
        self.store(pruned, name, fitted, x_mean, regression.y_mean.flatten())

    def _shortcut(self, node: fx.Node) -> tuple[fx.Node | None, Any]:
        """What is added to the layer's output, and the change in that output which moves the sum by one.

        Fitting the sum lets each block absorb the error that came before it.
        """
        gain: Any = 1.0
        if (norm := norm_behind(self.dense, str(node.target), self.calls)) is not None:
            scale = (norm.running_var.float() + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
            gain = scale / (scale.square() + 0.01 * scale.square().mean() + 1e-20)
            node = next(iter(node.users))
        while len(node.users) == 1:
            user = next(iter(node.users))
            if is_sum(user):
                return next(other for other in user.all_input_nodes if other is not node), gain
            if user.op != "call_module" or not isinstance(
                self.dense.get_submodule(str(user.target)), nn.Dropout
            ):
                break
            node = user
        return None, gain


@dataclasses.dataclass
class _State:
    """One batch on its way: the live values of both networks, and how many nodes each has run."""

    batch: Sample
    dense: dict[fx.Node, Any] = dataclasses.field(default_factory=dict)
    pruned: dict[fx.Node, Any] = dataclasses.field(default_factory=dict)
    done: tuple[int, int] = (0, 0)


class _Walk:
    def __init__(self, calibration: Calibration, pruned: Network, dropped: Collection[str]) -> None:
        self.calibration, self.dropped = calibration, set(dropped)
        self.network: Any = calibration.model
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
        states = [_State(batch) for batch in batches]
        for node, count in zip(stops, self._affordable(stops, batches), strict=True):
            yield node, (self._advance(state, self.position[node]) for state in states[:count])
        for state in states:  # for the last batch norm's statistics
            if state.done[0]:
                self._run(self.pruned, state, state.pruned, state.done[1], len(self.nodes) - 1)
            state.dense, state.pruned = {}, {}

    def _affordable(self, stops: Sequence[fx.Node], batches: Sequence[Sample]) -> list[int]:
        """How many batches fit at each stop and all later ones, so that none is ever computed twice.

        Large early activations leave some batches to join later; those layers have many rows a sample.
        """
        largest = max(batches, key=lambda batch: sum(tensor.nbytes for tensor in tensors(batch.inputs)))
        state, start, counts = _State(Sample(rebatch(largest.inputs, 2), 2)), 0, []
        for node in stops:
            before = _bytes(self._run(self.dense, state, state.dense, start, self.position[node]))
            start = self.position[node] + 1
            after = _bytes(self._run(self.dense, state, state.dense, start - 1, start))
            counts.append(max(2 * STATE_BYTES // ((before + after) * largest.size + 1), 1))
        return list(itertools.accumulate(counts[::-1], min))[::-1]

    def _advance(self, state: _State, stop: int) -> _State:
        self._run(self.dense, state, state.dense, state.done[0], stop + 1)
        self._run(self.pruned, state, state.pruned, state.done[1], stop)
        state.done = stop + 1, stop
        return state

    def _run(self, runner: fx.Interpreter, state: _State, values: dict, start: int, stop: int) -> dict:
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


class _NormStatistics:
    """Measures a batch norm's input, so that its statistics fit the repaired layer in front of it."""

    def __init__(self, norm: Any) -> None:
        self.norm, self.samples, self.values = norm, 0, 0
        self.sums = torch.zeros(2, norm.num_features, device=norm.weight.device)
        self.hook = norm.register_forward_pre_hook(self._see)

    def _see(self, norm: Any, args: tuple[Tensor]) -> None:
        if self.samples < _NORM_SAMPLES or self.values < _NORM_VALUES:
            x = args[0].movedim(1, -1).reshape(-1, norm.num_features).float() - norm.running_mean
            self.sums += torch.stack([x.sum(0), x.square_().sum(0)])
            self.samples, self.values = self.samples + len(args[0]), self.values + len(x)

    def adopt(self) -> None:
        """Take the measured statistics, and change the scale and shift so that the function stays."""
        self.hook.remove()
        if self.values >= 32:
            norm, (offset, square) = self.norm, self.sums / self.values
            slope = norm.weight * (norm.running_var + norm.eps).rsqrt()
            norm.bias += slope * offset
            norm.running_mean += offset
            norm.running_var.copy_((square - offset.square()).clamp(min=0))
            norm.weight.copy_(slope * (norm.running_var + norm.eps).sqrt())
