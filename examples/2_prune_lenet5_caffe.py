"""Experiment 2: prune and simplify LeNet-5 Caffe on MNIST."""

import random

import torch
from common import REFERENCE, main
from torch.nn.utils import prune as torch_prune

import netslim
from netslim.pruning import SparsitySchedule, draw_mask
from netslim.report import compare

SGD = {"optimizer": "sgd", "lr": 0.1, "momentum": 0, "schedule": "constant", "label_smoothing": 0}


def train(run):
    model = netslim.load("lenet5-caffe")
    data, held_out = run.source("mnist", model).split(0.1)
    recipe = SGD | {"batch_size": 100} if run.reference else {}
    epochs = run.epochs(5 if run.reference else 3)
    run.show("Training", netslim.train(model, data, epochs, held_out, l1=run.l1, l2=run.l2, **recipe))
    run.show("Dense", netslim.evaluate(model, run.source("mnist", model, "test")))
    run.save(model, data, "dense")


def sweep(run):
    model = run.open("dense")
    data, held_out = run.source("mnist", model).split(0.1)
    amounts = [0.5, 0.9] if run.quick else [0.5, 0.6, 0.7, *(percent / 100 for percent in range(80, 91))]
    recipe = {"batch_size": 100, "epochs": 1} | (SGD if run.reference else {})
    found = netslim.sweep(model, data, amounts, validation=held_out, criterion="l1", **recipe)
    run.show("Sweep", found)  # "weights" is unstructured pruning, and "channels" structured
    found.plot(run.out / "sweep.png")


def forms(run):
    model, x, seconds = run.open("dense"), torch.randn(10, 20, 24, 24), 0.2 if run.quick else 3
    layers = {name: netslim.load(model.conv2) for name in ("dense", "unstructured", "structured")}
    torch_prune.l1_unstructured(layers["unstructured"], "weight", amount=0.8)
    torch_prune.ln_structured(layers["structured"], "weight", amount=0.8, n=1, dim=0)
    layers["simplified"] = netslim.simplify(layers["structured"], x, drop_outputs=True)
    draw_mask(layers, path=run.out / "masks.png")
    run.show("Conv2d(20, 50, 5), 80% pruned", netslim.benchmark(layers, x, seconds=seconds))

    x = run.source("mnist", model, "test").example(100)
    masked = netslim.prune(model, amount=0.8, criterion="l1", example=x, shrink=False)
    run.show("Zeros by layer", netslim.summary(masked, x))
    networks = {"masked": masked, "simplified": netslim.simplify(masked, x)}
    run.show("The network, 80% pruned", netslim.benchmark(networks, x, seconds=seconds))


def nudge(batch):
    """Shift by up to a pixel, which is as much as so few weights can learn to ignore."""
    return batch.inputs.roll(random.choices((-1, 0, 0, 1), k=2), (2, 3)), batch.labels


def shrink(run):
    dense = run.open("dense")
    data, held_out = run.source("mnist", dense).split(0.1)
    recipe = {"validation": held_out, "lr": 0.01, "batch_size": 128, "augment": nudge}
    models = {"dense": dense, "few MACs": netslim.prune(dense, data, keep_macs=0.1)}
    netslim.train(models["few MACs"], data, run.epochs(4), **recipe)
    # Narrowing to 8-24-64 first makes the long sparse training twice as quick.
    narrow = netslim.prune(dense, data, {"conv1": 0.6, "conv2": 0.52, "fc1": 0.872})
    whole, left = (netslim.summary(each, data.example()).weights for each in (dense, narrow))
    for times, epochs in ((100, 4), (300, 26)):
        amount, sparse = 1 - whole // times / left, netslim.load(narrow)
        schedule = SparsitySchedule(amount, criterion="taylor", scope="global", updates=200)
        run.show(f"{times}x", netslim.train(sparse, data, run.epochs(epochs), callbacks=[schedule], **recipe))
        models[f"{times}x"] = sparse
    run.save(sparse, data, "300x")
    run.show("300x by layer", netslim.summary(sparse, data.example()))
    run.show("Smallest networks", compare(models, run.source("mnist", dense, "test")))


if __name__ == "__main__":
    penalty = {"type": float, "help": "the strength of this penalty while the dense network trains"}
    main(__doc__, [train, sweep, forms, shrink], reference=REFERENCE, l1=penalty, l2=penalty)
