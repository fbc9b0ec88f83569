"""Writing the model that a command has made, so that neither it nor an earlier result is lost."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path

from torch import nn

from netslim import files, runtimes
from netslim.calls import Inputs
from netslim.errors import NetslimError
from netslim.files import PathLike
from netslim.models.weights import save_weights

FOLDER = "netslim-out"


@dataclasses.dataclass(frozen=True)
class Destination:
    path: Path
    numbered: bool
    """Whether netslim chose the name, and so may not replace a file that has it."""

    def write(self, writer: Callable[[Path], Path]) -> Path:
        """The number is chosen only now, since another run may have finished in the meantime."""
        with files.unused(self.path) if self.numbered else contextlib.nullcontext(self.path) as path:
            return writer(path)


def destination(out: PathLike | None, name: str) -> Destination:
    """Where to write, checked before the work starts: the file `out`, or a new `name` in the folder `out`."""
    path = Path(out or FOLDER).expanduser()
    numbered = path.is_dir() or not path.suffix
    if numbered:
        files.writable_folder(path)
        return Destination(path / name, numbered)
    return Destination(writable(path, (".pt2", ".safetensors", *runtimes.SUFFIXES)), numbered)


def writable(path: Path, suffixes: tuple[str, ...]) -> Path:
    if path.suffix.lower() not in suffixes:
        raise NetslimError(f"Cannot write {path}. End its name in one of {', '.join(suffixes)}.")
    return files.writable(path)


def save(model: nn.Module, example: Inputs, path: Path) -> Path:
    """Export `model` to `path`. If that fails, its weights are kept beside it."""
    if path.suffix.lower() == ".safetensors":
        return save_weights(model, path)
    try:
        return runtimes.export(model, example, path, progress=False)
    except NetslimError as error:
        with files.unused(path.with_suffix(".safetensors")) as kept:
            save_weights(model, kept)
        raise NetslimError(f"{error} The weights are in {kept}.") from error
