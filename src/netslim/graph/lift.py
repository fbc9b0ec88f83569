"""From an exported program to a `Network`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from netslim.errors import NetslimError
from netslim.graph.inplace import remove_inplace
from netslim.graph.interface import Interface
from netslim.graph.layers import lift_layers
from netslim.graph.network import Network, unused_name
from netslim.graph.nodes import copied
from netslim.graph.normalize import normalize, prune_unused
from netslim.graph.sizes import Size, Spec, spec
from netslim.graph.tracing import formula_text

_META = ("spec", "count", "mutable", "inplace", "fresh", "flattens")
_PRIMES = (101, 103, 107, 109, 113, 127, 131, 137, 139, 149, 151, 157, 163, 167, 173, 179)


def lift(program: ExportedProgram, positional: Sequence[str], defaults: dict[str, Any]) -> Network:
    """The program as a `Network` that shares its weights, given the model's parameter names and defaults."""
    signature = program.graph_signature
    if any(output.kind != OutputKind.USER_OUTPUT for output in signature.output_specs):
        raise NetslimError("The program returns updates to its own state. Export it without decompositions.")
    graph = copied(program.graph)
    parts: dict[str, Any] = {}
    _inline_wrappers(graph, program.graph_module, parts)
    sizes = _Sizes(graph)
    for node in graph.nodes:
        sizes.describe(node)

    state = _tied({**program.constants, **program.state_dict})
    leaves, body = [], next(node for node in graph.nodes if node.op != "placeholder")
    for node, source in zip(list(graph.find_nodes(op="placeholder")), signature.input_specs, strict=True):
        if source.kind == InputKind.USER_INPUT:
            fixed = isinstance(source.arg, ConstantArgument)
            leaves.append((node.name, source.arg.value if fixed else spec(node)))
            continue
        name = unused_name(str(source.target), {})
        parts[name] = state[str(source.target)]
        with graph.inserting_before(body):
            held = graph.get_attr(name)
        held.meta = node.meta
        node.replace_all_uses_with(held)
        graph.erase_node(node)

    prune_unused(graph)
    remove_inplace(graph)
    lift_layers(graph, parts, state)
    pinned = normalize(graph, parts)
    for node in graph.nodes:
        node.meta = {key: node.meta[key] for key in _META if key in node.meta}
        node.type = None
    used = {str(n.target): parts[str(n.target)] for n in graph.nodes if n.op in ("call_module", "get_attr")}

    interface = _interface(program, list(positional), defaults, tuple(leaves), tuple(pinned))
    floats = [t for t in state.values() if isinstance(t, Tensor) and t.is_floating_point()]
    like = min(floats, key=lambda t: not isinstance(t, nn.Parameter), default=torch.empty(0))
    return Network(graph, used, interface, like.detach())


class _Sizes:
    """Turns the tracer's symbolic sizes into the plain formulas of `Spec`."""

    def __init__(self, graph: fx.Graph) -> None:
        import sympy

        self.example: dict[Any, Any] = {}
        for node in graph.find_nodes(op="placeholder"):
            for size in getattr(node.meta.get("val"), "shape", ()):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self.example[size.node.expr] = sympy.Integer(size.node.hint or 2)
        # Multiples of the example's sizes keep whatever divisibility the model needs.
        self.generic = {s: n * _PRIMES[i % len(_PRIMES)] for i, (s, n) in enumerate(self.example.items())}
        self.measure = functools.cache(self._measure)

    def _measure(self, formula: Any) -> tuple[int, Size, int]:
        example, generic = formula.xreplace(self.example), formula.xreplace(self.generic)
        if not (example.is_Integer and generic.is_Integer):  # depends on the data
            return 2, formula_text(formula), 7919 + hash(formula) % 7919
        # `view(n, -1, h, w)` gives formulas such as `16*h*w // (h*w)`, which only look variable.
        fixed = example == generic and not any(word in str(formula) for word in ("Min", "Max", "Mod"))
        return int(example), int(example) if fixed else formula_text(formula), int(generic)

    def of(self, size: int | torch.SymInt) -> tuple[int, Size, int]:
        return (size, size, size) if isinstance(size, int) else self.measure(size.node.expr)

    def describe(self, node: fx.Node) -> None:
        value = node.meta.get("val")
        if isinstance(value, Tensor):
            shape, sizes, generic = (
                zip(*map(self.of, value.shape), strict=True) if value.dim() else ((), (), ())
            )
            node.meta["spec"] = Spec(shape, sizes, generic, value.dtype)
        elif isinstance(value, list | tuple) and node.op == "call_function":
            node.meta["count"] = len(value)
        elif isinstance(value, torch.SymInt) and isinstance(size := self.of(value)[1], int):
            for user in list(node.users):
                call = fx.node.map_arg((user.args, user.kwargs), lambda used: size if used is node else used)
                user.args, user.kwargs = call


def _inline_wrappers(graph: fx.Graph, root: nn.Module, parts: dict[str, Any]) -> None:
    """Inline regions under `no_grad` or a disabled autocast. Other subgraphs stay as opaque parts."""
    bodies: dict[fx.Node, Any] = {}
    while True:
        bodies |= {
            n: root.get_submodule(n.target) for n in graph.find_nodes(op="get_attr") if n not in bodies
        }
        node = next(filter(_body_index, graph.nodes), None)
        if node is None:
            break
        body, *operands = node.args[_body_index(node) :]
        root = bodies.pop(body)
        inner: Any = root.graph
        given = dict(zip(inner.find_nodes(op="placeholder"), operands, strict=True))
        with graph.inserting_before(node):
            results: Any = graph.graph_copy(inner, given)
        for user in list(node.users):
            user.replace_all_uses_with(results[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(node)
        graph.erase_node(body)
    for node, body in bodies.items():
        node.target = unused_name(str(node.target), parts)
        parts[node.target] = body


def _body_index(node: fx.Node) -> int:
    """Where the body stands among a wrapper's arguments, or 0 for any other node."""
    name = getattr(node.target, "__name__", "")
    return (
        4 if name == "wrap_with_autocast" and not node.args[2] else int(name == "wrap_with_set_grad_enabled")
    )


def _tied(state: dict[str, Any]) -> dict[str, Any]:
    """A loaded file gives tied weights separate objects over one storage; make them one again."""
    first: dict[Any, Any] = {}

    def key(value: Any) -> Any:
        if not isinstance(value, nn.Parameter):
            return id(value)
        return value.data_ptr(), value.shape, value.stride(), value.dtype

    return {name: first.setdefault(key(value), value) for name, value in state.items()}


def _interface(
    program: ExportedProgram,
    positional: list[str],
    defaults: dict[str, Any],
    leaves: tuple[tuple[str, Any], ...],
    conditions: tuple[str, ...],
) -> Interface:
    call = program.call_spec
    args, kwargs = pytree.tree_unflatten(range(call.in_spec.num_leaves), call.in_spec)
    for index in range(len(positional), len(args)):  # `*args`, or a file that names only its leaves
        positional.append(leaves[args[index]][0] if isinstance(args[index], int) else f"arg{index}")
    given = {**dict(zip(positional, args, strict=False)), **kwargs}
    trees = {name: pytree.tree_structure(value) for name, value in given.items()}
    return Interface(tuple(positional), trees, leaves, conditions, call.out_spec, defaults)
