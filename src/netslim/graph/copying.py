"""A private copy of a user's model, with every reparametrisation turned into plain weights."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from netslim.calls import unwrapped
from netslim.errors import NetslimError, brief


def copy_of(model: nn.Module) -> nn.Module:
    """A deep copy in eval mode, with masks, weight norm and parametrizations baked in."""
    if not isinstance(model, nn.Module):
        raise NetslimError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    if isinstance(model := unwrapped(model), torch.jit.ScriptModule):
        raise NetslimError(
            "The model is TorchScript, which cannot be edited. Pass the module that was scripted."
        )
    # A masked weight is a computed tensor, and deepcopy refuses those.
    computed = {
        id(value): value.detach()
        for layer in model.modules()
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        model = copy.deepcopy(model, computed).eval()
    except (TypeError, RuntimeError) as error:
        raise NetslimError(
            f"{type(model).__name__} cannot be copied: {brief(error)}. Remove that attribute from the model."
        ) from error
    for layer in list(model.modules()):
        _bake(layer)
    return model


@torch.no_grad()
def _bake(layer: nn.Module) -> None:
    for key, hook in list(layer._forward_pre_hooks.items()):
        if isinstance(hook, prune.BasePruningMethod):
            # `hook.remove` would write the mask into a weight that another layer may share.
            name = hook._tensor_name
            weight = hook.apply_mask(layer)
            trains = layer._parameters.pop(f"{name}_orig").requires_grad  # type: ignore[union-attr]
            del layer._buffers[f"{name}_mask"], layer.__dict__[name]
            layer.register_parameter(name, nn.Parameter(weight, trains))
        elif isinstance(hook, WeightNorm | SpectralNorm):
            hook.remove(layer)
        else:
            continue
        del layer._forward_pre_hooks[key]
    if parametrize.is_parametrized(layer):
        # `remove_parametrizations` edits the layer's class, which the copy shares with the original.
        weights = {
            name: nn.Parameter(getattr(layer, name), any(p.requires_grad for p in chain.parameters()))
            for name, chain in layer.parametrizations.items()  # type: ignore[operator, union-attr]
        }
        layer.__class__ = parametrize.type_before_parametrizations(layer)
        del layer.parametrizations
        for name, weight in weights.items():
            setattr(layer, name, weight)
