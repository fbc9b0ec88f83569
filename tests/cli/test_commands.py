"""Each command, run in this process on a few hundred images."""

import contextlib
import io
import json
import shlex
from importlib import resources
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import netslim
from netslim import api
from netslim.cli import main
from netslim.cli.demo import demo

CODE = """
from torch import nn
print("importing")

class Net(nn.Sequential):
    def __init__(self, classes):
        super().__init__(nn.Flatten(), nn.Linear(64, classes))

class Branching(Net):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else -super().forward(x)
"""


def run(words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*shlex.split(words), "--json"]) == 0
    return json.loads(printed.getvalue())


@pytest.fixture(scope="module", autouse=True)
def data(tmp_path_factory):
    """Works in a folder with `set.npz`, `net.py`, an image folder, and a trained `a.pt2`."""
    with np.load(resources.files("netslim.data") / "samples" / "fashion-mnist.npz") as sample:
        arrays = {key: sample[key][: 800 if "train" in key else 200] for key in sample.files}
    with contextlib.chdir(tmp_path_factory.mktemp("work")):
        np.savez("set.npz", **arrays)
        Path("net.py").write_text(CODE)
        for place in range(16):
            folder = Path("shades", ("dark", "light")[place % 2])
            folder.mkdir(parents=True, exist_ok=True)
            Image.new("L", (9 + place, 12), 200 * (place % 2) + place).save(folder / f"{place}.png")
        run("train lenet5 --data set.npz --epochs 3 --batch-size 32 --out a.pt2")
        yield arrays


def test_a_trained_file_keeps_its_preprocessing_and_classes(data):
    record = run("load a.pt2")["preprocessing"]
    assert record["classes"][1] == "Trouser" and record["mean"] == [0.5]
    inputs = torch.tensor(data["x_test"][:, None]) / 127.5 - 1
    right = netslim.load("a.pt2")(inputs).argmax(1).numpy() == data["y_test"]
    assert run("evaluate a.pt2 --data set.npz")["top1"] == pytest.approx(100 * right.mean(), abs=0.5)
    assert right.mean() > 0.5


def test_an_export_runs_from_its_record_alone(data):
    record = run("export a.pt2 --out a.onnx --int8 set.npz --samples 32")
    scale = record["preprocessing"]
    inputs = (data["x_test"][:, None] / scale["divisor"] - scale["mean"][0]) / scale["std"][0]
    feeds = {record["inputs"][0]["name"]: inputs.astype(np.float32)}
    right = onnxruntime.InferenceSession("a.onnx").run(None, feeds)[0].argmax(1) == data["y_test"]
    assert run("evaluate a.onnx --data set.npz")["top1"] == pytest.approx(100 * right.mean(), abs=1)
    assert list(run("benchmark a.pt2 a.onnx --seconds 0.05 --batch-size 2")["timings"]) == ["a.pt2", "a.onnx"]
    assert netslim.benchmark(["lenet5", "a.onnx"], torch.zeros(1, 1, 28, 28), seconds=0.05)["a.onnx"].ms > 0
    with pytest.raises(netslim.NetslimError, match="can only be run"):
        netslim.summary("a.onnx", torch.zeros(1, 1, 28, 28))


def test_masking_and_then_simplifying_shrinks():
    masked = run("prune a.pt2 --amount 0.5 --no-shrink --out masked.pt2")
    assert masked["after"]["parameters"] == masked["before"]["parameters"] == 61_706
    small = run("simplify masked.pt2 --out small.pt2")
    assert run("summary small.pt2")["parameters"] == small["after"]["parameters"] < 20_000


def test_masks_survive_saving_and_more_training():
    run("prune a.pt2 --data set.npz --samples 64 --amount 0.8 --pattern weights --out sparse.pt2")
    run("train sparse.pt2 --data set.npz:validation --epochs 1 --out tuned.pt2 --plot history.png")
    summary = run("summary tuned.pt2")
    assert summary["zero_weights"] / summary["weights"] == pytest.approx(0.8, abs=0.01)
    assert Image.open("history.png").width > 100


