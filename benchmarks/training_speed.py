"""Samples a second of `train` and `distill`, beside the tutorial loop and a careful plain loop.

    python benchmarks/training_speed.py DATA [--device cuda] [--only lenet5 distill]

DATA holds mnist/, cifar10/ and sst2/. Every loop gets the same model, batch size, precision and threads,
in turns. netslim's time is the whole call, checks and set-up included; the others' data is ready beforehand.
"""

import argparse
import copy
import functools
import gzip
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torchvision
from torch import nn
from torch.nn import functional
from torchvision import transforms

from netslim.data import as_source
from netslim.models import BUILTIN, load_model
from netslim.runtimes.timer import cpu_name
from netslim.training import distill, train

BATCH = 64


class LeNet(nn.Module):
    """As tutorials write it, with ReLU before pooling."""

    def __init__(self, first, second, padding, *dense):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, first, 5, padding=padding), nn.Conv2d(first, second, 5)
        self.dense = nn.ModuleList(map(nn.Linear, dense, dense[1:]))

    def forward(self, x):
        x = functional.max_pool2d(functional.relu(self.conv1(x)), 2)
        x = functional.max_pool2d(functional.relu(self.conv2(x)), 2).flatten(1)
        for layer in self.dense[:-1]:
            x = functional.relu(layer(x))
        return self.dense[-1](x)


def plain_loop(model, batches, loss_of, args, careful=True, epochs=1):
    """A careful loop is channels-last, with a fused optimizer, and never waits for the loss."""
    model.train()
    if careful:
        model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=careful or None)
    for _ in range(epochs):
        for inputs, labels in batches():
            with torch.autocast(args.device, torch.bfloat16, enabled=args.precision == "bfloat16"):
                loss = loss_of(model, inputs, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if not careful:
                loss.item()


def on_labels(model, inputs, labels):
    return functional.cross_entropy(model(inputs), labels)


def cut(inputs, labels, device):
    inputs, labels = inputs.to(device, memory_format=torch.channels_last), labels.to(device)
    return lambda: ((inputs[i], labels[i]) for i in torch.randperm(len(labels), device=device).split(BATCH))


def mnist(folder, count):
    steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.1307, 0.3081)])
    with tempfile.TemporaryDirectory() as root:
        (raw := Path(root, "MNIST", "raw")).mkdir(parents=True)
        for file in (folder / "mnist").glob("*.gz"):
            (raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
        dataset = torchvision.datasets.MNIST(root, transform=steps)
    dataset.data, dataset.targets = dataset.data[:count], dataset.targets[:count]
    return dataset, ((dataset.data[:, None] / 255 - 0.1307) / 0.3081, dataset.targets)


def lenet(sizes, args):
    dataset, pair = mnist(args.data, 60_000 if args.gpu else 9_600)
    loader, batches = torch.utils.data.DataLoader(dataset, BATCH, shuffle=True), cut(*pair, args.device)

    def loaded():
        return ((inputs.to(args.device), labels.to(args.device)) for inputs, labels in loader)

    loops = {
        "tutorial": lambda model: plain_loop(model, loaded, on_labels, args, careful=False),
        "careful": lambda model: plain_loop(model, batches, on_labels, args),
        "netslim": lambda model: train(model, pair, 1, **args.options),
    }
    if args.gpu:
        loops["netslim, no graphs"] = lambda model: train(model, pair, 1, cuda_graphs=False, **args.options)
    return LeNet(*sizes), len(dataset), loops


def resnet56(args):
    model, count = BUILTIN["resnet56"](), 9_600 if args.gpu else 512
    pair = tuple(as_source(args.data / "cifar10", model=model).head(count))
    batches = cut(*pair, args.device)
    loops = {
        "careful": lambda model: plain_loop(model, batches, on_labels, args),
        "netslim": lambda model: train(model, pair, 1, **args.options),
    }
    return model, count, loops


def distilbert(args):
    model, count = load_model("hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"), 512
    source = as_source(args.data / "sst2" / "train.tsv", model=model).sample(count)
    ready = list(source.batches(32))  # each padded to its own longest sentence

    def loss_of(model, inputs, labels):
        logits = model(**{name: tensor.to(args.device) for name, tensor in inputs.items()}).logits
        return functional.cross_entropy(logits, labels.to(args.device))

    loops = {
        "careful": lambda model: plain_loop(model, lambda: ready, loss_of, args),
        "netslim": lambda model: train(model, source, 1, batch_size=32, **args.options),
    }
    return model, count, loops


def distillation(args):
    _, pair = mnist(args.data, 12_800 if args.gpu else 6_400)
    teacher = LeNet(16, 32, 0, 512, 128, 10).eval().to(args.device, memory_format=torch.channels_last)
    batches = cut(*pair, args.device)

    def loss_of(model, inputs, _):
        with torch.no_grad():
            taught = (teacher(inputs) / 2).softmax(1)
        return functional.kl_div((model(inputs) / 2).log_softmax(1), taught, reduction="batchmean") * 4

    loops = {
        "teacher at each step": lambda model: plain_loop(model, batches, loss_of, args, epochs=10),
        "netslim": lambda model: distill(model, teacher, pair[0], 10, **args.options),
    }
    student = nn.Sequential(nn.Flatten(), nn.Linear(784, 48), nn.ReLU(), nn.Linear(48, 10))
    return student, 10 * len(pair[0]), loops


TASKS = {
    "lenet5-caffe": functools.partial(lenet, (20, 50, 0, 800, 500, 10)),
    "lenet5": functools.partial(lenet, (6, 16, 2, 400, 120, 84, 10)),
    "resnet56": resnet56,
    "distilbert": distilbert,
    "distill": distillation,
}


def race(name, args):
    model, count, loops = TASKS[name](args)
    speeds = {title: [] for title in loops}
    for _ in range(args.rounds):
        for title, loop in loops.items():
            fresh, began = copy.deepcopy(model).to(args.device), time.perf_counter()
            loop(fresh)
            next(fresh.parameters()).sum().item()  # waits for the device
            speeds[title].append(count / (time.perf_counter() - began))
    first = statistics.median(next(iter(speeds.values())))
    for title, each in speeds.items():
        median = statistics.median(each)
        print(
            f"{name:13}{title:21}{median:9,.0f}/s ({min(each):,.0f}-{max(each):,.0f}) {median / first:5.2f}x"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=3, help="the median hides the first one's warm-up")
    parser.add_argument("--only", nargs="+", default=list(TASKS), choices=list(TASKS))
    args = parser.parse_args()
    args.gpu = args.device == "cuda"
    args.options = {"device": args.device, "precision": args.precision, "progress": False}
    hardware = torch.cuda.get_device_name() if args.gpu else cpu_name()
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}, {args.precision}")
    for name in args.only:
        race(name, args)


if __name__ == "__main__":
    main()
