"""The runtimes, behind one interface. Each is imported when it is first used."""

import dataclasses
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from netslim.errors import NetslimError, brief, require
from netslim.files import PathLike
from netslim.runtimes.calibration import WEIGHT_LIMIT, Recipe
from netslim.runtimes.flat import Flat
from netslim.runtimes.runner import Runner, read_versioned
from netslim.stored import checksum


class Backend(Protocol):
    """What a runtime's module provides."""

    CONVERTERS: Sequence[Callable[[Flat, Path], None]]
    """Ways to write a float file, quickest first. The first whose file passes verification ships."""

    File: Callable[[Path, int | None], Runner]

    def quantize(self, source: Path, path: Path, recipe: Recipe) -> None:
        """Write the int8 form of the float file `source`."""


@dataclasses.dataclass(frozen=True)
class Runtime:
    """`full_integer` formats are for microcontrollers: fixed shapes, and no layer may stay in float."""

    name: str
    suffix: str
    module: str
    package: str
    full_integer: bool = False
    weight_limit: int = WEIGHT_LIMIT

    @property
    def backend(self) -> Backend:
        require(self.package, self.name)
        module: Any = importlib.import_module(f"netslim.runtimes.{self.module}")
        return module


RUNTIMES = (
    Runtime("onnxruntime", ".onnx", "ort", "onnxruntime"),
    Runtime("openvino", ".xml", "ov", "openvino"),
    Runtime("litert", ".tflite", "litert", "ai_edge_litert", full_integer=True, weight_limit=127),
)
SUFFIXES = tuple(runtime.suffix for runtime in RUNTIMES)


def runtime_for(target: str) -> Runtime:
    """The runtime of this name, which must be installed."""
    for runtime in RUNTIMES:
        if runtime.name == target:
            require(runtime.package, runtime.name)
            return runtime
    names = ", ".join(runtime.name for runtime in RUNTIMES)
    raise NetslimError(f"target={target!r} is not a runtime. Choose one of {names}.")


def runtime_of(path: PathLike) -> Runtime:
    """The runtime that reads files with this suffix."""
    for runtime in RUNTIMES:
        if runtime.suffix == Path(path).suffix.lower():
            return runtime_for(runtime.name)
    raise NetslimError(f"{path} has no known format. End its name in {', '.join(SUFFIXES)} or .pt2.")


def record_path(path: Path) -> Path:
    """Where an export's record lies: m.onnx has m.onnx.json."""
    return path.with_name(f"{path.name}.json")


def open_file(path: PathLike, threads: int | None = None) -> Runner:
    """Open a .onnx, .xml or .tflite file, ours or another tool's. `threads` defaults to PyTorch's."""
    path = Path(path)
    runtime = runtime_of(path)
    if not path.is_file():
        raise NetslimError(f"{path} does not exist. Check the path.")
    backend, record = runtime.backend, _checked_record(path)
    try:
        runner = backend.File(path, threads or torch.get_num_threads())
        if runner.notes:
            runner.preprocessing = _for_runner(record.get("preprocessing") or {}, runner)
    except NetslimError:
        raise
    except Exception as error:  # each runtime has its own exception classes
        raise NetslimError(
            f"{runtime.name} cannot open {path}: {brief(error)}. If it is cut off, export or copy it again."
        ) from error
    return runner


def file_checksum(path: Path) -> int:
    """Of an exported file, with the weights that OpenVINO keeps beside it."""
    parts = [path, path.with_suffix(".bin")] if path.suffix.lower() == ".xml" else [path]
    return checksum(part.read_bytes() for part in parts)


def _checked_record(path: Path) -> dict[str, Any]:
    """No runtime notices a damaged weight, and some crash on a damaged graph. So the record comes first."""
    beside = record_path(path)
    try:
        record = read_versioned(beside.is_file() and beside.read_bytes(), beside)
        intact = "crc32" not in record or record["crc32"] == file_checksum(path)
    except (AttributeError, OSError, RecursionError, TypeError, ValueError) as error:
        raise NetslimError(
            f"Cannot read {path} with its record {beside.name}: {brief(error)}. Export or copy both again."
        ) from error
    if not intact:
        raise NetslimError(
            f"{path} is cut off, damaged or changed: its checksum is not the one in {beside.name}. Export or "
            'copy it again; or, if you edited it, remove "crc32" from that record.'
        )
    return record


def _for_runner(found: dict[str, Any], runner: Runner) -> dict[str, Any]:
    """The record speaks of the file and its folder; a runner is called like the model, from anywhere."""
    if "tokenizer" in found and (folder := runner.path.absolute().parent / found["tokenizer"]).is_dir():
        found["tokenizer"] = str(folder)
    if "layout" in found and runner.notes.get("channels_last"):
        found["layout"] = "NCHW"
    return found
