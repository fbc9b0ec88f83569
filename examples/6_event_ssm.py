"""Experiment 6: Event-SSM on spoken digits, from files in the layout of Spiking Heidelberg Digits."""

import copy
from pathlib import Path

import yaml
from common import main

import netslim
from netslim import events


def read(run, split, classes=None):
    data = events.read(Path(run.data or ".", run.events), classes=classes, split=split)
    return data.sample(48) if run.quick else data


def build(run, data, **more):
    """The preset, with the command line's overrides."""
    settings = {key: yaml.safe_load(value) for key, _, value in (text.partition("=") for text in run.set)}
    return netslim.load(f"event-ssm:{run.preset}", data=data, **settings | more)


def two(run):
    data = read(run, "train", [0, 1])
    model = build(run, data)
    run.show("Settings", model.preset)
    models = {"before training": copy.deepcopy(model), "after training": model}
    run.show("Training on two digits", netslim.train(model, data, 1 if run.quick else None, validation=0.2))
    run.show("Two digits", netslim.evaluate(model, read(run, "test", [0, 1])))
    events.plot_raster(data, 0, run.out / "sample.png")
    events.plot_eigenvalues(models, run.out / "eigenvalues.png")
    events.plot_time_scales(models, run.out / "time-scales.png")


def scans(run):
    data = read(run, "train", [0, 1]).sample(8 if run.quick else 96)

    def epoch(scan):
        model = build(run, data, scan=scan)
        return lambda: netslim.train(model, data, 1, device="cpu", progress=False)

    epochs = {"parallel": epoch("parallel"), "sequential": epoch("numba")}
    run.show(f"An epoch of {len(data)} samples", netslim.benchmark(epochs, (), seconds=0.1))


def ten(run):
    data = read(run, "train")
    model = netslim.load("event-ssm:shd", data=data)
    run.show("Training on all digits", netslim.train(model, data, run.epochs(10)))
    run.show("All digits", netslim.evaluate(model, read(run, "test")))
    model.save(run.out / "digits.safetensors")


if __name__ == "__main__":
    main(
        __doc__,
        [two, scans, ten],
        events={"default": "spoken-digit-spikes", "help": "the folder in --data with the two .h5 files"},
        preset={"default": "tutorial", "help": "a preset or a YAML file, for the first two stages"},
        set={"action": "append", "default": [], "metavar": "KEY=VALUE", "help": "override a setting"},
    )
