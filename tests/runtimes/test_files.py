"""Opening and timing files, ours and other tools'."""

import json
import time

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from netslim import NetslimError, graph
from netslim.runtimes import benchmark, export, open_file, runtime_for


@pytest.fixture
def foreign(tmp_path):
    """A channels-last file with a fixed batch of two and its weights in a second file."""
    nodes = [helper.make_node("Mul", ["pixels", "gain"], ["y"]), helper.make_node("Neg", ["y"], ["z"])]
    ports = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, 5, 6, 3]) for name in ("pixels", "y", "z")
    ]
    gain = numpy_helper.from_array(np.array([1, 2, 3], np.float32), "gain")
    body = helper.make_graph(nodes, "foreign", ports[:1], ports[1:], [gain])
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    return tmp_path / "m.onnx"


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_foreign_file_takes_any_batch_in_either_layout(foreign, count):
    runner, x = open_file(foreign), torch.randn(count, 5, 6, 3)
    expected = {"y": x * torch.tensor([1, 2, 3]), "z": x * torch.tensor([-1, -2, -3])}
    torch.testing.assert_close(runner(x), expected)
    torch.testing.assert_close(runner(x.permute(0, 3, 1, 2).double()), expected)
    assert runner.size == foreign.stat().st_size + 12


@pytest.mark.parametrize("suffix", [".onnx", ".xml", ".tflite"])
def test_missing_and_damaged_files_are_explained(suffix, tmp_path):
    path = tmp_path / f"m{suffix}"
    with pytest.raises(NetslimError, match="does not exist"):
        open_file(path)
    path.write_bytes(b"not a model")
    with pytest.raises(NetslimError, match="cannot open"):
        open_file(path)


def test_a_newer_format_and_an_unknown_target_are_refused(foreign):
    model = onnx.load(foreign)
    helper.set_model_props(model, {"netslim": json.dumps({"format": 99})})
    onnx.save(model, foreign)
    with pytest.raises(NetslimError, match="newer netslim"):
        open_file(foreign)
    with pytest.raises(NetslimError, match="onnxruntime, openvino, litert"):
        runtime_for("tensorrt")


def test_pt2_in_int8_is_small_trains_and_opens_in_plain_pytorch(tmp_path, error):
    model = nn.Sequential(
        nn.Conv1d(4, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(256, 256), nn.Linear(256, 3)
    )
    x = torch.randn(16, 4, 10)
    plain, small = export(model, x[:1], tmp_path / "a.pt2"), export(model, x[:1], tmp_path / "b.pt2", int8=x)
    torch.testing.assert_close(graph.load(plain)(x), model(x))
    assert small.stat().st_size < 0.4 * plain.stat().st_size
    assert error(torch.export.load(small).module()(x).detach(), model(x)) < 0.03
    loaded = graph.load(small)
    assert isinstance(loaded[3], nn.Linear) and loaded[3].weight.requires_grad


def test_the_timer_interleaves_and_reports_medians_and_ratios(monkeypatch):
    clock, calls = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def taking(name, seconds):
        def model(x):
            calls.append(name)
            clock[0] += seconds * (50 if len(calls) == 9 else 1)  # one call is interrupted

        return model

    timings = benchmark({"a": taking("a", 0.03), "b": taking("b", 0.01)}, torch.ones(1), seconds=3)
    assert (timings["a"].ms, timings["b"].ms, timings["b"].ratio) == pytest.approx((30, 10, 3))
    assert "aaa" not in "".join(calls)
    assert timings.cpu in str(timings) and "3.00x" in str(timings)


def test_the_timer_takes_modules_and_files_and_leaves_them_as_they_were(foreign):
    model, x = nn.BatchNorm2d(5), torch.randn(3, 5, 6, 3)
    timings = benchmark(
        {"module": model, "path": foreign, "open": open_file(foreign)}, x, threads=2, seconds=0.01
    )
    assert list(timings) == ["module", "path", "open"] and timings["module"].ratio == 1
    assert model.training and model.num_batches_tracked == 0 and torch.get_num_threads() == 1
    with pytest.raises(NetslimError, match="module fails on the example"):
        benchmark({"module": model}, torch.ones(2, 2))
