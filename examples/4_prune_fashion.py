"""Experiment 4: prune a small Fashion-MNIST classifier, for zipped size and then for speed."""

import torch
from common import MODEL, REFERENCE, main
from torch import nn

import netslim
from netslim.pruning import SparsitySchedule
from netslim.report import compare
from netslim.training import predict

ADAM = {"optimizer": "adam", "lr": 0.001, "schedule": "constant", "label_smoothing": 0}
BATCH = 100


def train(run):
    model = netslim.load(run.model or "fashion-small")
    data, _ = run.source("fashion-mnist", model).split(0.1)  # the last stage validates on the rest
    if not run.model:
        run.show("Training", netslim.train(model, data, run.epochs(3), **(ADAM if run.reference else {})))
    run.save(model, data, "dense")


def prune(run):
    dense = run.open("dense")
    data, _ = run.source("fashion-mnist", dense).split(0.1)
    sparse, recipe = netslim.load(dense), ADAM if run.reference else {}
    ranking = {} if run.reference else {"scope": "global", "criterion": "taylor"}
    schedule = SparsitySchedule(0.8, initial=0.5, end=0.5, **ranking)
    netslim.train(sparse, data, run.epochs(2), callbacks=[schedule], **recipe)
    run.show("Zeros by layer", netslim.summary(sparse, data.example()))
    test = run.source("fashion-mnist", dense, "test")
    run.show("80% sparse", compare({"dense": dense, "sparse": sparse}, test, BATCH))


def faster(run):
    """Zeros save no time. Much of it goes to the map before pooling, so the student strides instead."""
    torch.manual_seed(0)
    features = [nn.Conv2d(1, 8, 4, stride=2), nn.ReLU(), nn.Flatten()]
    small = nn.Sequential(*features, nn.Linear(8 * 13 * 13, 48), nn.ReLU(), nn.Linear(48, 10), nn.Softmax(1))
    dense = run.open("dense")
    answers = predict(dense, run.source("fashion-mnist", dense).split(0.1)[0])
    data, held_out = run.source("fashion-mnist", small).split(0.1)
    recipe = {"temperature": 1, "label_weight": 0.5, "lr": 0.008, "weight_decay": 0.1, "batch_size": 128}
    run.show("Distilling", netslim.distill(small, answers, data, run.epochs(12), held_out, **recipe))

    files = {
        name: netslim.export(model, run.source("fashion-mnist", model).example(), run.out / f"{name}.onnx")
        for name, model in {"dense": dense, "small": small}.items()
    }
    found = compare(files, run.named("fashion-mnist"), BATCH)
    run.show("In ONNX Runtime, both in float", found)
    for name, each in found.models.items():
        print(f"{name}: {each.ms * 10_000 / BATCH:.0f} ms for 10,000 images")


if __name__ == "__main__":
    main(__doc__, [train, prune, faster], reference=REFERENCE, model=MODEL)
