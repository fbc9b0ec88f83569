"""Array files: NumPy's, the idx files of MNIST, and the binary version of CIFAR-10. None can run code."""

import gzip
import math
import re
import struct
import tarfile
import zipfile
from pathlib import Path

import numpy as np

from netslim.data import splits
from netslim.data.keys import from_keys
from netslim.data.source import Raw
from netslim.errors import NetslimError
from netslim.stored import limit, limit_archive

CIFAR10 = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_CIFAR_RECORD = 1 + 3 * 32 * 32


def map_array(path: Path) -> np.ndarray:
    return np.load(path, mmap_mode="r", allow_pickle=False)


def read_npy(path: Path, split: str) -> Raw:
    return Raw(map_array(path))


def read_npz(path: Path, split: str) -> Raw:
    with zipfile.ZipFile(path) as archive:
        limit_archive(archive, path)
    with np.load(path, allow_pickle=False) as arrays:
        return from_keys(arrays, split, str(path))


def is_idx(name: str) -> bool:
    return bool(re.search(r"(idx\d-\w+|ubyte|\.idx)(\.gz)?$", name, re.IGNORECASE))


def _idx_array(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"  # browsers unpack a download and keep its name
    with gzip.open(path) if zipped else path.open("rb") as file:
        zero, kind, axes = struct.unpack(">HBB", file.read(4))
        if zero or kind not in _IDX_TYPES or not axes:
            raise ValueError("it does not start as an idx file does")
        shape, dtype = struct.unpack(f">{axes}I", file.read(4 * axes)), np.dtype(_IDX_TYPES[kind])
        size = math.prod(shape) * dtype.itemsize
        limit(size, path)
        content = file.read(size + 1)  # reaching the end also verifies gzip's checksum
    if len(content) != size:
        raise ValueError(f"{path.name} should hold {size:,} bytes of values, but has {len(content):,}")
    return np.frombuffer(content, dtype).reshape(shape)


def read_idx(path: Path, split: str) -> Raw:
    """Images, with the labels of the file that is named like theirs."""
    if "labels" in path.name.lower():
        raise NetslimError(f"{path} holds only labels. Name the file of images beside it, or their folder.")
    stem = re.split("images", path.name, flags=re.IGNORECASE)[0].lower()
    beside = (file for file in sorted(path.parent.iterdir()) if is_idx(file.name))
    labels = next((file for file in beside if file.name.lower().startswith(f"{stem}labels")), None)
    return Raw(_idx_array(path), _idx_array(labels) if labels else None)


def cifar_split(name: str) -> str:
    return (
        "train" if re.fullmatch(r"data_batch_\d\.bin", name) else "test" if name == "test_batch.bin" else ""
    )


def read_cifar(path: Path, split: str) -> Raw:
    """From the folder of `.bin` batches, one of them, or the archive that they come in."""
    wanted = splits.choose({"train": "train", "test": "test"}, split, str(path))[1]
    contents: dict[str, bytes] = {}
    if path.is_dir():
        contents = {
            file.name: file.read_bytes() for file in path.iterdir() if cifar_split(file.name) == wanted
        }
    elif path.suffix == ".bin":
        contents = {path.name: path.read_bytes()}
    else:
        with tarfile.open(path, "r|gz") as archive:
            for member in archive:
                limit(member.offset_data + member.size, path)
                if member.isfile() and cifar_split(Path(member.name).name) == wanted:
                    contents[member.name] = archive.extractfile(member).read()  # type: ignore[union-attr]
    if not contents:
        raise NetslimError(
            f"{path} has no {wanted} batches of CIFAR-10's binary version. If it holds images, unpack it. "
            "CIFAR's Python version is a pickle, which could run code: use the name cifar10."
        )
    for name, content in contents.items():
        if len(content) % _CIFAR_RECORD:
            raise ValueError(f"{name} ends inside an image")
    rows = np.frombuffer(b"".join(contents[name] for name in sorted(contents)), np.uint8).reshape(
        -1, _CIFAR_RECORD
    )
    return Raw(rows[:, 1:].reshape(-1, 3, 32, 32), rows[:, 0], CIFAR10)
