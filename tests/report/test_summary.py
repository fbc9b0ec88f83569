import io
import json
import zipfile
import zlib

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from netslim import NetslimError
from netslim.report.summary import summarise, summary


def test_zeros_are_counted_through_masks_and_shrink_the_zipped_size():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 100))
    x = torch.randn(1, 3, 8, 8)
    assert "not time" not in repr(summary(model, x))
    prune.ln_structured(model[0], "weight", 0.25, 1, 0)
    prune.l1_unstructured(model[3], "weight", 0.9)
    found = summary(model, x)
    first = found["0"]
    assert (first.shape, first.parameters, first.macs) == ((8, 6, 6), 224, 216 * 36)
    assert (first.zero_weights, first.zero_neurons, found["3"].zero_weights) == (54, 2, 25920)
    assert "not time" in repr(found) and json.dumps(found.to_dict())
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("weights", model[3].weight.detach().numpy().tobytes())
    assert found.zipped_bytes == pytest.approx(file.tell(), rel=0.1)
    assert found.bytes == 4 * found.parameters and prune.is_pruned(model) and model.training


def test_it_says_why_dead_channels_stayed():
    model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 2))
    prune.ln_structured(model[0], "weight", 0.5, 1, 0)
    assert "Channels stayed in 0: 3 constant" in repr(summary(model, torch.randn(2, 4)))


def test_it_needs_no_capture():
    class Branching(nn.Sequential):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else x

    model = Branching(nn.Linear(4, 6))
    assert summary(model, torch.ones(2, 4)).macs == 24
    with pytest.raises(NetslimError, match="fails on the example"):
        summary(model, torch.ones(2, 5))


@pytest.mark.parametrize("method", ["rows", "weights"])
def test_a_large_models_zipped_size_is_close_to_the_exact_one(method):
    model = nn.Linear(1500, 2000, bias=False).requires_grad_(False)
    model.weight *= torch.rand(2000, 1 if method == "rows" else 1500) < 0.3
    exact = len(zlib.compress(model.weight.numpy().tobytes()))
    assert summarise(model, torch.ones(1, 1500), with_reasons=False).zipped_bytes == pytest.approx(
        exact, rel=0.05
    )
