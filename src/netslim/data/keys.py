"""Arrays under names, as in an .npz file or a dict: which are inputs, labels and class names."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from netslim.data import splits
from netslim.data.labels import encode
from netslim.data.source import Raw
from netslim.errors import NetslimError

LABEL_KEYS = ("labels", "label", "y", "targets", "target")
_INPUT_ROLES = ("x", "images", "image", "inputs", "input", "data", "features", "imgs", "img", "arr_0")
_LABEL_ROLES = (*LABEL_KEYS, "lbls", "lbl", "ys", "arr_1")
_CLASS_ROLES = ("classes", "class_names", "label_names", "target_names", "class")

Roles = dict[str, str]
"""The key of each array, by its name without the split: `{"x": "X_train"}`."""


def has_splits(arrays: Mapping[Any, Any]) -> bool:
    """Whether keys such as `x_train` divide these arrays."""
    named = (splits.within(str(key)) for key in arrays)
    return any(split and role in _INPUT_ROLES for split, role in named)


def from_keys(arrays: Mapping[str, Any], split: str, name: str) -> Raw:
    """The wanted split. Arrays of the other splits are read only for their class names."""
    if "arr_2" in arrays:
        raise NetslimError(
            f"{name} holds {len(arrays)} arrays without names, so it is not clear which is which. "
            "Name them, as in np.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."
        )
    parts: dict[str, Roles] = {}
    for key in arrays:
        part, role = splits.within(key)
        parts.setdefault(part, {})[role] = key
    shared = parts.pop("", {})
    if not parts or shared.keys() & _INPUT_ROLES:  # x and y, beside x_test and y_test
        parts.setdefault("train", shared)
    roles = splits.choose(parts, split, name)[1]

    def pop(found: Roles, wanted: tuple[str, ...]) -> Any:
        return next((arrays[found.pop(role)] for role in wanted if role in found), None)

    inputs, labels = pop(roles, _INPUT_ROLES), pop(roles, _LABEL_ROLES)
    names = pop(roles if roles.keys() & _CLASS_ROLES else shared, _CLASS_ROLES)
    if inputs is None and len(roles) == 1:
        inputs = pop(roles, tuple(roles))
    if labels is None and names is not None and inputs is not None and len(names) == len(inputs):
        labels, names = names, None
    if inputs is not None and labels is None and roles:
        raise NetslimError(
            f"{name} has no array of labels under a usual name, but has {', '.join(roles.values())}. "
            "Name the labels y, or save the inputs alone."
        )
    inputs = {key: arrays[key] for key in roles.values()} if inputs is None else inputs
    if labels is None or np.asarray(labels[:1]).dtype.kind not in "US":
        return Raw(inputs, labels, None if names is None else _strings(names))
    if names is not None:  # their order is the model's
        return Raw(inputs, encode(_strings(labels), _strings(names)), _strings(names))
    others = (pop(part, _LABEL_ROLES) for part in parts.values())
    return Raw(inputs, labels, [each for other in others if other is not None for each in _strings(other)])


def _strings(names: Any) -> list[str]:
    return [each.decode() if isinstance(each, bytes) else str(each) for each in np.ravel(names).tolist()]
