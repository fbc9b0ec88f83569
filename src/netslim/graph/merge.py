"""Merging a pooling layer into the convolution before it, which then strides instead.

Unlike `simplify`, this changes the function, and the network needs training afterwards.
"""

import collections
import copy
import dataclasses
import re
from typing import Any

import torch
from torch import fx, nn

from netslim.graph.network import Network
from netslim.graph.nodes import like, named_arguments, operator_name
from netslim.graph.sizes import shape, spec

_ACTIVATIONS = (
    "relu",
    "relu6",
    "leaky_relu",
    "hardtanh",
    "hardswish",
    "elu",
    "gelu",
    "silu",
    "tanh",
    "sigmoid",
)


@dataclasses.dataclass(frozen=True)
class Pooled:
    """A convolution whose only use, after norms and activations, is a pool over tiles of size `window`."""

    chain: list[fx.Node]  # from the convolution to the pool's input
    pool: fx.Node
    window: tuple[int, ...]


def pooled_convolutions(network: Network) -> dict[str, Pooled]:
    """The convolutions that `merge_pool` accepts, by name."""
    calls = collections.Counter(node.target for node in network.graph.nodes)
    found = {}
    for pool in network.graph.nodes:
        if not (window := _tiles(pool)):
            continue
        chain = [pool.args[0]]
        while _elementwise(network, chain[0]):
            chain.insert(0, chain[0].args[0])
        layer = network.part(chain[0]) if chain[0].op == "call_module" else None
        if (
            isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d)
            and all(len(node.users) == 1 and not node.meta.get("mutable") for node in chain)
            and calls[chain[0].target] == 1
            and {*layer.stride, *layer.dilation} == {1}
            and len(window) == len(layer.stride)
            and (layer.padding != "same" or all(size % 2 for size in layer.kernel_size))
        ):
            found[str(chain[0].target)] = Pooled(chain, pool, window)
    return found


@torch.no_grad()
def merge_pool(network: Network, name: str) -> Network:
    """A copy in which this convolution computes each tile's mean directly, and the pool is gone.

    A k x k kernel and a 2 x 2 pool become one (k + 1) x (k + 1) kernel with stride 2: every later shape
    stays, and the layer writes a quarter as much.
    """
    network = copy.deepcopy(network)
    pooled = pooled_convolutions(network)[name]
    layer: Any = network.get_submodule(name)
    kernel = layer.weight
    for axis, size in enumerate(pooled.window, 2):
        after = [0, 0] * (kernel.dim() - 1 - axis)
        kernel = (
            sum(nn.functional.pad(kernel, [*after, shift, size - 1 - shift]) for shift in range(size)) / size
        )
    if layer.padding == "same":
        layer.padding = tuple(size // 2 for size in layer.kernel_size)
    layer.weight, layer.kernel_size, layer.stride = (
        like(layer.weight, kernel),
        kernel.shape[2:],
        pooled.window,
    )
    for node in pooled.chain:
        node.meta["spec"] = spec(pooled.pool)
    pooled.pool.replace_all_uses_with(pooled.chain[-1])
    network.graph.erase_node(pooled.pool)
    network.recompile()
    return network


def _tiles(node: fx.Node) -> tuple[int, ...]:
    """A pool's window, if its windows tile the input without overlap or padding."""
    if not (match := re.fullmatch(r"(?:max|avg)_pool([123])d", operator_name(node))):
        return ()
    given, axes = named_arguments(node), int(match[1])
    window, stride = (
        tuple(given[key]) * (axes // max(len(given[key]), 1)) for key in ("kernel_size", "stride")
    )
    plain = not (any(given["padding"]) or given["ceil_mode"] or given.get("divisor_override"))
    fits = plain and set(given.get("dilation", [1])) == {1} and len(shape(node)) == axes + 2
    return window if fits and stride in ((), window) else ()


def _elementwise(network: Network, node: fx.Node) -> bool:
    if node.op == "call_module":
        return isinstance(network.part(node), nn.modules.batchnorm._BatchNorm | nn.modules.dropout._DropoutNd)
    return operator_name(node) in _ACTIVATIONS
