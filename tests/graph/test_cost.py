"""MACs against hand counts, and residual blocks against what zeroing them does."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from netslim.graph import capture, shrink
from netslim.graph.blocks import blocks
from netslim.graph.cost import count_macs, layer_costs


@pytest.mark.parametrize(
    ("layer", "shape", "macs"),
    [
        (nn.Linear(5, 7), (3, 5), 3 * 35),
        (nn.Conv2d(4, 6, 3, stride=2, groups=2), (4, 9, 9), 4 * 4 * 6 * 2 * 9),
        (nn.ConvTranspose1d(4, 6, 3, stride=2), (4, 10), 10 * 4 * 6 * 3),
        (nn.LSTM(5, 7, batch_first=True), (3, 5), 3 * 4 * 7 * (5 + 7)),
        (
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
            (5, 8),
            5 * (4 * 64 + 2 * 128) + 2 * 5 * 5 * 8,
        ),
    ],
)
def test_macs_are_for_one_sample(layer, shape, macs):
    assert count_macs(layer, torch.randn(1, *shape)) == count_macs(layer, torch.randn(4, *shape)) == macs


def test_a_shared_layer_costs_twice_and_holds_its_parameters_once():
    shared = nn.Linear(4, 4)
    (cost,) = layer_costs(nn.Sequential(shared, nn.ReLU(), shared), torch.randn(2, 4)).values()
    assert (cost.macs, cost.parameters, cost.shape, cost.macs_at(2, 4)) == (32, 20, (4,), 16)


class Sums(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4), nn.BatchNorm1d(4))
        self.scaled = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4), nn.Dropout())
        self.projection, self.left, self.right, self.squashed = (nn.Linear(4, 4) for _ in range(4))
        self.gain = nn.Parameter(torch.randn(4))

    def forward(self, x):
        x = self.body(x) + self.projection(x)
        x = x + self.gain * self.scaled(x)
        x = self.left(x) + self.right(x)  # neither is a shortcut
        return x + self.squashed(x).sigmoid()  # no weight can zero this branch


def test_blocks_are_the_branches_that_zeroing_removes():
    x = torch.randn(2, 4)
    network = capture(Sums(), x)
    found = blocks(network)
    assert [(block.name, block.last) for block in found] == [("body", "body.3"), ("scaled", "scaled.2")]
    for block in found:
        for parameter in network.get_submodule(block.last).parameters():
            nn.init.zeros_(parameter)
    left = {name for name, _ in shrink(network, x).named_children()}
    assert left == {"projection", "left", "right", "squashed"}


def test_counting_leaves_the_compiler_unimported():
    script = (
        "import sys, torch; from netslim.graph.cost import count_macs\n"
        "assert count_macs(torch.nn.Linear(2, 3), torch.ones(1, 2)) == 6\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
