"""Random graphs from every family, masked at random, against the model that they came from."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from netslim import graph
from netslim.graph.cost import count_parameters

WIDTH = 8


def conv(draw, inputs=WIDTH, outputs=WIDTH):
    size, groups = draw.choice([1, 1, 3]), draw.choice([1, 1, 1, 2, WIDTH])
    kind = nn.ConvTranspose2d if draw.random() < 0.15 else nn.Conv2d
    return kind(inputs, outputs, size, padding=size // 2, groups=groups, bias=draw.random() < 0.7)


def shuffle(x):
    return x.unflatten(1, (2, -1)).transpose(1, 2).reshape(x.shape)


def attention(layer, x):
    q, k, v = layer(x.flatten(2).mT).unflatten(-1, (3, 4, 2)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2).mT.reshape(x.shape)


def write_through_view(x, y):
    x = x.clone()
    x[:, 2:5] *= y[:, :3]
    return x


def across_channels(layer, x):
    return layer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


# Each step maps two earlier tensors, all of the same shape, to a new one: (layer, function of layer, x, y).
STEPS = [
    *[lambda draw: (conv(draw), lambda layer, x, y: layer(x))] * 6,
    lambda draw: (nn.Sequential(conv(draw), nn.BatchNorm2d(WIDTH), nn.ReLU(True)), lambda f, x, y: f(x)),
    lambda draw: (conv(draw), lambda f, x, y: y + f(f(x).tanh())),
    lambda draw: (conv(draw, 2 * WIDTH), lambda f, x, y: f(torch.cat([x, y], 1))),
    lambda draw: (conv(draw, WIDTH, 2 * WIDTH), lambda f, x, y: F.glu(f(x), 1)),
    lambda draw: (conv(draw, WIDTH, 4 * WIDTH), lambda f, x, y: F.max_pool2d(F.pixel_shuffle(f(x), 2), 2)),
    lambda draw: (conv(draw), lambda f, x, y: x * f(y.mean((2, 3), keepdim=True)).sigmoid()),
    lambda draw: (draw.choice([nn.BatchNorm2d, nn.PReLU])(WIDTH), lambda f, x, y: f(x)),
    lambda draw: (nn.GroupNorm(4, WIDTH), lambda f, x, y: f(x)),
    lambda draw: (
        draw.choice([nn.LayerNorm, nn.RMSNorm])(WIDTH, 0.01),
        lambda f, x, y: across_channels(f, x),
    ),
    lambda draw: (nn.Linear(WIDTH, WIDTH), lambda f, x, y: across_channels(f, x)),
    lambda draw: (nn.Linear(WIDTH, 3 * WIDTH), lambda f, x, y: attention(f, x)),
    lambda draw: (nn.ParameterList([torch.ones(WIDTH)]), lambda f, x, y: x * f[0].view(-1, 1, 1)),
    lambda draw: (draw.choice([nn.SiLU(), nn.ReLU6(), nn.Sigmoid(), nn.Dropout2d()]), lambda f, x, y: f(x)),
    lambda draw: (draw.choice([nn.AvgPool2d, nn.MaxPool2d])(3, 1, 1), lambda f, x, y: f(x)),
    lambda draw: (None, lambda f, x, y: x + y),
    lambda draw: (None, lambda f, x, y: torch.maximum(x - y, x * y)),
    lambda draw: (None, lambda f, x, y: shuffle(x)),
    lambda draw: (None, lambda f, x, y: torch.cat([x.chunk(2, 1)[1], y.split([3, 4, 1], 1)[1]], 1)),
    lambda draw: (None, lambda f, x, y: F.pad(x[:, 1:6], (0, 0, 0, 0, 1, 2), value=0.5)),
    lambda draw: (None, lambda f, x, y: x.roll(3, 1).flip(2)),
    lambda draw: (None, lambda f, x, y: F.pad(x, (1, 0, 0, 1))[:, :, 1:, :-1]),
    lambda draw: (None, lambda f, x, y: x[:, ::2].repeat_interleave(2, 1)),
    lambda draw: (None, lambda f, x, y: torch.stack([x, y], 2).mean(2).softmax(-1)),
    lambda draw: (None, lambda f, x, y: write_through_view(x, y)),
]


class RandomGraph(nn.Module):
    def __init__(self, draw):
        super().__init__()
        layers, self.functions = zip(*(draw.choice(STEPS)(draw) for _ in range(10)), strict=True)
        self.stem, self.head = nn.Conv2d(3, WIDTH, 1), nn.Conv2d(WIDTH, 3, 1)
        self.layers = nn.ModuleList(layers)
        self.others = [draw.randint(0, step) for step in range(10)]

    def forward(self, x):
        seen = [self.stem(x)]
        for layer, function, other in zip(self.layers, self.functions, self.others, strict=True):
            seen.append(function(layer, seen[-1], seen[other]))
        return self.head(seen[-1])


def random_model(net, seed):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    return net(lambda m, x: m.body(x), body=RandomGraph(draw)), draw


@pytest.mark.parametrize("seed", range(24))
def test_masked_graphs_keep_their_function(net, simplified, seed):
    model, draw = random_model(net, seed)
    for parameter in model.parameters():
        for axis in range(min(parameter.dim(), 2)):
            share = draw.choice([0, 0, 0.3, 0.6, 1 if draw.random() < 0.1 else 0.3])
            parameter.data.transpose(0, axis)[torch.rand(parameter.shape[axis]) < share] = 0
    small = simplified(model, (2, 3, 5, 4), (1, 3, 3, 6))
    assert count_parameters(small) <= count_parameters(model) + 10 * WIDTH  # folding can add a bias


@pytest.mark.parametrize("seed", range(100, 106))
def test_an_unread_unit_leaves_the_network_the_same_function(net, same, seed):
    x = torch.randn(2, 3, 5, 4, dtype=torch.float64)
    network = graph.capture(random_model(net, seed)[0], x)
    for group in graph.groups(network):
        for name, units in group.readers.items():
            layer = network.get_submodule(name)
            layer.weight.data.transpose(0, 1 - getattr(layer, "transposed", False))[units == 0] = 0
    same(network, graph.shrink(network, x), torch.randn(3, 3, 4, 4, dtype=torch.float64))
