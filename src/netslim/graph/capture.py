"""From a user's model to a `Network`."""

import inspect

import torch
from torch import nn
from torch.export import ExportedProgram

from netslim.calls import Inputs, move_to, rebatch
from netslim.errors import NetslimError
from netslim.graph.lift import lift
from netslim.graph.network import Network, carry
from netslim.graph.nodes import operator_name
from netslim.graph.sizes import Spec, is_tensor, spec
from netslim.graph.tracing import conditions, exportable, trace
from netslim.graph.verify import compare, run


def capture(model: nn.Module, example: Inputs) -> Network:
    """A copy of `model` as a `Network` in eval mode, checked against the model on `example`."""
    return capture_copy(exportable(model), example)


def capture_copy(model: nn.Module, example: Inputs) -> Network:
    """`capture` for a model that is already `exportable`. The result shares its weights."""
    example = move_to(model, example)
    parameters = inspect.signature(model.forward).parameters.values()
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    defaults = {p.name: p.default for p in parameters if isinstance(p.default, bool | int | float | str)}
    if isinstance(model, Network):
        positional, defaults = list(model.interface.positional), model.interface.defaults

    def accept(program: ExportedProgram) -> Network:
        network = lift(program, positional, defaults)
        network.require(*conditions(program))
        carry(model, network)
        _compare(model, network, example)
        _refuse_single_samples_if_wrong(model, network, example)
        return network

    return trace(model, example, True, accept)


def precision(network: Network) -> torch.dtype:
    """The coarsest float type that the network computes in."""
    used = {spec(node).dtype for node in network.graph.nodes if is_tensor(node)}
    floats = [network._like.dtype, *(dtype for dtype in used if dtype.is_floating_point)]
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps)


def _compare(model: nn.Module, network: Network, inputs: Inputs) -> None:
    compare(run(model, inputs), run(network, inputs), precision(network))


def _refuse_single_samples_if_wrong(model: nn.Module, network: Network, example: Inputs) -> None:
    """After a bare `squeeze()`, Python sees another rank at batch size 1, and no condition records that."""
    first = next(leaf for _, leaf in network.interface.leaves if isinstance(leaf, Spec))
    if (
        any(operator_name(node) == "squeeze" for node in network.graph.nodes)
        and first.sizes
        and first.free(0)
    ):
        try:
            _compare(model, network, rebatch(example, 1))
        except (NetslimError, RuntimeError, IndexError, ValueError):
            network.require(f"{first.sizes[0]} != 1")
