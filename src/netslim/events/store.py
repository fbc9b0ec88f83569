"""Event-SSM's file: safetensors, with the settings as JSON in its header. Reading it runs no code."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from netslim.errors import NetslimError, brief
from netslim.events.presets import Preset
from netslim.files import PathLike, atomic
from netslim.models.weights import tensor_checksum
from netslim.stored import check_version

SUFFIX, KEY, VERSION = ".safetensors", "netslim.event_ssm", 1


def check_name(path: PathLike) -> Path:
    if Path(path).suffix != SUFFIX:
        raise NetslimError(f"Cannot save an Event-SSM as {path}. Give a name that ends in {SUFFIX}.")
    return Path(path)


def write(path: PathLike, weights: Mapping[str, Tensor], preset: Preset, preprocessing: Any) -> Path:
    # The scan is a choice about this machine, and the file may go to another.
    settings = preset.replace(scan="auto").to_dict()
    record = {"version": VERSION, "preset": settings, "preprocessing": preprocessing}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in weights.items()}
    record["crc32"] = tensor_checksum(tensors)
    with atomic(check_name(path)) as draft:
        draft.write_bytes(safetensors.torch.save(tensors, {KEY: json.dumps(record)}))
    return Path(path)


def is_saved(path: Any) -> bool:
    """Whether `path` names a file that `write` made."""
    path = Path(path).expanduser()
    if path.suffix != SUFFIX or not path.is_file():
        return False
    with reading(path), safetensors.safe_open(path, "pt") as file:
        return KEY in (file.metadata() or {})


def read(path: PathLike) -> tuple[dict[str, Tensor], Preset, dict[str, Any]]:
    if not is_saved(path):
        raise NetslimError(f"There is no saved Event-SSM at {path}. Give a file that model.save wrote.")
    with reading(path), safetensors.safe_open(path, "pt") as file:
        record = json.loads(file.metadata()[KEY])
        check_version(record["version"], VERSION, path)
        weights, preset = safetensors.torch.load_file(path), Preset().replace(**record["preset"])
        if "crc32" in record and record["crc32"] != tensor_checksum(weights):
            raise ValueError("its checksum is wrong")
        # Sizes are checked before a model is built from them, so a damaged header cannot exhaust memory.
        last = preset.stages * preset.layers - 1
        found = *weights["embedding"].shape, len(weights["head.bias"]), len(weights[f"layers.{last}.C"])
        width = preset.width * preset.expansion ** (preset.stages - 1)
        if found != (preset.channels, preset.width, preset.classes, width):
            raise ValueError("its settings do not describe its weights")
        return weights, preset, dict(record["preprocessing"])


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[None]:
    try:
        yield
    except (LookupError, OSError, RuntimeError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise NetslimError(f"Cannot read {path}: {brief(error)}. It may be damaged or cut off.") from error
