"""Turn a trained network into the fastest verified file within an accuracy budget."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from netslim.errors import NetslimError

# These libraries report usage unless told otherwise before they are imported.
os.environ.update(
    ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1", HF_HUB_DISABLE_TELEMETRY="1"
)

if TYPE_CHECKING:
    from netslim.api import (
        benchmark,
        compress,
        distill,
        evaluate,
        export,
        load,
        prune,
        simplify,
        summary,
        sweep,
        train,
    )

__all__ = [
    "NetslimError",
    "benchmark",
    "compress",
    "distill",
    "evaluate",
    "export",
    "load",
    "prune",
    "simplify",
    "summary",
    "sweep",
    "train",
]
_MODULES = ("events", "pruning", "report", "runtimes", "training")


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, so the verbs load on first use and `netslim --help` never pays.
    if name in _MODULES:
        return importlib.import_module(f"netslim.{name}")
    if name in __all__:
        return getattr(importlib.import_module("netslim.api"), name)
    raise AttributeError(f"module 'netslim' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]
