"""What each structured move would cost in output error. One survey serves any number of targets."""

import copy
import dataclasses
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from netslim.calls import Inputs, Output, seeded
from netslim.data import Source
from netslim.graph import Group, Network, groups
from netslim.graph.blocks import Block, blocks
from netslim.graph.cost import LayerCost
from netslim.graph.sizes import shape
from netslim.pruning.calibration import Calibration, Effect
from netslim.pruning.eliminate import Reader, eliminate, removal
from netslim.pruning.forms import Form, losses, offered
from netslim.pruning.matrix import MAX_FEATURES
from netslim.pruning.moments import precise
from netslim.pruning.refit import Refit
from netslim.pruning.selection import Layers, Selection
from netslim.training.heap import trimmed

STRUCTURES = ("channels", "feedforward", "heads", "blocks")
FORMS = ("ranks", "kernels")
"""Further structures, which replace a layer by cheaper ones."""

_PROBED_SHARES = (0.2, 0.5, 0.8)
_WORTH_A_FORM = 0.01  # of the MACs or the parameters


@dataclasses.dataclass
class Curve:
    """A group's units in the order they go, and the error at every width."""

    group: Group
    order: Tensor
    errors: Tensor
    """`errors[k]` is for the first k units of `order` removed, from 0 to all of them."""

    def removed(self, units: Tensor, width: int) -> Tensor:
        """Which of a layer's channels, labelled by `units`, are gone at this width."""
        return torch.isin(units, self.order[: self.group.size - width])


@dataclasses.dataclass
class Survey:
    """Errors are squared output errors as shares of the outputs' variance, and roughly add."""

    network: Network
    example: Inputs
    costs: dict[str, LayerCost]
    selection: Selection
    curves: dict[str, Curve]
    blocks: dict[str, Block]
    block_errors: dict[str, float]
    frozen: frozenset[str] = frozenset()
    """The parameters that did not train in the original."""
    refit: Refit | None = None
    """None when the order came from a criterion that does not repair."""
    forms: dict[str, list[Form]] = dataclasses.field(default_factory=dict)


def frozen(model: nn.Module) -> frozenset[str]:
    return frozenset(name for name, parameter in model.named_parameters() if not parameter.requires_grad)


def prunable(
    network: Network, structures: Collection[str], selection: Selection
) -> tuple[list[Group], list[Block]]:
    """The groups and blocks of these structures. A layer selects the groups that it writes."""
    residual = blocks(network)

    def wanted(group: Group) -> bool:
        layers = {*group.writers, *group.readers}
        if group.kind in structures:
            return True
        dense = all(isinstance(network.get_submodule(name), nn.Linear) for name in layers)
        inner = any(layers <= set(block.layers) for block in residual)
        return "feedforward" in structures and group.kind == "channels" and dense and inner

    def selected(names: Collection[str], also: Collection[str] = ()) -> bool:
        return any(name in selection for name in names) and not any(map(selection.ignores, (*names, *also)))

    whole = groups(network) if set(structures) - {"blocks"} else []
    narrowed = [part for group in whole for part in _by_writers(group)]
    return (
        [g for g in narrowed if g.size > 1 and g.readers and wanted(g) and selected(g.writers, g.norms)],
        [block for block in residual if "blocks" in structures and selected(block.layers)],
    )


def _by_writers(group: Group) -> list[Group]:
    """Split a group into sets of units with the same writers, as where a shortcut pads a stream wider.

    A share of each set is then that share of every layer, and none can be emptied.
    """
    written = torch.stack(
        [torch.isin(torch.arange(group.size), units) for units in group.writers.values()], 1
    )
    kinds, kind_of = written.unique(dim=0, return_inverse=True)
    parts: dict[str, Group] = {}
    for kind in range(len(kinds)):
        member = kind_of == kind
        renumbered = torch.cat([(member.cumsum(0) - 1).where(member, -1), torch.tensor([-1])])
        maps = [
            {name: renumbered[units] for name, units in layers.items() if (renumbered[units] >= 0).any()}
            for layers in (group.writers, group.readers, group.norms)
        ]
        name = next(iter(maps[0]))
        name = f"{name}[{kind}]" if name in parts else name
        parts[name] = Group(name, group.kind, int(member.sum()), *maps)
    return list(parts.values())


