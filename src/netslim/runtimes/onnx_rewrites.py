"""Respelling a graph, without changing its function, in the operators that ONNX Runtime is fast at."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from netslim.graph import is_tensor, named_arguments, operator_name
from netslim.runtimes.flat import copy_graph

aten = torch.ops.aten

ROUTE = "netslim_route_"
"""The start of the names of the layers that `_route_by_convolution` adds."""

_WIDEST_ROUTE = 64 * 128  # beyond this many weights, multiplying by zeros costs more than it saves


def for_onnx_runtime(module: fx.GraphModule) -> fx.GraphModule:
    module = copy_graph(module)
    for rewrite in (_rectify_before_pooling, _pool_instead_of_mean, _route_by_convolution):
        for node in list(module.graph.nodes):
            if is_tensor(node) and "sizes" in node.meta and node.users and not node.meta.get("mutable"):
                rewrite(module, node)
    module.recompile()
    return module


def _rectify_before_pooling(module: fx.GraphModule, node: fx.Node) -> None:
    """A ReLU right behind a convolution is fused into it, and costs nothing."""
    pool: Any = node.args[0] if operator_name(node) == "relu" else None
    if pool and operator_name(pool).startswith("max_pool") and is_tensor(pool) and len(pool.users) == 1:
        node.replace_all_uses_with(pool)
        node.args, node.meta = pool.args[:1], dict(pool.args[0].meta)
        pool.prepend(node)
        pool.update_arg(0, node)


def _pool_instead_of_mean(module: fx.GraphModule, node: fx.Node) -> None:
    """Global pooling has int8 and blocked-layout kernels; a mean over axes has neither."""
    if node.target is not aten.mean.dim or len(node.all_input_nodes[0].meta.get("sizes", ())) != 4:
        return
    arguments = named_arguments(node)
    if {axis % 4 for axis in arguments["dim"] or ()} == {2, 3} and arguments["dtype"] is None:
        with module.graph.inserting_before(node):
            pooled = module.graph.call_function(aten.adaptive_avg_pool2d.default, (node.args[0], [1, 1]))
        node.kwargs = {}
        node.target, node.args = (
            (aten.alias.default, (pooled,))
            if arguments["keepdim"]
            else (aten.flatten.using_ints, (pooled, 1))
        )


def _route_by_convolution(module: fx.GraphModule, node: fx.Node) -> None:
    """A shortcut that subsamples, pads or picks channels becomes a 1 x 1 convolution of zeros and ones.

    Slices and pads make the runtime leave its own layout, for the rest of the residual stream too.
    """
    if not _is_routing(node) or any(operator_name(user) != "add" for user in node.users):
        return
    chain, sources = _routing_chain(node)
    if len(sources) != 1 or None in (sizes := (sources[0].meta["sizes"][1], node.meta["sizes"][1])):
        return
    strides = [1, 1]
    for step in chain:
        if operator_name(step) == "slice" and (axis := named_arguments(step)["dim"] % 4) > 1:
            strides[axis - 2] *= named_arguments(step)["step"]
    if sizes[0] * sizes[1] > _WIDEST_ROUTE:
        return

    def route(x: Tensor) -> Tensor:
        values: dict[fx.Node, Any] = {sources[0]: x}
        for step in chain:
            args, kwargs = fx.node.map_arg(
                (step.args, step.kwargs), lambda n: values[n] if n in values else _held(module, n)
            )
            values[step] = step.target(*args, **kwargs)  # type: ignore[operator]
        return values[node]

    layer = nn.utils.skip_init(nn.Conv2d, *sizes, 1, tuple(strides), bias=False)
    layer.weight.data = route(torch.eye(sizes[0])[..., None, None]).transpose(0, 1).contiguous()
    trial = torch.arange(sizes[0] * 35.0).view(1, -1, 5, 7)
    try:
        same = torch.equal(layer(trial), route(trial))
    except RuntimeError:  # joined pieces with different strides
        same = False
    if same:
        module.add_module(ROUTE + node.name, layer)
        node.op, node.target, node.args, node.kwargs = "call_module", ROUTE + node.name, (sources[0],), {}
        for step in reversed(chain[:-1]):
            if not step.users:
                module.graph.erase_node(step)


def _held(module: fx.GraphModule, node: fx.Node) -> Any:
    return fx.graph_module._get_attr(module, str(node.target))


def _is_routing(node: fx.Node) -> bool:
    """Whether the node only moves whole channels of an image, subsamples it, or adds channels of zeros."""
    name = operator_name(node)
    if (
        name not in ("slice", "pad", "constant_pad_nd", "cat", "index_select")
        or len(node.meta.get("sizes", ())) != 4
    ):
        return False
    given = named_arguments(node)
    if node.meta.get("mutable") or not all(map(is_tensor, node.all_input_nodes)):
        return False
    if "pad" in given:
        return not any(given["pad"][:4]) and not any(given["pad"][6:]) and not given["value"]
    whole = name == "slice" and not given["start"] and (given["end"] or 2**62) >= 2**62
    return (given["dim"] % 4 == 1 or whole) and (name != "index_select" or given["index"].op == "get_attr")


def _routing_chain(end: fx.Node) -> tuple[list[fx.Node], list[fx.Node]]:
    """The routing nodes behind `end` in graph order, and the tensors that they read."""
    chain, sources, pending = set(), set(), [end]
    while pending:
        node = pending.pop()
        if _is_routing(node):
            chain.add(node)
            pending += node.all_input_nodes[: 1 if operator_name(node) == "index_select" else None]
        else:
            sources.add(node)
    return sorted(chain), [node for node in sources if "sizes" in node.meta]
