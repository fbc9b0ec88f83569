"""A network in the shape of a file: named tensors in, named tensors out, and known free axes."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from netslim.calls import Inputs, plain, tensors
from netslim.errors import NetslimError
from netslim.graph import Network, is_tensor, operator_name, to_program
from netslim.graph.nodes import copied
from netslim.graph.sizes import evaluate, spec
from netslim.graph.tracing import Dynamic
from netslim.runtimes.calibration import learned_ranges
from netslim.runtimes.runner import FORMAT, leaves, name_of

aten = torch.ops.aten

Axes = dict[int, str]
"""The names of a tensor's axes whose size may vary."""


@dataclasses.dataclass(frozen=True)
class Flat:
    """What a runtime converts. Tensor nodes hold `meta["sizes"]`, with None where a size varies."""

    module: fx.GraphModule
    example: tuple[Tensor, ...]
    inputs: list[str]
    outputs: list[str]
    axes: list[Axes]
    output_axes: list[Axes]
    notes: dict[str, Any]
    """What a `Runner` and the quantizer need to know later. It is stored in the file."""

    def program(self) -> ExportedProgram:
        free = {axis for axes in self.axes for axis in axes}
        return to_program(self.module, self.example, "batch" if free == {0} else bool(free))

    def probed(self) -> "Flat":
        """A copy that returns every float tensor it computes, each named after its layer."""
        module = copy_graph(self.module)
        results = [n for n in module.graph.nodes if n.op.startswith("call") and is_tensor(n)]
        results = [n for n in results if spec(n).dtype.is_floating_point and n.meta.get("varies")]
        module.graph.output_node().args = (tuple(results),)
        module.recompile()
        names = [f"probe_{n}" for n in range(len(results))]
        notes = {"format": FORMAT, "layers": [_title(node) for node in results]}
        return Flat(module, self.example, self.inputs, names, self.axes, [{} for _ in names], notes)


def copy_graph(module: fx.GraphModule) -> fx.GraphModule:
    """A module whose graph can be edited. It shares the layers."""
    graph = copied(module.graph)
    return fx.GraphModule(module, graph).eval()


def _title(node: fx.Node) -> str:
    if node.op == "call_module":
        return f"layer {node.target}"
    before = next((n for n in _walk_back(node) if n.op == "call_module"), None)
    return f"operator {node.name}" + (f", after layer {before.target}" if before else "")


def _walk_back(node: fx.Node) -> Any:
    while node.op != "root":
        yield node
        node = node.prev


def flatten(
    network: Network,
    example: Inputs,
    channels_last: bool,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    dynamic: Dynamic,
) -> Flat:
    values = network.flatten(example)
    symbols = network.interface.check(values)
    graph = fx.Graph()
    results: Any = graph.graph_copy(network.graph, {})
    given = dict(zip(graph.find_nodes(op="placeholder"), values, strict=True))
    constants = [value for value in given.values() if not isinstance(value, Tensor)]
    template, default_outputs = _output_template(network, results)
    results = [result for result in results if is_tensor(result)]
    graph.output(tuple(results))
    for node in [node for node in given if not is_tensor(node)]:
        _substitute(node, given.pop(node))

    free = _free_symbols(network, list(given), symbols, dynamic)
    _fix_sizes(graph, {symbol: size for symbol, size in symbols.items() if symbol not in free})
    default_inputs = _input_names(network, list(given))
    inputs = _chosen_names(input_names, default_inputs, "input")
    outputs = _chosen_names(
        output_names, [f"{n}_out" if n in inputs else n for n in default_outputs], "output"
    )
    if len({*inputs, *outputs}) < len(inputs) + len(outputs):
        raise NetslimError(f"The names {inputs + outputs} repeat. Give each input and output its own.")

    images = [node for node in given if channels_last and _is_planar_image(node, network)]
    maps = [node for node in results if images and len(spec(node).shape) == 4]
    layouts = dict.fromkeys((*images, *maps), (0, 2, 3, 1))
    axes = [
        _axes(node, name, free, layouts)
        for node, name in zip([*given, *results], inputs + outputs, strict=True)
    ]
    ends = zip([*given, *results], inputs + outputs, strict=True)
    notes = {
        "format": FORMAT,
        "outputs": pytree.tree_map_only(int, outputs.__getitem__, template),
        "keywords": dict(zip(default_inputs, inputs, strict=True)),
        "constants": sorted(repr(value) for value in constants if value is not None),
        "channels_last": [name for node, name in ends if node in layouts],
        "axes": axes[: len(inputs)],
        "conditions": _conditions(network, free, symbols),
        "dynamic_int8": _wants_dynamic_ranges(graph, network),
        "ranges": learned_ranges(network),
    }
    _move_channels_last(graph, images, maps)
    sample = tuple((x.permute(0, 2, 3, 1) if node in images else x).contiguous() for node, x in given.items())
    module = fx.GraphModule(network, graph).eval()
    return Flat(module, sample, inputs, outputs, axes[: len(inputs)], axes[len(inputs) :], notes)


