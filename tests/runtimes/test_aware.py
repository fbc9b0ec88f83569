import onnx
import openvino
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from netslim.runtimes import QuantizationAware, export, open_file
from netslim.runtimes.calibration import learned_ranges
from netslim.runtimes.tflite_graph import Graph
from netslim.training import train


@pytest.fixture(scope="module")
def tuned():
    torch.manual_seed(0)
    x = torch.randn(256, 4, 6, 6)
    y = x.mean((2, 3)).argmax(1)
    features = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    model = nn.Sequential(*features, nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 4))
    prune.l1_unstructured(model[5], "weight", 0.5)
    keys = set(model.state_dict())
    train(model, (x, y), epochs=8, batch_size=32, lr=0.02, callbacks=[QuantizationAware()], progress=False)
    assert set(model.state_dict()) == keys
    return model.eval(), x, y


def steps_in(path):
    """The step size of every rounded activation."""
    if path.suffix == ".onnx":
        return [float(onnx.numpy_helper.to_array(t)) for t in onnx.load(path).graph.initializer if not t.dims]
    if path.suffix == ".tflite":
        rounded = [tensor.quantization for tensor in Graph(path.read_bytes()).tensors if tensor.quantization]
        return [float(each.scale[0]) for each in rounded if each.scale is not None]
    nodes = [
        n for n in openvino.Core().read_model(path).get_ordered_ops() if n.get_type_name() == "FakeQuantize"
    ]
    bounds = [[node.input_value(port).get_node().get_data().item() for port in (1, 2)] for node in nodes]
    return [(high - low) / 255 for low, high in bounds]


@pytest.mark.parametrize("suffix", [".onnx", ".xml", ".tflite"])
def test_the_learned_ranges_are_the_ones_that_ship(tuned, suffix, tmp_path):
    model, x, y = tuned
    path = export(model, x[:1], tmp_path / f"m{suffix}", int8=x)
    assert list(model.int8_ranges) == ["0", "5", "7"]
    for low, high, _ in model.int8_ranges.values():
        assert pytest.approx((high - low) / 255, rel=1e-5) in steps_in(path)
    assert (open_file(path)(x).argmax(1) == y).float().mean() > 0.6  # chance is 0.25


def test_masks_hold(tuned):
    assert (tuned[0][5].weight == 0).float().mean() == 0.5


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, x):
        return self.left(x) + self.right(x)


def test_ranges_are_learned_shared_between_readers_and_dropped_once_stale():
    x = torch.randn(64, 4)
    data, ranges = (x, (x[:, 0] > 0).long()), []
    for lr in (1e-9, 0.05):
        model = Forked()
        train(model, data, epochs=4, batch_size=16, lr=lr, callbacks=[QuantizationAware()], progress=False)
        ranges.append(learned_ranges(model))
    assert ranges[1]["left"] == ranges[1]["right"] != pytest.approx(ranges[0]["left"], rel=1e-3)
    train(model, data, epochs=1, lr=0.05, progress=False)
    assert learned_ranges(model) == {}
