"""Handing a masked result back in the user's own class."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from netslim.graph import copy_of
from netslim.pruning.masks import attach, masks_of


@torch.no_grad()
def masked_copy(
    model: nn.Module, dense: nn.Module, pruned: nn.Module, masks: Mapping[str, Tensor]
) -> nn.Module:
    """A copy of `model` with the values and masks of `pruned`, an edited copy of its captured form `dense`.

    Where capture cut a weight into several layers, there is no way back, and the result is `pruned`.
    """
    result = copy_of(model)
    own, before, after = result.state_dict(), dense.state_dict(), pruned.state_dict()
    moved = {}
    for path, value in after.items():
        if path in masks or not torch.equal(value, before[path]):
            turns = (lambda x: x, lambda x: x.t() if x.dim() == 2 else x)  # some layers store the transpose
            turn = next(
                (turn for turn in turns if path in own and torch.equal(turn(before[path]), own[path])), None
            )
            if turn is None:
                result, moved = pruned, dict(masks)
                break
            own[path].copy_(turn(value))
            if path in masks:
                moved[path] = turn(masks[path])
    shapes = {path: value.shape for path, value in result.named_parameters(remove_duplicate=False)}
    with torch.enable_grad():
        attach(
            result, {path: mask for path, mask in masks_of(model).items() if shapes.get(path) == mask.shape}
        )
        attach(result, moved)
    return result
