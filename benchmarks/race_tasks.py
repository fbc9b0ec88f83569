"""The race's five tasks. The networks that have no published weights are trained once, and cached."""

import dataclasses
from typing import Any

import numpy as np
import torch

import netslim
from netslim.data import Source, as_source


@dataclasses.dataclass
class Task:
    model: torch.nn.Module
    train: Source
    validation: Source
    test: Source
    example: Any
    """One batch of the deployment."""
    max_drop: float
    minutes: float
    augment: tuple[str, ...] = ()
    """What an expert would fine-tune with. Only the rival is told."""


def trained(name, work, train):
    weights = work / f"{name}.pt"
    if not weights.exists():
        torch.manual_seed(0)
        model = netslim.load(name)
        train(model)
        torch.save(model.state_dict(), weights)
    return netslim.load(name, weights).eval()


def digits(name, folder, work, max_drop, **options):
    """Trained on 50,000 images; the other 10,000 validate."""
    blank = netslim.load(name)
    train, validation = as_source(folder, model=blank).split(1 / 6)
    model = trained(name, work, lambda model: netslim.train(model, train, **options))
    test = as_source(folder, split="test", model=model)
    return Task(model, train, validation, test, train.example(64), max_drop, 3)


def cifar(model, data, minutes):
    """The model saw every training image, so the first half of the test images validate."""
    held = np.load(data / "cifar10/test.npz")
    halves = ((held["x"][part], held["y"][part]) for part in (slice(5000), slice(5000, None)))
    train, validation, test = (as_source(x, model=model) for x in (data / "cifar10/train.npz", *halves))
    return Task(model, train, validation, test, train.example(1), 1, minutes, ("crop", "flip"))


def lenet(data, work):
    return digits("lenet5-caffe", data / "mnist", work, 0.5, epochs=3)


def fashion(data, work):
    return digits("fashion-teacher", data / "fashion-mnist", work, 1, epochs=10)


def resnet56(data, work):
    return cifar(netslim.load("resnet56", data / "models/resnet56.th"), data, 10)


def resnet50(data, work):
    def train(model):
        images = as_source(data / "cifar10/train.npz", model=model)
        netslim.train(model, images, epochs=1)
        netslim.train(model, images.sample(16_000), epochs=1, batch_size=32, lr_factor=4)

    return cifar(trained("resnet50-cifar", work, train), data, 20)


def distilbert(data, work):
    model = netslim.load("hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    train, validation, test = (
        as_source(data / f"sst2/{x}.tsv", model=model) for x in ("train", "dev", "test")
    )
    sentences = (validation.take(torch.tensor([row])).inputs for row in range(len(validation)))
    example = next(inputs for inputs in sentences if inputs["input_ids"].shape[1] == 32)
    return Task(model, train, validation, test, example, 2, 20)


TASKS = {task.__name__: task for task in (lenet, fashion, resnet56, resnet50, distilbert)}
