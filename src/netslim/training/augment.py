"""Image augmentation on whole batches, on the model's device. Each sample gets its own draw."""

from collections.abc import Sequence

import torch
from torch import Tensor

from netslim.calls import Inputs
from netslim.errors import NetslimError


class Augment:
    """Crop (a shift of up to an eighth of the side), horizontal flip and mixup."""

    def __init__(self, names: Sequence[str], inputs: Inputs, labels: Tensor | None) -> None:
        self.names = names
        floats = [key for key, x in _named(inputs).items() if isinstance(x, Tensor) and x.is_floating_point()]
        images = _named(inputs)[floats[0]] if len(floats) == 1 else None
        self.moves = bool({"crop", "flip"} & set(names))
        if images is None or (self.moves and images.dim() not in (3, 4)):
            raise NetslimError(
                f"augment={list(names)} needs one input that holds a batch of images. "
                "For other inputs, pass augment= a function of a batch."
            )
        self.key = floats[0]
        last = images.dim() == 4 and images.shape[3] <= 4 < images.shape[1]
        self.axes = (1, 2) if last or images.dim() == 3 else (2, 3)
        size = tuple(images.shape[axis] for axis in self.axes) if self.moves else ()
        self.label_axes = None
        if self.moves and labels is not None and labels.dim() > 2:  # per-pixel labels move with their pixels
            self.label_axes = (1, 2) if labels.dim() == 3 else self.axes
            if tuple(labels.shape[axis] for axis in self.label_axes) != size:
                raise NetslimError(
                    f"Cannot crop or flip labels of shape {tuple(labels.shape)} with images of size {size}. "
                    "Pass augment= a function of a batch."
                )

    def __call__(self, inputs: Inputs, labels: Tensor | None) -> tuple[Inputs, Tensor | None, Tensor | None]:
        """Also returns mixup's share of each sample, whose rest is the sample before it in the batch."""
        images, share = _named(inputs)[self.key], None
        if self.moves:
            rows, columns = self._places(images)
            images = _gather(images, self.axes, rows, columns)
            if labels is not None and self.label_axes:
                labels = _gather(labels, self.label_axes, rows, columns)
        if "mixup" in self.names:
            # The arcsine law, Beta(1/2, 1/2). One share for the batch lets any loss be mixed.
            share = torch.rand((), device=images.device).mul(torch.pi / 2).sin().square()
            images = torch.lerp(images.roll(1, 0), images, share.to(images.dtype))
        if isinstance(inputs, Tensor):
            return images, labels, share
        changed = _named(inputs) | {self.key: images}
        return changed if isinstance(inputs, dict) else tuple(changed.values()), labels, share

    def _places(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """For each sample, the rows (N, H) and the columns (N, W) to read. Borders are reflected."""
        places = []
        for axis in self.axes:
            side = images.shape[axis]
            reach = side // 8 if "crop" in self.names else 0
            shifts = torch.randint(-reach, reach + 1, (len(images), 1), device=images.device)
            shifted = (torch.arange(side, device=images.device) + shifts).abs()
            places.append(torch.minimum(shifted, 2 * side - 2 - shifted))
        rows, columns = places
        if "flip" in self.names:
            flipped = torch.rand(len(images), 1, device=images.device) < 0.5
            columns = torch.where(flipped, columns.flip(1), columns)
        return rows, columns


def _named(inputs: Inputs) -> dict:
    return (
        dict(inputs)
        if isinstance(inputs, dict)
        else dict(enumerate(inputs if isinstance(inputs, tuple) else [inputs]))
    )


def _gather(images: Tensor, axes: tuple[int, int], rows: Tensor, columns: Tensor) -> Tensor:
    pixels = images.flatten(*axes)
    shape = [len(images)] + [-1 if axis == axes[0] else 1 for axis in range(1, pixels.dim())]
    index = (rows[:, :, None] * columns.shape[1] + columns[:, None]).view(shape)
    return pixels.gather(axes[0], index.expand(pixels.shape)).view(images.shape)
