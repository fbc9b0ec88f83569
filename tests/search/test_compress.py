"""The whole job on a small problem, checked in plain ONNX Runtime on samples that it never saw."""

import copy
import itertools
import json
import math
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import netslim
from netslim import NetslimError


def samples(count, seed):
    """Four classes: which quarter of a noisy image is brighter."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(4, (count,), generator=generator)
    bright = (
        nn.functional.one_hot(labels, 4).view(-1, 1, 2, 2).repeat_interleave(4, 2).repeat_interleave(4, 3)
    )
    return torch.randn(count, 1, 8, 8, generator=generator) + bright, labels


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 4))
    netslim.train(model, samples(2000, 0), epochs=2, device="cpu")
    return model.train()


def accuracy(path, inputs, labels):
    session = onnxruntime.InferenceSession(path)
    (outputs,) = session.run(None, {session.get_inputs()[0].name: inputs.numpy()})
    return 100 * np.mean(outputs.argmax(1) == labels.numpy())


def smallest(model, out, **options):
    options = {"max_drop": 3, "objective": "size", "out": out} | options
    return netslim.compress(model, samples(2000, 0), samples(2000, 1), **options)


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = smallest(model, tmp_path_factory.mktemp("out"), minutes=0.4)
    assert torch.equal(random, torch.get_rng_state()) and model.training
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    return result


def test_the_file_is_smaller_and_holds_the_budget_on_new_data(model, run):
    test = samples(4000, 2)
    assert accuracy(run.path, *test) >= netslim.evaluate(model, test).top1 - 3
    assert run.path.stat().st_size == run.after.bytes < run.before.bytes / 2
    assert run.after.bytes == min(x.bytes for x in run.candidates if x.verdict == "accepted")


def test_the_folder_holds_the_file_a_trainable_model_and_the_record(run):
    ends = ["finalists", "html", "onnx", "onnx.json", "pt2"]
    assert sorted(file.name for file in run.path.parent.iterdir()) == [f"model.{end}" for end in ends]
    loaded, inputs = netslim.load(run.trainable_path), samples(5, 3)[0]
    torch.testing.assert_close(loaded(inputs), run.model.cpu()(inputs))
    assert sum(p.numel() for p in loaded.parameters() if p.requires_grad) == run.after.parameters
    record = json.loads(run.record_path.read_text())["compress"]
    assert record["samples"] == {"training": 2000, "selection": 500, "confirmation": 1500}
    assert len(record["candidates"]) == len(run.candidates)
    assert all(word in str(run) for word in ("Accuracy", "Latency", "Size", "Parameters", "MACs"))


def test_the_gains_of_the_moves_multiply_to_the_measured_one(run):
    assert math.prod(run.steps.values()) == pytest.approx(run.before.bytes / run.after.bytes)
    assert min(run.steps.values()) > 0 and run.steps.keys() - {"int8"}


def test_the_finalists_hold_the_budget_and_are_ranked_without_netslim(model, run, tmp_path):
    folder, test = shutil.copytree(run.finalists, tmp_path / "elsewhere"), samples(4000, 2)
    files = sorted(folder.glob("*.onnx"))
    assert len(files) > 1 and run.path.read_bytes() in [file.read_bytes() for file in files]
    assert min(accuracy(file, *test) for file in files) >= netslim.evaluate(model, test).top1 - 3
    bare = "import runpy, sys; sys.modules.update(netslim=None, torch=None)\n"
    bare += "runpy.run_path(sys.argv.pop(), run_name='__main__')"
    lines = subprocess.check_output([sys.executable, "-c", bare, folder / "rank.py"], text=True).splitlines()
    rows = [line.split() for line in lines[3:-1]]
    assert sorted(row[0] for row in rows) == [file.name for file in files] and run.cpu in lines[1]
    assert [float(row[1]) for row in rows] == sorted(float(row[1]) for row in rows)
    assert lines[-1].endswith(rows[0][0])


@pytest.mark.parametrize("finished", [False, True])
def test_a_rerun_goes_on_from_the_earlier_answer(model, run, tmp_path, finished):
    out = shutil.copytree(run.path.parent, tmp_path / "out")
    record = json.loads((out / "model.onnx.json").read_text())
    record["compress"]["job"]["finished"] = finished
    (out / "model.onnx.json").write_text(json.dumps(record))
    again = smallest(model, out, minutes=1e-4)
    assert again.path.name == ("model-2.onnx" if finished else "model.onnx")
    assert again.path.read_bytes() == (out / "model.onnx").read_bytes() == run.path.read_bytes()
    assert len(again.candidates) == len(run.candidates) and again.after.drop == run.after.drop
    inputs = samples(5, 3)[0]
    for network in (again.model.cpu(), netslim.load(again.trainable_path)):
        torch.testing.assert_close(network(inputs), run.model.cpu()(inputs))


@pytest.mark.parametrize("change", [{"max_drop": 0.1}, {"resume": False}, {"seed": 1}, "cut off"])
def test_another_job_or_a_damaged_answer_starts_afresh(model, run, tmp_path, change):
    out = shutil.copytree(run.path.parent, tmp_path / "out")
    if change == "cut off":
        (out / "model.pt2").write_bytes(run.trainable_path.read_bytes()[:-9])
    again = smallest(model, out, minutes=1e-4, **{} if change == "cut off" else change)
    assert again.path.name == "model-2.onnx" and again.after is again.before


def test_under_a_limit_the_file_fits_and_uses_most_of_the_room(model, tmp_path):
    result = smallest(model, tmp_path, max_bytes=15_000, minutes=0.5)
    assert 9_000 < result.path.stat().st_size <= 15_000 and "max_bytes=15000" in str(result)
    assert accuracy(result.path, *samples(4000, 2)) > 90


def test_a_limit_that_the_original_meets_costs_nothing(model, tmp_path):
    result = smallest(model, tmp_path, max_ms=1000, minutes=5)
    assert result.after.parameters == result.before.parameters and result.after.drop < 0.5


def test_an_impossible_limit_is_an_error_and_leaves_no_file(model, tmp_path):
    with pytest.raises(NetslimError, match="No file met max_bytes=100: the nearest had"):
        smallest(model, tmp_path, max_bytes=100, minutes=0.05)
    assert not list(tmp_path.iterdir())


def test_the_datas_own_validation_split_is_used_and_never_its_test_split(model, tmp_path):
    for split, held_out in (("val", 200), ("test", 90)):
        arrays = dict(zip(["x_train", "y_train"], samples(300, 0), strict=True))
        arrays |= zip([f"x_{split}", f"y_{split}"], samples(200, 1), strict=True)
        np.savez(tmp_path / "data.npz", **arrays)
        result = netslim.compress(model, tmp_path / "data.npz", minutes=1e-4, out=tmp_path / split)
        assert result.samples["selection"] + result.samples["confirmation"] == held_out
        assert result.held_out_of_training == (split == "test")


def test_with_no_time_the_answer_is_the_original_and_earlier_results_stay(model, tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"earlier")
    result = netslim.compress(model, samples(300, 0)[0], minutes=1e-4, out=tmp_path)
    assert (tmp_path / "model.onnx").read_bytes() == b"earlier" and result.path.name == "model-2.onnx"
    assert (result.after.precision, result.metric, result.after.score) == ("float", "top1 agreement", 100)
    test = samples(500, 2)
    assert accuracy(result.path, *test) == pytest.approx(netslim.evaluate(model, test).top1)


def test_ctrl_c_keeps_the_best_so_far(model, tmp_path):
    class Impatient(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            if (tmp_path / "model.onnx").exists():
                raise KeyboardInterrupt
            return super().__getitem__(index)

    result = netslim.compress(model, Impatient(*samples(3000, 0)), samples(300, 1), out=tmp_path)
    assert result.path.exists() and result.trainable_path.exists() and result.after is result.before


def test_a_regression_model_needs_a_metric_and_then_works(tmp_path):
    model, inputs = nn.Sequential(nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 1)), torch.randn(1000, 4)
    with pytest.raises(NetslimError, match="Pass metric="):
        netslim.compress(model, inputs, out=tmp_path)

    def closeness(outputs, labels):
        return -(outputs - labels).abs().mean()

    result = netslim.compress(
        model, inputs, max_drop=0.02, minutes=0.3, objective="size", metric=closeness, out=tmp_path
    )
    new = torch.randn(1000, 4)
    assert closeness(netslim.load(result.path)(new), model(new)) > -0.02
    assert result.after.bytes < result.before.bytes


def test_a_layer_that_int8_would_spoil_stays_in_float(tmp_path):
    sizes = itertools.pairwise([16, 64, 128, 128, 4])
    model = nn.Sequential(*(part for pair in sizes for part in (nn.Linear(*pair, False), nn.ReLU())))[:-1]
    inputs = torch.randn(6000, 16)
    inputs[:, 0] *= 10  # coarsens the first layer's steps for the inputs that count
    model[0].weight.data[:, 0] = 0
    options = {"max_drop": 3, "objective": "size", "ignore": [nn.Linear]}
    result = netslim.compress(model, inputs, out=tmp_path, **options)
    assert result.after.made_by.endswith("sensitive layers in float")
    assert json.loads(result.record_path.read_text())["int8"]["kept_float"] == ["0"]
    assert accuracy(result.path, inputs, model(inputs).argmax(1)) > 97


X, Y = samples(300, 0)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X, Y + 1), {}, "label 4"),
        ((X.index_fill(0, torch.tensor([7]), torch.nan), Y), {}, "NaN"),
        ((X[:, :, :5], Y), {}, "refuses the samples"),
        ((X[:0], Y[:0]), {}, "no samples"),
        ((X[:5], Y[:5]), {}, "too few"),
        ((X, Y.roll(1)), {}, "guessing would give"),
        ((X, Y), {"max_drop": -1}, "max_drop"),
        ((X, Y), {"minutes": 0}, "minutes"),
        ((X, Y), {"batch_size": 0}, "batch_size"),
        ((X, Y), {"target": "tensorrt"}, "not a runtime"),
        ((X, Y), {"objective": "speed"}, "objective"),
        ((X, Y), {"max_ms": 0}, "max_ms"),
        ((X, Y), {"max_ram": 1000}, "only for .tflite"),
        ((X, Y), {"example": torch.zeros(1, 3, 8, 8)}, "fails on example="),
        ((X, Y), {"ignore": ["nothing"]}, "no layer"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(model, tmp_path, data, options, message):
    with pytest.raises(NetslimError, match=message):
        netslim.compress(model, data, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.gpu
def test_training_on_a_gpu_gives_a_file_for_the_cpu(model, tmp_path):
    result = netslim.compress(
        model, samples(4000, 0), max_drop=3, minutes=0.5, objective="size", out=tmp_path
    )
    assert result.after.parameters < result.before.parameters / 2
    assert accuracy(result.path, *samples(4000, 2)) >= netslim.evaluate(model, samples(4000, 2)).top1 - 3
