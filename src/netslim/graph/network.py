"""The one form of a captured model: real layers under their original names, joined by a graph."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from netslim.calls import Inputs, arguments
from netslim.errors import NetslimError, brief
from netslim.graph.inplace import with_inplace_restored
from netslim.graph.interface import REMEDY, Interface
from netslim.graph.sizes import Spec, evaluate

SAVED = ("preprocessing", "int8_ranges", "masked_weights")
CARRIED = (*SAVED, "config")
"""Plain attributes that follow a model through capture and rewrites. A file keeps the `SAVED` ones."""

Parts = Mapping[str, nn.Module | Tensor]


class Container(nn.Module):
    """Holds layers under their original names. Numbered ones can be indexed, as in a `Sequential`."""

    def __getitem__(self, index: int | str) -> nn.Module:
        if isinstance(index, int) and index < 0:
            return list(self.children())[index]
        return self.get_submodule(str(index))

    def __iter__(self) -> Iterator[nn.Module]:
        return self.children()


class Network(Container):
    """A captured model, called like the original.

    `graph` holds `call_module` nodes for weighted, normalising and dropout layers, and ATen operators
    for the rest. After editing it, call `recompile`.
    """

    graph: fx.Graph
    interface: Interface
    _run: Callable[..., Any]

    def __init__(self, graph: fx.Graph, parts: Parts, interface: Interface, like: Tensor) -> None:
        super().__init__()
        self.graph, self.interface = graph, interface
        self._like = like.new_empty(0)  # the dtype and device that the graph's literals stand for
        for name, part in parts.items():
            self._install(name, part)
        self.recompile()
        self.eval()

    def derive(self, graph: fx.Graph, parts: Parts) -> "Network":
        """Another network that is called like this one."""
        network = Network(graph, parts, self.interface, self._like)
        carry(self, network)
        return network

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of the example that was captured."""
        return {name: leaf.shape for name, leaf in self.interface.leaves if isinstance(leaf, Spec)}

    def flatten(self, inputs: Inputs) -> list[Any]:
        """The values of the graph's placeholders, for `fx.Interpreter(network, graph=network.graph)`."""
        return self.interface.flatten(*arguments(inputs))

    def part(self, node: fx.Node) -> Any:
        """The layer or tensor that a `call_module` or `get_attr` node names."""
        return functools.reduce(getattr, str(node.target).split("."), self)

    def require(self, *conditions: str) -> None:
        """Refuse inputs whose sizes do not meet these formulas as well."""
        merged = tuple(dict.fromkeys((*self.interface.conditions, *conditions)))
        self.interface = dataclasses.replace(self.interface, conditions=merged)
        self._checked.clear()

    def recompile(self) -> None:
        code = with_inplace_restored(self.graph).python_code(root_module="self")
        scope = dict(code.globals)
        exec(compile(code.src, "<netslim graph>", "exec"), scope)

        def forward(self: Network, *args: Any, **kwargs: Any) -> Any:
            return self._forward(args, kwargs)

        # Exporters name a file's inputs after the signature, so each network gets a class of its own.
        forward.__signature__ = self.interface.signature()  # type: ignore[attr-defined]
        methods = {"forward": forward, "_run": scope["forward"], "__module__": __name__}
        self.__class__ = type("Network", (Network,), methods)
        self._checked: set[tuple[Any, ...]] = set()

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = self.interface.flatten(args, kwargs)
        if torch.jit.is_tracing():
            results = self._run(*values)
        elif torch.compiler.is_compiling():
            self.interface.check(values)  # on symbolic sizes, which hands our conditions to the tracer
            results = self._run(*values)
        else:
            key = tuple(value.shape if isinstance(value, Tensor) else repr(value) for value in values)
            results = self._run(*values) if key in self._checked else self._first_run(values)
            self._checked.add(key)
        outputs = self.interface.outputs
        return results[0] if outputs.is_leaf() else pytree.tree_unflatten(results, outputs)

    def _first_run(self, values: list[Any]) -> Any:
        """Run new input sizes step by step, comparing each tensor with its size formula.

        The model's Python saw those formulas, so the graph is right wherever they all hold.
        """
        symbols = self.interface.check(values)
        shapes = [tuple(value.shape) for value in values if isinstance(value, Tensor)]

        class Checked(fx.Interpreter):
            def run_node(self, node: fx.Node) -> Any:
                try:
                    result = super().run_node(node)
                except torch.OutOfMemoryError:
                    raise
                except (RuntimeError, IndexError) as error:
                    place = node.target if node.op == "call_module" else node.name
                    raise NetslimError(
                        f"Inputs of shape {shapes} fail at {place}: {brief(error)}. Match the example."
                    ) from error
                if not _as_predicted(node, result, symbols):
                    raise NetslimError(f"At {node.name}, shapes {shapes} leave what was captured. {REMEDY}")
                return result

        interpreter = Checked(self, graph=self.graph)
        interpreter.extra_traceback = False
        return interpreter.run(*values)

    def _install(self, name: str, part: nn.Module | Tensor) -> None:
        *path, leaf = name.split(".")
        owner: nn.Module = self
        for step in path:
            if step not in owner._modules:
                owner._modules[step] = Container()
            owner = owner.get_submodule(step)
        if isinstance(part, nn.Module):
            if (earlier := owner._modules.get(leaf)) is not None:  # its children came first
                part._modules.update(earlier._modules)
                part._parameters.update(earlier._parameters)
                part._buffers.update(earlier._buffers)
            owner._modules[leaf] = part
        elif isinstance(part, nn.Parameter):
            owner._parameters[leaf] = part
        else:
            owner._buffers[leaf] = part

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Make dtype and device literals in the graph follow `.to()`, `.double()` and the like."""
        old, new = self._like, fn(self._like)
        if (old.dtype, old.device) != (new.dtype, new.device):
            swaps = {old.dtype: new.dtype, old.device: new.device}

            def swap(value: Any) -> Any:
                return swaps.get(value, value) if isinstance(value, torch.dtype | torch.device) else value

            for node in self.graph.nodes:
                node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), swap)
            self._like = new
            self.recompile()
        return super()._apply(fn, recurse)

    def __reduce__(self) -> tuple[Any, ...]:
        # Neither the per-network class nor ATen operators pickle, so both are rebuilt from names.
        rows = [
            (
                node.name,
                node.op,
                _Operator(str(node.target))
                if isinstance(node.target, torch._ops.OpOverload)
                else node.target,
                fx.node.map_arg((node.args, node.kwargs), lambda used: _Reference(used.name)),
                node.meta,
            )
            for node in self.graph.nodes
        ]
        return object.__new__, (Network,), {**self.__dict__, "graph": rows}

    def __setstate__(self, state: dict[str, Any]) -> None:
        graph = fx.Graph()
        nodes: dict[str, fx.Node] = {}
        for name, op, target, call, meta in state["graph"]:
            if isinstance(target, _Operator):
                target = functools.reduce(getattr, target.split("."), torch.ops)
            args, kwargs = fx.node.map_aggregate(call, lambda a: nodes[a] if isinstance(a, _Reference) else a)
            nodes[name] = graph.create_node(op, target, args, kwargs, name)
            nodes[name].meta = meta
        super().__setstate__({**state, "graph": graph})
        self.recompile()


class _Operator(str):
    """An ATen operator's name in a pickled graph."""


