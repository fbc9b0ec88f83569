"""Writing files so that a crash or a full disk never leaves half of one under its final name."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from netslim.errors import NetslimError

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a draft of `path`, with the same name in a hidden folder beside it.

    On success the draft replaces `path`, after any companion files written next to the draft have
    moved too. On an error nothing moves, so an earlier file survives.
    """
    path = Path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".netslim-", dir=path.parent) as folder:
            draft = Path(folder, path.name)
            yield draft
            for file in sorted(Path(folder).iterdir(), key=lambda file: file == draft):
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
                file.replace(path.with_name(file.name))
    except OSError as error:
        raise NetslimError(
            f"Cannot write {path}: {error.strerror or error}. Choose a writable place with free space."
        ) from error
