import pytest
import torch
from torch import nn

from netslim.runtimes import export, open_file
from netslim.runtimes.simulation import without_strays


def loud_at(rows, gain):
    x = torch.randn(128, 16)
    x[rows] *= gain
    return x


def layers(*end):
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8), *end)


def test_only_the_strays_are_left_out():
    x = loud_at([5, 100], 30)
    calm = without_strays(layers(), [x[:64], x[64:100], x[100:101], x[101:]])
    assert torch.equal(torch.cat(calm), x[[row for row in range(128) if row not in (5, 100)]])
    assert without_strays(layers(), [torch.randn(128, 16)]) is None


@pytest.mark.parametrize("suffix", [".onnx", ".xml"])
def test_a_stray_sample_does_not_cost_the_others_their_levels(suffix, tmp_path, error):
    model, x, new = layers(nn.Tanh()), loud_at([7], 300), torch.randn(64, 16)
    model[4].weight.data *= 8
    path = export(model, x[:1], tmp_path / f"m{suffix}", int8=x, keep_float=[])
    assert error(open_file(path)(new), model(new)) < 0.03


def test_strays_that_matter_keep_their_range(tmp_path, error):
    model, x = layers(), loud_at([70, 90, 120], 40)
    path = export(model, x[:1], tmp_path / "m.onnx", int8=x, keep_float=[])
    assert error(open_file(path)(x), model(x)) < 0.15
