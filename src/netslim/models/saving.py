"""Writing the model that a command has made, so that neither it nor an earlier result is lost."""

import itertools
import tempfile
from pathlib import Path

import safetensors.torch
from torch import nn

from netslim import graph, runtimes
from netslim.calls import Inputs
from netslim.errors import NetslimError
from netslim.files import PathLike, atomic

FOLDER = "netslim-out"


def destination(out: PathLike | None, name: str) -> Path:
    """Where to write, checked before the work starts: the file `out`, or a new `name` in the folder `out`."""
    path = Path(out or FOLDER).expanduser()
    if path.is_dir() or not path.suffix:
        path = _unused(path / name)
    return writable(path, (".pt2", ".safetensors", *runtimes.SUFFIXES))


def writable(path: Path, suffixes: tuple[str, ...]) -> Path:
    if path.suffix.lower() not in suffixes:
        raise NetslimError(f"Cannot write {path}. End its name in one of {', '.join(suffixes)}.")
    try:
        with tempfile.TemporaryFile(
            dir=next(folder for folder in path.absolute().parents if folder.exists())
        ):
            return path
    except OSError as error:
        raise NetslimError(f"Cannot write {path}: {error.strerror}. Choose a writable place.") from error


def save(model: nn.Module, example: Inputs, path: Path) -> Path:
    """Export `model` to `path`. If that fails, its weights are kept beside it."""
    if path.suffix.lower() == ".safetensors":
        return _save_weights(model, path)
    try:
        return runtimes.export(model, example, path, progress=False)
    except NetslimError as error:
        kept = _save_weights(model, _unused(path.with_suffix(".safetensors")))
        raise NetslimError(f"{error} The weights are in {kept}.") from error


def _save_weights(model: nn.Module, path: Path) -> Path:
    state = {key: tensor.contiguous().clone() for key, tensor in graph.copy_of(model).state_dict().items()}
    with atomic(path) as draft:
        draft.write_bytes(safetensors.torch.save(state))
    return path


def _unused(path: Path) -> Path:
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not each.exists())
