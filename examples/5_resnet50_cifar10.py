"""Experiment 5: retrain an ImageNet ResNet-50 for CIFAR-10, then prune it, compress it and evaluate both.

A quick run puts a new ResNet-20 in its place, since even saving a ResNet-50 takes a while.
"""

from common import MODEL, REFERENCE, main
from torch import nn

import netslim
from netslim.pruning import SparsitySchedule
from netslim.report import compare
from netslim.runtimes import copy_export


def halves(run, model):
    """The base trains on every training image, so half of the test set validates and the rest scores."""
    test = run.source("cifar10", model, "test")
    return test.subset(range(len(test) // 2)), test.subset(range(len(test) // 2, len(test)))


def create(run):
    model = netslim.load(run.model or ("resnet20" if run.quick else "resnet50-cifar"))
    data = run.source("cifar10", model)
    if not run.model:
        run.show("Training", netslim.train(model, data, epochs=1))
        more = data.sample(512 if run.quick else 16_000)
        again = netslim.train(model, more, epochs=1, batch_size=32, lr_factor=4)
        run.show("Training on, at a higher rate", again)
    run.save(model, data, "base")


def prune(run):
    base, layers = run.open("base"), [nn.Conv2d, nn.Linear]
    data = run.source("cifar10", base)
    if run.reference:
        sparse, schedule = netslim.load(base), SparsitySchedule(0.5, "constant", include=layers)
        netslim.train(sparse, data, epochs=1, callbacks=[schedule])
    else:  # repair does most of the work, so that a few steps are enough
        some = data.sample(64 if run.quick else 384)
        sparse = netslim.prune(base, some, 0.5, pattern="weights", include=layers)
        for layer in sparse.modules():  # so short a run would only blur the norms' statistics
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                layer.requires_grad_(False)
        netslim.distill(sparse, base, some, epochs=1, lr_factor=0.1)
    run.save(sparse, data, "sparse")
    held_out = halves(run, base)[0].sample(500)
    run.show("50% sparse, on validation images", compare({"base": base, "sparse": sparse}, held_out))


def compress(run):
    base = run.open("base")
    data, validation = run.source("cifar10", base), halves(run, base)[0]
    result = netslim.compress(base, data, validation, max_drop=1, minutes=run.minutes, out=run.out)
    run.show("compress", result)
    copy_export(result.path, run.out / "small.onnx")


def evaluate(run):
    models = {"base": run.open("base"), "sparse": run.open("sparse")}
    test = halves(run, models["base"])[1]
    run.show("In PyTorch", compare(models, test, batch_size=1))
    if (run.out / "small.onnx").exists():
        base = netslim.export(models["base"], test.example(), run.out / "base.onnx")
        run.show(
            "In ONNX Runtime", compare({"base": base, "small": run.out / "small.onnx"}, test, batch_size=1)
        )


if __name__ == "__main__":
    main(__doc__, [create, prune, compress, evaluate], minutes=30, reference=REFERENCE, model=MODEL)
