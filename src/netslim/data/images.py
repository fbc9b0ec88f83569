"""Image files and folders of them. Files are listed once and decoded a batch at a time."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from netslim.data.pixels import resized_shape
from netslim.data.source import Preprocessing, Raw
from netslim.display import say
from netslim.errors import NetslimError, brief

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
)
# Left to choose, Pillow would also take PostScript, which is a program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class ImageFile(str):
    """The path of an image, as opposed to a sentence."""

    __slots__ = ()


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def visible(folder: Path | str) -> list[os.DirEntry[str]]:
    """A folder's entries by name, without those that operating systems and editors leave behind."""
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if not entry.name.startswith((".", "__", "~$", "@eaDir"))]
    return sorted(kept, key=lambda entry: entry.name)


def _images_under(folder: Path | str) -> Iterator[ImageFile]:
    for entry in visible(folder):
        if entry.is_dir():
            if not (entry.is_symlink() and Path(folder).resolve().is_relative_to(Path(entry).resolve())):
                yield from _images_under(entry.path)
        elif is_image(entry.name):
            yield ImageFile(entry.path)


def class_folders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in visible(folder) if entry.is_dir() and any(_images_under(entry.path))]


def read_folder(folder: Path) -> Raw | None:
    """A folder for each class; or, without such folders, unlabelled images."""
    files: list[ImageFile] = []
    names: list[str] = []
    for member in class_folders(folder):
        files += _images_under(member)
        names += [member.name] * (len(files) - len(names))
    files = files or list(_images_under(folder))
    if unread := list(folder.glob("*/[!.]*.[hH][eE][iI][cCfF]")):  # as iPhones save them
        say(f"Skipping {len(unread)} HEIC images, such as {unread[0]}. Convert them to JPEG to use them.")
    return Raw(files, names or None) if files else None


def open_image(image: ImageFile | Image.Image, channels: int | None) -> Image.Image:
    """The image upright, with 8 bits a channel. Without `channels`, grey stays grey and the rest is RGB."""
    try:
        if isinstance(image, str):
            with Image.open(image, formats=_FORMATS) as file:
                upright = ImageOps.exif_transpose(file)
        else:
            upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith(("I", "F")):  # `convert` would clip these
            upright = Image.fromarray(_to_bytes(np.asarray(upright)))
        if upright.mode == "P":
            upright = upright.convert("RGBA")
        mode = _MODES[channels or (1 if Image.getmodebase(upright.mode) == "L" else 3)]
        return upright if upright.mode == mode else upright.convert(mode)
    except Exception as error:  # decoders raise many kinds on damaged files
        place = image if isinstance(image, str) else "an image"
        raise NetslimError(f"Cannot read {place}: {brief(error)}. Replace or remove it.") from error


def _to_bytes(values: np.ndarray) -> np.ndarray:
    if values.min() < 0 or values.max() >= 2**16 or (values % 1).any():
        raise ValueError("its pixels are not whole numbers of 8 or 16 bits, so their scale is not known")
    return (values // 256 if values.itemsize == 2 or values.max() > 255 else values).astype(np.uint8)


def to_array(image: ImageFile | Image.Image, record: Preprocessing) -> np.ndarray:
    """(C, H, W) bytes, at the record's size if it has one."""
    image = open_image(image, record.get("channels"))
    if "size" in record and ([image.height, image.width] != record["size"] or "crop" in record):
        rows, columns = record["size"]
        height, width = resized_shape(image.height, image.width, record)
        image = image.resize(
            (width, height), Image.Resampling[record.get("interpolation", "bilinear").upper()]
        )
        top, left = round((height - rows) / 2), round((width - columns) / 2)
        image = image.crop((left, top, left + columns, top + rows))
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def decode_all(decode: Callable[[Any], Any], images: Sequence[Any]) -> list[Any]:
    """`decode` on each image, on as many threads as torch may use: Pillow releases the interpreter."""
    workers = min(torch.get_num_threads(), len(images) // 4)
    if workers < 2:
        return [decode(image) for image in images]
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(decode, images))
