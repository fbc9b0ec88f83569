import pytest
import torch
import torch.nn.functional as F
from torch import nn


class Residual(nn.Module):
    """A stem, a block whose shortcut subsamples and pads, and a classifier."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.conv1 = nn.Conv2d(8, 16, 3, 2, 1, bias=False)
        self.norm = nn.BatchNorm2d(16)
        self.conv2 = nn.Conv2d(16, 16, 3, padding=1)
        self.head = nn.Linear(16, 4)
        nn.init.uniform_(self.norm.weight, 0.5, 2)
        nn.init.normal_(self.norm.running_mean, 0, 0.2)

    def forward(self, image):
        x = F.relu(self.stem(image))
        shortcut = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 4, 4))
        x = F.relu(self.conv2(F.relu(self.norm(self.conv1(x)))) + shortcut)
        return self.head(x.mean((2, 3)))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.mix = nn.Linear(32, 96)
        self.norm = nn.LayerNorm(32)
        self.head = nn.Linear(32, 3)

    def forward(self, input_ids, attention_mask):
        batch, length = input_ids.shape
        x = self.embed(input_ids)
        q, k, v = self.mix(x).view(batch, length, 3, 2, 16).permute(2, 0, 3, 1, 4)
        seen = F.scaled_dot_product_attention(q, k, v, attention_mask[:, None, None].bool())
        x = self.norm(x + seen.transpose(1, 2).reshape(batch, length, 32))
        return {"logits": self.head(x[:, 0]), "hidden": x}


@pytest.fixture
def residual():
    return Residual().eval()


@pytest.fixture
def attending():
    return Attending().eval()


@pytest.fixture
def images():
    """Each has its own colour, so that outputs differ between them."""
    return torch.randn(48, 3, 12, 12) + 2 * torch.randn(48, 3, 1, 1)


@pytest.fixture
def sentences():
    def make(count, length):
        lengths = torch.randint(2, length + 1, (count, 1))
        mask = (torch.arange(length) < lengths).long()
        return {"input_ids": torch.randint(50, (count, length)), "attention_mask": mask}

    return make


@pytest.fixture
def error():
    """The root mean square difference, as a share of the expected values' spread."""
    return lambda actual, expected: float(
        (actual - expected.detach()).square().mean().sqrt() / expected.detach().std()
    )
