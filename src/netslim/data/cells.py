"""From the text of a CSV or TSV file, as people and spreadsheets save it, to a header and rows of cells."""

import csv
import io
import json
import re
import sys
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from netslim.data.images import is_image
from netslim.data.labels import fold
from netslim.errors import NetslimError

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_cells(path: Path, headings: Collection[str]) -> tuple[list[str], list[Row]]:
    """The column names and the rows of data. `headings` are the names that mark a row as the header."""
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))  # UTF-8, -16 or -32, with or without a mark
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise NetslimError(
            f"{path}, line {line}: the text is not in the UTF-8 encoding, and the file does not say which "
            'other it is in. Save it as "CSV UTF-8".'
        ) from error
    return _body(_rows(text.replace("\N{NO-BREAK SPACE}", " "), path, headings), path, headings)


def _parse(text: str, delimiter: str, quoting: Any) -> list[Row]:
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    # A table of pixels repeats a few hundred strings millions of times.
    rows = (Row(reader.line_num, [sys.intern(cell.strip()) for cell in cells]) for cells in reader)
    return [row for row in rows if any(row.cells)]


def _rows(text: str, path: Path, known: Collection[str]) -> list[Row]:
    """The rows, under the delimiter and quoting that make the most regular table."""

    def regularity(delimiter: str) -> tuple[int, int]:
        sample = list(csv.reader(io.StringIO(text[:50_000], newline=None), delimiter=delimiter))
        headings, width = max(
            ((sum(fold(cell) in known for cell in cells), len(cells)) for cells in sample[:20]),
            default=(0, 0),
        )
        widths = Counter(len(cells) for cells in sample if len(cells) > 1 or headings)
        return headings, widths[width] if headings else max(widths.values(), default=0)

    delimiter = max("\t;,|", key=regularity)
    try:
        rows = _parse(text, delimiter, csv.QUOTE_MINIMAL)
    except csv.Error as error:
        if delimiter == ",":
            raise NetslimError(
                f"{path} has a stray or unclosed quote ({error}). Save it again as CSV."
            ) from error
        rows = []
    if delimiter == ",":
        return rows

    # Corpora write tab-separated sentences without quoting, where a quote is just a character.
    def regular(found: list[Row]) -> tuple[float, int]:
        alike = max(Counter(len(row.cells) for row in found).values(), default=0)
        return alike / max(len(found), 1), alike

    return max(rows, _parse(text, delimiter, csv.QUOTE_NONE), key=regular) if '"' in text else rows


def _body(rows: list[Row], path: Path, known: Collection[str]) -> tuple[list[str], list[Row]]:
    """The column names and the rows of data, all of one width. Titles above the header are dropped."""
    usual = [sum(fold(cell.lstrip("# ")) in known for cell in row.cells) for row in rows[:20]]
    filled = [sum(map(bool, row.cells)) for row in rows[:200]]
    width = Counter(filled).most_common(1)[0][0] if rows else 0
    start = next((place for place, count in enumerate(filled) if count >= min(width, 2)), 0)
    if max(usual, default=0) > 1 or (usual and usual[0] and width == 1):
        start = usual.index(max(usual))
    rows = rows[start:]
    if rows and (any(usual[start : start + 1]) or _heads(rows)):
        header = [cell.lstrip("# ") for cell in rows[0].cells]
        rows = [row for row in rows[1:] if row.cells != rows[0].cells]
    else:
        header = [f"column {place + 1}" for place in range(len(rows[0].cells) if rows else 0)]
    if rows and rows[-1].cells[0] in ("Total", "TOTAL", "Grand Total"):  # a spreadsheet's own last row
        rows.pop()
    if not rows:
        raise NetslimError(
            f"There are no samples in {path}. List one file or sentence a row, with its label."
        )
    if repeated := [
        name for name, count in Counter(map(fold, header)).items() if count > 1 and name in known
    ]:
        raise NetslimError(f"{path} has several columns named {repeated[0]!r}. Keep one.")
    for row in rows:
        if any(row.cells[len(header) :]):
            raise NetslimError(
                f"{path}, line {row.line}: {len(row.cells)} cells, but there are {len(header)} columns. "
                "Put quotes around text that holds the separator."
            )
        row.cells.extend([""] * (len(header) - len(row.cells)))
    return header, rows


def _heads(rows: list[Row]) -> bool:
    """Whether the first row, which has no usual heading, is unlike the rows below it."""
    for top, *below in zip(*(row.cells for row in rows[:1000]), strict=False):
        for test in (is_image, NUMBER.fullmatch):
            if below and all(map(test, below)):
                return not test(top)
        if len(set(below)) * 4 <= len(below):  # a few names, often repeated
            return top not in below
    return False
