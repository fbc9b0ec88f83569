import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert.interpreter import Interpreter
from tflite_micro.python.tflite_micro import runtime as micro
from torch import nn

from netslim import NetslimError
from netslim.runtimes import export, open_file, quantize
from netslim.runtimes.tflite_graph import Graph


def operators(path):
    graph = Graph(path.read_bytes())
    return [graph.kind(operator) for operator in graph.operators]


def check_on_micro(path, x, capfd):
    """The file holds no float, TFLite Micro agrees with LiteRT, and the record foresees its arena."""
    plain = Interpreter(str(path))
    assert {tensor["dtype"] for tensor in plain.get_tensor_details()} <= {np.int8, np.int32}
    runner, chip = open_file(path), micro.Interpreter.from_file(str(path))
    ((feed,),) = runner.feeds(runner.arrange([(None, x[:1])]))
    chip.set_input(feed, 0)
    chip.invoke()
    assert feed.dtype == chip.get_output(0).dtype == np.int8
    np.testing.assert_allclose(chip.get_output(0).astype(int), runner.run([feed])[0], atol=5)
    chip.print_allocations()
    arena = int(re.search(r"allocation total (\d+)", capfd.readouterr().err)[1])
    assert json.loads(path.with_name(path.name + ".json").read_text())["peak_ram"] == pytest.approx(
        arena, rel=0.1
    )


def test_a_residual_network_is_full_integer_and_channels_last(residual, images, tmp_path, capfd, error):
    plain = export(residual, images, tmp_path / "float.tflite", progress=False)
    assert capfd.readouterr() == ("", "")
    signature = Interpreter(str(plain)).get_signature_runner()
    output = signature(image=images[:1].permute(0, 2, 3, 1).numpy())["output"]
    np.testing.assert_allclose(output, residual(images[:1]).detach(), atol=1e-5)

    path = quantize(plain, tmp_path / "2 small.tflite", images, c_array=True)
    assert error(open_file(path)(images), residual(images)) < 0.04
    assert "TRANSPOSE" not in operators(path)
    check_on_micro(path, images, capfd)
    header = path.with_suffix(".h")
    assert bytes(int(byte, 16) for byte in re.findall(r"0x\w\w", header.read_text())) == path.read_bytes()
    if shutil.which("cc"):
        subprocess.run(["cc", "-fsyntax-only", "-x", "c", header], check=True)
    with pytest.raises(NetslimError, match="no layer can stay in float"):
        quantize(plain, path, images, keep_float=["stem"])


class Awkward(nn.Module):
    """Operators that LiteRT's converter or quantizer handles badly on its own."""

    def __init__(self):
        super().__init__()
        self.conv, self.depthwise = nn.Conv2d(3, 8, 3, 2), nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.head = nn.Linear(8 * 9, 6)

    def forward(self, x):
        x = F.leaky_relu(self.conv(F.pad(x, (0, 1, 0, 1))), 0.3)
        x = F.relu6(F.max_pool2d(self.depthwise(x), 3, 2, 1))
        return F.log_softmax(30 * self.head(x.flatten(1)), 1)


def test_awkward_operators_become_int8_without_extra_copies(images, tmp_path, capfd, error):
    model = Awkward()
    path = export(model, images, tmp_path / "m.tflite", int8=images)
    assert error(open_file(path)(images), model(images).clamp(min=-16)) < 0.08
    assert {"LEAKY_RELU", "LOG_SOFTMAX"} <= set(operators(path))
    assert not {"TRANSPOSE", "PAD"} & set(operators(path))
    check_on_micro(path, images, capfd)


def test_a_tiny_dense_network_fits_its_foreseen_arena(tmp_path, capfd):
    model, x = nn.Sequential(nn.Linear(20, 48), nn.ReLU(), nn.Linear(48, 10)), torch.randn(32, 20)
    check_on_micro(export(model, x, tmp_path / "m.tflite", int8=x), x, capfd)


class Waves(nn.Linear):
    def forward(self, x):
        return super().forward(x).sin()


def test_an_operator_that_would_stay_in_float_is_named(tmp_path):
    x = torch.randn(8, 4)
    with pytest.raises(NetslimError, match="SIN would stay in float"):
        export(Waves(4, 4), x, tmp_path / "m.tflite", int8=x)
    assert not list(tmp_path.iterdir())


def test_a_transformer_has_a_fixed_shape_that_shorter_sentences_fill(attending, sentences, tmp_path, error):
    runner = open_file(
        export(attending, sentences(1, 8), tmp_path / "m.tflite", int8=sentences(8, 8), batch_size=2)
    )
    assert [port.shape for port in runner.inputs] == [(2, 8), (2, 8)]
    batch = sentences(5, 6)
    assert error(runner(**batch)["logits"], attending(**batch)["logits"]) < 0.05
    assert runner(**batch)["hidden"].shape == (5, 6, 32)


def test_an_image_output_comes_back_in_the_models_layout(tmp_path):
    model, x = nn.Conv2d(3, 3, 1), torch.randn(2, 3, 3, 3)  # every axis has one size, so shapes cannot tell
    model.preprocessing = {"layout": "NCHW"}
    path = export(model, x, tmp_path / "m.tflite")
    assert json.loads((tmp_path / "m.tflite.json").read_text())["preprocessing"] == {"layout": "NHWC"}
    assert open_file(path).preprocessing == model.preprocessing
    assert operators(path) == ["CONV_2D"]
    torch.testing.assert_close(open_file(path)(x), model(x))
