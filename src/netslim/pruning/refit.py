"""Sequential repair: refit each layer, on what the pruned network feeds it, to the original's outputs."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from netslim.graph import Network, operator_name, shape
from netslim.graph.blocks import calls_by_layer, is_sum
from netslim.graph.cost import BATCH_NORMS
from netslim.pruning.calibration import Calibration, Sample
from netslim.pruning.masks import tied_parameters
from netslim.pruning.matrix import Matrix
from netslim.pruning.moments import Moments, Regression, precise
from netslim.pruning.rectified import Rectified
from netslim.pruning.walk import State, Walk

_NORM_VALUES, _NORM_SAMPLES = 8192, 128  # enough to estimate a batch norm's statistics
_THOROUGH_MACS, _THOROUGH_VALUES = 1e11, 2**25  # of one product with every layer's rows; of one layer's rows

Solver = Callable[[Regression, Tensor], Callable[[Tensor], Tensor]]
"""Given a layer's regression and its old weight: a function from a dense weight to the nearest allowed."""


def norm_behind(model: nn.Module, name: str, calls: Mapping[str, list[fx.Node]]) -> Any:
    """The batch norm that alone reads the layer's output, if there is one."""
    if len(calls.get(name, ())) != 1 or len(calls[name][0].users) != 1:
        return None
    node = calls[name][0]
    user = next(iter(node.users))
    if user.op != "call_module" or len(calls[str(user.target)]) != 1:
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
        *,
        dropped: Collection[str] = (),
        solvers: Mapping[str, Solver] | None = None,
        thorough: bool = True,
        update: Callable[[float], None] = lambda done: None,
    ) -> None:
        """Refit `layers`, each from the input channels in its mask. `dropped` nodes give zero.

        `thorough` also fits through ReLUs, if the model is small enough for that to take only seconds.
        """
        walk = Walk(self.calibration, pruned, dropped)
        stops = sorted((self.calls[name][0] for name in layers), key=walk.position.__getitem__)
        norms = filter(None, (norm_behind(pruned, name, self.calls) for name in layers))
        statistics = [_NormStatistics(norm) for norm in norms if norm.affine]
        matrices = self.calibration.matrices
        rows = {name: sum(len(batch.rows[name][0]) for batch in batches) for name in layers}
        thorough &= sum(rows[name] * matrices[name].layer.weight.numel() for name in layers) <= _THOROUGH_MACS
        for done, (node, states) in enumerate(walk.through(stops, batches)):
            name = str(node.target)
            fits = rows[name] * matrices[name].inputs * matrices[name].taps <= _THOROUGH_VALUES
            self._fit(pruned, node, layers[name], states, (solvers or {}).get(name), thorough and fits)
            update((done + 1) / len(stops))
        for norm in statistics:
            norm.adopt()

    def _fit(
        self,
        pruned: Network,
        node: fx.Node,
        live: Tensor | None,
        states: Iterator[State],
        solver: Solver | None,
        thorough: bool,
    ) -> None:
        name = str(node.target)
        matrix = Matrix(pruned.get_submodule(name))
        weight, source = matrix.weight().float(), node.all_input_nodes[0]
        used = slice(None) if live is None else matrix.per_feature(live).any(0).nonzero()[:, 0]
        prior = weight[..., used]
        slope, offset, shortcut, rectifies = self._behind(node)
        gain = slope / (slope.square() + 0.01 * slope.square().mean() + 1e-20)

        def by_part(rows: Tensor) -> Tensor:
            return rows.view(-1, matrix.parts, weight.shape[1]).transpose(0, 1)

        moments, rectified = Moments(), Rectified(by_part(slope))
        for state in states:
            rows, weights = state.batch.rows[name]
            y = state.dense[node]
            x = matrix.patches(state.pruned[source], y, rows)[..., used].float()
            target = matrix.rows(y)[rows].float()
            level = target * slope + offset
            if matrix.layer.bias is not None:
                target -= matrix.layer.bias
            if shortcut in state.pruned and state.dense[shortcut].shape == y.shape:
                # Fitting the sum lets each block absorb the error that came before it.
                wanted, carried = matrix.rows(state.dense[shortcut])[rows], state.pruned[shortcut]
                carried = matrix.rows(carried)[rows] if carried.dim() else 0  # a dropped branch is a scalar
                target += gain * (wanted - carried)
                level += wanted
            elif shortcut is not None:
                rectifies = False
            unexplained = by_part(target) - x @ prior.mT
            moments.add(x, weights, unexplained)
            if thorough and rectifies:
                rectified.add(x, weights, unexplained, by_part(level))

        regression, prior = moments.regression(self.centred(name)), precise(prior)
        solve = solver(regression, prior) if solver else None
        project = (lambda change: solve(prior + change) - prior) if solve else None
        change, intercept = regression.correction(), regression.y_mean
        change = project(change) if project else change
        if thorough and rectifies:
            change, intercept = rectified.refine(regression, change, self.centred(name), project)
        fitted, x_mean = prior.new_zeros(weight.shape), prior.new_zeros(matrix.parts, matrix.features)
        fitted[..., used], x_mean[:, used] = prior + change, regression.x_mean
        self.store(pruned, name, fitted, x_mean, intercept.flatten())

    def _behind(self, node: fx.Node) -> tuple[Tensor, Any, fx.Node | None, bool]:
        """What follows a layer: a norm's slope and offset, a shortcut that is added, and whether a ReLU."""
        matrix = self.calibration.matrices[str(node.target)]
        slope, offset = torch.ones(matrix.outputs, device=matrix.layer.weight.device), 0
        if (norm := norm_behind(self.dense, str(node.target), self.calls)) is not None:
            slope = (norm.running_var.float() + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
            offset = (norm.bias if norm.affine else 0) - slope * norm.running_mean
            node = next(iter(node.users))
        shortcut = None
        while len(node.users) == 1:
            user = next(iter(node.users))
            if is_sum(user) and shortcut is None:
                shortcut = next(other for other in user.all_input_nodes if other is not node)
            elif (
                user.op != "call_module" or type(self.dense.get_submodule(str(user.target))) is not nn.Dropout
            ):
                return slope, offset, shortcut, operator_name(user) in ("relu", "relu_")
            node = user
        return slope, offset, shortcut, False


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
