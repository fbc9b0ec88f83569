"""Masks that hold weights at zero, in the form of `torch.nn.utils.prune`: `weight_orig` and `weight_mask`.

Unlike torch's own, a model with these can be deep-copied after training, and they also hold in layers
whose weight is read without calling them, such as those inside `nn.MultiheadAttention`.
"""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from netslim.errors import NetslimError, brief

MASKED = "masked_weights"
"""The attribute of a model that names its masked tensors. A `.pt2` keeps it, and holds the zeros."""


class _Product(Tensor):
    """A masked weight. It is recomputed at each call, so a copy need not keep its gradient history."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


class _Mask(prune.BasePruningMethod):
    PRUNING_TYPE = "global"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask

    def apply_mask(self, module: nn.Module) -> Tensor:
        weight = super().apply_mask(module)
        return (
            weight.as_subclass(_Product)
            if weight.requires_grad and not torch.compiler.is_compiling()
            else weight
        )


def owner(model: nn.Module, path: str) -> tuple[nn.Module, str]:
    """The module that holds the tensor `path`, and its name there."""
    layer, _, name = path.rpartition(".")
    return model.get_submodule(layer), name


def current(model: nn.Module, path: str) -> Tensor:
    """A tensor's value now. The attribute of a masked layer is only as fresh as its last call."""
    layer, name = owner(model, path)
    if f"{name}_orig" in layer._parameters and f"{name}_mask" in layer._buffers:
        return getattr(layer, f"{name}_orig") * getattr(layer, f"{name}_mask")
    return getattr(layer, name)


def masks_of(model: nn.Module) -> dict[str, Tensor]:
    """Every attached mask, by the path of its tensor, such as `conv1.weight`. True marks what stays."""
    return {
        f"{prefix}.{hook._tensor_name}".lstrip("."): getattr(layer, f"{hook._tensor_name}_mask") != 0
        for prefix, layer in model.named_modules()
        for hook in _hooks(layer)
    }


def attach(model: nn.Module, masks: Mapping[str, Tensor]) -> None:
    """Mask these tensors of `model` in place. What an earlier mask removed stays removed."""
    for path, mask in masks.items():
        layer, name = owner(model, path)
        if parametrize.is_parametrized(layer, name):
            raise NetslimError(f"{path} is computed by a parametrization. Remove that, or ignore= the layer.")
        if not any(hook._tensor_name == name for hook in _hooks(layer)):
            _Mask.apply(layer, name)
        held = getattr(layer, f"{name}_mask")
        held.mul_(mask.to(held))
    if masks and _refresh not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_refresh)
        model.register_load_state_dict_post_hook(_refresh)
    if masks:
        setattr(model, MASKED, list(masks_of(model)))
        _refresh(model)


@torch.enable_grad()
def reattach(model: nn.Module, paths: Iterable[str] | None = None) -> nn.Module:
    """Give a model whose masks were baked in, as by saving, those masks back from its zeros."""
    held = dict(model.named_parameters(remove_duplicate=False))
    paths = getattr(model, MASKED, ()) if paths is None else paths
    attach(model, {path: held[path] != 0 for path in paths if path in held and not held[path].all()})
    return model


def load_masked(model: nn.Module, state: Mapping[str, Tensor]) -> nn.Module:
    """Load the `state_dict()` of a masked model into a freshly built one, masks included."""
    paths = [key.removesuffix("_orig") for key in state if key.endswith("_orig")]
    try:
        attach(model, {path: torch.ones(()) for path in paths if f"{path}_mask" in state})
        model.load_state_dict(state)
    except (AttributeError, RuntimeError) as error:
        raise NetslimError(
            f"The state does not fit the model: {brief(error)}. Build the same network."
        ) from error
    return model


def make_permanent(model: nn.Module) -> nn.Module:
    """Write every mask's zeros into plain weights and remove the masks, in place. Returns `model`."""
    tied = tied_parameters(model)
    for path in masks_of(model):
        layer, name = owner(model, path)
        if (weight := getattr(layer, f"{name}_orig")) in tied:  # the other user keeps the whole weight
            setattr(layer, f"{name}_orig", nn.Parameter(weight.detach().clone(), weight.requires_grad))
        with torch.no_grad():
            prune.remove(layer, name)
    for module in model.modules():
        vars(module).pop(MASKED, None)
        for hooks in (module._forward_pre_hooks, module._load_state_dict_post_hooks):
            for key in [key for key, hook in hooks.items() if hook is _refresh]:
                del hooks[key]
    return model


def tied_parameters(model: nn.Module) -> set[Tensor]:
    """The parameters that more than one module holds."""
    uses = collections.Counter(p for layer in model.modules() for p in layer.parameters(recurse=False))
    return {parameter for parameter, count in uses.items() if count > 1}


def _hooks(layer: nn.Module) -> list[Any]:
    return [hook for hook in layer._forward_pre_hooks.values() if isinstance(hook, prune.BasePruningMethod)]


def _refresh(model: nn.Module, *_: Any) -> None:
    for layer in model.modules():
        for hook in _hooks(layer):
            hook(layer, ())
