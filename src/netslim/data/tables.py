"""What a table's columns mean: image files, sentences or numbers, with or without labels."""

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from netslim.data.cells import NUMBER, Row, read_cells
from netslim.data.collate import PAIR_KEYS, TEXT_KEYS, text_columns
from netslim.data.images import SUFFIXES, ImageFile, is_image
from netslim.data.keys import LABEL_KEYS
from netslim.data.labels import fold, some
from netslim.data.source import Raw
from netslim.errors import NetslimError

_FILE_KEYS = ("file", "filename", "file name", "filepath", "file path", "path", "image", "image path", "img")
_LABEL_KEYS = (*LABEL_KEYS, "class", "class name", "class id", "category", "sentiment")
_ID_KEYS = ("", "id", "idx", "index", "unnamed: 0", "#", "no", "no.", "row")
_NOTE_KEYS = ("note", "notes", "remark", "remarks", "comments")
_THOUSANDS = r"[-+]?[1-9]\d{{0,2}}[{}]\d{{3}}"
_HEADINGS = {*_FILE_KEYS, *TEXT_KEYS, *(key for pair in PAIR_KEYS for key in pair), *_LABEL_KEYS}
_HEADINGS |= {"id", "image id", "image name"}
_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "-", "?")

Columns = dict[str, list[str]]


def read_table(path: Path, split: str = "") -> Raw:
    header, rows = read_cells(path, _HEADINGS)
    names = [name if header.index(name) == at else f"{name} {at + 1}" for at, name in enumerate(header)]
    columns = {name: [row.cells[place] for row in rows] for place, name in enumerate(names)}
    columns = {name: cells for name, cells in columns.items() if any(cells) or fold(name) in _LABEL_KEYS}
    files = [name for name, cells in columns.items() if any(map(is_image, cells[:5]))]
    files = [name for name in files if fold(name) not in TEXT_KEYS] or _add_suffixes(columns, path)
    features = [] if files else _features(columns, path)
    inputs = sorted(files, key=lambda name: fold(name) not in _FILE_KEYS)[:1] or features
    inputs = inputs or _text(columns, path)
    taken = {*files, *inputs}
    label = _label_column([name for name in columns if name not in taken], path)
    for name in (*inputs, *label):
        blanks = _MISSING if name in label else ("",)
        if missing := {cell for cell in set(columns[name]) if cell.lower() in blanks}:
            line = next(row.line for row, cell in zip(rows, columns[name], strict=True) if cell in missing)
            raise NetslimError(f"{path}, line {line}: {name!r} is missing. Fill it in or remove the row.")
    comma = _has_decimal_commas(columns[name] for name in (*features, *label))
    labels: Any = columns[label[0]] if label else None
    if labels and _mostly_numbers(labels):
        labels = _numbers(labels, rows, path, "label", comma)
    if features:
        values = [np.array(_numbers(columns[name], rows, path, "value", comma)) for name in features]
        return Raw(np.stack(values, 1), labels, columns=features)
    parts = [columns[name] for name in inputs]
    items: list[Any] = parts[0] if len(parts) == 1 else list(zip(*parts, strict=True))
    return Raw(_locate(items, rows, path) if files else items, labels)


def in_known_order(table: Raw, known: list[str] | None, name: str, learning: bool) -> Raw:
    """A table of numbers with its columns in the order that the model knows. Learning may change them."""
    ours, theirs = ([fold(heading) for heading in each or ()] for each in (table.columns, known))
    if not theirs or ours == theirs:
        return table
    if sorted(ours) == sorted(set(theirs)):
        return table._replace(
            inputs=np.asarray(table.inputs)[:, list(map(ours.index, theirs))], columns=known
        )
    if not learning:
        odd = sorted({*ours} ^ {*theirs}) or ours
        raise NetslimError(
            f"The columns of {name} differ from those that the model was trained on, in {some(odd)}. "
            f"Head them {some(known or [])}, in any order."
        )
    return table


