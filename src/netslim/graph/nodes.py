"""Small questions about nodes, and small edits, that several passes share."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from netslim.graph.sizes import Spec


def operator_name(node: fx.Node) -> str:
    """An ATen operator's name without its overload, such as `relu`; otherwise the empty string."""
    target = node.target
    return target._opname if isinstance(target, torch._ops.OpOverload) and target.namespace == "aten" else ""


def copied(graph: fx.Graph) -> fx.Graph:
    """The same nodes in a plain graph, without the original's own calling convention."""
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """An ATen call's arguments by their schema names, defaults included."""
    return {
        argument.name: node.args[i]
        if i < len(node.args)
        else node.kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(node.target._schema.arguments)  # type: ignore[union-attr]
    }


def operands_of(node: fx.Node) -> list[fx.Node]:
    """The nodes among the arguments, in order and with repeats."""
    found: list[fx.Node] = []
    fx.node.map_arg((node.args, node.kwargs), found.append)
    return found


def set_argument(node: fx.Node, name: str, value: Any) -> None:
    index = list(named_arguments(node)).index(name)
    if index < len(node.args):
        node.update_arg(index, value)
    else:
        node.update_kwarg(name, value)


def add_call(graph: fx.Graph, target: Any, args: tuple[Any, ...], spec: Spec) -> fx.Node:
    node = graph.call_function(target, args)
    node.meta["spec"] = spec
    return node


def add_tensor(graph: fx.Graph, name: str, tensor: Tensor, parts: dict[str, Any]) -> fx.Node:
    """A `get_attr` node for a new buffer or parameter, under a `name` that must be free."""
    parts[name] = tensor
    node, size = graph.get_attr(name), tuple(tensor.shape)
    node.meta["spec"] = Spec(size, size, size, tensor.dtype)
    return node


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def constant_values(parts: Mapping[str, Any]) -> Callable[[fx.Node], Any]:
    """A function that gives the value of a node computed from weights alone, and None for any other."""
    values: dict[fx.Node, Any] = {}

    def compute(node: fx.Node) -> Any:
        if node.meta.get("mutable") or is_random(node):
            return None
        if node.op == "get_attr":
            return part if isinstance(part := parts[str(node.target)], Tensor) else None
        plain = isinstance(node.target, torch._ops.OpOverload) or node.target is operator.getitem
        if not (plain and node.all_input_nodes) or any(values[x] is None for x in node.all_input_nodes):
            return None
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        with torch.no_grad():
            return node.target(*args, **kwargs)  # type: ignore[operator]

    def value(node: fx.Node) -> Any:
        pending = [node]  # no recursion: graphs are deeper than Python's stack
        while pending:
            missing = [x for x in pending[-1].all_input_nodes if x not in values]
            if missing and pending[-1] not in values:
                pending.append(missing[0])
            elif (ready := pending.pop()) not in values:
                values[ready] = compute(ready)
        return values[node]

    return value


def like(old: Tensor, value: Tensor) -> Tensor:
    """`value` to replace `old`: in its dtype, on its device, and as trainable."""
    value = value.detach().to(old).contiguous()
    return nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value
