import pytest
import torch
from torch import nn
from torch.nn import functional


class ConvNet(nn.Module):
    """Written as tutorials write them: ReLU before pooling, and a `view` that channels-last breaks."""

    def __init__(self, width=6):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.dropout, self.fc = nn.Dropout(0.1), nn.Linear(width * 16, 3)

    def forward(self, x):
        x = functional.max_pool2d(functional.relu(self.norm(self.conv(x))), 2)
        return self.fc(self.dropout(x.view(x.size(0), -1)))


@pytest.fixture
def convnet(_seed):
    return ConvNet()


@pytest.fixture
def narrow_convnet(_seed):
    return ConvNet(3)


@pytest.fixture
def mlp(_seed):
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))


def clusters(*shape):
    generator = torch.Generator().manual_seed(1)
    labels = torch.arange(200) % 3
    centres = torch.randn(3, *shape, generator=generator)
    return centres[labels] + 0.6 * torch.randn(200, *shape, generator=generator), labels


@pytest.fixture
def points():
    return clusters(8)


@pytest.fixture
def images():
    return clusters(2, 8, 8)


@pytest.fixture
def same_weights():
    def same(first, second):
        one, other = first.state_dict(), second.state_dict()
        return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)

    return same
