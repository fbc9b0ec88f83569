"""One pass over the calibration samples, forwards and backwards, that needs no labels.

The gradient is of a random direction in the model's outputs. It says which rows of each layer matter
(padding tokens and discarded positions do not), how much each output channel matters, and, to first
order, how far any change of weights would move the outputs. So every probe costs one layer, not one model.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netslim.calls import Inputs, Output, call, map_tensors, move_to, pick, tensors
from netslim.data import Source
from netslim.errors import NetslimError
from netslim.graph import Network
from netslim.graph.cost import WEIGHTED, layer_costs
from netslim.pruning.matrix import MAX_FEATURES, Matrix
from netslim.pruning.moments import Moments, draw_rows, precise
from netslim.training import as_logits
from netslim.training.heap import trimmed

INPUT_BYTES = 2**29  # reading stops here, however many samples were asked for
_BUDGET_MACS = 6e10  # small models can afford more samples, and their dense layers need them
_MIN_SAMPLES, _MAX_SAMPLES = 512, 8192
_ROWS_PER_FEATURE, _MIN_ROWS, _MAX_ROWS = 32, 12_000, 32_000
_METRIC_ROWS = 4096
_METRIC_SHRINK = 0.3  # towards its diagonal: few gradients leave it of low rank
_PROBE_SHARE = 0.4

Effect = Callable[[Tensor, Tensor], Tensor]
"""From a layer's input and output to the change in that output."""


@dataclasses.dataclass
class Sample:
    """One batch, and for each layer the rows drawn from it with their weights."""

    inputs: Inputs
    size: int
    rows: dict[str, tuple[Tensor, Tensor]] = dataclasses.field(default_factory=dict)


