"""Running `torch.export` with as many free sizes as the model allows."""

import contextlib
import inspect
import io
import logging
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from netslim.calls import Inputs, arguments, map_tensors, move_to, rebatch, seeded, tensors
from netslim.errors import NetslimError, brief
from netslim.graph.copying import copy_of

Dynamic = bool | Literal["batch"]
T = TypeVar("T")

_TORCH = Path(torch.__file__).parent
# Repeated padding to a window size nests formulas until sympy stalls on them. Plain stacks of strided
# layers stay under 100 characters.
_LONGEST_FORMULA = 250


def to_program(model: nn.Module, example: Inputs, dynamic: Dynamic = True) -> ExportedProgram:
    """Export a copy of `model`, in eval mode.

    `dynamic=True` frees every size that can be freed, `"batch"` only the first axis, and False none.
    """
    model = exportable(model)
    return trace(model, move_to(model, example), dynamic, lambda program: program)


def exportable(model: nn.Module) -> nn.Module:
    """A copy of `model` that is ready for `trace`."""
    model = copy_of(model)
    for layer in model.modules():
        if getattr(getattr(layer, "config", None), "use_cache", False):
            layer.config.use_cache = False  # type: ignore[union-attr]  # a key-value cache is no tensor
    return model


def trace(model: nn.Module, example: Inputs, dynamic: Dynamic, accept: Callable[[ExportedProgram], T]) -> T:
    """What `accept` makes of the most general export that works and that it does not raise on."""
    if not tensors(example):
        raise NetslimError("The example holds no tensor. Pass a tensor, a tuple of them or a dict of them.")
    levels: list[Dynamic] = [True, "batch", False]
    for level in levels[levels.index(dynamic) : -1]:
        with contextlib.suppress(Exception):
            return accept(_export(model, example, level))
    try:
        program = _export(model, example, False)
    except Exception as error:
        raise _explained(model, example, error) from error
    return accept(program)


def conditions(program: ExportedProgram) -> list[str]:
    """The conditions on sizes under which the model's own Python took the traced path.

    Conditions raised inside operators are left out: the graph still holds those operators, and they
    handle any size themselves.
    """
    values = tensors([node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")])
    sizes: list[Any] = [size for value in values for size in value.shape if isinstance(size, torch.SymInt)]
    guards = sizes[0].node.shape_env.guards if sizes else []

    def in_operator(guard: Any) -> bool:
        file = Path(getattr(guard.sloc.framework_loc, "filename", ""))
        return file.is_relative_to(_TORCH) and not file.is_relative_to(_TORCH / "nn")

    kept = (sizes[0].node.shape_env.replace(guard.expr) for guard in guards if not in_operator(guard))
    return [formula_text(condition) for condition in kept if condition.free_symbols]


def formula_text(formula: Any) -> str:
    """A sympy formula as Python."""
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(formula)


def _export(model: nn.Module, example: Inputs, level: Dynamic) -> ExportedProgram:
    from torch.export import _patches
    from torch.fx.experimental import _config

    if level and tensors(example)[0].shape[:1] == (1,):
        example = rebatch(example, 2)  # a size of one would be baked in
    # Fresh tensors: export merges inputs that are one object, and saves all the storage behind a view.
    args, kwargs = arguments(map_tensors(lambda tensor: tensor.detach().clone(), example))
    shapes = torch.export.ShapesCollection()
    for tensor in tensors((args, kwargs)):
        sizes = tensor.shape if level is True else tensor.shape[: bool(level)]
        shapes[tensor] = {axis: Dim.AUTO for axis, size in enumerate(sizes) if size > 1}
    with contextlib.ExitStack() as stack:
        contexts: tuple[Any, ...] = (
            quiet(),
            seeded(),
            torch.no_grad(),
            _symbolic_len(model),
            _config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]  # so that `n == 1` is seen
            _patches.register_lstm_while_loop_decomposition(),  # the defaults unroll time, which fixes it
            _patches.register_gru_while_loop_decomposition(),
            *(
                layer.register_forward_hook(_refuse_long_formulas)
                for layer in model.modules()
                if level is True
            ),
        )
        for context in contexts:
            stack.enter_context(context)
        program = torch.export.export(
            model, args, kwargs, dynamic_shapes=shapes if level else None, strict=False
        )
    if not any("!=" in condition for condition in conditions(program)):
        # Operators ask whether a size is one only to choose strides; kept, that would refuse batch size 1.
        program._guards_code = [guard for guard in program._guards_code if "!=" not in guard]
    return program


@contextlib.contextmanager
def _symbolic_len(model: nn.Module) -> Iterator[None]:
    """Python's `len` must return an int, so `x.view(len(x), -1)` would fix the batch size. Shadow it."""

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)

    own = (
        type(layer).forward for layer in model.modules() if not type(layer).__module__.startswith("torch.")
    )
    scopes = {
        id(scope): scope for f in own if "len" not in (scope := getattr(inspect.unwrap(f), "__globals__", {}))
    }
    try:
        for scope in scopes.values():
            scope["len"] = length
        yield
    finally:
        for scope in scopes.values():
            del scope["len"]


def _refuse_long_formulas(layer: nn.Module, inputs: Any, outputs: Any) -> None:
    for tensor in tensors(outputs):
        if any(_length(size) > _LONGEST_FORMULA for size in tensor.shape):
            raise OverflowError("size formulas grow without bound")


def _length(size: int | torch.SymInt) -> int:
    return 0 if isinstance(size, int) else len(str(size))


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hide torch's own reports, which include whole graphs when an attempt fails."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _explained(model: nn.Module, example: Inputs, error: Exception) -> NetslimError:
    """Tell a wrong example from a model that cannot be traced, and point to the user's line."""
    name = type(model).__name__
    try:
        args, kwargs = arguments(example)
        with seeded(), torch.no_grad():
            model(*args, **kwargs)
    except NetslimError as refusal:
        return refusal
    except Exception as failure:
        shapes = [tuple(tensor.shape) for tensor in tensors(example)]
        return NetslimError(
            f"{name} does not run on the example of shape {shapes}{_user_line(failure)}: {brief(failure)}. "
            "Pass an example that the model accepts."
        )
    if type(error).__name__ == "GuardOnDataDependentSymNode":  # whose own text is a formula
        return NetslimError(
            f"{name} cannot be captured{_user_line(error)}: what it does there depends on a tensor's values. "
            "If that is post-processing, such as the choice of boxes, pass a module that stops before it; "
            "otherwise use torch.where or torch.cond."
        )
    return NetslimError(
        f"{name} cannot be captured{_user_line(error)}: {brief(error)}. torch.export needs tensors in and "
        "out, and no Python or NumPy that reads a tensor's values; use torch.where or torch.cond there."
    )


def _user_line(error: BaseException) -> str:
    ours = _TORCH, Path(__file__).parents[1]
    standard, installed = Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("purelib"))
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if not any(map(file.is_relative_to, ours)) and (
            file.is_relative_to(installed) or not file.is_relative_to(standard)
        ):
            return f" at {frame.filename}:{frame.lineno}" + (f" (`{frame.line}`)" if frame.line else "")
    return ""
