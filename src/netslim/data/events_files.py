"""Event files: the Heidelberg HDF5 layout (SHD, SSC), N-MNIST's binaries, and Tonic's copy of DVS Gesture."""

import gzip
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from netslim.data import splits
from netslim.data.events_source import EventSource, Layout
from netslim.data.images import visible
from netslim.errors import NetslimError, require
from netslim.stored import limit

NMNIST_SUFFIXES = (".bin", ".bs2")
_NMNIST, _GESTURE = Layout(sensor=(34, 34)), Layout(sensor=(128, 128), time_unit="ms")


def read_h5(path: Path, split: str) -> EventSource:
    """`spikes/times` in seconds and `spikes/units`, a ragged row a sample, and `labels` (Cramer 2020)."""
    file = require("h5py", "events").File(_unzipped(path) if path.suffix.lower() == ".gz" else path, "r")
    if "spikes/times" not in file or "spikes/units" not in file:
        raise NetslimError(f"{path} has no spikes/times and spikes/units. Give a file in the layout of SHD.")
    times, units = file["spikes/times"], file["spikes/units"]
    if len(times) != len(units):
        raise NetslimError(
            f"{path} has times for {len(times)} samples and units for {len(units)}. Repair it."
        )
    labels = classes = None
    if "labels" in file:
        limit(8 * file["labels"].size, path)
        labels = torch.from_numpy(file["labels"][:].astype(np.int64).ravel())
    if "extra/keys" in file:
        classes = file["extra/keys"].asstr(errors="replace")[: 2**20].tolist()
    source = EventSource(str(path), len(times), lambda i: ({"t": times[i], "x": units[i]}, None), labels)
    # The layout stores seconds as floats; whole numbers can only be ticks, which we take as microseconds.
    stored = np.dtype((times.dtype.metadata or {}).get("vlen", times.dtype))
    return source.describe(Layout(time_unit="s" if stored.kind == "f" else None), classes)


def _unzipped(path: Path) -> Any:
    """A nameless temporary copy, since HDF5 seeks and gzip cannot. It goes when the source does."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    with gzip.open(path) as stream:
        while block := stream.read(2**22):
            copy.write(block)
            limit(copy.tell(), path)
    return copy


def read_recording(path: Path) -> EventSource:
    """One N-MNIST file."""
    return _from_files(path, [path], None, _nmnist, _NMNIST)


def read_folder(path: Path, split: str) -> EventSource | None:
    """A folder of N-MNIST or DVS Gesture recordings, or None if it is something else."""
    entries = visible(path)
    folders = [Path(entry) for entry in entries if entry.is_dir()]
    if any(entry.name.endswith(".bs2") for entry in entries):
        return _listed(path, split)
    gestures = {
        splits.named(f.name.removeprefix("ibmGesture")): f for f in folders if f.name.startswith("ibmGesture")
    }
    if gestures:
        return read_folder(splits.choose(gestures, split, str(path))[1], split)
    if folders and all(folder.name.isdecimal() for folder in folders) and (files := _within(folders, ".bin")):
        return _from_files(path, files, [int(file.parent.name) for file in files], _nmnist, _NMNIST)
    if folders and all(folder.name.startswith("user") for folder in folders):
        files = [file for file in _within(folders, ".npy") if file.stem.isdecimal()]
        return (
            _from_files(path, files, [int(file.stem) for file in files], _gesture, _GESTURE)
            if files
            else None
        )
    return None


def _within(folders: list[Path], suffix: str) -> list[Path]:
    """The files of every folder, if the first has such files: an image folder is not walked to find out."""
    if not any(entry.name.endswith(suffix) for entry in visible(folders[0])):
        return []
    return [Path(entry) for folder in folders for entry in visible(folder) if entry.name.endswith(suffix)]


def _listed(path: Path, split: str) -> EventSource:
    """SLAYER's layout: N.bs2 files, and for each split a text file of "N class" lines."""
    lists = {
        name: Path(entry)
        for entry in visible(path)
        for name in ("train", "val", "test")
        if entry.name.lower().startswith(name) and entry.name.lower().endswith(".txt")
    }
    if not lists:
        raise NetslimError(f"{path} has no train*.txt or test*.txt. List each file's number and class there.")
    chosen = splits.choose({splits.named(name): file for name, file in lists.items()}, split, str(path))[1]
    numbers, labels = np.loadtxt(chosen, np.int64, ndmin=2, encoding="utf-8-sig").T.tolist()
    return _from_files(chosen, [path / f"{number}.bs2" for number in numbers], labels, _nmnist, _NMNIST)


def _from_files(
    name: Path, files: Sequence[Path], labels: list[int] | None, parse: Callable[[Path], Any], layout: Layout
) -> EventSource:
    known = None if labels is None else torch.tensor(labels)
    source = EventSource(str(name), len(files), lambda index: (parse(files[index]), None), known)
    source.declared, source.sample_names = True, files
    return source.describe(layout, None)


def _nmnist(path: Path) -> dict[str, np.ndarray]:
    """Five bytes an event: x, y, a polarity bit and 23 bits of microseconds (Orchard et al. 2015)."""
    raw = np.fromfile(path, np.uint8)
    if len(raw) % 5:
        raise ValueError(f"its {len(raw)} bytes are not a whole number of 5-byte events")
    x, y, high, middle, low = raw.reshape(-1, 5).T.astype(np.int64)
    overflow = y == 240  # not an event: the camera's clock has wrapped
    times = ((high & 127) << 16 | middle << 8 | low) + (overflow.cumsum() << 13)
    return {key: column[~overflow] for key, column in zip("txyp", (times, x, y, high >> 7), strict=True)}


def _gesture(path: Path) -> dict[str, np.ndarray]:
    """A matrix with the columns x, y, polarity and milliseconds."""
    return dict(zip("xypt", np.load(path, allow_pickle=False).T, strict=True))
