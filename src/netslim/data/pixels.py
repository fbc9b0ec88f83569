"""Raw pixels to a model's inputs: size, channels, scale and the order of the axes."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from netslim.data.source import Preprocessing
from netslim.errors import NetslimError

CHANNEL_COUNTS = (1, 3, 4)
LAYOUTS = ("NCHW", "NHWC", "NHW", "flat")
_LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as Pillow converts to grey


def _flat_shape(length: int, record: Preprocessing) -> tuple[int, ...] | None:
    """(C, H, W) of the image in a row of `length` values: the record's, or else a grey square."""
    side = math.isqrt(length)
    shape = (record.get("channels", 1), *record.get("size", (side, side)))
    return shape if math.prod(shape) == length and length >= 64 else None


def may_be_images(inputs: Tensor, record: Preprocessing) -> bool:
    return inputs.dim() in (3, 4) or (inputs.dim() == 2 and _flat_shape(inputs.shape[1], record) is not None)


def layout_of(images: Tensor, record: Preprocessing) -> str:
    """How a batch of images is stored."""
    if images.dim() != 4:
        return "NHW" if images.dim() == 3 else "flat"
    counts = (record["channels"],) if record.get("channels") in images.shape[1::2] else CHANNEL_COUNTS
    return "NHWC" if images.shape[3] in counts and images.shape[1] not in counts else "NCHW"


def to_planes(images: Tensor, layout: str, record: Preprocessing) -> Tensor:
    """A view of images stored in `layout` as (N, C, H, W)."""
    if layout == "flat":
        return images.unflatten(1, _flat_shape(images.shape[1], record) or (1, 1, -1))
    return images.permute(0, 3, 1, 2) if layout == "NHWC" else images[:, None] if layout == "NHW" else images


def from_planes(planes: Tensor, layout: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """A copy in `layout`, with plain strides: channels-last ones break models that call `view`."""
    if layout == "NHWC":
        planes = planes.permute(0, 2, 3, 1)
    images = torch.empty(planes.shape, dtype=dtype).copy_(planes)
    return images.flatten(1) if layout == "flat" else images.squeeze(1) if layout == "NHW" else images


def resized_shape(height: int, width: int, record: Preprocessing) -> tuple[int, int]:
    """The size to scale an image to before its centre is cut out."""
    rows, columns = (math.floor(side / record.get("crop", 1.0) + 1e-6) for side in record["size"])
    if record.get("resize", "crop") == "stretch":
        return rows, columns
    if rows * width >= columns * height:
        return rows, max(columns, int(rows * width / height))
    return max(rows, int(columns * height / width)), columns


def centre(planes: Tensor, size: list[int]) -> Tensor:
    top, left = (round((have - want) / 2) for have, want in zip(planes.shape[-2:], size, strict=True))
    return planes[..., top : top + size[0], left : left + size[1]]


def fit(planes: Tensor, record: Preprocessing) -> Tensor:
    """Pixels at the size and with the channels of `record`."""
    channels = record.get("channels", planes.shape[1])
    if planes.shape[1] == 4 and channels < 4:
        planes = planes[:, :3]
    if (planes.shape[1], channels) == (3, 1):
        planes = torch.einsum("nchw,c->nhw", planes.float(), torch.tensor(_LUMA))[:, None]
    if list(planes.shape[2:]) != record["size"]:
        mode = "bicubic" if record.get("interpolation") in ("bicubic", "lanczos") else "bilinear"
        shape = resized_shape(planes.shape[2], planes.shape[3], record)
        planes = functional.interpolate(planes, shape, mode=mode, antialias=True)
        planes = centre(planes, record["size"])
    return planes.expand(-1, channels, -1, -1) if planes.shape[1] == 1 else planes


class Normalise:
    """`(pixels / divisor - mean) / std` on a batch, as one copy and two passes in place."""

    def __init__(self, record: Preprocessing, stored: str, peak: float, resize: bool) -> None:
        self.record, self.stored, self.layout, self.resize = record, stored, record["layout"], resize
        mean, std = (torch.tensor(record[key], dtype=torch.float64) for key in ("mean", "std"))
        self.gain = (255 / peak / record["divisor"] / std).float().view(-1, 1, 1)
        self.shift = (-mean / std).float().view(-1, 1, 1)

    def __call__(self, images: Tensor) -> Tensor:
        planes = to_planes(images, self.stored, self.record)
        if self.resize:
            planes = fit(planes if planes.dtype == torch.uint8 else planes.float(), self.record)
        if not {len(self.gain), len(self.shift)} <= {1, planes.shape[1]}:
            raise NetslimError(
                f"The images have {planes.shape[1]} channels, but mean {self.record['mean']} and std "
                f"{self.record['std']} are for another number. Check that the data suits the model."
            )
        planes = from_planes(planes, "NCHW").mul_(self.gain).add_(self.shift)
        return planes if self.layout == "NCHW" else from_planes(planes, self.layout)