def _substitute(node: fx.Node, value: Any) -> None:
    for user in list(node.users):
        user.args, user.kwargs = fx.node.map_arg(
            (user.args, user.kwargs), lambda n: value if n is node else n
        )
    node.graph.erase_node(node)


def _input_names(network: Network, placeholders: list[fx.Node]) -> list[str]:
    """The names of the model's arguments."""
    trees = network.interface.arguments
    skeleton = {name: pytree.tree_unflatten([0] * tree.num_leaves, tree) for name, tree in trees.items()}
    names = zip(leaves(skeleton), network.graph.find_nodes(op="placeholder"), strict=True)
    return [str(name) for (name, _), node in names if is_tensor(node)]


def _output_template(network: Network, results: Sequence[Any]) -> tuple[Any, list[str]]:
    """The outputs' structure in plain containers, with each tensor's number; and a name for each tensor."""
    numbers = itertools.count()
    marks = [torch.tensor(next(numbers)) if is_tensor(result) else None for result in results]
    template = plain(pytree.tree_unflatten(marks, network.interface.outputs), fields=True)
    if not tensors(template):
        raise NetslimError("The model returns no tensor, so there is nothing to export.")
    places = [name_of(at) for at, leaf in pytree.tree_flatten_with_path(template)[0] if leaf is not None]
    names = [place if isinstance(template, dict) else f"output_{place}".rstrip("_") for place in places]
    return pytree.tree_map_only(Tensor, int, template), names


def _chosen_names(given: Sequence[str] | None, defaults: list[str], kind: str) -> list[str]:
    if given is not None and (isinstance(given, str) or len(given) != len(defaults)):
        raise NetslimError(
            f"{kind}_names={given!r} does not match the {kind}s {defaults}. List one name each."
        )
    return list(given or defaults)


