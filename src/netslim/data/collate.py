"""Single samples, in the shapes that data sets yield them, become one batch of tensors."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from netslim.calls import map_tensors
from netslim.data import images
from netslim.data.arrays import as_tensor, as_tensors
from netslim.data.images import ImageFile
from netslim.data.keys import LABEL_KEYS
from netslim.data.labels import encode, fold
from netslim.data.source import Batch, Preprocessing
from netslim.errors import NetslimError, brief, require

TEXT_KEYS = ("sentence", "text", "review", "tweet", "comment", "message", "utterance", "content", "phrase")
PAIR_KEYS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text1", "text2"),
    ("text a", "text b"),
)


@functools.cache
def tokenizer(name: str) -> Any:
    auto = require("transformers", "hub").AutoTokenizer
    try:
        loaded = auto.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise NetslimError(
            f"Cannot load the tokenizer {name}: {brief(error)}. Name a hub model or folder that has one."
        ) from error
    if loaded.pad_token is None:  # language models have none; any token will do, since it is masked
        loaded.pad_token = loaded.eos_token
    return loaded


def text_columns(names: Sequence[str]) -> list[str]:
    """The column of sentences, or the two of a sentence pair, if their names are usual ones."""
    found = {fold(name): name for name in names}
    usual = (keys for keys in (*PAIR_KEYS, *zip(TEXT_KEYS)) if all(key in found for key in keys))
    return [found[key] for key in next(usual, ())]


@dataclasses.dataclass
class Collate:
    """Picklable, since a DataLoader's workers run it."""

    name: str
    record: Preprocessing
    arguments: list[str]
    """The names of the model's arguments."""
    arity: int
    transform: Callable[[Any], Any] | None = None
    custom: Callable[[Any], Any] | None = None
    """A DataLoader's own `collate_fn`."""
    classes: list[str] | None = None

    def separate(self, item: Any) -> tuple[Any, Any]:
        """A sample or a batch as `(inputs, labels or None)`."""
        if isinstance(item, Mapping):
            key = _label_key(tuple(item), tuple(self.arguments))
            return {k: value for k, value in item.items() if k != key}, item.get(key)
        if not isinstance(item, tuple | list) or (isinstance(item, list) and np.isscalar(item[0])):
            return item, None
        count = self.arity if 0 < self.arity <= len(item) else max(len(item) - 1, 1)
        count = 1 if isinstance(item[0], Mapping | tuple) else count
        return item[0] if count == 1 else tuple(item[:count]), item[count] if count < len(item) else None

    def __call__(self, samples: list[Any]) -> Batch:
        if self.custom:
            inputs, labels = self.separate(self.custom(samples))
            inputs = as_tensors(tuple(inputs) if isinstance(inputs, list) else inputs, self.name)
            return Batch(inputs, None if labels is None else as_tensor(labels, self.name))
        inputs, labels = zip(*map(self.separate, samples), strict=True)
        if labels[0] is None or isinstance(labels[0], Mapping):  # a detector's boxes are no tensor
            return Batch(self.inputs(inputs), None)
        if isinstance(labels[0], Image.Image):  # a mask, whose pixels are classes and not colours
            labels = tuple(map(np.asarray, labels))
        named = isinstance(labels[0], str)
        return Batch(
            self.inputs(inputs), encode(labels, self.classes or []) if named else self._stack(labels)
        )

    def inputs(self, items: Sequence[Any]) -> Any:
        items = [self.content(item) for item in items]
        if not self.transform:
            return self._stack(items)
        text = _is_text(items[0])
        if isinstance(items[0], ImageFile | Image.Image):
            items = images.decode_all(
                lambda item: images.open_image(item, self.record.get("channels")), items
            )
        items = [self.transform(item) for item in items]
        if text:  # tokenizers return a batch of one
            items = [dict(item) if isinstance(item, Mapping) else item for item in items]
            items = map_tensors(lambda ids: ids[0] if ids.dim() == 2 and len(ids) == 1 else ids, items)
        return self._stack(items)

    def content(self, item: Any) -> Any:
        """What the model should see of a table's row: its image, its sentences or its numbers."""
        if isinstance(item, os.PathLike):
            return ImageFile(os.fspath(item))
        if isinstance(item, str) and "tokenizer" not in self.record and images.is_image(item):
            return ImageFile(item)
        if not isinstance(item, Mapping):
            return item
        texts = [key for key, value in item.items() if isinstance(value, str)]
        if "input_ids" not in item and "pixel_values" not in item:
            if pictures := [value for value in item.values() if isinstance(value, Image.Image)]:
                return pictures[0]
            files = [item[key] for key in texts if images.is_image(item[key])]
            if files and len(texts) == len(item) and "tokenizer" not in self.record:
                return ImageFile(files[0])
            if texts and ("tokenizer" in self.record or self.transform or len(texts) == len(item)):
                keys = text_columns(texts) or texts
                if len(keys) > 1 and not text_columns(texts):
                    raise NetslimError(
                        f"{self.name} has the text columns {texts}. Name the one to use 'text'."
                    )
                return item[keys[0]] if len(keys) == 1 else tuple(item[key] for key in keys)
        return {key: value for key, value in item.items() if not isinstance(value, str | Image.Image | None)}

    def _stack(self, items: Sequence[Any]) -> Any:
        first = items[0]
        if isinstance(first, ImageFile | Image.Image):
            return self._pixels(items)
        if _is_text(first):
            return self._tokens(items)
        if isinstance(first, Mapping):
            stack = self._pad if "attention_mask" in first else lambda _, values: self._stack(values)
            return {key: stack(key, [item[key] for item in items]) for key in first}
        if isinstance(first, tuple):
            return tuple(self._stack(part) for part in zip(*items, strict=True))
        if isinstance(first, Tensor) and all(item.shape == first.shape for item in items):
            return torch.stack(list(items)).detach().cpu()
        return as_tensor(items, f"the samples of {self.name}")

    def _pixels(self, items: Sequence[Any]) -> Tensor:
        arrays = images.decode_all(lambda item: images.to_array(item, self.record), items)
        for item, array in zip(items, arrays, strict=True):
            if array.shape != arrays[0].shape:
                raise NetslimError(
                    f"The images in {self.name} differ in size: {item if isinstance(item, str) else 'one'} "
                    f"is {array.shape[1:]} and another {arrays[0].shape[1:]}. Give the model's size "
                    "with --size or netslim.load(size=), or pass a transform."
                )
        return torch.from_numpy(np.stack(arrays))

    def _tokens(self, items: Sequence[Any]) -> dict[str, Tensor]:
        if "tokenizer" not in self.record:
            raise NetslimError(
                f"{self.name} holds text, but the model has no tokenizer. Use an hf: model, give --tokenizer "
                "or netslim.load(tokenizer=), or pass a transform that turns a sentence into tensors."
            )
        columns = [items] if isinstance(items[0], str) else zip(*items, strict=True)
        length = self.record.get("max_length")
        tokens = tokenizer(self.record["tokenizer"])(
            *map(list, columns), padding=True, truncation=True, max_length=length, return_tensors="np"
        )
        return {key: torch.from_numpy(value) for key, value in tokens.items()}

    def lengths(self, items: Sequence[Any]) -> Tensor | None:
        """The number of tokens in each item, if they are text."""
        if self.transform or not _is_text(self.content(items[0])):
            return None
        texts = ([self.content(item) for item in items[at : at + 256]] for at in range(0, len(items), 256))
        return torch.cat([self._tokens(part)["attention_mask"].sum(1) for part in texts])

    def _pad(self, key: str, values: list[Any]) -> Tensor:
        """Stack tokenised rows of any length. The padding is masked, since the mask is padded with zeros."""
        rows = [as_tensor(value, f"{key!r} in {self.name}") for value in values]
        if not rows[0].dim():
            return torch.stack(rows)
        known = key == "input_ids" and "tokenizer" in self.record
        value = tokenizer(self.record["tokenizer"]).pad_token_id if known else 0
        return pad_sequence(rows, batch_first=True, padding_value=value or 0)


@functools.lru_cache
def _label_key(keys: tuple[Any, ...], arguments: tuple[str, ...]) -> Any:
    """Which of a dict's keys holds the labels. One that the model takes is an input, but for `labels`."""
    spare = {str(key).lower(): key for key in keys if key == "labels" or key not in arguments}
    usual = [spare[name] for name in (*LABEL_KEYS, "class") if name in spare]
    kinds = [key for name, key in spare.items() if name.endswith(("_label", "_labels"))]
    if not usual and len(kinds) > 1:
        raise NetslimError(f"Any of {kinds} in the data could hold the labels. Rename that one 'label'.")
    return next(iter(usual or kinds), None)


def _is_text(item: Any) -> bool:
    first = item[0] if isinstance(item, tuple) else item
    return isinstance(first, str) and not isinstance(first, ImageFile)
