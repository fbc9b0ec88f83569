"""CSV and TSV files that list image files or sentences, with or without labels."""

import csv
import io
import json
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from netslim.data.collate import LABEL_KEYS, PAIR_KEYS, TEXT_KEYS, text_columns
from netslim.data.images import ImageFile, is_image
from netslim.data.labels import fold, some
from netslim.data.source import Raw
from netslim.errors import NetslimError

_FILE_KEYS = ("file", "filename", "file name", "filepath", "file path", "path", "image", "image path", "img")
_LABEL_KEYS = (*LABEL_KEYS, "class", "class name", "class id", "category", "sentiment")
_ID_KEYS = ("", "id", "idx", "index", "unnamed: 0", "#", "no", "no.", "row")
_HEADINGS = {*_FILE_KEYS, *TEXT_KEYS, *(key for pair in PAIR_KEYS for key in pair), *_LABEL_KEYS}
_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "-", "?")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_table(path: Path, split: str = "") -> Raw:
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))  # UTF-8, -16 or -32, with or without a mark
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise NetslimError(
            f"{path}, line {line}: the text is not in the UTF-8 encoding, and the file does not say which "
            'other it is in. Save it as "CSV UTF-8".'
        ) from error
    header, rows = _body(_rows(text.replace("\N{NO-BREAK SPACE}", " "), path), path)
    columns = {name: [row.cells[place] for row in rows] for place, name in enumerate(header)}
    columns = {name: cells for name, cells in columns.items() if any(cells) or fold(name) in _LABEL_KEYS}
    files = [name for name, cells in columns.items() if any(map(is_image, cells[:5]))]
    files = [name for name in files if fold(name) not in TEXT_KEYS]
    inputs = sorted(files, key=lambda name: fold(name) not in _FILE_KEYS)[:1] or _text(columns, path)
    label = _label_column([name for name in columns if name not in (*files, *inputs)], path)
    for name in (*inputs, *label):
        for row, cell in zip(rows, columns[name], strict=True):
            if not cell or (name in label and cell.lower() in _MISSING):
                raise NetslimError(
                    f"{path}, line {row.line}: {name!r} is missing. Fill it in or remove the row."
                )
    parts = [columns[name] for name in inputs]
    items: list[Any] = parts[0] if len(parts) == 1 else list(zip(*parts, strict=True))
    labels = _labels(columns[label[0]], rows, path) if label else None
    return Raw(_locate(items, rows, path) if files else items, labels)


def _parse(text: str, delimiter: str, quoting: Any) -> list[Row]:
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    rows = (Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [row for row in rows if any(row.cells)]


def _rows(text: str, path: Path) -> list[Row]:
    """The rows, under the delimiter and quoting that make the most regular table."""

    def regularity(delimiter: str) -> tuple[int, int]:
        sample = list(csv.reader(io.StringIO(text[:50_000], newline=None), delimiter=delimiter))
        headings, width = max(
            ((sum(fold(cell) in _HEADINGS for cell in cells), len(cells)) for cells in sample[:20]),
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


def _body(rows: list[Row], path: Path) -> tuple[list[str], list[Row]]:
    """The column names and the rows of data, all of one width. Titles above the header are dropped."""
    usual = [sum(fold(cell.lstrip("# ")) in _HEADINGS for cell in row.cells) for row in rows[:20]]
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
        name for name, count in Counter(map(fold, header)).items() if count > 1 and name in _HEADINGS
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
        for test in (is_image, _NUMBER.fullmatch):
            if below and all(map(test, below)):
                return not test(top)
        if len(set(below)) * 4 <= len(below):  # a few names, often repeated
            return top not in below
    return False


def _text(columns: dict[str, list[str]], path: Path) -> list[str]:
    if usual := text_columns(list(columns)):
        return usual
    wordy = [name for name, cells in columns.items() if sum(" " in cell for cell in cells) * 2 > len(cells)]
    wordy = [name for name in wordy if fold(name) not in _LABEL_KEYS]
    if len(wordy) != 1:
        raise NetslimError(
            f"{path} has the columns {some(list(columns))}, and it is not clear which holds the inputs. "
            "Head a column of sentences 'text', or list image files with their extensions."
        )
    return wordy


def _label_column(names: list[str], path: Path) -> list[str]:
    usual = [name for key in _LABEL_KEYS for name in names if fold(name) == key]
    others = [name for name in names if fold(name) not in _ID_KEYS]
    if not usual and len(others) > 1:
        raise NetslimError(
            f"Any of {some(others)} in {path} could hold the labels. Head that column 'label'."
        )
    return (usual or others)[:1]


def _labels(cells: list[str], rows: list[Row], path: Path) -> list[Any]:
    """Numbers if the cells are numbers, else class names."""
    distinct = {cell: cell.lstrip("'").replace("−", "-") for cell in set(cells)}
    numeric = {cell for cell, plain in distinct.items() if _NUMBER.fullmatch(plain)}
    odd = [row_cell for row_cell in zip(rows, cells, strict=True) if row_cell[1] not in numeric]
    if len(odd) * 2 > len(cells):
        return cells
    odd += [pair for pair in zip(rows, cells, strict=True) if re.fullmatch(r"[1-9]\d{0,2},\d{3}", pair[1])]
    if odd:
        raise NetslimError(
            f"{path}, line {odd[0][0].line}: the label {odd[0][1]!r} is not a plain number like the rest. "
            "Use numbers without separators throughout, or names throughout."
        )
    values = {cell: float(plain.replace(",", ".")) for cell, plain in distinct.items()}
    whole = all(value.is_integer() and abs(value) < 2**53 for value in values.values())
    return [int(values[cell]) if whole else values[cell] for cell in cells]


def _locate(names: list[str], rows: list[Row], path: Path) -> list[ImageFile]:
    """The files, which are beside the table or in a folder called `images` or named like the table."""
    folders = [path.parent, path.parent / "images", path.with_suffix(""), path.parent.parent]
    files = []
    for name, row in zip(names, rows, strict=True):
        spellings = (name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD")))
        places = (folder / spelling for spelling in spellings for folder in folders)
        if not (file := next(filter(Path.is_file, places), None)):
            raise NetslimError(
                f"{path}, line {row.line}: there is no file {name!r}. Give paths relative to {path.parent}."
            )
        files.append(ImageFile(file))
    return files
