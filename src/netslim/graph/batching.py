"""Freeing the batch size of a network that `torch.export` fixed, as it does by default."""

import contextlib
import dataclasses
import operator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from netslim.calls import Inputs, rebatch, seeded, tensors
from netslim.graph.capture import capture_copy, precision
from netslim.graph.network import Network
from netslim.graph.nodes import copied, operator_name
from netslim.graph.sizes import Spec
from netslim.graph.verify import compare, run


def with_free_batch(network: Network) -> Network:
    """`network` for any batch size, if it then gives each sample the same outputs. Otherwise `network`."""
    specs = [leaf for _, leaf in network.interface.leaves if isinstance(leaf, Spec)]
    batches = {leaf.sizes[:1] for leaf in specs}
    if (
        len(specs) < len(network.interface.leaves)
        or len(batches) != 1
        or not specs[0].sizes
        or specs[0].free(0)
    ):
        return network
    size = specs[0].shape[0]
    with contextlib.suppress(Exception), seeded():  # the fixed network is still right
        values = [_random(leaf, 3 * size) for leaf in specs]
        free = capture_copy(_relaxed(network, size), rebatch(_called(network, values), 2))
        parts = zip(*(value.split(size) for value in values), strict=True)
        expected = zip(*(tensors(run(network, _called(network, part))) for part in parts), strict=True)
        actual = tensors(run(free, _called(network, values)))
        compare([torch.cat(outputs) for outputs in expected], actual, precision(network))
        return free
    return network


def _random(leaf: Spec, count: int) -> Tensor:
    values = torch.randn(count, *leaf.shape[1:])
    return (values if leaf.dtype.is_floating_point else values > -1).to(leaf.dtype)


def _called(network: Network, values: Any) -> Inputs:
    """The graph's inputs as the keyword arguments of a call."""
    rest, trees = iter(values), network.interface.arguments
    return {
        name: pytree.tree_unflatten([next(rest) for _ in range(t.num_leaves)], t) for name, t in trees.items()
    }


def _relaxed(network: Network, size: int) -> Network:
    """A guess: a new shape that starts with a multiple of the batch size grows with the batch."""
    graph = copied(network.graph)
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_after(inputs[-1]):
        batch = graph.call_function(torch.ops.aten.sym_size.int, (inputs[0], 0))
    varying = set(inputs)
    for node in list(graph.nodes):
        name = operator_name(node)
        shapes = name == "expand" or (name in ("view", "reshape") and node.args[0] in varying)
        first, *rest = (
            node.args[1] if shapes and isinstance(node.args[1], list | tuple) and node.args[1] else [0]
        )
        if isinstance(first, int) and first > 0 and not first % size:
            with graph.inserting_before(node):
                node.update_arg(1, [graph.call_function(operator.mul, (batch, first // size)), *rest])
        if varying.intersection(node.all_input_nodes):
            varying.add(node)
    leaves = [
        (name, dataclasses.replace(leaf, sizes=("batch", *leaf.sizes[1:])))
        for name, leaf in network.interface.leaves
    ]
    parts = {str(n.target): network.part(n) for n in graph.nodes if n.op in ("call_module", "get_attr")}
    relaxed = network.derive(graph, parts)
    relaxed.interface = dataclasses.replace(network.interface, leaves=tuple(leaves))
    return relaxed
