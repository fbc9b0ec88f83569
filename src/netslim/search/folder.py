"""A run's place in the output folder. It never touches the files of another run."""

import contextlib
import dataclasses
import itertools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from netslim.errors import NetslimError
from netslim.files import PathLike, atomic
from netslim.runtimes import copy_export
from netslim.runtimes.targets import record_path


@dataclasses.dataclass(frozen=True)
class Folder:
    path: Path
    """The deployable file."""
    scratch: Path

    def publish(self, file: Path, search: dict[str, Any]) -> None:
        """Make `file` the run's answer, and add the search to the record that was exported with it."""
        copy_export(file, self.path)
        record = json.loads(record_path(self.path).read_text())
        with atomic(record_path(self.path)) as draft:
            draft.write_text(json.dumps(record | {"compress": search}, indent=2))


@contextlib.contextmanager
def claimed(out: PathLike, suffix: str) -> Iterator[Folder]:
    """Take the first free name of `model`, `model-2` and so on. Making its scratch folder is the lock."""
    out = Path(out).expanduser()
    try:
        out.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            name = "model" if number == 1 else f"model-{number}"
            scratch = out / f".{name}.work"
            with contextlib.suppress(FileExistsError):
                scratch.mkdir()
                if not any(file.name.lower().startswith(f"{name}.") for file in out.iterdir()):
                    break
                scratch.rmdir()
    except OSError as error:
        raise NetslimError(
            f"Cannot write in {out}: {error.strerror}. Choose another folder for out."
        ) from error
    try:
        yield Folder(out / f"{name}{suffix}", scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
