"""Pruning single weights and N:M patterns. The result has masks, and the shapes it had."""

import copy
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from netslim.data import Source
from netslim.display import progress, say
from netslim.errors import NetslimError
from netslim.graph import Network, capture, copy_of
from netslim.graph.cost import WEIGHTED
from netslim.pruning.admm import Sparsifier, step_macs
from netslim.pruning.calibration import Calibration
from netslim.pruning.criteria import is_method, method_mask, prunable_weights, weight_path, weight_scores
from netslim.pruning.masks import current, masks_of, owner
from netslim.pruning.moments import Regression, precise
from netslim.pruning.ranking import (
    PROBED_AMOUNTS,
    input_axis,
    keep_globally,
    keep_n_of_m,
    keep_share,
    spread_amount,
)
from netslim.pruning.refit import Refit
from netslim.pruning.request import Amount, Pattern, Request, amounts_by_layer
from netslim.pruning.selection import Selection
from netslim.pruning.survey import frozen
from netslim.pruning.transfer import masked_copy

SIZE_NOT_TIME = (
    "Zeros among single weights save zipped size, not time. For speed, remove channels, heads or blocks."
)
_PROBE_STEPS = 16
_THOROUGH_STEP_MACS = 1e10  # over all layers: fitting through ReLUs solves each of them three times


def selected_weights(model: nn.Module, selection: Selection, pattern: Pattern) -> dict[str, str]:
    """The weights to mask, by path, and their layers. An embedding counts only if included by itself."""
    chosen = {}
    for path, name in prunable_weights(model).items():
        layer = model.get_submodule(name)
        wanted = not isinstance(layer, nn.Embedding | nn.EmbeddingBag) or name in (selection.included or ())
        if (
            name in selection
            and wanted
            and current(model, path).shape[input_axis(layer)] % (pattern.m or 1) == 0
        ):
            chosen[path] = name
    if not chosen:
        need = f" whose inputs number a multiple of {pattern.m}" if pattern.m else ""
        raise NetslimError(
            f"No selected layer has a weight matrix or kernel{need}. Check include= and ignore=."
        )
    return chosen