def survey(
    network: Network,
    source: Source,
    *,
    structures: Collection[str] = STRUCTURES,
    ignore: Layers | Selection = None,
    output: Output = None,
    samples: int | None = None,
    deadline: float | None = None,
    seed: int = 0,
) -> Survey:
    """Calibrate once, on `network`'s device, and predict the error of every width and dropped block.

    `samples` defaults to between 512 and 8,192, more for cheaper models. With a `deadline`, a
    `time.monotonic()`, fewer are used if time is short; each group is solved in any case.
    """
    selection = ignore if isinstance(ignore, Selection) else Selection.of(network, ignore=ignore)
    narrowed, residual = prunable(network, structures, selection)
    with seeded(seed), torch.no_grad():
        calibration = Calibration(copy.deepcopy(network), source, samples, output, deadline)
        narrowed = [
            group for group in narrowed if all(name in calibration.matrices for name in group.readers)
        ]
        last_use = {name: group for group in narrowed for name in group.readers}
        refit, curves, changes = Refit(calibration), [], []
        kinds = _kinds_of_forms(refit, structures, selection)
        calibration.gather({*last_use, *kinds}, {*last_use, *kinds})
        weighed, form_changes = _weigh(refit, kinds, last_use)
        solved: dict[str, tuple[Tensor, Tensor]] = {}
        for group in trimmed(narrowed):
            for name in group.readers.keys() - solved.keys():
                regression = refit.regression(name)
                solved[name] = regression.inverse(), regression.x_mean
            curves.append(_curve(calibration, group, solved))
            changes += [_narrowing(calibration, curves[-1], count, solved) for count in _probed(group)]
            for name in [name for name in group.readers if last_use[name] is group]:
                del solved[name]
                if refit.sequential(name):
                    del calibration.moments[name]
        drops = [{block.last: _dropping(network.get_submodule(block.last))} for block in residual]
        errors = iter(calibration.probe(form_changes + changes + drops))
    forms: dict[str, list[Form]] = {}
    for name, kind, lost in weighed:
        scale = next(errors) / max(lost[0], 1e-300)
        forms.setdefault(name, []).extend(
            dataclasses.replace(form, error=scale * x) for form, x in zip(kind, lost, strict=True)
        )
    for curve in curves:
        counts = _probed(curve.group)
        scales = [next(errors) / max(float(curve.errors[count]), 1e-300) for count in counts]
        by_count = torch.from_numpy(np.interp(np.arange(len(curve.errors)), counts, scales))
        curve.errors = (curve.errors * by_count).cummax(0).values
    return Survey(
        calibration.model,  # type: ignore[arg-type]
        calibration.example,
        calibration.costs,
        selection,
        {curve.group.name: curve for curve in curves},
        {block.name: block for block in residual},
        {block.name: next(errors) for block in residual},
        frozen(network),
        refit,
        forms,
    )


def _kinds_of_forms(
    refit: Refit, structures: Collection[str], selection: Selection
) -> dict[str, list[list[Form]]]:
    costs, kinds = refit.calibration.costs, {}
    totals = {key: sum(getattr(cost, key) for cost in costs.values()) for key in ("macs", "parameters")}
    for name, matrix in refit.calibration.matrices.items():
        large = any(getattr(costs[name], key) > _WORTH_A_FORM * total for key, total in totals.items())
        if large and name in selection and refit.sequential(name) and matrix.outputs <= MAX_FEATURES:
            kinds[name] = offered(matrix, shape(refit.calls[name][0].all_input_nodes[0]), structures)
    return {name: found for name, found in kinds.items() if found}


def _weigh(
    refit: Refit, kinds: dict[str, list[list[Form]]], readers: Collection[str]
) -> tuple[list[tuple[str, list[Form], list[float]]], list[dict[str, Effect]]]:
    """For each layer and kind of form: what each form loses in the layer, and a change to probe."""
    calibration, weighed, changes = refit.calibration, [], []
    for name in trimmed([name for name in kinds if name in calibration.reached]):
        regression, weight = refit.regression(name), precise(calibration.matrices[name].weight())
        for kind in kinds[name]:
            lost, change = losses(kind, weight, regression.hessian, calibration.metric(name))
            weighed.append((name, kind, lost))
            changes.append({name: calibration.effect(name, change, regression.x_mean)})
        if name not in readers:
            del calibration.moments[name]
    return weighed, changes


def _probed(group: Group) -> Sequence[int]:
    return sorted({min(max(round(share * group.size), 1), group.size - 1) for share in _PROBED_SHARES})


def _curve(calibration: Calibration, group: Group, solved: dict[str, tuple[Tensor, Tensor]]) -> Curve:
    readers = []
    for name, units in group.readers.items():
        matrix, metric = calibration.matrices[name], calibration.metric(name)
        root, weight = torch.linalg.cholesky(metric), precise(matrix.weight()).mT
        weight = weight * root if metric.shape[-1] == 1 else weight @ root
        parts = zip(matrix.per_feature(units), solved[name][0], weight, strict=True)
        readers += [Reader.of(*part) for part in parts if (part[0] >= 0).any()]
    order, added = eliminate(readers, group.size)
    return Curve(group, order, torch.cat([added.new_zeros(1), added.cumsum(0)]))


def _narrowing(
    calibration: Calibration, curve: Curve, count: int, solved: dict[str, tuple[Tensor, Tensor]]
) -> dict[str, Effect]:
    effects = {}
    for name, units in curve.group.readers.items():
        matrix, (inverse, x_mean) = calibration.matrices[name], solved[name]
        gone = matrix.per_feature(curve.removed(units, curve.group.size - count))
        if gone.any():
            effects[name] = calibration.effect(name, removal(inverse, precise(matrix.weight()), gone), x_mean)
    return effects


def _dropping(last: nn.Module) -> Effect:
    """The next layers' intercepts take up a branch's mean, so only the rest is lost."""

    def effect(_x: Tensor, y: Tensor) -> Tensor:
        channels = y.dim() - 1 if isinstance(last, nn.Linear | nn.LayerNorm) else 1
        return y.mean([axis for axis in range(y.dim()) if axis != channels], keepdim=True) - y

    return effect
