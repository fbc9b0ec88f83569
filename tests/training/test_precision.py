import copy

import pytest
import torch
from torch import nn

import netslim
from netslim import graph
from netslim.training.precision import Computing

native = pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="the CPU has no bfloat16")


def wide(*middle):
    return nn.Sequential(nn.Conv2d(2, 8, 1), *middle, nn.Flatten(), nn.Linear(128, 1600), nn.Linear(1600, 2))


def signs(count=256):
    x = torch.randn(count, 2, 4, 4)
    return x, (x[:, 0].mean((1, 2)) > 0).long()


class ThroughNumpy(nn.Module):
    """NumPy has no bfloat16."""

    def forward(self, x):
        return x * torch.from_numpy(x.detach().numpy() > 0)


class Offset(nn.Module):
    """bfloat16 has no digits left for x."""

    def forward(self, x):
        return (x + 1000) - 1000


class Viewing(nn.Module):
    """Fails on channels-last tensors unless they are copied."""

    def forward(self, x):
        return x.view(len(x), 128)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 24)

    def forward(self, x):
        q, k, v = self.project(x)[:, None].chunk(3, -1)
        mask = torch.ones(5, 5, dtype=torch.bool).tril()
        return nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)


@native
@pytest.mark.parametrize(
    ("middle", "expected"),
    [
        (nn.ReLU(), "bfloat16"),
        (nn.Conv2d(8, 8, 3, padding=1, groups=8), "float32"),
        (ThroughNumpy(), "float32"),
        (Offset(), "float32"),
        (Viewing(), "bfloat16"),
    ],
    ids=["plain", "depthwise", "numpy", "needs digits", "view"],
)
def test_bfloat16_is_chosen_only_where_it_pays_and_works(middle, expected):
    assert netslim.train(wide(middle), signs(), 1, device="cpu").precision == expected


@pytest.mark.parametrize("captured", [False, True])
def test_attention_keeps_its_values_and_gradients(captured):
    x = torch.randn(3, 5, 8)
    model = graph.capture(Attending(), x) if captured else Attending()
    twin = copy.deepcopy(model)
    with Computing("bfloat16", x)():
        lowered = twin(x)
    exact = model(x)
    for outputs in (lowered, exact):
        outputs.float().square().sum().backward()
    assert lowered.dtype == torch.bfloat16
    torch.testing.assert_close(lowered.float(), exact, atol=0.02, rtol=0.02)
    torch.testing.assert_close(twin.project.weight.grad, model.project.weight.grad, atol=0.2, rtol=0.02)


@pytest.mark.parametrize(
    "middle", [nn.Identity(), Offset(), Viewing()], ids=["plain", "needs digits", "view"]
)
def test_a_student_in_bfloat16_learns_what_the_teacher_knows_in_float32(middle):
    teacher, student, (x, y) = wide(middle), wide(), signs(1280)
    netslim.train(teacher, (x, y), 2, precision="float32")
    netslim.distill(student, teacher, x[:1024], 4, precision="bfloat16", optimizer="muon", features=True)
    with torch.no_grad():
        assert (student(x[1024:]).argmax(1) == teacher(x[1024:]).argmax(1)).float().mean() > 0.93
