"""Hiding what converters and runtimes print, which from native code can be a whole graph."""

import contextlib
import os
import sys
from collections.abc import Iterator

from netslim.graph import quiet


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    sys.stdout.flush()
    sys.stderr.flush()
    with contextlib.ExitStack() as stack:
        sink = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))  # noqa: PTH123
        for stream in (1, 2):
            saved = os.dup(stream)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, stream)
            os.dup2(sink.fileno(), stream)
        with contextlib.redirect_stdout(sink), quiet():
            yield
