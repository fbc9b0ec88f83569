"""How results and progress reach a terminal, a notebook or a log."""

import abc
import contextlib
import dataclasses
import html
import io
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

Rows = Sequence[Sequence[str]]


class Record(abc.ABC):
    """Base of results, which are dataclasses declared with `repr=False` and print as one table."""

    @abc.abstractmethod
    def rows(self) -> Rows:
        """The header, then the body."""

    def notes(self) -> Sequence[str]:
        """Lines under the table."""
        return ()

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values. Fields declared with `repr=False`, such as models, are left out."""
        return _plain(self)

    def __repr__(self) -> str:
        header, *body = self.rows()
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for column, title in enumerate(header):
            table.add_column(Text(title), justify="right" if column else "left")
        for row in body:
            table.add_row(*map(Text, row))
        text = io.StringIO()
        Console(file=text, width=400, color_system=None, force_jupyter=False).print(table)
        return "\n".join([*(line.rstrip() for line in text.getvalue().splitlines()), *self.notes()])

    def _repr_html_(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        header, *body = self.rows()
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes())
        return f"<table>{row(header, 'th')}{''.join(row(cells, 'td') for cells in body)}</table>{notes}"


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value) if f.repr}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def size_text(size: float) -> str:
    """A number of bytes, for people."""
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"


def say(line: str) -> None:
    """One line of progress, on standard error so that results can be piped."""
    Console(stderr=True).print(Text(line), soft_wrap=True)


@contextlib.contextmanager
def progress(title: str, total: float | None, show: bool = True) -> Iterator[Callable[..., None]]:
    """A bar in terminals and notebooks, and nothing in logs. Yields `update(done, note="")`."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    watched = show and (console.is_terminal or console.is_jupyter)
    with Progress(
        *columns, console=console, transient=True, disable=not watched, refresh_per_second=2
    ) as bar:
        task = bar.add_task(title, total=total, note="")
        yield lambda done, note="": bar.update(task, completed=done, note=note)
