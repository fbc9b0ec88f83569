import pytest
import torch
from torch import nn

import netslim
from netslim.calls import call, map_tensors, rebatch, tensors


class Net(nn.Module):
    """A model from a function of (self, inputs) and named layers, in float64, with random 1-D tensors."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)
        self.double().eval()
        with torch.no_grad():
            for name, tensor in (*self.named_parameters(), *self.named_buffers()):
                if tensor.dim() == 1 and tensor.is_floating_point():
                    tensor.normal_(0, 0.4) if "bias" in name or "mean" in name else tensor.uniform_(0.5, 1.5)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


@pytest.fixture
def net():
    return Net


@pytest.fixture
def same():
    """Asserts that two models agree on these inputs to float64 rounding."""

    @torch.no_grad()
    def same(model, small, inputs):
        expected, actual = (tensors(call(m, map_tensors(torch.clone, inputs))) for m in (model, small))
        torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)

    return same


@pytest.fixture
def simplified(same):
    """Simplifies on a batch of one, and checks the result on new inputs of each shape."""

    def simplified(model, *shapes, **options):
        small = netslim.simplify(model, rebatch(torch.randn(shapes[0], dtype=torch.float64), 1), **options)
        for shape in shapes:
            same(model, small, torch.randn(shape, dtype=torch.float64))
        return small

    return simplified