def lists_images(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(2**16).replace(b"\0", b"").lower()  # without the zeros of UTF-16
    return any(suffix.encode() in start for suffix in SUFFIXES)


def _add_suffixes(columns: Columns, path: Path) -> list[str]:
    """The column that names image files without their extensions, if there is one. It gets them."""
    for name in [] if text_columns(list(columns)) else list(columns)[:2]:
        for suffix in (".jpg", ".jpeg", ".png", ".tif", ".JPG", ".JPEG"):
            if _find(columns[name][0] + suffix, path):
                columns[name] = [cell and cell + suffix for cell in columns[name]]
                return [name]
    return []


def _features(columns: Columns, path: Path) -> list[str]:
    """The columns but for the labels and row numbers, if they hold numbers."""
    rest = [name for name in columns if fold(name) not in (*_LABEL_KEYS, *_ID_KEYS, *_NOTE_KEYS)]
    if len(rest) < 2 or text_columns(rest) or not all(_mostly_numbers(columns[name][:20]) for name in rest):
        return []
    if not any(fold(name) in _LABEL_KEYS for name in columns):
        raise NetslimError(
            f"{path} holds only numbers, and it is not clear whether {rest[0]!r}, {rest[-1]!r} or no column "
            "has the labels. Head that column 'label', or save inputs alone as an .npy file."
        )
    return rest


def _text(columns: Columns, path: Path) -> list[str]:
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


def _mostly_numbers(cells: list[str]) -> bool:
    numbers = {cell for cell in set(cells) if NUMBER.fullmatch(_plain(cell))}
    return sum(cell in numbers for cell in cells) * 2 >= len(cells)


def _plain(cell: str) -> str:
    """A number without what spreadsheets put around and between its digits."""
    text = unicodedata.normalize("NFKC", cell).lstrip("'").replace("−", "-")
    return re.sub(r"(?<=\d)[ '’](?=\d{3}\b)", "", text)


def _has_decimal_commas(columns: Iterable[list[str]]) -> bool:
    cells = (_plain(cell) for column in columns for cell in set(column) if "," in cell)
    return any(NUMBER.fullmatch(cell) and not re.fullmatch(_THOUSANDS.format(","), cell) for cell in cells)


def _numbers(cells: list[str], rows: list[Row], path: Path, kind: str, comma: bool) -> list[Any]:
    """Where the table has a decimal `comma`, 1.200 may be a thousand; where it has none, 1,200 may be."""
    distinct, grouped = {cell: _plain(cell) for cell in set(cells)}, _THOUSANDS.format("." if comma else ",")
    unclear = {cell for cell, text in distinct.items() if re.fullmatch(grouped, text)}
    if odd := unclear | {cell for cell, text in distinct.items() if not NUMBER.fullmatch(text)}:
        row, cell = next(pair for pair in zip(rows, cells, strict=True) if pair[1] in odd)
        raise NetslimError(
            f"{path}, line {row.line}: the {kind} {cell!r} is not a plain number like the rest. "
            "Use numbers without thousands separators or units throughout the column."
        )
    values: dict[str, Any] = {cell: float(text.replace(",", ".")) for cell, text in distinct.items()}
    if all(value.is_integer() and abs(value) < 2**53 for value in values.values()):
        values = {cell: int(value) for cell, value in values.items()}
    return [values[cell] for cell in cells]


def _find(name: str, path: Path) -> Path | None:
    """A listed file, which is beside the table or in a folder called `images` or named like the table."""
    named = path.with_suffix(""), path.with_name(f"{path.stem}_images")
    folders = [path.parent, path.parent / "images", *named, path.parent.parent]
    spellings = (name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD")))
    # Path.is_file raises on a sentence that is too long to be a name.
    return next(filter(os.path.isfile, (folder / each for each in spellings for folder in folders)), None)


def _locate(names: list[str], rows: list[Row], path: Path) -> list[ImageFile]:
    files = []
    for name, row in zip(names, rows, strict=True):
        if not (file := _find(name, path)):
            raise NetslimError(
                f"{path}, line {row.line}: there is no file {name!r}. Give paths relative to {path.parent}."
            )
        files.append(ImageFile(file))
    return files