class Calibration:
    """Call `gather` and then `probe`. They see different samples, so overfitting shows in the probes.

    `model` must be a private copy. `deadline` is a `time.monotonic()`; later batches are dropped.
    """

    def __init__(
        self, model: nn.Module, source: Source, samples: int | None, output: Output, deadline: float | None
    ) -> None:
        self.model, self.output, self.deadline = model.eval().requires_grad_(False), output, deadline
        self.example = source.example(2)
        self.costs = layer_costs(model, self.example)
        self.matrices = {
            name: Matrix(layer) for name, layer in model.named_modules() if isinstance(layer, WEIGHTED)
        }
        # Convolutions and patches are both faster channels-last, but a user's own `view` may refuse it.
        self._channels_last = isinstance(model, Network) and not any(
            word in str(node.target) for node in model.graph.nodes for word in ("aten.view.", "as_strided")
        )
        self.moments: dict[str, Moments] = {}
        self.batches: list[Sample] = []
        self._waiting = self._read(source, samples)
        self._total = sum(batch.size for batch in self._waiting)
        self._measured: set[str] = set()
        self._metrics: dict[str, Tensor] = {}
        self._spreads: dict[int, float] = {}

    def gather(self, outputs: Collection[str], inputs: Collection[str]) -> None:
        """Collect the metric of the layers in `outputs`, and the moments of those also in `inputs`."""
        self._measured = set(outputs)
        self.moments = {name: Moments() for name in inputs}
        count = len(self._waiting) - round(len(self._waiting) * _PROBE_SHARE)
        # Solving and probing take about three times as long as this.
        until = self.deadline and time.monotonic() + (self.deadline - time.monotonic()) / 4
        for batch in self._take(count, until):
            self._differentiate(batch, self.matrices, functools.partial(self._observe, batch, True))
        self.moments = {name: moments for name, moments in self.moments.items() if name in self.reached}

    @property
    def reached(self) -> Collection[str]:
        """The layers that were gathered. One that the model never calls is not."""
        return self._metrics.keys()

    def metric(self, name: str) -> Tensor:
        """G `[parts, outputs, outputs]`: a change d in the layer's output costs about d'Gd.

        It is `[parts, 1, 1]`, a multiple of the identity, for a layer with very many outputs.
        """
        metric = precise(self._metrics[name])
        diagonal = metric.diagonal(dim1=-2, dim2=-1)
        floor = _METRIC_SHRINK * (diagonal + 0.3 * diagonal.mean()) + 1e-20
        return (metric + floor.diag_embed()).repeat_interleave(self.matrices[name].splits, 0)

    def probe(self, changes: Sequence[dict[str, Effect]]) -> list[float]:
        """The squared output error that each change would cause, as a share of the outputs' variance."""
        by_layer: dict[str, list[tuple[int, Effect]]] = {}
        for index, change in enumerate(changes):
            for name, effect in change.items():
                by_layer.setdefault(name, []).append((index, effect))

        def visit(batch: Sample, moved: Tensor, name: str, x: Tensor, y: Tensor, gradient: Tensor) -> None:
            if name in self.matrices:
                self._observe(batch, False, name, x, y, gradient)
            for index, effect in by_layer.get(name, ()):
                sums = (effect(x, y) * gradient).sum(tuple(range(1, y.dim())), dtype=torch.float32).cpu()
                # Windows or tokens may have been folded into the batch.
                moved[index].index_add_(
                    0, torch.arange(sums.numel()) * batch.size // sums.numel(), sums.view(-1)
                )

        errors, count = torch.zeros(len(changes)), 0
        for batch in self._take(len(self._waiting), self.deadline) if self._waiting else self.batches[:1]:
            moved = torch.zeros(len(changes), batch.size)
            self._differentiate(batch, {*self.matrices, *by_layer}, functools.partial(visit, batch, moved))
            errors, count = errors + moved.square().sum(1), count + batch.size
        self._waiting = []
        return (errors / count).tolist()

    def effect(self, name: str, change: Tensor, x_mean: Tensor) -> Effect:
        """That of adding `change [parts, outputs, features]` to a weight while keeping the mean output."""
        matrix = self.matrices[name]
        weight = matrix.unfold(change).to(matrix.layer.weight)
        shift = matrix.response(change, x_mean).to(weight).view(-1, *[1] * len(matrix.kernel))
        return lambda x, y: matrix.apply(weight, x, y).sub_(shift)

    def _read(self, source: Source, samples: int | None) -> list[Sample]:
        macs = sum(cost.macs for cost in self.costs.values())
        source = source.sample(
            samples or int(min(max(_BUDGET_MACS / max(macs, 1), _MIN_SAMPLES), _MAX_SAMPLES))
        )
        values = sum(torch.Size(cost.shape).numel() for cost in self.costs.values()) + 1
        size = max(min(max(2**25 // values, min(2**28 // values, 8)), 256, len(source) // 6), 1)
        order = None if (lengths := source.lengths) is None else lengths.argsort(stable=True)
        batches, held = [], 0
        for start, batch in zip(range(0, len(source), size), source.batches(size, order), strict=False):
            batches.append(Sample(batch.inputs, min(size, len(source) - start)))
            held += sum(tensor.nbytes for tensor in tensors(batch.inputs))
            if held > INPUT_BYTES:
                break
        return [batches[index] for index in torch.randperm(len(batches))]

    def _take(self, count: int, until: float | None) -> Iterator[Sample]:
        for taken in trimmed(range(count)):
            if taken and until is not None and time.monotonic() > until:
                return
            self.batches.append(self._waiting.pop())
            yield self.batches[-1]

    def _observe(
        self, batch: Sample, gathering: bool, name: str, x: Tensor, y: Tensor, gradient: Tensor
    ) -> None:
        matrix = self.matrices[name]
        gradient = matrix.rows(gradient).float()
        # The square would be exact to first order, but would let a few borderline samples decide.
        importance = torch.linalg.vector_norm(gradient, dim=1).sqrt()
        if not (importance.sum() + x.sum(dtype=torch.float32)).isfinite():
            raise NetslimError(
                f"Layer {name} meets NaN or infinity on the calibration data. "
                "Check the data's scale and the model's weights."
            )
        if not importance.any():
            importance += 1e-12
        wanted = min(max(_ROWS_PER_FEATURE * matrix.features, _MIN_ROWS), _MAX_ROWS)
        rows, weights = draw_rows(importance, max(wanted * batch.size / self._total, 2))
        batch.rows[name] = rows, weights
        if not gathering or name not in self._measured:
            return
        if name in self.moments:
            self.moments[name].add(matrix.patches(x, y, rows), weights)
        step = max(round(len(rows) * self._total / batch.size / _METRIC_ROWS), 1)
        rows, counts = rows[::step], step * weights[::step] / importance[rows[::step]]
        drawn = (gradient[rows] * counts.sqrt()[:, None]).view(len(rows), matrix.groups, -1).transpose(0, 1)
        wide = drawn.shape[-1] > MAX_FEATURES
        product = drawn.square().sum(1, keepdim=True).mean(2, keepdim=True) if wide else drawn.mT @ drawn
        self._metrics[name] = product.add_(self._metrics.get(name, 0))

    def _differentiate(self, batch: Sample, layers: Collection[str], visit: Callable[..., None]) -> None:
        """Call `visit(name, input, output, gradient)` for each call of each of `layers`."""
        anchor = torch.zeros((), requires_grad=True)
        unvisited: dict[object, tuple[str, Tensor, Tensor]] = {}

        def watch(name: str, _layer: nn.Module, args: tuple[Tensor, ...], y: Tensor) -> Tensor:
            if not y.requires_grad or y._is_view():  # a view loses its hook to a later in-place operator
                y = y + anchor
            key = object()
            unvisited[key] = name, args[0].detach(), y.detach()
            y.register_hook(lambda gradient: visit(*unvisited.pop(key), gradient))
            return y

        with torch.enable_grad(), contextlib.ExitStack() as stack:
            for name in layers:
                stack.enter_context(
                    self.model.get_submodule(name).register_forward_hook(functools.partial(watch, name))
                )
            outputs = call(self.model, self.inputs(batch))
            chosen = tensors(outputs) if self.output is None else [pick(outputs, self.output)]
            terms = [self._project(index, out) for index, out in enumerate(chosen) if out.requires_grad]
            if terms:
                torch.stack(terms).sum().backward()
        # No gradient reaches a layer behind argmax or detach. Its own relative error stands in.
        for name, x, y in unvisited.values():
            visit(name, x, y, torch.randn_like(y) / (y.norm() / batch.size**0.5 + 1e-12))

    def inputs(self, batch: Sample) -> Inputs:
        """A fresh copy on the model's device, which the model may overwrite."""

        def fresh(x: Tensor) -> Tensor:
            fast = self._channels_last and x.dim() == 4
            return x.clone(memory_format=torch.channels_last if fast else torch.contiguous_format)

        return map_tensors(fresh, move_to(self.model, batch.inputs))

    def _project(self, index: int, outputs: Tensor) -> Tensor:
        """The outputs along one random unit direction a sample, in units of their spread."""
        outputs = as_logits(outputs.float())
        direction = (
            torch.randn_like(outputs)
            / (outputs.numel() / max(len(outputs) if outputs.dim() else 1, 1)) ** 0.5
        )
        if outputs.dim() == 2 and outputs.shape[1] > 2:
            # Of many classes few compete, so half the direction is the margin over a likely rival.
            best = F.one_hot(outputs.argmax(1), outputs.shape[1])
            noisy = outputs.detach() - torch.empty_like(outputs).exponential_().log()
            rival = F.one_hot(noisy.masked_fill(best.bool(), -torch.inf).argmax(1), outputs.shape[1])
            direction = direction / 2**0.5 + (best - rival) / 2
        finite = outputs.nan_to_num(0, 0, 0)
        spread = self._spreads.setdefault(index, float(finite.detach().std(correction=0)) or 1.0)
        return (finite * direction).sum() / spread