def _free_symbols(
    network: Network, inputs: list[fx.Node], sizes: dict[str, int], dynamic: Dynamic
) -> dict[str, str]:
    """The size symbols that stay free in the file, each with a name for people.

    A file cannot refuse an input, so a size stays free only where the graph holds for its neighbours too.
    """

    def holds(symbol: str, *trials: int) -> bool:
        conditions = itertools.product(network.interface.conditions, trials)
        return all(evaluate(text, sizes | {symbol: size}) in (True, None) for text, size in conditions)

    formulas = " ".join(
        s for node in inputs for s in spec(node).sizes if isinstance(s, str) and s not in sizes
    )
    free: dict[str, str] = {}
    for node in inputs:
        rank = len(spec(node).sizes)
        for axis, symbol in enumerate(spec(node).sizes[: rank if dynamic is True else bool(dynamic)]):
            if not isinstance(symbol, str) or symbol not in sizes or symbol in (*free, *_words(formulas)):
                continue
            n = sizes[symbol]
            if (
                holds(symbol, 1, 2, 3, 64)
                if axis == 0
                else holds(symbol, n + 1, 2 * n) or holds(symbol, n - 1, n // 2)
            ):
                name = ("batch", "channels", "height", "width")[axis] if rank == 4 or not axis else "sequence"
                # The tracer learns that two inputs have one batch size only if some operator demands it.
                taken = any(other == name and (axis or sizes[key] != n) for key, other in free.items())
                free[symbol] = f"{name}_{len(free)}" if taken else name
    return free


def _words(formula: str) -> list[str]:
    return re.findall(r"\w+", formula)


def _conditions(network: Network, free: dict[str, str], sizes: dict[str, int]) -> list[str]:
    spelling = {symbol: str(size) for symbol, size in sizes.items()} | free
    open_ended = [text for text in network.interface.conditions if free.keys() & _words(text)]
    return [re.sub(r"\w+", lambda word: spelling.get(word[0], word[0]), text) for text in open_ended]


def _fix_sizes(graph: fx.Graph, fixed: dict[str, int]) -> None:
    """Turn the sizes that no longer vary into numbers, so that the file computes nothing about them."""
    for node in list(graph.nodes):
        sources = node.all_input_nodes
        node.meta["varies"] = node.op == "placeholder" or any(
            (n.meta["varies"] and is_tensor(n)) or "count" in n.meta for n in sources
        )
        if is_tensor(node):
            node.meta["sizes"] = tuple(evaluate(size, fixed) for size in spec(node).sizes)
        elif node.target is aten.sym_size.int:
            if (size := sources[0].meta["sizes"][node.args[1]]) is not None:
                _substitute(node, size)
        elif getattr(node.target, "__module__", "") in ("_operator", "math") and not sources:
            _substitute(node, node.target(*node.args))


def _axes(node: fx.Node, name: str, free: dict[str, str], layouts: dict[fx.Node, Any]) -> Axes:
    order = layouts.get(node, range(len(spec(node).sizes)))
    varying = [(axis, old) for axis, old in enumerate(order) if node.meta["sizes"][old] is None]
    return {axis: free.get(str(spec(node).sizes[old]), f"{name}_axis_{axis}") for axis, old in varying}


def _is_planar_image(node: fx.Node, network: Network) -> bool:
    """Whether a convolution reads this input with its second axis as the channels."""
    pending, seen = [node], set()
    while pending:
        node = pending.pop()
        if node.op == "call_module" and isinstance(network.part(node), nn.Conv2d):
            return True
        turned = operator_name(node) in ("permute", "transpose", "movedim", "reshape")
        if node not in seen and is_tensor(node) and len(spec(node).shape) == 4 and not turned:
            seen.add(node)
            pending += node.users
    return False


def _move_channels_last(graph: fx.Graph, images: list[fx.Node], maps: list[fx.Node]) -> None:
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        for node in images:
            planes = graph.call_function(aten.permute.default, (node, [0, 3, 1, 2]))
            node.replace_all_uses_with(planes)
            planes.update_arg(0, node)
            planes.meta, node.meta = node.meta, {}
    end = graph.output_node()
    with graph.inserting_before(end):
        for node in dict.fromkeys(maps):
            end.replace_input_with(node, graph.call_function(aten.permute.default, (node, [0, 2, 3, 1])))


def _wants_dynamic_ranges(graph: fx.Graph, network: Network) -> bool:
    """Whether the network attends or recurs, with most of its weights in those layers."""
    layers = [network.part(node) for node in graph.find_nodes(op="call_module")]
    attends = any(
        operator_name(node) == "scaled_dot_product_attention"
        or (
            operator_name(node) in ("softmax", "_softmax")
            and len(spec(node).shape) > 2
            and _feeds_product(node)
        )
        for node in graph.nodes
    )

    def weights(*kinds: type[nn.Module]) -> int:
        return sum(p.numel() for layer in layers if isinstance(layer, kinds) for p in layer.parameters())

    dense = weights(nn.Linear, nn.RNNBase) > weights(nn.Conv1d, nn.Conv2d, nn.Conv3d)
    return dense and (attends or weights(nn.RNNBase) > 0)


def _feeds_product(node: fx.Node, steps: int = 4) -> bool:
    is_product = operator_name(node) in ("matmul", "bmm", "einsum")
    return is_product or (steps > 0 and any(_feeds_product(user, steps - 1) for user in node.users))
