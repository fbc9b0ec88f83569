"""The user's word on what a model takes and gives, checked and added to its `preprocessing`."""

import math
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from netslim.data import Preprocessing
from netslim.errors import NetslimError
from netslim.files import PathLike


def described(
    *,
    size: int | Sequence[int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    divisor: float | None = None,
    class_names: Sequence[str] | PathLike | None = None,
    tokenizer: str | None = None,
    max_length: int | None = None,
) -> Preprocessing:
    """The entries of a record for each option that is not None."""
    record: Preprocessing = {}
    if size is not None:
        sides = _numbers("size", size, (1, 2), "a side, or a height and a width", positive=True)
        record["size"] = [math.ceil(sides[0]), math.ceil(sides[-1])]
    if divisor is not None:
        record["divisor"] = _numbers("divisor", divisor, (1,), "a number above 0", positive=True)[0]
    for name, value in (("mean", mean), ("std", std)):
        if value is not None:
            wanted = f"one number{' above 0' * (name == 'std')}, or one for each channel"
            record[name] = _numbers(name, value, (1, 3, 4), wanted, positive=name == "std")
    if divisor is None and max(record.get("mean", [0]) + record.get("std", [1])) > 2:
        record["divisor"] = 1  # no mean or deviation of values in [0, 1] is that large
    if class_names is not None:
        record["classes"] = _names(class_names)
    if tokenizer is not None:
        record["tokenizer"] = str(Path(tokenizer).absolute()) if Path(tokenizer).is_dir() else tokenizer
    if max_length is not None:
        record["max_length"] = int(_numbers("max_length", max_length, (1,), "1 or more", positive=True)[0])
    return record


def merged(record: Preprocessing, given: Preprocessing) -> Preprocessing:
    """A model's `record`, with the user's entries in place of its own."""
    stale = {"class_ids"} if "classes" in given else set()
    if {"mean", "std"} & set(given):  # a mean is on the scale of [0, 1] unless the user says otherwise
        stale |= {"divisor"}
    resizing = {"resize": "crop"} if "size" in given else {}
    return resizing | {key: value for key, value in record.items() if key not in stale} | given


def _numbers(name: str, value: Any, counts: tuple[int, ...], wanted: str, positive: bool) -> list[float]:
    value = value.tolist() if hasattr(value, "tolist") else value
    values = list(value) if isinstance(value, list | tuple) else [value]
    sound = all(isinstance(v, Real) and math.isfinite(v) and (float(v) > 0 or not positive) for v in values)
    if not sound or len(values) not in counts:
        raise NetslimError(f"{name}={value!r} is out of range. Give {wanted}.")
    return [float(each) for each in values]


def _names(given: Sequence[str] | PathLike) -> list[str]:
    """From a list, from names between commas, or from a file with one a line."""
    if isinstance(given, str) and "," in given:
        given = given.split(",")
    if isinstance(given, str) or not isinstance(given, Sequence):
        try:
            given = Path(given).read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise NetslimError(
                f"Cannot read class names from {given}: {error}. Give a UTF-8 file with one name a line, "
                "or names between commas."
            ) from error
    return [name for name in (str(each).strip() for each in given) if name]
