"""Tiny versions of the models, data and files that the manual's snippets name."""

import copy
import functools
import os
import runpy
from importlib import resources

import h5py
import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

import netslim

NET = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, classes=5):
        pooled = nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        super().__init__(*pooled, nn.Linear(16, classes))
"""
COLOURS = {
    "blue": (30, 30, 220),
    "cyan": (30, 220, 220),
    "green": (30, 220, 30),
    "red": (220, 30, 30),
    "yellow": (220, 220, 30),
}


@functools.cache
def pixels(split):
    with np.load(resources.files("netslim.data") / "samples" / "fashion-mnist.npz") as sample:
        count = 320 if split == "train" else 100
        return sample[f"x_{split}"][:count], sample[f"y_{split}"][:count].astype(np.int64)


def tensors(split):
    x, y = map(torch.tensor, pixels(split))
    return x[:, None] / 255, y


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@functools.cache
def lenet():
    """With a residual block in place of its dropout, so that every pattern has something to prune."""
    model = netslim.load("fashion-teacher")
    model.dropout = Residual(nn.Conv2d(32, 16, 1), nn.ReLU(), nn.Conv2d(16, 32, 1))
    netslim.train(model, tensors("train"), 3, batch_size=16, device="cpu")
    return model


def names():
    """What a Python snippet may use without defining it."""
    train, test = tensors("train"), tensors("test")
    return {
        "netslim": netslim,
        "torch": torch,
        "nn": nn,
        "np": np,
        "model": copy.deepcopy(lenet()),
        "teacher": copy.deepcopy(lenet()),
        "student": netslim.load("fashion-student"),
        "example": train[0][:1],
        "images": train[0],
        "labels": train[1],
        "test_images": test[0],
        "test_labels": test[1],
        "data": train,
        "train": train,
        "held_out": tensors("validation"),
        "test_data": test,
        "loader": torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*train), 64),
        "chunks": [(np.arange(100) * 50 + start, np.arange(100)) for start in (0, 5000)],
    }


def arrays(split, path):
    np.savez(path, x=pixels(split)[0], y=pixels(split)[1])


def named_data(path):
    """A folder of this name comes before the data set itself."""
    path.mkdir()
    for split in ("train", "validation", "test"):
        x, y = pixels(split)
        if path.name == "cifar10":
            x = np.pad(x, ((0, 0), (2, 2), (2, 2)))[..., None].repeat(3, -1)
        np.savez(path / f"{split}.npz", x=x, y=y)


def photos(path):
    for split in ("train", "val"):
        for name, colour in COLOURS.items():
            (path / split / name).mkdir(parents=True)
            for shade in range(6):
                image = Image.new("RGB", (20 + shade, 16), tuple(value + 5 * shade for value in colour))
                image.save(path / split / name / f"{shade}.png")


def net_weights(path):
    """They tell the colours apart at each pixel scale that the manual uses."""
    path.with_name("net.py").write_text(NET)
    model = runpy.run_path(str(path.with_name("net.py")))["Net"]()
    unit = (torch.tensor(list(COLOURS.values())) / 255)[..., None, None].expand(-1, -1, 4, 4)
    x, optimizer = torch.cat([unit, (unit - 0.45) / 0.225]), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(150):
        optimizer.zero_grad()
        functional.cross_entropy(model(x), torch.arange(10) % 5).backward()
        optimizer.step()
    torch.save({"state_dict": model.state_dict()} if path.suffix == ".ckpt" else model.state_dict(), path)


def exported(path):
    netslim.export(lenet(), tensors("train")[0][:1], path, progress=False)


def keras_model(path):
    """A classifier of grey images in a .keras, and of CIFAR's in a .h5."""
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    x, y = tensors("train")
    x = x.permute(0, 2, 3, 1)
    if path.suffix == ".h5":
        x = functional.pad(x, (0, 0, 2, 2, 2, 2)).expand(-1, -1, -1, 3)
    twin = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), 32), nn.ReLU(), nn.Linear(32, 10))
    netslim.train(twin, (x, y), batch_size=16, device="cpu")
    dense = keras.layers.Dense(32, activation="relu"), keras.layers.Dense(10)
    model = keras.Sequential([keras.Input(tuple(x.shape[1:])), keras.layers.Flatten(), *dense])
    model.set_weights([weight.detach().t().numpy() for weight in twin.parameters()])
    model.save(path)


def spikes(path):
    random = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        times = file.create_dataset("spikes/times", (20,), h5py.vlen_dtype(np.float32))
        units = file.create_dataset("spikes/units", (20,), h5py.vlen_dtype(np.uint16))
        for place in range(20):
            times[place], units[place] = np.sort(random.random(100)), random.integers(700, size=100)
        file["labels"] = np.arange(20) % 2


FILES = {
    "net.py": lambda path: path.write_text(NET),
    **dict.fromkeys(("net.pt", "best.pt", "best.ckpt"), net_weights),
    "photos": photos,
    "train.npz": functools.partial(arrays, "train"),
    "val.npz": functools.partial(arrays, "validation"),
    "test.npz": functools.partial(arrays, "test"),
    **dict.fromkeys(("mnist", "fashion-mnist", "fashion-mnist-sample", "cifar10"), named_data),
    **dict.fromkeys(("lenet.pt2", "small.pt2", "model.onnx"), exported),
    **dict.fromkeys(("model.keras", "model.h5"), keras_model),
    **dict.fromkeys(("shd_train.h5", "shd_test.h5"), spikes),
    "resnet56.th": lambda path: torch.save(netslim.load("resnet56").state_dict(), path),
}
"""By name, a function that writes the file. It is called only if a snippet has that name."""
