"""Spelling each way of moving data in one way, so that few rules are needed. Values never change."""

import math
import operator
from typing import Any

import torch
from torch import fx, nn

from netslim.graph.network import unused_name
from netslim.graph.nodes import add_call, add_tensor, named_arguments, operator_name, set_argument
from netslim.graph.sizes import Spec, is_tensor, reshape_blocks, shape, spec

aten = torch.ops.aten

RESHAPES = ("reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
TRANSPOSES = ("permute", "transpose", "t", "swapaxes", "swapdims", "movedim", "moveaxis", "mT", "numpy_T")
_SPLITS = ("split", "split_with_sizes", "chunk", "tensor_split", "unsafe_split", "unsafe_chunk", "unbind")


def normalize(graph: fx.Graph, parts: dict[str, Any]) -> list[str]:
    """Returns the conditions on input sizes that let flattened channels be told apart."""
    prune_unused(graph)
    conditions = _pin_linear_inputs(graph, parts)
    for node in list(graph.nodes):
        name = operator_name(node)
        if node.meta.get("mutable"):
            continue
        with graph.inserting_before(node):
            if name in ("view", "_unsafe_view") and isinstance(node.args[1], list | tuple):
                node.target = aten.reshape.default  # a narrowed tensor may have other strides
            elif name in ("view_as", "reshape_as", "expand_as"):
                node.target = aten.expand.default if name == "expand_as" else aten.reshape.default
                node.args = node.args[0], _sizes_of(node.args[1])
            elif name == "type_as":
                node.target, node.args = aten.to.dtype, (node.args[0], spec(node).dtype)
            elif name in _SPLITS:
                _split_to_slices(node)
            elif name == "max" or name.startswith("adaptive_max_pool"):
                _maximum_without_indices(node)
            elif name == "glu":
                _glu_to_gate(node)
            elif name == "scaled_dot_product_attention":
                _repeat_shared_heads(node)
            if operator_name(node) == "reshape":
                _shuffle_to_gather(node, parts)
            if operator_name(node) == "reshape":
                _split_before_transpose(node)
    prune_unused(graph)
    return conditions + _pin_flattened_positions(graph)


def prune_unused(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if operator_name(node) == "_assert_tensor_metadata" or not (node.users or has_effect(node)):
            graph.erase_node(node)


def has_effect(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return node.op in ("placeholder", "output") or bool(schema and (schema.is_mutable or not schema.returns))


def axis_order(node: fx.Node) -> list[int]:
    """For a transpose of any spelling: the input axis behind each output axis."""
    marked = torch.empty([axis + 2 for axis in range(len(shape(node)))], device="meta")
    return [size - 2 for size in node.target(marked, *node.args[1:], **node.kwargs).shape]  # type: ignore[operator]


def _sizes_of(node: Any) -> list[Any]:
    sizes = enumerate(spec(node).sizes)
    return [
        n if isinstance(n, int) else node.graph.call_function(aten.sym_size.int, (node, a)) for a, n in sizes
    ]


def _slice(source: Any, axis: int, start: int, width: int) -> fx.Node:
    call = source, axis, start, start + width
    return add_call(source.graph, aten.slice.Tensor, call, spec(source).resized({axis: width}))


def _split_to_slices(node: fx.Node) -> None:
    source = node.all_input_nodes[0]
    axis = named_arguments(node)["dim"] % len(shape(source))
    if spec(source).free(axis) or len(node.all_input_nodes) > 1:
        return
    pieces = node.target(torch.empty(shape(source), device="meta"), *node.args[1:], **node.kwargs)  # type: ignore[operator]
    for user in list(node.users):
        index: Any = user.args[1]
        if operator_name(node) == "unbind":
            piece = add_call(node.graph, aten.select.int, (source, axis, index), spec(user))
        else:
            start = pieces[index].storage_offset() // pieces[index].stride(axis)
            piece = _slice(source, axis, start, pieces[index].shape[axis])
        user.replace_all_uses_with(piece)


def _maximum_without_indices(node: fx.Node) -> None:
    arguments, users = named_arguments(node), list(node.users)
    if "count" not in node.meta or len(users) > 1 or users[0].args[1] != 0:
        return
    if "dim" in arguments:
        call = node.args[0], [arguments["dim"]], arguments["keepdim"]
    elif set(arguments["output_size"]) == {1}:
        call = node.args[0], list(range(-len(arguments["output_size"]), 0)), True
    else:
        return
    users[0].target, users[0].args = aten.amax.default, call


def _glu_to_gate(node: fx.Node) -> None:
    axis = named_arguments(node)["dim"] % len(shape(node))
    if not spec(node).free(axis):
        value, gate = (
            _slice(node.args[0], axis, start, shape(node)[axis]) for start in (0, shape(node)[axis])
        )
        node.target = aten.mul.Tensor
        node.args = value, add_call(node.graph, aten.sigmoid.default, (gate,), spec(node))


def _repeat_shared_heads(node: fx.Node) -> None:
    arguments = named_arguments(node)
    if arguments["enable_gqa"]:
        heads = shape(node)[-3]
        for name in ("key", "value"):
            shared, axis = arguments[name], len(shape(node)) - 3
            call = shared, heads // shape(shared)[axis], axis
            repeated = add_call(
                node.graph, aten.repeat_interleave.self_int, call, spec(shared).resized({axis: heads})
            )
            set_argument(node, name, repeated)
        node.kwargs = {key: value for key, value in node.kwargs.items() if key != "enable_gqa"}


def _behind_copies(node: Any) -> Any:
    while operator_name(node) in ("contiguous", "clone") and not node.meta.get("mutable"):
        node = node.args[0]
    return node


def _reshape_then_transpose(node: fx.Node) -> tuple[Any, list[int]] | None:
    """If `node` reads a transposed reshape: that reshape and the order of axes."""
    turned = _behind_copies(node.args[0])
    if operator_name(turned) not in TRANSPOSES or turned.meta.get("mutable"):
        return None
    first = _behind_copies(turned.args[0])
    return (first, axis_order(turned)) if operator_name(first) in ("reshape", "unflatten") else None


def _shuffle_to_gather(node: fx.Node, parts: dict[str, Any]) -> None:
    """Split an axis, swap the halves, merge them again: a channel shuffle."""
    if not (found := _reshape_then_transpose(node)):
        return
    first, order = found
    source, moved = first.args[0], [axis for axis, origin in enumerate(order) if axis != origin]
    if len(moved) != 2 or moved[1] != moved[0] + 1 or spec(source).generic != spec(node).generic:
        return
    axis, sizes = moved[0], spec(first).generic
    merged = (*sizes[:axis], sizes[axis] * sizes[axis + 1], *sizes[axis + 2 :])
    if merged == spec(source).generic and not spec(source).free(axis):
        device = next((p.device for p in parts.values() if isinstance(p, torch.Tensor)), None)
        index = torch.arange(merged[axis], device=device).view(sizes[axis], -1).t().flatten()
        held = add_tensor(node.graph, unused_name(f"{node.name}_order", parts), index, parts)
        node.target, node.args = aten.index_select.default, (source, axis, held)


def _split_before_transpose(node: fx.Node) -> None:
    """Reshape, transpose, split becomes one reshape and a transpose.

    Attention often folds heads into the batch axis and takes them out again, which would hide them.
    """
    if not (found := _reshape_then_transpose(node)) or -1 in node.args[1]:  # type: ignore[operator]
        return
    first, order = found
    blocks = reshape_blocks(spec(node.args[0]), spec(node))  # type: ignore[arg-type]
    if all(len(old) == 1 and new for old, new in blocks) and len(shape(node)) > len(order):
        back = [axis for old in range(len(order)) for axis in blocks[order.index(old)][1]]
        sizes = [node.args[1][axis] for axis in back]  # type: ignore[index]
        split = add_call(node.graph, aten.reshape.default, (first.args[0], sizes), spec(node).permuted(back))
        node.target, node.args = (
            aten.permute.default,
            (split, [back.index(axis) for axis in range(len(back))]),
        )


def _pin_linear_inputs(graph: fx.Graph, parts: dict[str, Any]) -> list[str]:
    """A size that a linear layer reads is fixed, however the tracer spells it."""
    pinned = _linear_input_sizes(graph, parts)
    for node in list(graph.nodes):
        if is_tensor(node) and node.op != "placeholder":
            node.meta["spec"] = spec(node).resized(
                {a: pinned[n] for a, n in enumerate(spec(node).sizes) if n in pinned}
            )
        elif node.target is aten.sym_size.int and not spec(node.args[0]).free(node.args[1]):
            node.target, node.args = operator.pos, (shape(node.args[0])[node.args[1]],)
    return [f"{formula} == {size}" for formula, size in pinned.items()]


def _linear_input_sizes(graph: fx.Graph, parts: dict[str, Any]) -> dict[Any, int]:
    inputs = [
        n.args[0] for n in graph.nodes if n.op == "call_module" and isinstance(parts[n.target], nn.Linear)
    ]
    return {spec(x).sizes[-1]: shape(x)[-1] for x in inputs if spec(x).free(-1)}


def _pin_flattened_positions(graph: fx.Graph) -> list[str]:
    """In `x.view(-1, 400)` each channel owns a run of features, as long as its positions number the same."""
    conditions = []
    for node in graph.nodes:
        if operator_name(node) in ("reshape", "flatten") and not node.meta.get("mutable"):
            before, after = spec(node.args[0]), spec(node)
            for start in range(1, len(before.shape) - 1):
                if _is_flatten(before, after, start):
                    positions = " * ".join(f"({size})" for size in before.sizes[start + 1 :])
                    conditions.append(f"{positions} == {math.prod(before.shape[start + 1 :])}")
                    node.meta["flattens"] = start
                    break
    return conditions


def _is_flatten(before: Spec, after: Spec, start: int) -> bool:
    """Whether a fixed axis and all after it, some of them free, become one fixed axis."""
    free = any(map(before.free, range(start + 1, len(before.shape))))
    fits = after.sizes[-1:] == (math.prod(before.shape[start:]),)
    return fits and free and not before.free(start) and before.shape[start] > 1
