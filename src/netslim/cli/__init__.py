"""The command line: arguments in, records out. Nothing imports torch until a command runs."""

import contextlib
import gc
import importlib
import json
import sys
from collections.abc import Iterator, Sequence

from netslim.cli.parser import parse
from netslim.errors import NetslimError

__all__ = ["main"]


def main(words: Sequence[str] | None = None) -> int:
    """Run one command. The exit status is 1 for bad input, 2 for bad usage and 130 after Ctrl-C."""
    options = parse(sys.argv[1:] if words is None else words)
    name, as_json = options.pop("command"), options.pop("json", False)
    try:
        with _uncollected() if words is None else contextlib.nullcontext():  # only in a process of our own
            commands = importlib.import_module("netslim.cli.commands")
        # Standard output is for the result alone, whatever the user's code or a library prints.
        with contextlib.redirect_stdout(sys.stderr):
            record = commands.run(name, options)
    except NetslimError as error:
        print(f"netslim {name}: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"netslim {name}: interrupted", file=sys.stderr)
        return 130
    if record is not None:
        text = json.dumps(record.to_dict(), indent=2, default=str) if as_json else repr(record)
        encoding = sys.stdout.encoding or "utf-8"  # a pipe on Windows cannot take every character
        print(text.encode(encoding, "replace").decode(encoding))
    return 130 if getattr(record, "interrupted", False) else 0


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Keep the garbage collector off torch's modules. Searching them again and again takes a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