class SparsePruner:
    """Gathers statistics once, then masks to any amount."""

    def __init__(self, model: nn.Module, source: Source | None, request: Request) -> None:
        self.model, self.source, self.request = model, source, request
        self.earlier = masks_of(model)
        has_order = request.criterion == "repair" and not isinstance(model, WEIGHTED)
        self.dense = self._captured() if has_order else copy_of(model)
        self.weights = selected_weights(self.dense, request.selection, request.pattern)
        self.frozen = frozen(self.dense)

    def __call__(self, amount: Amount | None, keep_macs: None = None) -> nn.Module:
        request, layers = self.request, list(self.weights.values())
        by_layer = amounts_by_layer(self.model, amount or 0.0, layers, "it has no selected weight")
        shares = {path: by_layer[name] for path, name in self.weights.items() if name in by_layer}
        pruned = copy.deepcopy(self.dense)
        if is_method(request.criterion):
            masks = self._by_method(shares, amount)
        elif request.criterion == "repair":
            masks = self._repaired(pruned, shares)
        elif request.scope == "global" and not request.pattern.m:
            masks = keep_globally(self._scores, max(shares.values()))
        else:
            masks = {path: self._keep(path, share, self._scores[path]) for path, share in shares.items()}
        if request.progress:
            self._report(masks)
        for path, parameter in pruned.named_parameters():
            parameter.requires_grad_(path not in self.frozen)
        return masked_copy(self.model, self.dense, pruned, masks)

    def _captured(self) -> nn.Module:
        assert self.source is not None
        try:
            return capture(self.model, self.source.example(2))
        except NetslimError as error:
            if self.request.progress:
                say(f"Repairing each layer by itself, as the model cannot be captured. {error}")
            return copy_of(self.model)

    @functools.cached_property
    def _scores(self) -> dict[str, Tensor]:
        request = self.request
        criterion = "l1" if request.criterion == "repair" else request.criterion
        scores = weight_scores(
            self.dense, self.weights, criterion, self.source, request.output, request.samples
        )
        return {path: self._earlier_first(path, values) for path, values in scores.items()}

    def _earlier_first(self, path: str, scores: Tensor) -> Tensor:
        """What an earlier mask removed counts towards the amount, and never comes back."""
        return (
            scores.masked_fill(current(self.dense, path) == 0, -torch.inf) if path in self.earlier else scores
        )

    def _keep(self, path: str, share: float, scores: Tensor) -> Tensor:
        pattern = self.request.pattern
        if pattern.m:
            return keep_n_of_m(scores, pattern.n, pattern.m, input_axis(owner(self.dense, path)[0]))
        return keep_share(scores, share)

    def _by_method(self, shares: dict[str, float], amount: Amount | None) -> dict[str, Tensor]:
        method, weights = (
            self.request.criterion,
            {path: current(self.dense, path).detach() for path in shares},
        )
        if self.request.scope == "layer":
            return {
                p: method_mask(method, w, None if amount is None else shares[p]) for p, w in weights.items()
            }
        mask = method_mask(method, torch.cat([weight.flatten() for weight in weights.values()]), amount)  # type: ignore[arg-type]
        pieces = mask.split([weight.numel() for weight in weights.values()])
        return {path: piece.view(weights[path].shape) for path, piece in zip(weights, pieces, strict=True)}

    @functools.cached_property
    def _statistics(self) -> tuple[Refit, dict[str, list[float]]]:
        """The calibration, and for a global ranking each layer's output error at a few amounts."""
        assert self.source is not None
        request, ranked = self.request, self.request.scope == "global" and not self.request.pattern.m
        calibration = Calibration(self.dense, self.source, request.samples, request.output, None)
        refit = Refit(calibration)
        layers = [name for name in self.weights.values() if name in refit.layers]
        calibration.gather(layers, [name for name in layers if ranked or not refit.sequential(name)])
        probed, changes = list(calibration.moments) if ranked else [], []
        for name in probed:
            regression, weight = refit.regression(name), precise(calibration.matrices[name].weight())
            solver = Sparsifier(regression.hessian, calibration.metric(name))
            for amount in PROBED_AMOUNTS:
                sparse, _ = solver.solve(weight, functools.partial(keep_share, amount=amount), _PROBE_STEPS)
                changes.append({name: calibration.effect(name, sparse - weight, regression.x_mean)})
        errors = iter(calibration.probe(changes))
        return refit, {weight_path(name): [next(errors) for _ in PROBED_AMOUNTS] for name in probed}

    def _repaired(self, pruned: nn.Module, shares: dict[str, float]) -> dict[str, Tensor]:
        refit, errors = self._statistics
        calibration = refit.calibration
        if errors:
            weights = {path: current(self.dense, path) for path in errors}
            shares = shares | spread_amount(weights, errors, max(shares.values()))
        fitted = {
            self.weights[path]: share
            for path, share in shares.items()
            if self.weights[path] in calibration.reached
        }
        fitted = {name: share for name, share in fitted.items() if share or self.request.pattern.m}
        rest = {path: share for path, share in shares.items() if self.weights[path] not in fitted}
        masks = {path: self._keep(path, share, self._scores[path]) for path, share in rest.items()}

        def solver(name: str, regression: Regression, _old: Tensor) -> Callable[[Tensor], Tensor]:
            matrix, path = calibration.matrices[name], weight_path(name)
            sparsifier = Sparsifier(regression.hessian, calibration.metric(name))

            def keep(scores: Tensor) -> Tensor:
                return matrix.fold(
                    self._keep(path, fitted[name], self._earlier_first(path, matrix.unfold(scores)))
                )

            def nearest(target: Tensor) -> Tensor:
                weight, mask = sparsifier.solve(target, keep)
                masks[path] = matrix.unfold(mask)
                return weight

            return nearest

        solvers = {name: functools.partial(solver, name) for name in fitted}
        for name in fitted:
            if not refit.sequential(name):
                regression, weight = refit.regression(name), precise(calibration.matrices[name].weight())
                refit.store(pruned, name, solvers[name](regression, weight)(weight), regression.x_mean)
        if layers := dict.fromkeys(filter(refit.sequential, fitted)):
            assert isinstance(pruned, Network)
            work = sum(step_macs(*calibration.matrices[name].weight().shape) for name in layers)
            thorough = work <= _THOROUGH_STEP_MACS
            with progress("Repairing", 1.0, self.request.progress) as update:
                refit.run(
                    pruned, layers, calibration.batches, solvers=solvers, thorough=thorough, update=update
                )
        return masks

    def _report(self, masks: dict[str, Tensor]) -> None:
        removed = sum(mask.numel() - int(mask.sum()) for mask in masks.values())
        total = sum(mask.numel() for mask in masks.values())
        say(f"Masked {removed:,} of the {total:,} weights in {len(masks)} layers.")
        if m := self.request.pattern.m:
            possible = selected_weights(self.dense, self.request.selection, Pattern())
            if left := [name for path, name in possible.items() if path not in masks]:
                say(f"Left dense, as their inputs are no multiple of {m}: {', '.join(left)}.")
        say(SIZE_NOT_TIME)
