"""`compress` on real data, beside the dense model in float and int8, scored on images that chose nothing.

python benchmarks/compress.py DATA [lenet] [resnet56] [--minutes X] [--seed N]

DATA holds mnist/, cifar10/train.npz, cifar10/test.npz and models/resnet56.th.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import netslim
from netslim.data import as_source


def lenet(data, work):
    """Trained on 50,000 images; the other 10,000 validate."""
    model = netslim.load("lenet5-caffe")
    train, validation = as_source(data / "mnist", model=model).split(1 / 6)
    if (work / "lenet.pt2").exists():
        model = netslim.load(work / "lenet.pt2")
    else:
        netslim.train(model, train, epochs=3)
        netslim.export(model, train.example(2), work / "lenet.pt2")
    return model, train, validation, as_source(data / "mnist", split="test", model=model), 64, 2


def resnet56(data, work):
    """The published weights saw every training image, so half of the test images validate."""
    model = netslim.load("resnet56", data / "models/resnet56.th")
    held = np.load(data / "cifar10/test.npz")
    validation, test = ((held["x"][part], held["y"][part]) for part in (slice(5000), slice(5000, None)))
    return model, as_source(data / "cifar10/train.npz", model=model), validation, test, 1, 10


def main():
    tasks = {"lenet": lenet, "resnet56": resnet56}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*", default=list(tasks))
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "netslim-benchmark"))
    args = parser.parse_args()
    for name in args.tasks:
        model, train, validation, test, batch, minutes = tasks[name](args.data, args.work)
        minutes, example, out = args.minutes or minutes, train.example(batch), args.work / name
        result = netslim.compress(
            model, train, validation, minutes=minutes, batch_size=batch, seed=args.seed, out=out
        )
        files = {
            "dense float": netslim.export(model, example, out / "dense.onnx"),
            "dense int8": netslim.export(model, example, out / "dense-int8.onnx", int8=train),
            "compress": result.path,
        }
        print(f"{result}\n\n{name}: {result.seconds:.0f} s of {60 * minutes:.0f}")
        print(netslim.benchmark(files, example, seconds=5))
        for title, path in files.items():
            print(f"{title}: {netslim.evaluate(path, test).top1:.2f}% on the test images")


if __name__ == "__main__":
    main()
