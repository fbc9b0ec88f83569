"""A run's place in the output folder, and what a run of the same job left there to resume from."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from netslim import graph
from netslim.calls import Inputs
from netslim.errors import NetslimError
from netslim.files import PathLike, atomic
from netslim.runtimes import copy_export
from netslim.runtimes.runner import read_versioned
from netslim.runtimes.targets import record_path
from netslim.search.bench import Entry
from netslim.search.result import Candidate


@dataclasses.dataclass(frozen=True)
class Earlier:
    """The answer of an earlier run of the same job."""

    path: Path
    trainable: Path | None
    """None if the network is the original."""
    finished: bool
    best: Candidate
    candidates: list[Candidate]
    samples: int
    """How many were held out."""


@dataclasses.dataclass
class Folder:
    path: Path
    """The deployable file."""
    scratch: Path
    job: dict[str, Any]
    """What the record needs for resuming, beyond the answer."""

    @property
    def trainable(self) -> Path:
        return self.path.with_suffix(".pt2")

    def publish(self, entry: Entry, search: dict[str, Any], example: Inputs | None) -> None:
        """Make `entry` the run's answer. With an `example`, its network is saved too."""
        network = self.scratch / self.trainable.name
        if example is not None:
            graph.save(entry.network, example, network)
        # The files cannot all move in one step, so the record says which belong together.
        digests = {file.suffix: _digest(file) for file in [*entry.runner.files, network] if file.exists()}
        self.job |= {"digests": digests, "finished": False}
        self._record(entry.runner.path, search)
        copy_export(entry.runner.path, self.path)
        if example is not None:
            network.replace(self.trainable)

    def close(self, search: dict[str, Any], finished: bool) -> None:
        self.job["finished"] = finished
        self._record(self.path, search)

    def _record(self, file: Path, search: dict[str, Any]) -> None:
        record = json.loads(record_path(file).read_text()) | {"compress": search | {"job": self.job}}
        with atomic(record_path(file)) as draft:
            draft.write_text(json.dumps(record, indent=2, default=dataclasses.asdict))


def _digest(file: Path) -> str:
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


def _names() -> Iterator[str]:
    return itertools.chain(["model"], (f"model-{number}" for number in itertools.count(2)))


def _taken(out: Path, name: str) -> bool:
    return any(file.name.lower().startswith(f"{name}.") for file in out.glob("*"))


def find_earlier(out: PathLike, suffix: str, identity: str) -> Earlier | None:
    """The latest whole answer to this job."""
    out = Path(out).expanduser()
    names = list(itertools.takewhile(lambda name: _taken(out, name), _names()))
    return next(filter(None, (_earlier(out / f"{name}{suffix}", identity) for name in reversed(names))), None)


def _earlier(path: Path, identity: str) -> Earlier | None:
    # Whatever else lies under this name is another job's, or the user's, and is left alone.
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError, NetslimError):
        search = read_versioned(record_path(path).read_text(), path)["compress"]
        job = search["job"]
        files = job["digests"].items()
        if job["identity"] == identity and all(_digest(path.with_suffix(end)) == x for end, x in files):
            return Earlier(
                path,
                path.with_suffix(".pt2") if ".pt2" in job["digests"] else None,
                job["finished"],
                Candidate(**search["after"]),
                [Candidate(**candidate) for candidate in search["candidates"]],
                int(job["samples"]),
            )
    return None


@contextlib.contextmanager
def claimed(out: PathLike, suffix: str, earlier: Earlier | None, job: dict[str, Any]) -> Iterator[Folder]:
    """Take the name of an unfinished `earlier` run, or else the first free one of `model`, `model-2`..."""
    out = Path(out).expanduser()
    unfinished = [earlier.path.stem] if earlier and not earlier.finished else []
    for name in itertools.chain(unfinished, _names()):
        if name not in unfinished and _taken(out, name):
            continue
        path, scratch = out / f"{name}{suffix}", out / f".{name}.work"
        with contextlib.ExitStack() as stack:
            try:
                scratch.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(scratch / "lock", blocking=False))
            except filelock.Timeout:  # a live run has it; a killed one's lock is gone
                continue
            except OSError as error:
                raise NetslimError(
                    f"Cannot write in {out}: {error.strerror}. Choose another folder for out."
                ) from error
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            # Another run may have finished here since we looked.
            if _earlier(path, job["identity"]) == earlier if name in unfinished else not _taken(out, name):
                (scratch / f"{name}.pt2").unlink(missing_ok=True)
                yield Folder(path, scratch, job)
                return
