"""Pruning channels, heads and blocks: from the user's amounts to a choice, and on to a model."""

import contextlib
import functools
import itertools
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from netslim.calls import Inputs, call, move_to
from netslim.data import Source
from netslim.display import progress
from netslim.errors import NetslimError
from netslim.graph import Group, capture, shrink
from netslim.graph.cost import WEIGHTED, layer_costs
from netslim.pruning.choose import Choice, choose, least_share, unit_step
from netslim.pruning.criteria import (
    by_unit,
    is_method,
    method_mask,
    over_channels,
    weight_path,
    weight_scores,
)
from netslim.pruning.masks import current, masks_of, reattach
from netslim.pruning.matrix import Matrix
from netslim.pruning.ranking import keep_globally
from netslim.pruning.repair import removed_inputs, zeroed
from netslim.pruning.request import Amount, Request, amounts_by_layer
from netslim.pruning.survey import Curve, Survey, frozen, prunable, survey
from netslim.pruning.transfer import masked_copy

_FIXED = "its outputs reach the model's, are normalised together, or meet an unknown operator"


class StructuredPruner:
    """Captures and ranks once, then prunes to any amount."""

    def __init__(self, model: nn.Module, source: Source | None, example: Inputs, request: Request) -> None:
        self.model, self.source, self.example, self.request = model, source, example, request
        self.network = capture(model, example)
        self.groups, self.blocks = prunable(self.network, request.pattern.structures, request.selection)
        if not self.groups and not self.blocks:
            raise NetslimError(
                f"The model has no {' or '.join(request.pattern.structures)} to remove. Check include= "
                f"and ignore=; a layer also keeps its width if {_FIXED}."
            )

    def __call__(self, amount: Amount | None, keep_macs: float | None = None) -> nn.Module:
        request = self.request
        if is_method(request.criterion):
            ranked, choice = self._by_method(amount)
        elif keep_macs is not None:
            if (least := least_share(self._by_criterion("l1"), request.multiple)) > keep_macs:
                raise NetslimError(
                    f"keep_macs={keep_macs} cannot be met: with the selected layers at their narrowest, "
                    f"{least:.1%} of the MACs are left. Keep more, or prune more layers or patterns."
                )
            ranked, choice = self._ranked, choose(self._ranked, None, keep_macs, request.multiple)
        else:
            assert amount is not None
            shares = self._shares(amount)
            ranked, choice = self._ranked, self._by_amount(shares, amount)
        earlier = list(masks_of(self.model))
        with progress("Repairing", 1.0, request.progress) as update:
            pruned = zeroed(ranked, choice, masked=earlier, update=update)
        if not request.shrink:
            return self._masked(ranked, choice, pruned)
        return reattach(shrink(pruned, self.example), earlier)

    @functools.cached_property
    def _ranked(self) -> Survey:
        request = self.request
        if request.criterion != "repair":
            return self._by_criterion(request.criterion)
        assert self.source is not None
        with progress("Calibrating", None, request.progress):
            return survey(
                self.network,
                self.source,
                structures=request.pattern.structures,
                ignore=request.selection,
                output=request.output,
                samples=request.samples,
                seed=request.seed,
            )

    def _by_criterion(self, criterion: object) -> Survey:
        network, request = self.network, self.request
        weighted = {name for name, layer in network.named_modules() if isinstance(layer, WEIGHTED)}
        closing = {
            block.name: [name for name in block.layers if name in weighted][-1:] for block in self.blocks
        }
        names = itertools.chain(*(group.writers for group in self.groups), *closing.values())
        paths = list(dict.fromkeys(map(weight_path, names)))
        scores = weight_scores(network, paths, criterion, self.source, request.output, request.samples)
        units = {
            group.name: by_unit(network, group, lambda path: scores[path].double()).cpu()
            for group in self.groups
        }
        strength = {
            block: sum(float(scores[weight_path(n)].mean()) for n in ns) for block, ns in closing.items()
        }
        return self._from_scores(units, strength)

    def _from_scores(self, units: Mapping[str, Tensor], strength: Mapping[str, float]) -> Survey:
        """Scores of different layers compare only after dividing each by its layer's mean."""
        curves = {}
        for group in self.groups:
            scores, order = units[group.name].sort(stable=True)
            scores = scores - scores[0].clamp(max=0)
            errors = (scores / scores.mean().clamp(min=1e-300)).cumsum(0)
            curves[group.name] = Curve(group, order, torch.cat([errors.new_zeros(1), errors]))
        costs = layer_costs(self.network, self.example)
        typical = sum(map(abs, strength.values())) / max(len(strength), 1) or 1.0
        # A block of typical strength weighs as much as all its units.
        size = {b.name: sum(costs[name].outputs for name in b.layers if name in costs) for b in self.blocks}
        errors_by_block = {
            name: value / typical * sum(size.values()) / len(size) for name, value in strength.items()
        }
        blocks = {block.name: block for block in self.blocks}
        selection = self.request.selection
        return Survey(
            self.network,
            self.example,
            costs,
            selection,
            curves,
            blocks,
            errors_by_block,
            frozen(self.network),
        )

    def _by_method(self, amount: Amount | None) -> tuple[Survey, Choice]:
        """A unit goes when the method masks most of the weights that write it."""
        shares, kept = {} if amount is None else self._shares(amount), {}
        for group in self.groups:
            share = None if amount is None else shares.get(group.name, 0.0)

            def mask(path: str, share: float | None = share) -> Tensor:
                return method_mask(
                    self.request.criterion, current(self.network, path).detach(), share
                ).double()

            weights = by_unit(self.network, group, lambda path: torch.ones_like(current(self.network, path)))
            kept[group.name] = (by_unit(self.network, group, mask) / weights).cpu()
        ranked = self._from_scores(kept, {})
        widths = {
            name: self._rounded(ranked.curves[name], round(float(alive.sum())))
            for name, alive in kept.items()
        }
        return ranked, Choice(widths)

    def _shares(self, amount: Amount) -> dict[str, float]:
        writers = [name for group in self.groups for name in group.writers]
        by_layer, shares = amounts_by_layer(self.model, amount, writers, _FIXED), {}
        for group in self.groups:
            given = {name: by_layer[name] for name in group.writers if name in by_layer}
            if len(set(given.values())) > 1:
                raise NetslimError(
                    f"amount: these layers write the same channels, but got {given}. Give them one."
                )
            if given:
                shares[group.name] = next(iter(given.values()))
        return shares

    def _by_amount(self, shares: dict[str, float], amount: Amount) -> Choice:
        ranked = self._ranked
        curves = {name: curve for name, curve in ranked.curves.items() if name in shares}
        if self.request.scope == "global" and curves:
            marginal = {name: curve.errors.diff().cummax(0).values for name, curve in curves.items()}
            widths = {
                name: int(mask.sum()) for name, mask in keep_globally(marginal, max(shares.values())).items()
            }
        else:
            widths = {
                name: curve.group.size - round(shares[name] * curve.group.size)
                for name, curve in curves.items()
            }
        weakest = sorted(ranked.block_errors, key=ranked.block_errors.__getitem__)
        dropped = () if isinstance(amount, Mapping) else tuple(weakest[: round(amount * len(weakest))])
        return Choice({name: self._rounded(curves[name], width) for name, width in widths.items()}, dropped)

    def _rounded(self, curve: Curve, width: int) -> int:
        step, size = unit_step(curve, self.request.multiple), curve.group.size
        return size if width >= size else min(max(int(width / step + 0.5), 1) * step, size)

    def _masked(self, ranked: Survey, choice: Choice, pruned: nn.Module) -> nn.Module:
        """Mask the rows that write removed units, as torch does, and columns only where a signal is left."""
        masks: dict[str, Tensor] = {}
        for name, width in choice.widths.items():
            curve = ranked.curves[name]
            for path, mask in unit_masks(
                pruned, curve.group, curve.order[: curve.group.size - width]
            ).items():
                masks[path] = mask & masks.get(path, True)
        for last in (ranked.blocks[name].last for name in choice.dropped):
            for key, parameter in pruned.get_submodule(last).named_parameters(recurse=False):
                masks[weight_path(last, key)] = torch.zeros_like(parameter, dtype=torch.bool)
        for path, mask in masks.items():
            current(pruned, path).mul_(mask)
        gone = removed_inputs(ranked, choice)
        fed = _still_fed(pruned, self.example, gone)
        for name, mask in gone.items():
            matrix, path = Matrix(pruned.get_submodule(name)), weight_path(name)
            columns = matrix.unfold(matrix.per_feature(mask)[:, None].expand_as(matrix.weight()))
            columns = columns.to(matrix.layer.weight.device)
            if name in fed:
                masks[path] = ~columns & masks.get(path, True)
            else:
                matrix.layer.weight[columns] = current(self.network, path)[columns]
        return masked_copy(self.model, self.network, pruned, masks)


def unit_masks(model: nn.Module, group: Group, removed: Tensor) -> dict[str, Tensor]:
    """Masks for the rows, biases and norm parameters that write the `removed` units."""
    masks = {}
    for name, units in (group.writers | group.norms).items():
        layer = model.get_submodule(name)
        for key in ("weight", "bias"):
            if (value := getattr(layer, key, None)) is not None:
                kept = ~torch.isin(units, removed).to(value.device)
                masks[weight_path(name, key)] = (
                    kept if value.dim() == 1 else over_channels(layer, kept, value)
                )
    return {path: mask for path, mask in masks.items() if not mask.all()}


def _still_fed(model: nn.Module, example: Inputs, gone: Mapping[str, Tensor]) -> set[str]:
    """The layers at which a removed input is not zero, as after a sigmoid or an added position."""
    fed = set()

    def look(name: str, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        if args[0].movedim(Matrix(layer).axis, -1)[..., gone[name]].any():
            fed.add(name)

    with contextlib.ExitStack() as stack:
        for name in gone:
            stack.enter_context(
                model.get_submodule(name).register_forward_pre_hook(functools.partial(look, name))
            )
        call(model, move_to(model, example))
    return fed
