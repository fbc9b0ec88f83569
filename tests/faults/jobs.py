"""What the tests run in processes of their own, because it ends the process or limits it."""

import contextlib
import io
import itertools
import os
import resource
import shlex
import signal
import sys
from pathlib import Path

import torch

import netslim
from netslim.cli import main
from netslim.data import as_source


def command(folder, words):
    """The exit status, and the messages."""
    os.chdir(folder)
    with contextlib.redirect_stderr(io.StringIO()) as messages:
        return main(shlex.split(words)), messages.getvalue()


def succeeds(folder, words):
    status, messages = command(folder, words)
    assert status == 0, messages


def killed(folder, words, events, count):
    """Dies at the `count`-th of these audit events on a file in the folder."""
    seen = itertools.count(1)

    def watch(event, arguments):
        if event in events and ".netslim-" in str(arguments[0]) and next(seen) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    succeeds(folder, words)


def with_full_disk(folder, commands, size):
    """No file can grow past `size`, and a write that would then fails as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    for words in commands:
        status, messages = command(folder, words)
        assert status == 1 and "Cannot write" in messages, (words, messages)


def without_permission(folder, commands):
    os.chdir(folder)
    if not os.getuid():  # root may write anywhere
        os.setuid(65534)
    for words in commands:
        status, messages = command(".", words)
        assert status == 1 and "Cannot write" in messages, (words, messages)


def refuses_in_little_memory(models, data):
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**29,) * 2)
    for path, read in (*((path, _load) for path in models), *((path, as_source) for path in data)):
        try:
            read(path)
        except netslim.NetslimError as error:
            assert "limit" in str(error) or "damaged" in str(error), error
            assert not isinstance(error.__cause__, MemoryError), error
        else:
            raise AssertionError(f"{path} was read")


def _load(path):
    return netslim.load("lenet5", path) if path.suffix in (".pt", ".safetensors") else netslim.load(path)


if __name__ == "job":
    torch.set_num_threads(1)
    globals()[globals()["JOB"]](*globals()["ARGUMENTS"])
