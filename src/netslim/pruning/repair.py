"""Carrying out a choice: zero what goes, repair what stays, and shrink."""

import copy
import functools
from collections.abc import Callable, Collection

import torch
from torch import Tensor, fx

from netslim.graph import Network, shrink
from netslim.graph.blocks import calls_by_layer
from netslim.pruning.admm import Sparsifier
from netslim.pruning.choose import Choice
from netslim.pruning.criteria import weight_path
from netslim.pruning.eliminate import removal
from netslim.pruning.matrix import Matrix
from netslim.pruning.moments import Regression, precise
from netslim.pruning.refit import Refit, Solver
from netslim.pruning.survey import Survey


def apply(
    survey: Survey,
    choice: Choice,
    *,
    effort: float = 1.0,
    thorough: bool = False,
    update: Callable[[float], None] = lambda done: None,
) -> Network:
    """The smaller network, repaired and ready to train.

    `effort` is the share of the samples used. `thorough` leaves a seventh less error for half as much time
    again, which is worth it when no training follows.
    """
    small = shrink(zeroed(survey, choice, effort=effort, thorough=thorough, update=update), survey.example)
    for name in calls_by_layer(small):
        if name in choice.forms:
            choice.forms[name].rewrite(small, name)
    return small


def removed_inputs(survey: Survey, choice: Choice) -> dict[str, Tensor]:
    """For each layer that loses input channels, a mask of them."""
    gone: dict[str, Tensor] = {}
    for group, width in choice.widths.items():
        curve = survey.curves[group]
        for name, units in curve.group.readers.items():
            gone[name] = curve.removed(units, width) | gone.get(name, False)
    return {name: mask for name, mask in gone.items() if mask.any()}


@torch.no_grad()
def zeroed(
    survey: Survey,
    choice: Choice,
    *,
    effort: float = 1.0,
    thorough: bool = True,
    masked: Collection[str] = (),
    update: Callable[[float], None],
) -> Network:
    """A full-size copy in which nothing reads the removed units, and dropped branches give zero.

    The weights named in `masked` keep their zeros.
    """
    solvers: dict[str, Solver] = {
        name: _keeping_zeros for name in survey.costs if weight_path(name) in masked
    }
    solvers |= {name: functools.partial(_taking_form, survey, choice, name) for name in choice.forms}
    pruned, refit, gone = copy.deepcopy(survey.network), survey.refit, removed_inputs(survey, choice)
    for name, mask in gone.items():
        matrix = Matrix(pruned.get_submodule(name))
        weight, columns = precise(matrix.weight()), matrix.per_feature(mask)
        cut = weight.masked_fill(columns[:, None].to(weight.device), 0)
        if refit and name in refit.layers and not refit.sequential(name):
            regression = refit.regression(name)
            best = weight + removal(regression.inverse(), weight, columns)
            best = solvers[name](regression, cut)(best) if name in solvers else best
            refit.store(pruned, name, best, regression.x_mean)
        else:
            matrix.layer.weight.copy_(matrix.unfold(cut))
    dropped = [survey.blocks[name] for name in choice.dropped]
    for block in dropped:
        for parameter in pruned.get_submodule(block.last).parameters(recurse=False):
            parameter.zero_()
    if refit:
        idle = {node for block in dropped for node in block.nodes}
        layers = {
            name: ~gone[name] if name in gone else None
            for name in _disturbed(survey, refit, {*gone, *choice.forms}, idle)
        }
        batches = refit.calibration.batches[: max(round(effort * len(refit.calibration.batches)), 1)]
        refit.run(pruned, layers, batches, dropped=idle, solvers=solvers, thorough=thorough, update=update)
    for name, parameter in pruned.named_parameters():
        parameter.requires_grad_(name not in survey.frozen)
    return pruned


def _keeping_zeros(regression: Regression, old: Tensor) -> Callable[[Tensor], Tensor]:
    sparsifier = Sparsifier(regression.hessian, old.new_ones(len(old), 1, 1))
    return lambda target: sparsifier.solve(target, lambda _: old != 0)[0]


def _taking_form(
    survey: Survey, choice: Choice, name: str, regression: Regression, _old: Tensor
) -> Callable[[Tensor], Tensor]:
    assert survey.refit
    metric = survey.refit.calibration.metric(name)
    for group, width in choice.widths.items():
        curve = survey.curves[group]
        if choice.forms[name].rank and name in curve.group.writers:  # spend no rank on outputs that go
            scale = torch.where(curve.removed(curve.group.writers[name], width), 0.01, 1).to(metric)
            metric = metric * scale * scale[:, None]
    return choice.forms[name].fitter(regression.hessian, metric)


def _disturbed(survey: Survey, refit: Refit, gone: set[str], idle: set[str]) -> list[str]:
    """The layers to refit: those that lose weights, and those behind a change unless they are ignored."""
    changed: set[fx.Node] = set()
    layers = []
    for node in survey.network.graph.nodes:
        name = str(node.target) if node.op == "call_module" else ""
        if name in gone or node.name in idle or not changed.isdisjoint(node.all_input_nodes):
            changed.add(node)
            fits = node.name not in idle and refit.sequential(name)
            if fits and (name in gone or not survey.selection.ignores(name)):
                layers.append(name)
    return layers
