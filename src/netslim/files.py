"""Writing files so that a crash, a full disk or a second run never costs an earlier result."""

import contextlib
import errno
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from netslim.errors import NetslimError

PathLike = str | os.PathLike[str]

_HIDDEN = ".netslim-"
_ABANDONED_SECONDS = 24 * 3600


@contextlib.contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a draft of `path`, with the same name in a hidden folder beside it.

    On success the draft replaces `path`, after any companions written next to the draft have moved too.
    On an error nothing moves, so an earlier file survives.
    """
    path = Path(path)
    with _writing(path):
        writable(path).parent.mkdir(parents=True, exist_ok=True)
        _clear_abandoned(path.parent)
        with tempfile.TemporaryDirectory(prefix=_HIDDEN, dir=path.parent) as folder:
            draft = Path(folder, path.name)
            yield draft
            files = sorted(filter(Path.is_file, Path(folder).rglob("*")), key=lambda file: file == draft)
            places = {file: path.parent / file.relative_to(folder) for file in files}
            for file, place in places.items():  # all that can fail or take time, before anything moves
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
                _refuse_protected(place)
                place.parent.mkdir(exist_ok=True)
            for file, place in places.items():
                file.replace(place)


def writable(path: Path) -> Path:
    """`path`, if it can be written. Ask before long work."""
    with _writing(path):
        _refuse_protected(path)
        _try_writing_in(path.parent)
    return path


def writable_folder(path: Path) -> Path:
    with _writing(path):
        _try_writing_in(path)
    return path


@contextlib.contextmanager
def unused(path: Path) -> Iterator[Path]:
    """Yield the first of `path`, `path-2` and so on that is free, and keep other runs off it meanwhile."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        for free in itertools.chain([path], numbered):
            claim = free.with_name(_HIDDEN + free.name.replace(".", "-"))
            with contextlib.suppress(FileExistsError):
                claim.mkdir()
                if not free.exists():
                    break
                claim.rmdir()
    try:
        yield free
    finally:
        shutil.rmtree(claim, ignore_errors=True)


def raise_if_full(error: BaseException, draft: Path) -> None:
    """Raise an `OSError` if lack of space is why `draft` failed. It spoils the draft.

    Native libraries report a full disk in their own words, or leave a short file and say nothing.
    """
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        raise error
    for file in {draft, *filter(Path.exists, [draft.with_suffix(".bin")])}:  # OpenVINO writes a pair
        with file.open("ab") as handle:
            handle.write(bytes(2**13))


def _try_writing_in(folder: Path) -> None:
    """In `folder`, or the nearest one above it that exists. A full disk still takes an empty file."""
    nearest = next(filter(Path.exists, (folder, *folder.absolute().parents)))
    with tempfile.TemporaryFile(dir=nearest) as file:
        file.write(b"0")


def _refuse_protected(path: Path) -> None:
    if path.is_dir():
        raise NetslimError(f"{path} is a folder. Give the name of a file.")
    if path.exists() and not os.access(path, os.W_OK):  # a rename would replace it regardless
        raise NetslimError(f"Cannot write {path}: it is read-only. Choose another name, or make it writable.")


def _clear_abandoned(folder: Path) -> None:
    """Remove the drafts of runs that were killed long ago."""
    for leftover in folder.glob(f"{_HIDDEN}*"):
        with contextlib.suppress(OSError):
            if time.time() - leftover.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(leftover)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NetslimError(
            f"Cannot write {path}: {error.strerror or error}. Choose a writable place with free space."
        ) from error
