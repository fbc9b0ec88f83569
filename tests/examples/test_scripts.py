"""Every example's quick form, in this process, on small stand-ins for the data sets."""

import gzip
import json
import runpy
import struct
import sys
from importlib import resources
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

EXAMPLES = Path(__file__).parents[2] / "examples"
NO_TIME = ("--minutes", "0.001")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Clothes stand in for digits, and colours for CIFAR's objects."""
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for name in ("mnist", "cifar10", "spoken-digit-spikes"):
        (folder / name).mkdir()
    clothes = np.load(resources.files("netslim.data") / "samples" / "fashion-mnist.npz")
    colours = random.integers(200, size=(10, 1, 1, 3))
    for split, prefix, count in (("train", "train", 640), ("test", "t10k", 100)):
        for kind, key in (("images-idx3", "x"), ("labels-idx1", "y")):
            values = clothes[f"{key}_{split}"][:count].astype(np.uint8)
            header = struct.pack(f">{values.ndim + 1}I", 0x800 + values.ndim, *values.shape)
            (folder / f"mnist/{prefix}-{kind}-ubyte.gz").write_bytes(gzip.compress(header + values.tobytes()))
        labels = np.arange(count) % 10
        images = colours[labels] + random.integers(56, size=(count, 32, 32, 3))
        np.savez(folder / f"cifar10/{split}.npz", x=images.astype(np.uint8), y=labels)
        with h5py.File(folder / f"spoken-digit-spikes/digits_{split}.h5", "w") as file:
            file["labels"] = labels = np.arange(12) % 3
            times, units = (
                file.create_dataset(f"spikes/{name}", (12,), h5py.vlen_dtype(kind))
                for name, kind in (("times", np.float32), ("units", np.uint16))
            )
            for row, label in enumerate(labels):
                times[row], units[row] = (
                    np.sort(random.random(100)),
                    200 * label + random.integers(200, size=100),
                )
    return folder


@pytest.fixture
def example(data, tmp_path, monkeypatch):
    """Runs a script, and returns the results that it kept."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("NETSLIM_DATA", str(data))  # so that the script's own setting is undone

    def run(start, *arguments):
        (script,) = EXAMPLES.glob(f"{start}_*.py")
        line = [script, *arguments, "--quick", "--data", data, "--out", tmp_path]
        monkeypatch.setattr(sys, "argv", list(map(str, line)))
        runpy.run_path(str(script), run_name="__main__")
        results = tmp_path / "results.json"
        return json.loads(results.read_text()) if results.exists() else {}

    return run


def drawn(folder):
    return sorted(path.stem for path in folder.glob("*.png") if np.ptp(Image.open(path).convert("L")))


def test_lenet5(example, tmp_path):
    found = example(1)
    assert found["Layers"]["parameters"] == 61_706 and drawn(tmp_path) == ["defaults", "reference"]
    assert found["Test set, defaults"]["top1"] > found["Test set, before training"]["top1"]


def test_pruning_lenet5_caffe(example, tmp_path):
    found = example(2, "--l2", "1e-5")
    models = found["Smallest networks"]["models"]
    assert [models[name]["weights"] for name in ("dense", "100x", "300x")] == [430_500, 4305, 1435]
    assert 10 * models["few MACs"]["macs"] <= models["dense"]["macs"]
    assert [layer["zero_neurons"] for layer in found["Zeros by layer"]["layers"]] == [16, 40, 400, 0]
    assert len(found["Sweep"]["points"]) == 4 and drawn(tmp_path) == ["masks", "sweep"]


def test_distillation_from_a_keras_teacher(example, tmp_path):
    example("keras", "teacher")
    found = example(3, "--model", tmp_path / "teacher.keras", *NO_TIME)
    assert (found["Teacher"]["parameters"], found["Student"]["parameters"]) == (80_202, 38_170)
    models = found["Float and int8"]["models"]
    for name in ("teacher", "student", "labels-only"):
        assert models[f"{name}, int8"]["top1"] == pytest.approx(models[name]["top1"], abs=4)
        assert models[name]["top1"] > 30
        assert json.loads((tmp_path / f"{name}.tflite.json").read_text())["inputs"][0]["dtype"] == "int8"
    assert found["compress"]["target"] == "litert" and (tmp_path / "model.html").exists()


def test_pruning_a_small_keras_classifier(example, tmp_path):
    example("keras", "small")
    found = example(4, "--model", tmp_path / "small.keras")
    dense, sparse = found["80% sparse"]["models"].values()
    assert sparse["weights"] == pytest.approx(0.2 * dense["weights"], rel=0.01) and sparse["top1"] > 50
    assert sparse["zipped_bytes"] < 0.4 * dense["zipped_bytes"]
    assert found["In ONNX Runtime, both in float"]["models"]["small"]["top1"] > 30


def test_the_stages_of_cifar10_resume_from_each_other(example, tmp_path):
    with pytest.raises(SystemExit, match=r"no .*base\.pt2 yet"):
        example(5, "prune")
    example("keras", "resnet")
    example(5, "create", "--model", tmp_path / "resnet.keras")
    found = example(5, "prune", "compress", "evaluate", *NO_TIME)
    base, sparse = found["In PyTorch"]["models"].values()
    assert sparse["weights"] == pytest.approx(base["weights"] / 2, rel=0.01)
    assert found["In ONNX Runtime"]["models"]["base"]["top1"] == pytest.approx(base["top1"], abs=2)


def test_event_ssm(example, tmp_path):
    found = example(6, "--set", "dropout=0.2")
    assert found["Settings"]["dropout"] == 0.2 and found["Two digits"]["samples"] == 8
    assert list(found["An epoch of 8 samples"]["timings"]) == ["parallel", "sequential"]
    assert (
        drawn(tmp_path) == ["eigenvalues", "sample", "time-scales"] and found["All digits"]["samples"] == 12
    )
