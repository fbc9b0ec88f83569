"""Experiment 1: train LeNet-5 on MNIST, with the tutorial's settings and with netslim's defaults."""

from common import main

import netslim

SGD = {"optimizer": "sgd", "lr": 0.001, "momentum": 0.9, "schedule": "constant", "label_smoothing": 0}


def trial(run, title, epochs, **recipe):
    model = netslim.load("lenet5")  # it scales pixels to [-1, 1]
    data, test = run.source("mnist", model), run.source("mnist", model, "test")
    run.show("Layers", netslim.summary(model, data.example()))
    run.show("Test set, before training", netslim.evaluate(model, test))
    history = netslim.train(model, data, run.epochs(epochs), device=run.device, **recipe)
    run.show(f"Training, {title}", history)
    history.plot(run.out / f"{title}.png")
    run.show(f"Test set, {title}", netslim.evaluate(model, test))


def reference(run):
    trial(run, "reference", 10, batch_size=100, **SGD)


def defaults(run):
    trial(run, "defaults", 3)


if __name__ == "__main__":
    main(__doc__, [reference, defaults], device={"help": "cpu, cuda or mps; by default the best there is"})
