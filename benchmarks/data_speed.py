"""Samples a second from each kind of source, beside torchvision's loader, and the memory of an image folder.

python benchmarks/data_speed.py DATA     # DATA holds mnist/, cifar10/ and photos/
"""

import argparse
import itertools
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms

import netslim
from netslim.data import as_source
from netslim.runtimes import cpu_name

BATCH, ROUNDS = 64, 5
Pass = Callable[[], Iterable]


class Pictures(Dataset):
    """An array behind per-image transforms, as torchvision's MNIST and CIFAR-10 are."""

    def __init__(self, data: np.ndarray, record: dict) -> None:
        self.data = data
        self.transform = transforms.Compose(
            [transforms.ToTensor(), transforms.Normalize(record["mean"], record["std"])]
        )

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.data[index])), 0


def race(title: str, theirs: Pass, ours: Pass, batches: int) -> None:
    def rate(begin: Pass) -> float:
        start = time.perf_counter()
        count = sum(len(inputs) for inputs, _ in itertools.islice(begin(), batches))
        return count / (time.perf_counter() - start)

    rate(theirs), rate(ours)
    rounds = [(rate(theirs), rate(ours)) for _ in range(ROUNDS)]
    ratios = sorted(mine / peer for peer, mine in rounds)
    peer, mine = map(statistics.median, zip(*rounds, strict=True))
    spread = f"{ratios[0]:.1f} to {ratios[-1]:.1f}"
    print(f"{title:<34}{peer:>12,.0f}{mine:>12,.0f}{statistics.median(ratios):>8.1f}x ({spread})")


def shuffled(source) -> Pass:
    return lambda: source.batches(BATCH, torch.randperm(len(source)))


def link_folder(photos: list[Path], folder: Path, count: int) -> Path:
    for place, photo in zip(range(count), itertools.cycle(photos)):
        (folder / str(place % 10)).mkdir(parents=True, exist_ok=True)
        (folder / str(place % 10) / f"{place}.jpg").symlink_to(photo)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--memory", action="store_true", help="read DATA as an image folder; print peak MiB")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.memory:
        for _ in as_source(options.data).batches(BATCH):
            pass
        # Linux only. getrusage would give the parent's peak, which a child inherits.
        print(int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024)
        return

    print(f"{cpu_name()}, 1 thread, batches of {BATCH}, samples a second")
    print(f"{'':<34}{'DataLoader':>12}{'netslim':>12}")
    for name, model in (("mnist", "lenet5"), ("cifar10", "resnet20")):
        model = netslim.load(model)
        pixels = (as_source(options.data / name).head(2048).inputs * 255).round().byte()
        dataset = Pictures(pixels.permute(0, 2, 3, 1).squeeze(3).contiguous().numpy(), model.preprocessing)
        loader = DataLoader(dataset, BATCH, shuffle=True)
        race(
            f"{name}, from its files",
            loader.__iter__,
            shuffled(as_source(options.data / name, model=model)),
            32,
        )
        race(
            f"{name}, that loader, later epochs",
            loader.__iter__,
            shuffled(as_source(loader, model=model)),
            32,
        )

    photos = sorted((options.data / "photos").resolve().glob("*.jpg"))
    with tempfile.TemporaryDirectory() as scratch:
        folder = link_folder(photos, Path(scratch, "500"), 500)
        model = netslim.load("resnet20", size=224)
        steps = [
            transforms.Resize(224),
            transforms.CenterCrop(224),
            Pictures(None, model.preprocessing).transform,
        ]
        loader = DataLoader(datasets.ImageFolder(folder, transforms.Compose(steps)), BATCH, shuffle=True)
        race("JPEG folder, 224 pixels", loader.__iter__, shuffled(as_source(folder, model=model)), 2)
        for each in (folder, link_folder(photos, Path(scratch, "5000"), 5000)):
            peak = subprocess.check_output([sys.executable, __file__, each, "--memory"], text=True)
            print(f"Peak memory over a folder of {each.name} photos: {peak.strip()} MiB")


if __name__ == "__main__":
    main()
