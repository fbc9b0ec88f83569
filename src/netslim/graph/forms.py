"""Cheaper forms of one layer, for weights that have been fitted to them. They edit a network in place."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from netslim.graph.network import Container, Network
from netslim.graph.nodes import like
from netslim.graph.sizes import shape, spec


@torch.no_grad()
def crop_kernel(network: Network, name: str, kernel: tuple[int, ...]) -> None:
    """Keep the middle of a convolution's kernel. It pads as much less, so its output keeps its size."""
    layer: Any = network.get_submodule(name)
    margins = [(old - new) // 2 for old, new in zip(layer.kernel_size, kernel, strict=True)]
    middle = [slice(margin, margin + size) for margin, size in zip(margins, kernel, strict=True)]
    padding = tuple(p - m * d for p, m, d in zip(layer.padding, margins, layer.dilation, strict=True))
    cropped = _resized(layer, layer.weight[(..., *middle)], layer.bias, padding=padding)
    for node in network.graph.find_nodes(op="call_module", target=name):
        read = spec(node.args[0])
        for axis in range(-len(kernel), 0):
            if (layer.kernel_size[axis] - kernel[axis]) % 2 and read.free(axis):  # only one end is cropped
                stride = layer.stride[axis]
                network.require(f"({read.sizes[axis]}) % {stride} == {read.shape[axis] % stride}")
    _replace(network, name, cropped)
    network.recompile()


@torch.no_grad()
def factor(network: Network, name: str, rank: int) -> None:
    """Replace a layer by `name.0`, with `rank` outputs, and `name.1`, which mixes them."""
    layer: Any = network.get_submodule(name)
    matrix = layer.weight.flatten(1).cpu().double()
    basis = torch.linalg.svd(matrix, full_matrices=False).U[:, :rank]
    # Turned at random, the inner channels get one range, which int8 needs.
    basis = basis @ torch.linalg.qr(torch.randn(basis.shape[1], basis.shape[1], dtype=basis.dtype)).Q
    taps = layer.weight.shape[2:]
    first = _resized(layer, (basis.T @ matrix).view(basis.shape[1], *layer.weight.shape[1:]), None)
    pointwise = {"stride": 1, "padding": 0, "dilation": 1}
    second = _resized(layer, basis.view(*basis.shape, *[1] * len(taps)), layer.bias, **pointwise)
    pair = Container()
    pair._modules.update({"0": first, "1": second})
    _replace(network, name, pair.train(layer.training))
    for node in list(network.graph.find_nodes(op="call_module", target=name)):
        with network.graph.inserting_before(node):
            inner = network.graph.call_module(f"{name}.0", node.args)
        axis = len(shape(node)) - 1 - len(taps)
        inner.meta = node.meta | {"spec": spec(node).resized({axis: basis.shape[1]})}
        with network.graph.inserting_before(node):
            outer: fx.Node = network.graph.call_module(f"{name}.1", (inner,))
        node.replace_all_uses_with(outer, propagate_meta=True)
        network.graph.erase_node(node)
    network.recompile()


def _resized(layer: Any, weight: Tensor, bias: Tensor | None, **changes: Any) -> nn.Module:
    """A layer of the same kind, with this weight."""
    if isinstance(layer, nn.Linear):
        new = nn.Linear(weight.shape[1], len(weight), False, "meta")
    else:
        settings = {key: getattr(layer, key) for key in ("stride", "padding", "dilation", "padding_mode")}
        sizes = weight.shape[1] * layer.groups, len(weight), tuple(weight.shape[2:])
        new = type(layer)(*sizes, groups=layer.groups, bias=False, device="meta", **settings | changes)
    new.weight, new.bias = like(layer.weight, weight), bias  # type: ignore[assignment]
    return new.train(layer.training)


def _replace(network: Network, name: str, layer: nn.Module) -> None:
    owner, _, leaf = name.rpartition(".")
    network.get_submodule(owner)._modules[leaf] = layer
