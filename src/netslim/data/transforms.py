"""A user's `transform` on samples that are rows of a tensor."""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from netslim.calls import Inputs, tensors
from netslim.data import pixels
from netslim.data.arrays import as_tensors
from netslim.data.collate import Collate
from netslim.data.datasets import unbatch
from netslim.data.probe import private_random, random_state
from netslim.data.source import Batch, Mapped, Source
from netslim.errors import NetslimError, brief


def same(first: Any, second: Any) -> bool:
    left, right = tensors(first), tensors(second)
    return len(left) == len(right) and all(
        a.shape == b.shape and a.dtype == b.dtype and torch.allclose(a, b, 1e-6, 1e-7, equal_nan=True)
        for a, b in zip(left, right, strict=True)
    )


def repeats(read: Callable[[], Any]) -> bool:
    """Whether `read` gives the same twice, and not by luck: it must draw no random numbers."""
    with private_random():
        before = random_state()
        return same(read(), read()) and random_state() == before


def transformed(source: Source, transform: Callable[[Any], Any], collate: Collate) -> Source:
    """Apply `transform` to each sample, in the first form it accepts: tensor, PIL image, or whole batch."""

    def each(inputs: Inputs) -> Inputs:
        return collate.inputs([transform(sample) for sample in unbatch(inputs)])

    def pictures(inputs: Any) -> Inputs:
        planes = pixels.to_planes(inputs, pixels.layout_of(inputs, {}), {})
        arrays = planes.permute(0, 2, 3, 1).squeeze(3).numpy()
        return collate.inputs([transform(Image.fromarray(array)) for array in arrays])

    def whole(inputs: Inputs) -> Inputs:
        return as_tensors(transform(inputs), source.name)

    def attempt(way: Callable[[Any], Inputs]) -> Inputs | Exception:
        try:
            with private_random():
                return way(source.head(7).inputs)  # 7 is unlikely to be the size of another axis
        except Exception as error:
            return error

    with private_random():
        first = source.head(1).inputs
    images = isinstance(first, Tensor) and first.dtype == torch.uint8 and first.dim() > 2
    results = {way: attempt(way) for way in ((each, pictures, whole) if images else (each, whole))}
    working = [way for way, result in results.items() if not isinstance(result, Exception)]
    if not working:
        raise NetslimError(
            f"transform failed on a sample of {source.name}: {brief(results[each])}. "  # type: ignore[arg-type]
            "It should take one sample's inputs and return what the model takes."
        )
    way = working[0]
    if way is each and pictures in working and not same(results[each], results[pictures]):
        # torchvision's transforms take a tensor's last two axes as the image, even if they are not.
        way = pictures if type(transform).__module__.startswith("torchvision") else each
    repeatable = repeats(lambda: way(source.head(7).inputs))
    if repeatable and same(results[way], results[whole]):
        way = whole  # the same function, without a loop in Python
    return Mapped(
        source, lambda batch: Batch(way(batch.inputs), batch.labels), repeatable=repeatable, lazy=True
    )
