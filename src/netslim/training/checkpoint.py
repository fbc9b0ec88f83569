"""The one file that a run resumes from: tensors and plain values, so opening it runs no code."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor

from netslim.calls import tensors
from netslim.data import Source
from netslim.errors import NetslimError, brief
from netslim.files import PathLike, atomic
from netslim.stored import check_torch_archive, check_version
from netslim.training.recipe import Recipe

FORMAT, VERSION = "netslim-checkpoint", 1
_REMEDY = "Give checkpoint= another file, or delete this one to start again."

# These change where and how fast a run goes, and not what it is.
_FREE = {"checkpoint", "checkpoint_seconds", "device", "precision", "compile", "cuda_graphs"}
_FREE |= {"progress", "on_interrupt", "callbacks"}


def identity_of(recipe: Recipe, source: Source, weights: dict[str, Any]) -> dict[str, Any]:
    """What makes a run the same run. Of a function or an object, only that there is one can be told."""
    values = {f.name: getattr(recipe, f.name) for f in dataclasses.fields(recipe) if f.name not in _FREE}
    values["augment"] = recipe.augment if callable(recipe.augment) else " ".join(recipe.augmentations)
    shapes = sorted(
        (name, tuple(value.shape)) for name, value in weights.items() if isinstance(value, Tensor)
    )
    return {name: _plain(value) for name, value in values.items()} | {
        "number of samples": len(source),
        "digest of the labels": digest(source.labels),
        "digest of the first inputs": digest(source.head(4).inputs if source.repeatable else None),
        "digest of the layers": hashlib.sha256(repr(shapes).encode()).hexdigest()[:8],
    }


def digest(tree: Any) -> str:
    """A short name for some tensors' values. Floats are rounded, since machines differ in the last bits."""
    hashed = hashlib.sha256()
    for tensor in tensors(tree):
        values = tensor.detach().cpu()
        hashed.update((values.half() if values.is_floating_point() else values).numpy().tobytes())
    return hashed.hexdigest()[:8]


def _plain(value: Any) -> Any:
    return value if isinstance(value, str | int | float | None) else "custom"


@contextlib.contextmanager
def claimed(path: PathLike) -> Iterator[None]:
    """Keep a second run off this checkpoint, and fail now if its folder cannot be written."""
    lock = filelock.FileLock(Path(path).with_name(f".{Path(path).name}.lock"), blocking=False)
    if Path(path).is_dir():
        raise NetslimError(f"checkpoint={path} is a folder. Name a file in it, such as run.pt.")
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise NetslimError(f"Another run is using {path}. Wait for it, or choose another file.") from error
    except OSError as error:
        raise NetslimError(f"Cannot write {path}: {brief(error)}. Choose a writable place.") from error
    try:
        yield
    finally:
        lock.release()


def save(path: PathLike, identity: dict[str, Any], state: dict[str, Any]) -> None:
    with atomic(path) as draft, draft.open("wb") as file:
        try:
            torch.save({"format": FORMAT, "version": VERSION, "identity": identity, **state}, file)
        except RuntimeError as error:  # how torch reports a full disk
            raise OSError(brief(error)) from error


def load(path: PathLike, identity: dict[str, Any]) -> dict[str, Any] | None:
    """The saved state of this very run; None if there is no file yet. Any other file is left alone."""
    if not Path(path).exists():
        return None
    try:
        check_torch_archive(Path(path))
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can fail anywhere in the unpickler
        raise NetslimError(f"Cannot read {path} as a checkpoint: {brief(error)}. {_REMEDY}") from error
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise NetslimError(f"{path} is not a netslim training checkpoint. {_REMEDY}")
    check_version(state["version"], VERSION, path)
    for name in sorted(identity.keys() | state["identity"].keys()):
        if (now := identity.get(name)) != (then := state["identity"].get(name)):
            raise NetslimError(f"{path} is from another run: its {name} was {then!r}, not {now!r}. {_REMEDY}")
    return state


@contextlib.contextmanager
def resuming(path: PathLike | None) -> Iterator[None]:
    """What `load` cannot compare, such as the user's own optimizer, shows when its state is put back."""
    try:
        yield
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise NetslimError(f"Cannot resume from {path}: {brief(error)}. {_REMEDY}") from error
