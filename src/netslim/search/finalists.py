"""The folder of confirmed files that goes to another device, to be ranked there."""

import json
import shutil
from pathlib import Path

from netslim import runtimes
from netslim.calls import Inputs
from netslim.files import atomic
from netslim.runtimes.runner import FORMAT, leaves
from netslim.search.bench import Entry
from netslim.search.result import Candidate


def write(folder: Path, entries: list[Entry], tried: list[Candidate], example: Inputs, threads: int) -> Path:
    """Files are named for their places among those `tried`. None of the user's data is written."""
    listed = []
    for entry in reversed(entries):
        runner, candidate = entry.runner, entry.candidate
        name = f"{tried.index(candidate)}-{candidate.precision}{runner.path.suffix}"
        runtimes.copy_export(runner.path, folder / name)
        feeds = runner.feeds(runner.arrange(leaves(example)))[0]
        inputs = [{"shape": feed.shape, "dtype": feed.dtype.name} for feed in feeds]
        listed.append({"file": name, "drop": candidate.drop, "ms": candidate.ms, "inputs": inputs})
    with atomic(folder / "finalists.json") as draft:
        record = {"format": FORMAT, "cpu": runtimes.cpu_name(), "threads": threads, "finalists": listed}
        draft.write_text(json.dumps(record, indent=2))
        shutil.copyfile(Path(__file__).with_name("rank.py"), draft.with_name("rank.py"))
    return folder
