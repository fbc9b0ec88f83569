"""What people hold in a variable called `model` that no verb could use as it is."""

import itertools
from collections.abc import Mapping
from typing import Any

from torch import fx, nn
from torch.export import ExportedProgram

from netslim import graph
from netslim.errors import NetslimError


def usable(model: Any) -> Any:
    """`model`, or the module of an exported program. Anything else that cannot be called is explained."""
    if isinstance(model, ExportedProgram):
        return graph.from_program(model)
    if isinstance(model, type):
        raise NetslimError(f"{model.__name__} is a class. Build the model, load its weights, and pass that.")
    if isinstance(model, Mapping):
        raise NetslimError(
            "The model is a dict of weights, which does not say what the network is. Build the network, call "
            "its load_state_dict, and pass it."
        )
    if isinstance(model, fx.GraphModule) and "eval" in vars(model):
        raise NetslimError(
            "An exported program's module() has no eval mode. Pass the program, or its .pt2 file."
        )
    held = (
        itertools.chain(model.named_parameters(), model.named_buffers())
        if isinstance(model, nn.Module)
        else ()
    )
    if name := next((name for name, tensor in held if tensor.is_meta), None):
        raise NetslimError(
            f"{name} is on the meta device, so it has no values. Load the whole model on the CPU or a GPU."
        )
    return model
