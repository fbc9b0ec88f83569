"""The classic criteria: each gives a score to every weight, and the lowest go."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod

from netslim.calls import Output, arguments, move_to, pick
from netslim.data import Source
from netslim.errors import NetslimError
from netslim.graph import Group
from netslim.graph.cost import WEIGHTED
from netslim.pruning.masks import current, owner
from netslim.training.losses import Task

Criterion = str | Callable[[Any], Tensor] | BasePruningMethod | type[BasePruningMethod]
NAMES = ("repair", "l1", "l2", "random", "taylor")
_TAYLOR_SAMPLES, _TAYLOR_BATCH = 512, 16


def is_method(criterion: object) -> bool:
    """Whether this is one of torch's pruning methods, as a class or an instance."""
    return issubclass(criterion if isinstance(criterion, type) else type(criterion), BasePruningMethod)


def method_mask(method: Any, weight: Tensor, amount: float | None) -> Tensor:
    """What a `BasePruningMethod` keeps. A class is given `amount`; an instance has its own."""
    if isinstance(method, type):
        signature = inspect.signature(method)
        options = {"amount": amount} if "amount" in signature.parameters and amount is not None else {}
        try:
            signature.bind(**options)
        except TypeError as error:
            raise NetslimError(f"criterion={method.__name__}: {error}. Pass an instance of it.") from error
        method = method(**options)
    return method.compute_mask(weight, torch.ones_like(weight)) != 0


def weight_scores(
    model: nn.Module,
    paths: Collection[str],
    criterion: Any,
    source: Source | None = None,
    output: Output = None,
    samples: int | None = None,
) -> dict[str, Tensor]:
    """Scores shaped like each weight. Those of a unit's weights add up to the unit's."""
    weights = {path: current(model, path).detach() for path in paths}
    if criterion == "taylor":
        assert source is not None
        return _taylor(model, paths, source.sample(samples or _TAYLOR_SAMPLES), output)
    if callable(criterion):
        return {path: _users(criterion, model, path, weight) for path, weight in weights.items()}
    score = {"l1": torch.abs, "l2": lambda weight: weight.double().square(), "random": torch.rand_like}[
        criterion
    ]
    return {path: score(weight) for path, weight in weights.items()}  # type: ignore[operator]


def by_channel(layer: Any, values: Tensor) -> Tensor:
    """Sum values shaped like the layer's weight, for each output channel."""
    if getattr(layer, "transposed", False):
        return values.unflatten(0, (layer.groups, -1)).transpose(1, 2).flatten(0, 1).flatten(1).sum(1)
    return values.sum(0) if isinstance(layer, nn.Embedding) else values.reshape(len(values), -1).sum(1)


def over_channels(layer: Any, values: Tensor, weight: Tensor) -> Tensor:
    """Spread one value for each output channel over the layer's weight."""
    if getattr(layer, "transposed", False):
        values = values.view(layer.groups, -1).repeat_interleave(len(weight) // layer.groups, 0)
    elif isinstance(layer, nn.Embedding):
        values = values[None]
    return values.view(*values.shape, *[1] * (weight.dim() - values.dim())).expand_as(weight)


def by_unit(model: nn.Module, group: Group, values: Callable[[str], Tensor]) -> Tensor:
    """Sum `values(path of a weight)` over all the rows that write each of the group's units."""

    def share(name: str, units: Tensor) -> Tensor:
        sums = by_channel(model.get_submodule(name), values(weight_path(name)))
        return sums.new_zeros(group.size + 1).index_add(0, units.to(sums.device) + 1, sums)[1:]

    return functools.reduce(torch.add, (share(name, units) for name, units in group.writers.items()))


def weight_path(layer: str, name: str = "weight") -> str:
    return f"{layer}.{name}" if layer else name


def _users(function: Callable[[Any], Any], model: nn.Module, path: str, weight: Tensor) -> Tensor:
    layer, _ = owner(model, path)
    scores = function(layer)
    channels = len(by_channel(layer, weight))
    if (
        not isinstance(scores, Tensor)
        or scores.shape not in (weight.shape, (channels,))
        or scores.isnan().any()
    ):
        found = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
        raise NetslimError(
            f"criterion gave {found} for {path}. Return a tensor without NaN, shaped like the weight, "
            f"{tuple(weight.shape)}, or with one score for each of its {channels} outputs."
        )
    scores = scores.detach().to(weight.device, torch.float64)
    per_weight = scores.shape == weight.shape
    return scores if per_weight else over_channels(layer, scores * channels / weight.numel(), weight)


def _taylor(model: nn.Module, paths: Collection[str], source: Source, output: Output) -> dict[str, Tensor]:
    """|weight x gradient| of the loss, summed over batches (Molchanov et al. 2019).

    Without labels, the gradient is that of a random direction in the outputs.
    """
    weights = {path: current(model, path).detach().requires_grad_() for path in paths}
    scores = {path: torch.zeros_like(weight, dtype=torch.float32) for path, weight in weights.items()}
    for batch in source.batches(_TAYLOR_BATCH):
        with torch.enable_grad():
            args, kwargs = arguments(move_to(model, batch.inputs))
            outputs = pick(
                torch.func.functional_call(model, weights, args, kwargs, tie_weights=False), output
            )
            labels = None if batch.labels is None else batch.labels.to(outputs.device)
            if labels is not None and (task := Task(outputs.detach(), labels)).has_loss:
                loss = task.loss(outputs, labels)
            else:
                loss = (outputs * torch.randn_like(outputs)).sum()
            gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        for (path, weight), gradient in zip(weights.items(), gradients, strict=True):
            scores[path] += (weight.detach() * gradient).abs()
    return scores


def prunable_weights(model: nn.Module) -> dict[str, str]:
    """The path of each weight matrix or kernel, and the name of its layer."""
    found = {}
    for name, layer in model.named_modules():
        if isinstance(layer, WEIGHTED):
            found[weight_path(name)] = name
        elif not isinstance(layer, nn.LayerNorm | nn.RMSNorm):
            for key, parameter in layer.named_parameters(recurse=False):
                if parameter.dim() > 1 and "weight" in key:
                    found[weight_path(name, key.removesuffix("_orig"))] = name
    return found