class _Reference(str):
    """A node's name in a pickled graph."""


def _as_predicted(node: fx.Node, result: Any, symbols: Mapping[str, int]) -> bool:
    if "count" in node.meta:
        return len(result) == node.meta["count"]
    # A bare `squeeze()` also drops a batch of one, as it does in the original.
    if "spec" not in node.meta or result.dim() < len(sizes := node.meta["spec"].sizes):
        return True
    return result.dim() == len(sizes) and all(
        evaluate(size, symbols) in (None, actual)
        for size, actual in zip(sizes, result.shape, strict=True)
        if isinstance(size, str)
    )


def carry(source: nn.Module, target: nn.Module) -> None:
    target.__dict__.update({name: vars(source)[name] for name in CARRIED if name in vars(source)})


def unused_name(name: str, taken: Collection[str]) -> str:
    """`name`, or a variant that clashes with no other part and no attribute of a `Network`."""
    name = re.sub(r"[^\w.+\-@ /]", "_", name)  # names are pasted into generated code
    head, dot, rest = name.partition(".")
    if hasattr(Network, head) or head in ("graph", "interface"):
        name = f"{head}_{dot}{rest}"
    candidate, count = name, 0
    while candidate in taken:
        count += 1
        candidate = f"{name}_{count}"
    return candidate
