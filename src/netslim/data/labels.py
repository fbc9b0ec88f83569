"""Labels in any usual form become class indices that agree with the model's outputs."""

import difflib
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from netslim.data.arrays import as_tensor
from netslim.data.source import Preprocessing, Source
from netslim.errors import NetslimError

GIVE_NAMES = "Give the model's classes in output order, with --class-names or netslim.load(class_names=)."


def fold(name: str) -> str:
    """A name without the differences that people and file systems introduce."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").rstrip(". ").split())


def vocabulary(names: Iterable[str]) -> list[str]:
    """The classes among `names`, each in its commonest spelling, sorted as torchvision's ImageFolder does."""
    spellings: dict[str, str] = {}
    counts = Counter(unicodedata.normalize("NFC", name.strip()) for name in names)
    for name, _ in counts.most_common():
        spellings.setdefault(fold(name), name)
    numbers = all(name.isdecimal() for name in spellings.values())
    tidy = len(spellings) == len(counts)  # else the order must not depend on which spelling won
    return sorted(spellings.values(), key=int if numbers else str if tidy else fold)


def encode(names: Sequence[str], classes: list[str]) -> Tensor:
    places = {fold(name): place for place, name in enumerate(classes)}
    try:
        lookup = {name: places[fold(name)] for name in set(names)}
    except KeyError as error:
        raise NetslimError(
            f"The label {error} is not among the classes {some(classes)}. {GIVE_NAMES}"
        ) from None
    return torch.tensor([lookup[name] for name in names], dtype=torch.long)


def read_labels(labels: Any, classes: list[str] | None, name: str) -> tuple[Tensor, list[str] | None, bool]:
    """`(labels as a tensor, classes, whether the labels were names)`."""
    if isinstance(labels, Tensor):
        return labels.detach().cpu(), classes, False
    array = np.asarray(labels, dtype=object if isinstance(labels, list | tuple) else None)
    if array.ndim and array.size == len(array) > 0 and isinstance(array.flat[0], str | bytes):
        names = [each.decode(errors="replace") if isinstance(each, bytes) else each for each in array.flat]
        for place, each in enumerate(names):
            if not isinstance(each, str) or not each.strip():
                raise NetslimError(f"Sample {place} of {name} has the label {each!r}. Give it a class name.")
        classes = vocabulary([*names, *(classes or ())])
        return encode(names, classes), classes, True
    numbers = array.tolist() if array.dtype == object else array
    return as_tensor(numbers, f"the labels of {name}"), classes, False


def some(names: Sequence[Any], count: int = 5) -> str:
    more = f" and {len(names) - count:,} more" if len(names) > count else ""
    return ", ".join(map(repr, names[:count])) + more


def agree(
    source: Source, record: Preprocessing, width: int | None, learning: bool
) -> tuple[Tensor | None, Any]:
    """`(the model's index for each of the source's classes, or None to keep them; the classes after that)`.

    `width` counts the model's outputs. While it is `learning`, the model can take on new classes.
    """
    ours, theirs = source.classes, record.get("classes")
    if not ours:
        return None, theirs
    places: dict[str, int] = {}
    if theirs:
        # Hubs give names such as "tench, Tinca tinca". A part counts only if one class alone has it.
        parts = [(fold(part), place) for place, name in enumerate(theirs) for part in name.split(",")]
        uses = Counter(part for part, _ in set(parts))
        places = {part: place for part, place in parts if uses[part] == 1}
        for names in (record.get("class_ids", ()), theirs):
            places |= {fold(name): place for place, name in enumerate(names)}
    unknown = [name for name in ours if fold(name) not in places]
    if not unknown:
        return torch.tensor([places[fold(name)] for name in ours]), theirs
    if not source.by_name:
        return None, ours if learning or not theirs else theirs
    if all(name.isdecimal() for name in ours) and len(ours) != width:
        return torch.tensor([int(name) for name in ours]), theirs
    if theirs and not learning and not all(name.isdecimal() for name in ours):
        close = difflib.get_close_matches(unknown[0], theirs, n=1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        raise NetslimError(
            f"{source.name} has the class {unknown[0]!r}{hint}, but the model's classes are {some(theirs)}. "
            f"Rename it, or number the classes. Or: {GIVE_NAMES[0].lower()}{GIVE_NAMES[1:]}"
        )
    return None, ours if learning or not theirs else theirs


def _one_hot(labels: Tensor) -> bool:
    return bool(((labels == 0) | (labels == 1)).all() and (labels.sum(1) == 1).all())


def _whole(labels: Tensor) -> bool:
    return not labels.is_floating_point() or bool((labels == labels.round()).all() & labels.isfinite().all())


def form(labels: Tensor, outputs: torch.Size | None, name: str) -> Callable[[Tensor], Tensor]:
    """The conversion for labels like these: to indices where the model classifies, else to plain targets."""
    classifies = outputs is None or (len(outputs) == 2 and outputs[1] > 1)
    test: Callable[[Tensor], bool]
    if classifies and labels.shape[1:] in ((), (1,)) and _whole(labels):
        kind, test = "whole numbers", _whole
    elif classifies and labels.dim() == 2 and outputs in (None, outputs and (outputs[0], labels.shape[1])):
        if not _one_hot(labels):
            return lambda batch: batch.float()
        kind, test = "one-hot rows", _one_hot
    else:
        return lambda batch: batch.float() if batch.is_floating_point() else batch.long()

    def indices(batch: Tensor) -> Tensor:
        if not test(batch):
            raise NetslimError(
                f"The first labels of {name} are {kind}, but later ones are not. Use one form."
            )
        return batch.long().argmax(1) if test is _one_hot else batch.long().reshape(len(batch))

    return indices
