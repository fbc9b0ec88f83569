"""Residual blocks: branches of a sum that can be dropped by zeroing one layer."""

import collections
import dataclasses
import heapq
import itertools

import torch
from torch import fx, nn

from netslim.graph.cost import BATCH_NORMS, WEIGHTED
from netslim.graph.network import Network
from netslim.graph.sizes import is_tensor, shape

aten = torch.ops.aten
_SUMS = {aten.add.Tensor, aten.add_.Tensor}
_PRODUCTS = {aten.mul, aten.mul_}
# Each of these gives zeros when its first argument is zeros.
_KEEP_ZERO = {
    *(aten.relu, aten.relu_, aten.leaky_relu, aten.leaky_relu_, aten.gelu, aten.silu, aten.silu_, aten.tanh),
    *(aten.hardswish, aten.hardswish_, aten.relu6, aten.div),
    *(aten.dropout, aten.clone, aten.contiguous, aten.to),
    *(aten.view, aten.reshape, aten._unsafe_view, aten.flatten, aten.unflatten, aten.permute, aten.transpose),
    *(aten.squeeze, aten.unsqueeze, aten.slice, aten.roll),
}
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.Identity)
_AFFINE = (*WEIGHTED, *BATCH_NORMS, nn.LayerNorm, nn.GroupNorm)


@dataclasses.dataclass(frozen=True)
class Block:
    """One branch of a residual sum. With the weight and bias of `last` at zero, only the shortcut is left."""

    name: str
    last: str
    layers: tuple[str, ...]
    """Every layer that goes with the branch."""
    nodes: tuple[str, ...]
    """The names of the branch's nodes in the graph."""


def is_sum(node: fx.Node) -> bool:
    """Whether `node` adds two computed tensors of the same shape."""
    if node.target not in _SUMS or node.kwargs or len(node.all_input_nodes) != 2:
        return False
    return all(is_tensor(operand) and shape(operand) == shape(node) for operand in node.all_input_nodes)


def calls_by_layer(network: Network) -> dict[str, list[fx.Node]]:
    calls = collections.defaultdict(list)
    for node in network.graph.nodes:
        if node.op == "call_module":
            calls[node.target].append(node)
    return dict(calls)


def blocks(network: Network) -> list[Block]:
    """The innermost residual blocks, in the order they run. A transformer layer has two."""
    position = {node: index for index, node in enumerate(network.graph.nodes)}
    calls = calls_by_layer(network)
    found: dict[fx.Node, Block] = {}
    for total in filter(is_sum, network.graph.nodes):
        sides = [(end, _feeding_only(end, total, position)) for end in total.all_input_nodes]
        sides.sort(key=lambda side: -_depth(network, side[1]))
        for (end, branch), (other, shortcut) in (sides, sides[::-1]):
            last = _last_layer(network, end, branch)
            if last is None or not _depth(network, branch):
                continue
            forks = _inputs(branch) & (_inputs(shortcut) | {other})
            # Two branches of equal depth, as in an inception sum, have no shortcut between them.
            deeper = _depth(network, branch) > _depth(network, shortcut) or is_sum(other)
            if forks and deeper and len(calls[last]) == 1 and not branch & found.keys():
                nodes = sorted(branch, key=position.__getitem__)
                own = [
                    str(n.target)
                    for n in nodes
                    if n.op == "call_module" and set(calls[str(n.target)]) <= branch
                ]
                found[total] = Block(last, last, tuple(dict.fromkeys(own)), tuple(n.name for n in nodes))
                break
    return _named(network, list(found.values()))


def _feeding_only(end: fx.Node, total: fx.Node, position: dict[fx.Node, int]) -> set[fx.Node]:
    """The nodes whose every use leads to `total` through `end`."""
    inside: set[fx.Node] = set()
    waiting = [(-position[end], end.name, end)]
    seen = {end}
    while waiting:  # latest first, so a node is judged after all its users
        node = heapq.heappop(waiting)[2]
        used_inside = set(node.users) == {total} if node is end else inside.issuperset(node.users)
        if used_inside and node.op != "placeholder":
            inside.add(node)
            for source in set(node.all_input_nodes) - seen:
                seen.add(source)
                heapq.heappush(waiting, (-position[source], source.name, source))
    return inside


def _inputs(nodes: set[fx.Node]) -> set[fx.Node]:
    return {source for node in nodes for source in node.all_input_nodes} - nodes


def _depth(network: Network, nodes: set[fx.Node]) -> int:
    called = (network.get_submodule(str(node.target)) for node in nodes if node.op == "call_module")
    return sum(isinstance(layer, WEIGHTED) for layer in called)


def _last_layer(network: Network, node: fx.Node, branch: set[fx.Node]) -> str | None:
    """The layer nearest to `node` whose zero output makes `node` zero."""
    if node not in branch:
        return None
    if node.op == "call_module":
        layer = network.get_submodule(str(node.target))
        if isinstance(layer, _AFFINE) and layer.weight is not None:
            return str(node.target)
        sources = node.all_input_nodes[:1] if isinstance(layer, _DROPOUTS) else []
    else:
        operator = getattr(node.target, "overloadpacket", None)
        count = 2 if operator in _PRODUCTS else int(operator in _KEEP_ZERO)
        sources = [source for source in node.args[:count] if isinstance(source, fx.Node)]
    return next(filter(None, (_last_layer(network, source, branch) for source in sources)), None)


def _named(network: Network, found: list[Block]) -> list[Block]:
    """Name each block for the module that holds its layers, where that is unique."""
    names = []
    for block in found:
        paths = [
            name.split(".") for name in block.layers if isinstance(network.get_submodule(name), WEIGHTED)
        ]
        shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
        names.append(".".join(parts[0] for parts in shared))
    uses = collections.Counter(names)
    return [
        dataclasses.replace(block, name=name) if name and uses[name] == 1 else block
        for block, name in zip(found, names, strict=True)
    ]
