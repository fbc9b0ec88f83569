"""Words on the command line as Python values. Argparse names the function when one raises ValueError."""

import argparse
import ast
import re
from typing import Any


class Code(str):
    """`file.py:name` or `package.module:name`, to be imported when the command runs."""

    __slots__ = ()


def code(word: str) -> Code:
    if ":" not in word:
        raise argparse.ArgumentTypeError(f"write {word!r} as file.py:name or package.module:name")
    return Code(word)


def name_or_code(word: str) -> str:
    return Code(word) if ":" in word else word


def literal(word: str) -> Any:
    """A number, list, True, False or None if the word spells one; else the word."""
    try:
        return ast.literal_eval(word.capitalize() if word.lower() in ("true", "false", "none") else word)
    except (SyntaxError, ValueError):
        return word


def setting(word: str) -> tuple[str, Any]:
    if not re.match(r"[A-Za-z_][\w.]*=", word):
        raise argparse.ArgumentTypeError(f"write {word!r} as NAME=VALUE")
    name, _, value = word.partition("=")
    return name, literal(value)


def numbers(word: str) -> list[float]:
    return [float(part) for part in word.strip("[](),").split(",")]


def shape(word: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.split("[,x]", word.strip("[](),")))


def names(word: str) -> list[str]:
    return [name.strip() for name in word.split(",") if name.strip()]


def layers_or_auto(word: str) -> list[str] | str:
    return word if word == "auto" else names(word)


def shape_or_data(word: str) -> tuple[int, ...] | str:
    return shape(word) if re.fullmatch(r"[\[(]?\d+([,x] ?\d+)+[\])]?", word) else word


def share_or_data(word: str) -> float | str:
    return float(word) if re.fullmatch(r"-?\d*\.\d+", word) else word


def amount(word: str) -> float | dict[str, float]:
    if "=" not in word:
        return float(word)
    return {name: float(share) for name, share in (pair.split("=") for pair in names(word))}


def boolean(word: str) -> bool:
    if not isinstance(value := literal(word), bool):
        raise argparse.ArgumentTypeError(f"write true or false, not {word!r}")
    return value


def features(word: str) -> bool | list[str] | dict[str, str]:
    if "=" in word:
        return {ours: theirs for ours, _, theirs in (pair.partition("=") for pair in names(word))}
    return value if isinstance(value := literal(word), bool) else names(word)


def size_in_bytes(text: str) -> int:
    """As in 20000, 20kB or 1.5MiB."""
    if not (found := re.fullmatch(r"([\d.]+) *(?:([kmg])(i?))?b?", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size. Give one such as 20000, 20kB or 1.5MiB.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmg".index(found[2] or " "))
