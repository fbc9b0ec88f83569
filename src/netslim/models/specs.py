"""From the name of a model to a module."""

import difflib
import functools
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from netslim import graph, pruning
from netslim.calls import seeded
from netslim.errors import NetslimError
from netslim.files import PathLike
from netslim.models import code, hub, keras
from netslim.models import weights as checkpoints
from netslim.models.builtin import BUILTIN, DOWNLOADING
from netslim.models.live import usable

FORMS = "a built-in name, file.py:Class, package.module:function, timm:NAME, hf:NAME, or a model's file"


def load_model(
    spec: Any, weights: PathLike | None = None, arguments: Mapping[str, Any] | None = None, seed: int = 0
) -> nn.Module:
    """The model that `spec` names, or a copy of a live one, in eval mode. `arguments` construct it."""
    if isinstance(spec, str | os.PathLike):
        with seeded(seed):
            model = _make(os.fspath(spec), dict(arguments or {}), weights)
    elif keras.is_keras(spec):
        model = keras.load_keras(spec)
    elif isinstance(spec, nn.Module | ExportedProgram):
        model = code.build(graph.copy_of(usable(spec)), "the model", arguments or {})
    else:
        with seeded(seed):
            model = _build(spec, "the model", arguments or {}, weights)
    if weights is not None:
        checkpoints.load_weights(model, weights)
    return model.eval()


def _build(maker: Any, name: str, arguments: Mapping[str, Any], weights: PathLike | None) -> nn.Module:
    """A Lightning module is built with the arguments in its checkpoint, as Lightning itself would."""
    if weights is not None and isinstance(maker, type) and hasattr(maker, "load_from_checkpoint"):
        takes, saved = inspect.signature(maker).parameters, checkpoints.saved_arguments(weights)
        arguments = {key: value for key, value in saved.items() if key in takes} | dict(arguments)
    return code.build(maker, name, arguments)


def _make(spec: str, arguments: dict[str, Any], weights: PathLike | None) -> nn.Module:
    path, fresh = Path(spec).expanduser(), weights is None
    prefix, _, rest = spec.partition(":")
    if spec in BUILTIN and not (path / "config.json").is_file():
        skip = {"pretrained": False} if not fresh and BUILTIN[spec] in DOWNLOADING else {}
        return code.build(functools.partial(BUILTIN[spec], **skip), spec, arguments)
    if prefix == "timm" and rest:
        return hub.from_timm(rest, **{"pretrained": fresh} | arguments)
    if prefix == "hf" and rest:
        return hub.from_hub(os.fspath(Path(rest).expanduser()) if rest.startswith("~") else rest, **arguments)
    if (path / "config.json").is_file() and not keras.is_keras(path):
        return hub.from_hub(os.fspath(path), **arguments)
    if not path.exists() and ":" in spec and spec.rpartition(":")[2].replace(".", "_").isidentifier():
        return _build(code.find(spec), spec, arguments, weights)
    if not path.exists() or not spec:
        close = difflib.get_close_matches(spec, BUILTIN, n=1)
        hint = (
            close[0] if close else f"hf:{spec}" if spec.count("/") == 1 and not path.parent.exists() else ""
        )
        raise NetslimError(
            f"There is no model {spec!r}. {f'Did you mean {hint}? ' if hint else ''}Give {FORMS}."
        )
    if arguments:
        raise NetslimError(f"{spec} is a saved model, so it takes no {', '.join(arguments)}. Leave them out.")
    return _from_file(path)


def _from_file(path: Path) -> nn.Module:
    suffix = path.suffix.lower()
    if keras.is_keras(path):
        return keras.load_keras(path)
    if suffix == ".pt2":
        model = graph.load(path)
        pruning.reattach(model)
        return model
    if suffix == ".py":
        raise NetslimError(f"{path} is code. Name the class or function in it too, as {path}:Class.")
    if suffix in checkpoints.SUFFIXES:
        raise NetslimError(
            f"{path} is a checkpoint, which does not say what the network is. Name the network, as in "
            f"file.py:Class, and pass this file as --weights or weights=."
        )
    raise NetslimError(f"{path} is not a model that netslim reads. Give {FORMS}.")
