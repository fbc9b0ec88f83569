"""In-place operators: made ordinary where nothing can tell, and marked as a boundary elsewhere."""

import operator
from typing import Any

import torch
from torch import fx

from netslim.graph.nodes import copied, operator_name
from netslim.graph.sizes import is_tensor, spec

aten = torch.ops.aten

# These may return their input, although their schema does not say so.
_SILENT_VIEWS = {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "type_as", "einsum"}


def remove_inplace(graph: fx.Graph) -> None:
    """Make each write out-of-place if no alias of its target is read later.

    The aliases of any other write get `meta["mutable"]`, and stay exactly as they are.
    """
    position = {node: index for index, node in enumerate(graph.nodes)}
    aliases: dict[fx.Node, list[fx.Node]] = {}  # one shared list for each storage, its owner first
    written = []
    for node in graph.nodes:
        targets = _written_by(node)
        if len(targets) == 1 and targets[0] is node.args[0] and (twin := _out_of_place(node)):
            family = aliases[targets[0]]
            read_later = any(position[user] > position[node] for alias in family for user in alias.users)
            if family[0].op == "call_function" and not read_later:
                node.meta["inplace"], node.target, targets = True, twin, []
        source = targets[0] if targets else _viewed_by(node)
        aliases[node] = aliases[source] if source else []
        aliases[node].append(node)
        written += [aliases[target] for target in targets]
    for owner, *views in {id(family): family for family in written}.values():
        if owner.op == "call_function" and is_tensor(owner):
            # Writing to a copy leaves the owner, often a layer, free to follow its usual rule.
            with graph.inserting_after(owner):
                copy = graph.call_function(aten.clone.default, (owner,))
            owner.replace_all_uses_with(copy)
            copy.args = (owner,)
            copy.meta["spec"], owner = spec(owner), copy
        for alias in (owner, *views):
            alias.meta["mutable"] = True


def with_inplace_restored(graph: fx.Graph) -> fx.Graph:
    """A copy for eager execution, where the model's in-place activations save an allocation again."""
    copy = copied(graph)
    for node in copy.nodes:
        if "inplace" in node.meta and len(node.all_input_nodes) == 1:
            source = node.args[0]
            fresh = source.meta.get("fresh") or (operator_name(source) == "add" and is_tensor(source))
            if fresh and len(source.users) == 1:
                node.target = getattr(getattr(aten, f"{operator_name(node)}_"), node.target._overloadname)
    return copy


def _written_by(node: fx.Node) -> list[fx.Node]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return []
    targets: list[fx.Node] = []
    for index, argument in enumerate(node.target._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            fx.node.map_arg(
                node.args[index] if index < len(node.args) else node.kwargs[argument.name], targets.append
            )
    return targets


def _viewed_by(node: fx.Node) -> fx.Node | None:
    if isinstance(node.target, torch._ops.OpOverload):
        arguments = node.target._schema.arguments
        views = (arguments and arguments[0].alias_info) or operator_name(node) in _SILENT_VIEWS
    else:
        views = node.target is operator.getitem
    return node.all_input_nodes[0] if views and node.all_input_nodes else None


def _out_of_place(node: fx.Node) -> torch._ops.OpOverload | None:
    name = operator_name(node)
    if not name.endswith("_") or name.endswith("__") or not is_tensor(node):
        return None
    dtype = spec(node).dtype
    if any(torch.promote_types(spec(x).dtype, dtype) != dtype for x in node.all_input_nodes if is_tensor(x)):
        return None  # only the in-place form keeps the target's dtype
    target: Any = node.target
    twin = getattr(getattr(aten, name[:-1], None), target._overloadname, None)
    names = [[argument.name for argument in op._schema.arguments] for op in (twin, target) if op]
    return twin if twin and names[0] == names[1] else None
