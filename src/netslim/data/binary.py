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
from netslim.data.collate import LABEL_KEYS
from netslim.data.source import Raw
from netslim.errors import NetslimError

MAX_BYTES = 32 * 2**30
"""The most that one file may unpack to."""
MAX_RATIO = 200
"""The most that a file may expand by, once it unpacks to over 1 GiB. Real images expand 2 to 10 times."""
CIFAR10 = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]

_INPUT_KEYS = ("x", "images", "image", "inputs", "input", "data", "features", "imgs", "img", "arr_0")
_CLASS_KEYS = ("classes", "class_names", "label_names", "target_names")
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_CIFAR_RECORD = 1 + 3 * 32 * 32


def limit(size: int, path: Path) -> None:
    if size > MAX_BYTES or size > max(2**30, MAX_RATIO * path.stat().st_size):
        raise NetslimError(
            f"{path} claims to hold {size / 2**30:,.1f} GiB, over the limit of {MAX_BYTES // 2**30} GiB or "
            f"{MAX_RATIO} times its own size. If it is not damaged, read it in a Dataset of your own."
        )


def read_npy(path: Path, split: str) -> Raw:
    return Raw(np.load(path, mmap_mode="r", allow_pickle=False))


def read_npz(path: Path, split: str) -> Raw:
    with zipfile.ZipFile(path) as archive:
        limit(sum(member.file_size for member in archive.infolist()), path)
    with np.load(path, allow_pickle=False) as arrays:
        parts: dict[str, dict[str, str]] = {}
        for key in arrays.files:
            part, role = splits.within(key)
            parts.setdefault(part, {})[role] = key
        shared = parts.pop("", {})
        keys = splits.choose(parts, split, str(path))[1] if parts else dict(shared)

        def pop(found: dict[str, str], roles: tuple[str, ...]) -> np.ndarray | None:
            return next((arrays[found.pop(role)] for role in roles if role in found), None)

        label_roles = (*LABEL_KEYS, "arr_1")
        labels, names = pop(keys, label_roles), pop(shared if parts else keys, _CLASS_KEYS)
        if labels is not None and labels.dtype.kind in "US" and parts and names is None:
            others = [pop(part, label_roles) for part in parts.values()]
            names = np.concatenate([labels.ravel(), *(each.ravel() for each in others if each is not None)])
        classes = None if names is None else names.astype(str).tolist()
        inputs = pop(keys, _INPUT_KEYS)
        if inputs is not None and labels is None and keys:
            raise NetslimError(
                f"{path} has no array of labels under a usual name, but has {', '.join(keys.values())}. "
                "Name the labels y, or save the inputs alone."
            )
        if inputs is None and len(keys) == 1:
            inputs = pop(keys, tuple(keys))
        return Raw({key: arrays[key] for key in keys.values()} if inputs is None else inputs, labels, classes)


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
            f"{path} has no {wanted} batches of CIFAR-10's binary version. Its Python version is a pickle, "
            "which could run code: download the binary one, or use the name cifar10."
        )
    for name, content in contents.items():
        if len(content) % _CIFAR_RECORD:
            raise ValueError(f"{name} ends inside an image")
    rows = np.frombuffer(b"".join(contents[name] for name in sorted(contents)), np.uint8).reshape(
        -1, _CIFAR_RECORD
    )
    return Raw(rows[:, 1:].reshape(-1, 3, 32, 32), rows[:, 0], CIFAR10)
