"""Objects in the user's own Python code, named as `file.py:name` or `package.module:name`."""

import contextlib
import difflib
import functools
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from netslim.errors import NetslimError, brief


def find(spec: str) -> Any:
    """Import the file or module before the colon, which runs it, and return what the rest names."""
    place, _, name = spec.rpartition(":")
    file = Path(place).expanduser().absolute() if place.endswith(".py") else None
    if file and not file.is_file():
        raise NetslimError(f"There is no file {place}. Write file.py:Class, from the current folder.")
    try:
        with _importing_from(file.parent if file else Path.cwd()):
            module = _run(file) if file else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise NetslimError(
            f"Cannot import {place}: {_cause(error)}. It must import without errors, with any script under "
            "if __name__ == '__main__'."
        ) from error
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        public = [key for key in dir(module) if not key.startswith("_")]
        models = [key for key in public if _is_model_class(vars(module).get(key))]
        close = difflib.get_close_matches(name, public, n=3) or models[:5]
        remedy = f"Did you mean {' or '.join(close)}?" if close else "Name a class or function in it."
        raise NetslimError(f"{place} has no {name!r}. {remedy}") from None


def build(maker: Callable[..., Any] | nn.Module, name: str, arguments: Mapping[str, Any]) -> nn.Module:
    """The module that a class or function makes from `arguments`."""
    if isinstance(maker, nn.Module) and not arguments:
        return maker
    if isinstance(maker, nn.Module) or not callable(maker):
        raise NetslimError(
            f"{name} is a {type(maker).__name__}. Name a class or function that makes a model."
        )
    try:
        inspect.signature(maker).bind(**arguments)
    except TypeError as error:
        takes = ", ".join(inspect.signature(maker).parameters) or "no arguments"
        raise NetslimError(
            f"Cannot build {name}: {error}. It takes {takes}; use --arg NAME=VALUE."
        ) from error
    try:
        model = maker(**arguments)
    except NetslimError:
        raise
    except Exception as error:
        raise NetslimError(f"Cannot build {name}: {_cause(error)}. Check its arguments.") from error
    if not isinstance(model, nn.Module):
        raise NetslimError(f"{name} gives a {type(model).__name__}. It must give a torch.nn.Module.")
    return model


def _is_model_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """As when Python runs a script: its neighbours can be imported, and it sees no arguments of ours."""
    arguments = sys.argv
    sys.path.insert(0, str(folder))
    sys.argv = arguments[:1]
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        sys.argv = arguments


def _run(file: Path) -> ModuleType:
    # A private name, since the user's model.py must not replace another module of that name.
    spec = importlib.util.spec_from_file_location(f"_netslim_user_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _cause(error: BaseException) -> str:
    """The error, with the last line of the user's own code that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if not any(part in f.filename for part in ("site-packages", "netslim/", "<"))]
    place = f" at {Path(theirs[-1].filename).name}:{theirs[-1].lineno}" if theirs else ""
    return f"{type(error).__name__}{place}: {brief(error)}"