def test_a_student_is_fed_as_its_teacher_was():
    result = run("distill fashion-student a.pt2 --data set.npz --validation set.npz --epochs 4 --out s.pt2")
    assert result["epochs"][-1]["validation"]["top1"] > 50
    assert netslim.load(result["path"]).preprocessing["mean"] == [0.5]


def test_compress_keeps_the_preprocessing_with_the_file():
    result = run("compress a.pt2 --data set.npz --max-drop 20 --minutes 0.08 --out small --no-progress")
    assert result["preprocessing"]["classes"][1] == "Trouser"
    assert run(f"evaluate {result['path']} --data set.npz")["top1"] > 30


def test_the_demo_ends_with_a_file_that_runs(monkeypatch):
    # By samples, since a second of training on a loaded machine may teach it nothing.
    train = netslim.train
    monkeypatch.setattr(api, "train", lambda model, *_, **__: train(model, "set.npz", 1, batch_size=16))
    result = demo("demo", seconds=4)
    assert netslim.load(result.path)(torch.zeros(3, 1, 28, 28)).shape == (3, 10)


def test_sweep():
    result = run(
        "sweep a.pt2 --data set.npz --amounts 0.2,0.9 --patterns weights --criterion l1 --plot s.svg"
    )
    assert "0.9" in json.dumps(result) and Path("s.svg").stat().st_size


def test_own_code_on_an_image_folder_and_nothing_is_overwritten(capsys):
    words = "train net.py:Net classes=2 --data shades --size 8 --mean 0.4 --std 0.3 --lr 0.05 --epochs 9"
    assert run(words)["path"] == "netslim-out/trained.pt2"
    assert main(words.split()) == 0
    assert "Wrote netslim-out/trained-2.pt2" in capsys.readouterr().out
    assert run("evaluate netslim-out/trained.pt2 --data shades")["top1"] == 100
    assert run("load netslim-out/trained.pt2")["preprocessing"]["classes"] == ["dark", "light"]


def test_training_is_not_lost_when_the_model_cannot_be_captured(capsys):
    assert main(shlex.split("train net.py:Branching classes=2 --data shades --size 8 --out b.pt2")) == 1
    assert "weights are in b.safetensors" in capsys.readouterr().err
    assert netslim.load("net.py:Branching", "b.safetensors", classes=2)[1].out_features == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("evaluate lenet6 --data set.npz", "Did you mean lenet5?"),
        ("evaluate a.pt2 --data none.npz", "no data at 'none.npz'"),
        ("evaluate lenet5 --data set.npz --mean 0.1,0.2,0.3", "1 channels"),
        ("evaluate lenet5 --data shades", "which is which"),
        ("evaluate a.pt2 --data shades", "the class 'dark'"),
        ("train lenet5 classes=3 --data set.npz", "labels must be 0 to 2"),
        ("train lenet5 --data set.npz --epochs 0", "epochs=0"),
        ("train lenet5 --data set.npz --out a.doc", "End its name in"),
        ("train lenet5 --data set.npz --out set.npz/a.pt2", "Cannot write"),
        ("summary lenet5 --weights set.npz", "Cannot read set.npz"),
        ("summary net.py:Net classes=2", "--example"),
        ("summary lenet5 --example 1,3,9,9", "refuses"),
    ],
)
def test_bad_input_is_one_line(words, message, capsys):
    assert main(words.split()) == 1
    printed = capsys.readouterr()
    (line,) = printed.err.replace("importing\n", "").splitlines()
    assert message in line and not printed.out


def test_training_by_name_would_lose_the_result():
    with pytest.raises(netslim.NetslimError, match=r"netslim\.load"):
        netslim.train("lenet5", "set.npz")
