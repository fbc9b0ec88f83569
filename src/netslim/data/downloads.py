"""Public data sets by name. A file takes its final name only after its checksum has matched."""

import hashlib
import http.client
import os
import urllib.request
from pathlib import Path
from typing import NamedTuple

from netslim import display
from netslim.data.binary import CIFAR10
from netslim.errors import NetslimError, brief
from netslim.files import atomic

MAX_DOWNLOAD = 2**30


class Published(NamedTuple):
    address: str
    files: dict[str, str]
    """Each file's MD5, which is the checksum that these publishers give."""
    classes: list[str]


def _idx(*checksums: str) -> dict[str, str]:
    names = (
        f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")
    )
    return dict(zip(names, checksums, strict=True))


PUBLISHED = {
    "mnist": Published(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        _idx(
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
        list("0123456789"),
    ),
    "fashion-mnist": Published(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        _idx(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
        [
            "T-shirt/top",
            "Trouser",
            "Pullover",
            "Dress",
            "Coat",
            "Sandal",
            "Shirt",
            "Sneaker",
            "Bag",
            "Ankle boot",
        ],
    ),
    "cifar10": Published(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
        CIFAR10,
    ),
}


def fetch(name: str) -> Path:
    """The folder that holds the data set, in `$NETSLIM_DATA` or the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "netslim")
    folder, published = Path(os.environ.get("NETSLIM_DATA") or cache, name).expanduser(), PUBLISHED[name]
    present = {file.name for file in folder.glob("[!.]*")}
    if present <= set(published.files):  # anything else there is the user's own copy, in another form
        for file, checksum in published.files.items():
            if file not in present:
                _download(published.address + file, folder / file, checksum)
    return folder


def _download(address: str, path: Path, checksum: str) -> None:
    display.say(f"Downloading {address}")
    remedy = f"Try again, or put the file in {path.parent} yourself."
    digest = hashlib.md5(usedforsecurity=False)
    with atomic(path) as draft, draft.open("wb") as file:
        try:
            with (
                urllib.request.urlopen(address, timeout=30) as response,
                display.progress(path.name, response.length) as update,
            ):
                while file.tell() <= MAX_DOWNLOAD and (block := response.read(2**20)):
                    digest.update(block)
                    file.write(block)
                    update(file.tell())
        except (OSError, http.client.HTTPException) as error:
            raise NetslimError(f"Cannot download {address}: {brief(error)}. {remedy}") from error
        if digest.hexdigest() != checksum:
            raise NetslimError(f"{address} arrived cut off or changed: its checksum is wrong. {remedy}")
