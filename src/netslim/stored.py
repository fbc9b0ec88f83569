"""Checks on a file before it is believed: the sizes that it claims, its checksums and its format version."""

import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from netslim.errors import NetslimError

MAX_BYTES = 32 * 2**30
"""The most that one file may unpack to."""
MAX_RATIO = 200
"""The most that a file may expand by, once it unpacks to over 1 GiB. Real images expand 2 to 10 times."""


def limit(size: int, path: Path) -> None:
    """Refuse the file at `path` if it claims to hold `size` bytes, and that is too many."""
    if size > MAX_BYTES or size > max(2**30, MAX_RATIO * path.stat().st_size):
        raise NetslimError(
            f"{path} claims to hold {size / 2**30:,.1f} GiB, over the limit of {MAX_BYTES // 2**30} GiB or "
            f"{MAX_RATIO} times its own size. If it is not damaged, open it yourself and pass what it holds."
        )


def limit_archive(archive: zipfile.ZipFile, path: Path) -> None:
    limit(sum(member.file_size for member in archive.infolist()), path)


def check_torch_archive(path: Path) -> None:
    """Raise if a zip file unpacks to too much or fails a checksum. PyTorch's own reader tests neither."""
    if not zipfile.is_zipfile(path):  # the format from before PyTorch 1.6, or a stump that it will refuse
        return
    with zipfile.ZipFile(path) as archive:
        limit_archive(archive, path)
        # `torch.serialization.set_crc32_options(False)` leaves every checksum at zero.
        if any(member.CRC for member in archive.infolist()) and (member := archive.testzip()):
            raise zipfile.BadZipFile(f"the checksum of {member} is wrong")


def checksum(parts: Iterable[Any]) -> int:
    """The CRC-32 of these buffers, joined."""
    value = 0
    for part in parts:
        value = zlib.crc32(part, value)
    return value


def check_version(found: int, known: int, path: object) -> None:
    if found > known:
        raise NetslimError(
            f"{path} has format version {found}, from a newer netslim; this one reads up to {known}. "
            "Upgrade netslim."
        )
