"""Rewrites that remove whole operators and keep the function in eval mode. They edit a network in place."""

import collections

import torch
from torch import fx, nn

from netslim.graph.network import Network
from netslim.graph.nodes import like, named_arguments, operator_name
from netslim.graph.sizes import shape
from netslim.graph.units import doubles

_KEEP_SIGN = ("slice", "index_select", "cat", "reshape", "flatten", "max_pool2d", "avg_pool2d", "pad")


def remove_needless_relus(network: Network) -> None:
    """A dropped residual block leaves its ReLU behind, on a tensor that cannot be negative."""
    non_negative: set[fx.Node] = set()
    for node in list(network.graph.nodes):
        name = operator_name(node)
        if node.meta.get("mutable") or not name:
            continue
        inputs = node.args[0] if name == "cat" else node.args[:1]
        if name == "relu" and node.args[0] in non_negative:
            node.replace_all_uses_with(node.all_input_nodes[0])
            network.graph.erase_node(node)
        elif name == "relu" or (
            name in _KEEP_SIGN and non_negative.issuperset(inputs) and not named_arguments(node).get("value")
        ):
            non_negative.add(node)
    network.recompile()


@torch.no_grad()
def fold_batch_norms(network: Network) -> None:
    """Merge each batch norm into the convolution or linear layer that feeds it and nothing else."""
    calls = collections.Counter(node.target for node in network.graph.nodes)
    for node in list(network.graph.find_nodes(op="call_module")):
        norm, source = network.part(node), node.args[0]
        if not (isinstance(norm, nn.modules.batchnorm._BatchNorm) and norm.track_running_stats):
            continue
        layer = network.part(source) if source.op == "call_module" else None
        if (
            not isinstance(layer, nn.Linear | nn.modules.conv._ConvNd)
            or len(shape(node)) != layer.weight.dim()
        ):
            continue
        if len(source.users) > 1 or calls[source.target] > 1 or calls[f"{source.target}.weight"]:
            continue
        _fold(layer, norm)
        node.replace_all_uses_with(source)
        network.graph.erase_node(node)
        calls[node.target] -= 1
        if not (calls[node.target] or calls[f"{node.target}.weight"] or calls[f"{node.target}.bias"]):
            owner, _, name = node.target.rpartition(".")
            # A placeholder stays, so that later indices do too.
            rest = nn.ModuleDict(dict(norm.named_children())) if norm._modules else nn.Identity()
            network.get_submodule(owner)._modules[name] = rest
    network.recompile()


def _fold(layer: nn.Linear | nn.modules.conv._ConvNd, norm: nn.modules.batchnorm._BatchNorm) -> None:
    assert norm.running_mean is not None and norm.running_var is not None
    scale = (doubles(norm.running_var) + norm.eps).rsqrt() * (
        1 if norm.weight is None else doubles(norm.weight)
    )
    shift = (0 if layer.bias is None else doubles(layer.bias)) - doubles(norm.running_mean)
    weight, groups = doubles(layer.weight), getattr(layer, "groups", 1)
    rows = (
        scale.view(groups, 1, -1, 1) if getattr(layer, "transposed", False) else scale.view(groups, -1, 1, 1)
    )
    scaled = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1) * rows
    layer.weight = like(layer.weight, scaled.view(weight.shape))
    layer.bias = like(layer.weight, shift * scale + (0 if norm.bias is None else doubles(norm.bias)))
