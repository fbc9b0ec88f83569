"""From a path or a data set's name to the reader that it needs."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from netslim.data import binary, downloads, events_files, images, splits
from netslim.data.source import Raw, Source
from netslim.data.tables import read_table
from netslim.errors import NetslimError, brief
from netslim.files import PathLike

Reader = Callable[[Path, str], Raw | Source]

READERS: dict[str, Reader] = {
    ".npz": binary.read_npz,
    ".npy": binary.read_npy,
    ".csv": read_table,
    ".tsv": read_table,
    ".tar.gz": binary.read_cifar,
    ".bin": binary.read_cifar,
    ".h5": events_files.read_h5,
    ".hdf5": events_files.read_h5,
    ".h5.gz": events_files.read_h5,
}
"""By the end of a file's name. A reader takes the path and the split that is wanted."""

FOLDER_READERS: list[Callable[[Path, str], Source | None]] = [events_files.read_folder]
"""Asked first about each folder. They return None for one that is not theirs."""

_FORMS = "an .npz, .npy or idx file, a CSV or TSV file, a folder of images, or " + ", ".join(
    downloads.PUBLISHED
)


def read(place: PathLike, split: str) -> tuple[Raw | Source, str]:
    """`(the data, its name for messages)`. `place` may end in `:train`, `:validation` or `:test`."""
    text = os.fspath(place)
    start, _, end = text.rpartition(":")
    if start and splits.named(end):
        text, split = start, end
    if not splits.named(split):
        raise NetslimError(f"split={split!r} is unknown. Choose train, validation or test.")
    path = Path(text).expanduser()
    try:
        if text in downloads.PUBLISHED and not path.exists():
            path = downloads.fetch(text)
        if text == "fashion-mnist-sample" and not path.exists():
            path = Path(__file__).with_name("samples") / "fashion-mnist.npz"
        if not text or not path.exists():
            raise NetslimError(f"There is no data at {text!r}. Give {_FORMS}.")
        published = downloads.PUBLISHED.get(path.name)
        data, path = _read(path, split)
    except NetslimError:
        raise
    except Exception as error:  # damaged archives raise many kinds
        if "allow_pickle" in str(error):
            raise NetslimError(
                f"{path} holds pickled objects, which could run code. Save arrays of numbers or strings."
            ) from error
        raise NetslimError(f"Cannot read {path}: {brief(error)}. It may be damaged or cut off.") from error
    if published and isinstance(data, Raw) and not data.classes and not isinstance(data.inputs, list):
        data = data._replace(classes=published.classes)
    return data, str(path)


def _reader(path: Path) -> Reader | None:
    if binary.is_idx(path.name):
        return binary.read_idx
    return next((reader for suffix, reader in READERS.items() if path.name.lower().endswith(suffix)), None)


def _read(path: Path, split: str) -> tuple[Raw | Source, Path]:
    if path.is_file():
        if not (reader := _reader(path)):
            raise NetslimError(f"{path} is not a kind of data that netslim reads. Give {_FORMS}.")
        return _with_all_classes(reader(path, split), path), path
    for folder_reader in FOLDER_READERS:
        if (source := folder_reader(path, split)) is not None:
            return source, path
    entries = [Path(entry) for entry in images.visible(path) if not images.is_image(entry.name)]
    if any(binary.cifar_split(entry.name) for entry in entries):
        return binary.read_cifar(path, split), path
    if parts := _parts(entries):
        return _read(splits.choose(parts, split, str(path))[1], split)
    files = _data_files(entries)
    labels = [file for file in files if file.stem.lower() in ("labels", "metadata", "annotations")]
    if labels:
        return _read(labels[0], split)
    folders = [entry for entry in entries if entry.is_dir()]
    if len(folders) == 1 and _parts([Path(entry) for entry in images.visible(folders[0])]):
        return _read(folders[0], split)  # an archive unpacked into a folder of its own
    found = images.read_folder(path)
    if found and (found.labels or len(files) != 1):
        return _with_all_classes(found, path), path
    if len(only := folders if len(folders) == 1 and not found else files) == 1:
        return _read(only[0], split)
    if files:
        raise NetslimError(f"{path} holds {', '.join(file.name for file in files[:5])}. Name the one to use.")
    raise NetslimError(f"There are no samples in {path}. Give {_FORMS}.")


def _data_files(entries: list[Path]) -> list[Path]:
    files = [entry for entry in entries if _reader(entry) and entry.is_file()]
    return [file for file in files if not (binary.is_idx(file.name) and "labels" in file.name.lower())]


def _parts(entries: list[Path]) -> dict[str, Path]:
    """The file or folder of each split. One folder called `train` among others is a class."""
    folders = [entry for entry in entries if entry.is_dir()]
    parts = {splits.named(folder.name): folder for folder in folders if splits.named(folder.name)}
    if len(parts) == 1 and len(folders) > 1 and not images.class_folders(*parts.values()):
        parts = {}
    files: dict[str, Path] = {}
    for file in _data_files(entries):
        split = splits.within(file.name)[0]
        if split in files and files[split].name != file.name.removesuffix(".gz"):
            return parts  # several files for one split: the user must choose
        if split:
            files.setdefault(split, file)
    return parts | files


def _with_all_classes(data: Raw | Source, path: Path) -> Raw | Source:
    """Add the class names that only the other splits have, so that every split numbers them alike."""
    if not isinstance(data, Raw) or not isinstance(data.labels, list) or not isinstance(data.labels[0], str):
        return data
    parts = _parts([Path(entry) for entry in images.visible(path.absolute().parent)])
    names: list[str] = []
    for part in parts.values() if path.absolute() in parts.values() else ():
        if part.is_dir():
            names += [folder.name for folder in images.class_folders(part)] if path.is_dir() else []
        elif part != path.absolute() and _reader(part) is read_table:
            with contextlib.suppress(NetslimError):  # its faults are reported if it is used
                names += {label for label in read_table(part).labels or () if isinstance(label, str)}
    return data._replace(classes=names)
