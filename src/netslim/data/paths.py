"""From a path or a data set's name to the reader that it needs."""

import contextlib
import os
import zipfile
from collections.abc import Callable
from pathlib import Path

from netslim.data import binary, downloads, events_files, images, splits
from netslim.data.keys import from_keys
from netslim.data.source import Raw, Source
from netslim.data.tables import lists_images, read_table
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

_REMEDIES = {
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar"), "Unpack it first"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), 'Save it as "CSV UTF-8"'),
    **dict.fromkeys((".parquet", ".arrow", ".jsonl"), "Open it with Hugging Face's datasets, and pass that"),
}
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
    path = _located(text)
    try:
        if text in downloads.PUBLISHED and not path.exists():
            path = downloads.fetch(text)
        if not text or not path.exists():
            raise NetslimError(f"There is no data at {text!r}. Give {_FORMS}.")
        published = downloads.PUBLISHED.get(path.name)
        data, path = _read(path, split)
    except NetslimError:
        raise
    except Exception as error:  # damaged archives raise many kinds
        if "allow_pickle" in str(error):
            raise NetslimError(
                f"{path} holds pickled objects, which could run code. Save arrays of numbers, and class "
                "names with .astype(str)."
            ) from error
        raise NetslimError(f"Cannot read {path}: {brief(error)}. It may be damaged or cut off.") from error
    if published and isinstance(data, Raw) and not data.classes and not isinstance(data.inputs, list):
        data = data._replace(classes=published.classes)
    return data, str(path)


def splits_of(place: PathLike) -> set[str]:
    """The splits that the data at `place` holds, without reading them. A fault is left for `read`."""
    path = _located(os.fspath(place))
    with contextlib.suppress(OSError, zipfile.BadZipFile):
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                return {splits.within(name)[0] for name in archive.namelist()} - {""}
        entries = _entries(path)
        files, folders = _data_files(entries), list(filter(Path.is_dir, entries))
        if found := {*_parts(entries), *(splits.within(f.name)[0] for f in files if f.suffix == ".npy")} - {
            ""
        }:
            return found
        return splits_of(only[0]) if len(only := files or folders) == 1 else set()
    return set()


def _located(text: str) -> Path:
    path = Path(text).expanduser()
    bundled = text == "fashion-mnist-sample" and not path.exists()
    return Path(__file__).with_name("samples") / "fashion-mnist.npz" if bundled else path


def _reader(path: Path) -> Reader | None:
    if binary.is_idx(path.name):
        return binary.read_idx
    return next((reader for suffix, reader in READERS.items() if path.name.lower().endswith(suffix)), None)


def _read(path: Path, split: str) -> tuple[Raw | Source, Path]:
    if path.is_file():
        if not (reader := _reader(path)):
            remedy = _REMEDIES.get(path.suffix.lower(), f"Give {_FORMS}")
            raise NetslimError(f"{path} is not a kind of data that netslim reads. {remedy}.")
        return _with_all_classes(reader(path, split), path), path
    for folder_reader in FOLDER_READERS:
        if (source := folder_reader(path, split)) is not None:
            return source, path
    entries = _entries(path)
    if any(binary.cifar_split(entry.name) for entry in entries):
        return binary.read_cifar(path, split), path
    files, folders = _data_files(entries), [entry for entry in entries if entry.is_dir()]
    parts = _parts(entries)
    if len(files) > max(len(parts), 1) and not folders and all(file.suffix == ".npy" for file in files):
        return from_keys({file.stem: binary.map_array(file) for file in files}, split, str(path)), path
    if parts:
        return _read(splits.choose(parts, split, str(path))[1], split)
    if labels := [file for file in files if file.stem.lower() in ("labels", "metadata", "annotations")]:
        return _read(labels[0], split)
    if len(folders) == 1 and (_parts(_entries(folders[0])) or _holds_classes(folders[0])):
        return _read(folders[0], split)  # an archive unpacked into a folder of its own
    found = images.read_folder(path)
    if found and (found.labels or len(files) != 1):
        return _with_all_classes(found, path), path
    if len(only := folders if len(folders) == 1 and not found else files) == 1:
        return _read(only[0], split)
    if files:
        raise NetslimError(f"{path} holds {', '.join(file.name for file in files[:5])}. Name the one to use.")
    remedy = next((_REMEDIES[each.suffix] for each in entries if each.suffix in _REMEDIES), f"Give {_FORMS}")
    raise NetslimError(f"There are no samples in {path} that netslim reads. {remedy}.")


def _entries(folder: Path) -> list[Path]:
    return [Path(entry) for entry in images.visible(folder) if not images.is_image(entry.name)]


def _data_files(entries: list[Path]) -> list[Path]:
    """Beside folders of classes, a file is data only if its name or its list of images says so."""
    files = [entry for entry in entries if _reader(entry) and entry.is_file()]
    files = [file for file in files if not (binary.is_idx(file.name) and "labels" in file.name.lower())]
    if not files or not any(map(_holds_classes, _split_folders(entries).values() or [files[0].parent])):
        return files
    plain = [file for file in files if splits.named(file.stem) or binary.is_idx(file.name)]
    return plain + [f for f in files if f not in plain and _reader(f) is read_table and lists_images(f)]


def _holds_classes(folder: Path) -> bool:
    inner = images.class_folders(folder)
    return len(inner) > 1 or any(map(_holds_classes, inner))


def _split_folders(entries: list[Path]) -> dict[str, Path]:
    """One folder called `train` among others is a class, and so is `bullet_train` without folders inside."""
    folders = [entry for entry in entries if entry.is_dir()]
    parts = {splits.within(each.name)[0]: each for each in folders if splits.within(each.name)[0]}
    parts = {split: folder for split, folder in parts.items() if _holds_classes(folder)}
    parts |= {splits.named(folder.name): folder for folder in folders if splits.named(folder.name)}
    return {} if len(parts) == 1 < len(folders) and not images.class_folders(*parts.values()) else parts


def _parts(entries: list[Path]) -> dict[str, Path]:
    """The file or folder of each split."""
    folders = _split_folders(entries)
    labelled = {split: folder for split, folder in folders.items() if _holds_classes(folder)}
    if "validation" in labelled and "test" in folders and not images.class_folders(folders["test"]):
        del folders["test"]  # competitions withhold the labels of their test images
    files: dict[str, Path] = {}
    for file in _data_files(entries):
        split = splits.within(file.name)[0]
        if split in files and files[split].name != file.name.removesuffix(".gz"):
            return folders  # several files for one split: the user must choose
        if split and (split not in labelled or splits.named(file.stem)):
            files.setdefault(split, file)
    return folders | files


def _with_all_classes(data: Raw | Source, path: Path) -> Raw | Source:
    """Add the class names that only the other splits have, so that every split numbers them alike."""
    if not isinstance(data, Raw) or not isinstance(data.labels, list) or not isinstance(data.labels[0], str):
        return data
    parts = _parts(_entries(path.absolute().parent))
    names: list[str] = []
    for part in parts.values() if path.absolute() in parts.values() else ():
        if part.is_dir():
            names += [folder.name for folder in images.class_folders(part)] if path.is_dir() else []
        elif part != path.absolute() and _reader(part) is read_table:
            with contextlib.suppress(NetslimError):  # its faults are reported if it is used
                names += {label for label in read_table(part).labels or () if isinstance(label, str)}
    return data._replace(classes=names)
