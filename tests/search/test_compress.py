"""The whole job on a small problem, checked in plain ONNX Runtime on samples that it never saw."""

import copy
import json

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


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    options = {"max_drop": 3, "minutes": 0.3, "objective": "size", "out": tmp_path_factory.mktemp("out")}
    result = netslim.compress(model, samples(2000, 0), samples(2000, 1), **options)
    assert torch.equal(random, torch.get_rng_state()) and model.training
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    return result


def test_the_file_is_smaller_and_holds_the_budget_on_new_data(model, run):
    test = samples(4000, 2)
    assert accuracy(run.path, *test) >= netslim.evaluate(model, test).top1 - 3
    assert run.path.stat().st_size == run.after.bytes < run.before.bytes / 2
    assert run.after.bytes == min(x.bytes for x in run.candidates if x.verdict == "accepted")


def test_the_folder_holds_the_file_a_trainable_model_and_the_record(run):
    assert sorted(file.name for file in run.path.parent.iterdir()) == [
        "model.onnx",
        "model.onnx.json",
        "model.pt2",
    ]
    loaded, inputs = netslim.load(run.trainable_path), samples(5, 3)[0]
    torch.testing.assert_close(loaded(inputs), run.model.cpu()(inputs))
    assert sum(p.numel() for p in loaded.parameters() if p.requires_grad) == run.after.parameters
    record = json.loads(run.record_path.read_text())["compress"]
    assert record["samples"] == {"training": 2000, "selection": 600, "confirmation": 1400}
    assert len(record["candidates"]) == len(run.candidates)
    assert all(word in str(run) for word in ("Accuracy", "Latency", "Size", "Parameters", "MACs"))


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
        model, inputs, max_drop=0.02, minutes=0.2, objective="size", metric=closeness, out=tmp_path
    )
    new = torch.randn(1000, 4)
    assert closeness(netslim.load(result.path)(new), model(new)) > -0.02
    assert result.after.bytes < result.before.bytes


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
