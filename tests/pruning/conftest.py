"""Small networks, one for each way that channels can be coupled."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from netslim.graph import capture
from netslim.models.builtin import CifarResNet


def stage(inputs, outputs, kernel=3, **options):
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **options)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


class Branchy(nn.Module):
    """A gated depthwise block, a concatenation, grouped and transposed layers, and a flatten."""

    def __init__(self):
        super().__init__()
        self.stem, self.expand, self.depthwise = stage(3, 8), stage(8, 16, 1), stage(16, 16, groups=16)
        self.gate, self.project = nn.Conv2d(16, 16, 1), stage(16, 8, 1)[:2]
        self.side, self.grouped = stage(8, 8), stage(16, 16, groups=4)
        self.up, self.hidden, self.head = nn.ConvTranspose2d(16, 6, 2, 2), nn.Linear(24, 12), nn.Linear(12, 5)

    def forward(self, x):
        x = self.stem(x)
        y = self.depthwise(self.expand(x))
        x = x + self.project(y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid())
        x = self.up(self.grouped(torch.cat([x, self.side(x)], 1))).relu()
        return self.head(self.hidden(F.avg_pool2d(x, 8).view(-1, 24)).sigmoid())


class Encoder(nn.Module):
    """One transformer layer with a fused projection, keyword inputs, padding and a dict result."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm1, self.norm2 = nn.Embedding(30, 16), nn.LayerNorm(16), nn.LayerNorm(16)
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
        self.up, self.down, self.head = nn.Linear(16, 32), nn.Linear(32, 16), nn.Linear(16, 3)

    def forward(self, ids, mask):
        x = self.embed(ids)
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, 4)).permute(2, 0, 3, 1, 4)
        x = x + self.out(
            F.scaled_dot_product_attention(q, k, v, mask[:, None, None]).transpose(1, 2).flatten(2)
        )
        x = x + self.down(F.gelu(self.up(self.norm2(x))))
        return {"logits": self.head((x * mask[..., None]).sum(1))}


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 4))


@functools.cache
def build(kind):
    torch.manual_seed(0)
    if kind == "encoder":
        model = Encoder()
        x = {"ids": torch.randint(30, (256, 6)), "mask": torch.arange(6) < torch.randint(2, 7, (256, 1))}
    elif kind == "mlp":
        model, x = mlp(), torch.randn(256, 3) @ torch.randn(3, 8)
    else:
        model = Branchy() if kind == "branchy" else CifarResNet(8)
        x = F.interpolate(torch.randn(96, 3, 2, 2), size=8, mode="bilinear")
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.momentum = 1.0
                nn.init.uniform_(norm.weight, 0.5, 1.5)
                nn.init.normal_(norm.bias, 0, 0.3)
        model(x)  # gives the norms their statistics
    return model.eval(), x


@functools.cache
def build_captured(kind):
    model, x = build(kind)
    return capture(model, {key: value[:2] for key, value in x.items()} if isinstance(x, dict) else x[:2]), x


@pytest.fixture
def models():
    """`models(kind) -> (model, inputs)`. Both are shared between tests, which must not change them."""
    return build


@pytest.fixture
def networks():
    return build_captured
