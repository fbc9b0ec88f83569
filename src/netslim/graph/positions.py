"""Not computing the positions that nothing reads. The function stays the same.

A classifier on a transformer reads one token, so the last layer needs only keys and values for the others.
"""

import copy
from typing import Any

import torch
from torch import fx, nn

from netslim.graph.network import Network
from netslim.graph.nodes import add_call, named_arguments, operator_name
from netslim.graph.sizes import is_tensor, reshape_blocks, shape, spec

aten = torch.ops.aten
_END = 2**63 - 1

Place = tuple[int, int]
"""An axis, and the one index of it that is read."""


def without_unread_positions(network: Network) -> Network:
    """A copy that picks a position as early as it can, or `network` itself if no layer would gain."""
    if not any(map(_place, network.graph.nodes)):
        return network
    small, gained = copy.deepcopy(network), False
    for node in reversed(list(small.graph.nodes)):
        readers = [user for user in node.users if user.target is not aten.sym_size.int]
        places = {_place(user) for user in readers}
        place = places.pop() if len(places) == 1 else None
        if not place or node.meta.get("mutable") or not is_tensor(node):
            continue
        axis, index = place
        measured = any(
            named_arguments(user)["dim"] % len(shape(node)) == axis for user in node.users.keys() - readers
        )
        if measured or (sources := _sources(small, node, axis)) is None:
            continue
        for source, source_axis in sources.items():
            with small.graph.inserting_before(node):
                call = source, source_axis, index, index + 1 or _END
                picked = add_call(
                    small.graph, aten.slice.Tensor, call, spec(source).resized({source_axis: 1})
                )
            node.replace_input_with(source, picked)
        if operator_name(node) == "reshape":
            node.update_arg(1, [1 if at == axis else size for at, size in enumerate(node.args[1])])
        node.meta = node.meta | {"spec": spec(node).resized({axis: 1})}
        for reader in readers:
            if operator_name(reader) == "select":
                reader.update_arg(2, 0)
            else:
                reader.replace_all_uses_with(node)
                small.graph.erase_node(reader)
        gained |= node.op == "call_module" and isinstance(small.part(node), nn.Linear)
    small.recompile()
    return small if gained else network


def _place(node: fx.Node) -> Place | None:
    """What the node reads, if that is one position of a sequence."""
    name = operator_name(node)
    if name not in ("select", "slice") or node.meta.get("mutable") or len(node.all_input_nodes) != 1:
        return None
    given, source = named_arguments(node), node.all_input_nodes[0]
    axis, index = given["dim"] % len(shape(source)), given.get("index", given.get("start")) or 0
    single = name == "select" or spec(node).sizes[axis] == 1
    return (axis, index) if single and axis and spec(source).sizes[axis] != 1 else None


def _sources(network: Network, node: Any, axis: int) -> dict[fx.Node, int] | None:
    """The inputs that supply each position of `axis`, with their own axis. None if positions mix."""
    name, rank = operator_name(node), len(shape(node))

    def aligned(*inputs: Any) -> dict[fx.Node, int]:
        axes = {x: axis - rank + len(shape(x)) for x in inputs if is_tensor(x)}
        return {x: at for x, at in axes.items() if at >= 0 and spec(x).sizes[at] != 1}

    if node.op == "call_module":
        layer = network.part(node)
        mixed = {nn.Dropout: 0, nn.Linear: 1, nn.LayerNorm: len(getattr(layer, "normalized_shape", ()))}
        return aligned(node.args[0]) if axis < rank - mixed.get(type(layer), rank) else None
    if not (name and node.args):
        return None
    given, first = named_arguments(node), node.args[0]
    if torch.Tag.pointwise in node.target.tags or name in ("contiguous", "gelu"):
        return aligned(*node.all_input_nodes)
    if name in ("slice", "softmax") and given["dim"] % rank != axis:
        return aligned(first)
    if name == "transpose":
        one, other = given["dim0"] % rank, given["dim1"] % rank
        return {first: {one: other, other: one}.get(axis, axis)}
    if name == "permute":
        return {first: given["dims"][axis] % rank}
    if name == "reshape":
        runs = reshape_blocks(spec(first), spec(node))
        return next(({first: old[0]} for old, new in runs if len(old) == 1 and list(new) == [axis]), None)
    if axis == rank - 2 and first not in node.args[1:]:
        if name == "matmul" and len(shape(node.args[1])) > 1:
            return aligned(first)
        if name == "scaled_dot_product_attention" and not given["is_causal"]:
            return aligned(first, given["attn_mask"])
    return None
