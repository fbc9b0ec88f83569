"""The training, validation and test parts of data that holds several."""

import re
from collections.abc import Mapping
from typing import TypeVar

from netslim.errors import NetslimError

Part = TypeVar("Part")

_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid", "dev", "eval"),
    "test": ("test", "testing", "t10k"),
}
_STAND_INS = {"validation": "test", "test": "validation"}


def named(word: str) -> str:
    """The split that `word` names, or an empty string."""
    return next((split for split, words in _WORDS.items() if word.lower() in words), "")


def within(name: str) -> tuple[str, str]:
    """`(the split that a word of `name` names or "", the other words)`, as in `x_train` or `t10k-images`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()  # trainImages
    name = re.sub(r"^([xy])(?=train|test|val)|(?<=^train)(?=[xy]$)|(?<=^test)(?=[xy]$)", r"\1_", name)
    words = re.split(r"[\s_.-]+", name)
    split = next(filter(None, map(named, words)), "")
    return split, "_".join(word for word in words if not named(word))


def choose(parts: Mapping[str, Part], split: str, name: str) -> tuple[str, Part]:
    """The part asked for, with its name. The two held-out parts stand in for each other."""
    wanted = named(split)
    for key in (wanted, _STAND_INS.get(wanted, ""), *(parts if wanted and len(parts) == 1 else ())):
        if key in parts:
            return key, parts[key]
    raise NetslimError(f"{name} has no split {split!r}. Choose from {', '.join(sorted(parts))}.")
