"""The models of breadth.py, and each job as one would write it without netslim.

python breadth_plain.py CASE MODEL DATA
"""

import copy
import itertools
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

SIDE = 48


def _network(channels, features):
    layers = []
    for inputs, outputs in itertools.pairwise([3, *channels]):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    layers.append(nn.Flatten())
    for inputs, outputs in itertools.pairwise([channels[-1] * 9, *features]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(features[-1], 10))


def small():
    return _network([8, 8, 16, 16], [64])


def large():
    return _network([32, 64, 128, 256], [2048, 1024])


def trained(name):
    model = {"small": small, "large": large}[name]().eval()
    model.load_state_dict(torch.load(f"{name}.pt"))
    model.name = name
    return model


def example():
    return torch.rand(1, 3, SIDE, SIDE)


def weighted(model):
    return [layer for layer in model if isinstance(layer, nn.Conv2d | nn.Linear)]


@torch.no_grad()
def masked(model):
    for layer in weighted(model)[:-1]:
        layer.weight[::2] = layer.bias[::2] = 0
    return model


def batches(data):
    if data.endswith(".npz"):
        with np.load(data) as arrays:
            x, y = torch.from_numpy(arrays["x"]).permute(0, 3, 1, 2) / 255, torch.from_numpy(arrays["y"])
        return ((x[part], y[part]) for part in torch.randperm(len(y)).split(64))

    def read(file):
        image = Image.open(file).convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, int(file.parent.name)

    files = sorted(Path(data).glob("*/*.jpg"))
    parts = torch.randperm(len(files)).split(64)
    return (torch.utils.data.default_collate([read(files[i]) for i in part.tolist()]) for part in parts)


def session(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    opened = onnxruntime.InferenceSession(path, options)
    name = opened.get_inputs()[0].name
    return lambda x: torch.from_numpy(opened.run(None, {name: x.numpy()})[0])


def load(model, data, x):
    torch.export.load(f"{model.name}.pt2").module()


@torch.no_grad()
def summary(model, data, x):
    for layer in model:
        x = layer(x)
        if layer in weighted(model):
            print(x.shape, x[0, 0].numel() * layer.weight.numel(), (layer.weight == 0).sum(), file=sys.stderr)
    zlib.compress(b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values()))


@torch.no_grad()
def simplify(model, data, x):
    result = copy.deepcopy(masked(model))
    for layer, reader in itertools.pairwise(weighted(result)):
        alive = layer.weight.flatten(1).any(1)
        columns = alive.repeat_interleave(reader.weight.shape[1] // len(alive))
        layer.weight, layer.bias = nn.Parameter(layer.weight[alive]), nn.Parameter(layer.bias[alive])
        reader.weight = nn.Parameter(reader.weight[:, columns])
    torch.testing.assert_close(result(x), model(x), atol=1e-4, rtol=1e-4)
    return result


def mask(model, data, x, amount=0.8):
    result = copy.deepcopy(model)
    for layer in weighted(result):
        prune.remove(prune.l1_unstructured(layer, "weight", amount), "weight")
    return result


@torch.no_grad()
def export(model, data, x):
    torch.onnx.export(model, (x,), "p.onnx", input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)
    torch.testing.assert_close(session("p.onnx")(x), model(x), atol=1e-3, rtol=1e-3)


def int8(model, data, x):
    from onnxruntime import quantization

    feeds = ({"x": images.contiguous().numpy()} for images, _ in itertools.islice(batches(data), 2))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    export(model, data, x)
    quantization.quantize_static("p.onnx", "p8.onnx", Reader(), per_channel=True)
    session("p8.onnx")(x)


def benchmark(model, data, x):
    run, end = session(f"{model.name}.onnx"), time.perf_counter() + 0.3
    while time.perf_counter() < end:
        run(x)


@torch.no_grad()
def evaluate(model, data, x):
    print(sum((model(images).argmax(1) == labels).sum() for images, labels in batches(data)), file=sys.stderr)


def train(model, data, x, teacher=None):
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4)
    for images, labels in batches(data):
        target = labels if teacher is None else teacher(images.contiguous()).softmax(1)
        optimizer.zero_grad()
        functional.cross_entropy(model(images), target).backward()
        optimizer.step()
    return model.eval()


def distill(model, data, x):
    return train(model, data, x, session("small.onnx"))


def sweep(model, data, x):
    for each in (model, mask(model, data, x, 0.5), mask(model, data, x, 0.9)):
        evaluate(each, data, x)


_JOBS = load, summary, simplify, mask, export, benchmark, evaluate, train, distill, int8, sweep
CASES = {job.__name__: job for job in _JOBS}

if __name__ == "__main__":
    case, name, data = sys.argv[1:]
    if (made := CASES[case](trained(name), data, example())) is not None:  # as the command does, write a .pt2
        free = [{0: torch.export.Dim.AUTO}]
        torch.export.save(
            torch.export.export(made, (torch.rand(2, 3, SIDE, SIDE),), dynamic_shapes=free), "p.pt2"
        )
