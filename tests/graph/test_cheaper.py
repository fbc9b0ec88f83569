"""The rewrites that `compress` makes beyond narrowing, against plain PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import netslim
from netslim import graph
from netslim.graph.cost import count_macs
from netslim.graph.forms import crop_kernel, factor
from netslim.graph.positions import without_unread_positions
from netslim.graph.resolution import at_resolution, lower_resolutions


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(12, 10), (3, 5, 12)),
        (nn.Conv1d(4, 10, 3, 2, 1, bias=False), (3, 4, 9)),
        (nn.Conv2d(4, 10, 3, padding=2, dilation=2, padding_mode="reflect"), (3, 4, 8, 7)),
    ],
)
def test_a_layer_of_low_rank_becomes_two_with_the_same_function(layer, shape, tmp_path):
    layer.weight.data = (torch.randn(10, 3) @ torch.randn(3, layer.weight[0].numel())).view_as(layer.weight)
    model, x = nn.Sequential(layer, nn.ReLU()), torch.randn(shape)
    network = graph.capture(model, x)
    factor(network, "0", 3)
    assert count_macs(network, x) < 0.6 * count_macs(model, x)
    for form in (network, netslim.load(netslim.export(network, x, tmp_path / "m.pt2"))):
        torch.testing.assert_close(form(x), model(x), atol=1e-4, rtol=1e-4)
    assert [group.size for group in graph.groups(network)] == [3]


@pytest.mark.parametrize(
    ("options", "kernel", "kept"),
    [
        ({"kernel_size": 5, "padding": 2, "groups": 4}, (3, 3), (slice(1, 4), slice(1, 4))),
        ({"kernel_size": 3, "padding": 2, "dilation": 2, "stride": 2}, (1, 3), (slice(1, 2), slice(3))),
        ({"kernel_size": 6, "stride": 2}, (5, 5), (slice(5), slice(5))),
    ],
)
def test_a_kernel_with_zeros_at_its_edge_is_cropped(options, kernel, kept):
    model, x = nn.Sequential(nn.Conv2d(4, 4, **options)), torch.randn(2, 4, 12, 10)
    mask = torch.zeros(model[0].kernel_size)
    mask[kept] = 1
    model[0].weight.data *= mask
    network = graph.capture(model, x)
    crop_kernel(network, "0", kernel)
    assert network[0].weight.shape[2:] == kernel
    for inputs in (x, torch.randn(1, 4, 16, 20)):
        torch.testing.assert_close(network(inputs), model(inputs))
    if options["kernel_size"] == 6:  # an odd size would gain a row
        with pytest.raises(netslim.NetslimError, match="only for inputs where"):
            network(torch.randn(1, 4, 13, 10))


class Reader(nn.Module):
    """A transformer layer, of which one token is read."""

    def __init__(self, token, kind):
        super().__init__()
        self.token, self.kind = token, kind
        self.q, self.k, self.v, self.out = (nn.Linear(16, 16) for _ in range(4))
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, 3)
        self.feed = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(), nn.Linear(64, 16))

    def forward(self, x):
        q, k, v = (f(x).view(x.shape[0], -1, 4, 4).transpose(1, 2) for f in (self.q, self.k, self.v))
        if self.kind == "written out":
            mixed = (q @ k.transpose(2, 3) / 2).softmax(-1) @ v
        else:
            mask = (x[:, None, :, None, 0] * x[:, None, None, :, 1]) if self.kind == "masked" else None
            mixed = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=self.kind == "causal")
        x = self.norm(x + self.out(mixed.permute(0, 2, 1, 3).reshape(x.shape[0], x.shape[1], 16)))
        x = x + self.feed(x)
        return self.head(x.mean(1) + x[:, 0] if self.token is None else x[:, self.token])


@pytest.mark.parametrize("kind", ["masked", "causal", "written out"])
@pytest.mark.parametrize("token", [0, -1])
def test_only_the_token_that_is_read_is_computed(token, kind):
    model, x = Reader(token, kind).eval(), torch.randn(2, 10, 16)
    lean = without_unread_positions(graph.capture(model, x))
    assert count_macs(lean, x) < 0.45 * count_macs(model, x)
    for inputs in (x, torch.randn(3, 7, 16)):
        torch.testing.assert_close(lean(inputs), model(inputs))
    lean.out.weight.data[:, :8] = 0
    assert graph.shrink(lean, x).q.out_features == 8  # heads can still go


def test_positions_stay_if_anything_reads_them():
    network = graph.capture(Reader(None, "masked"), torch.randn(2, 10, 16))
    assert without_unread_positions(network) is network


@pytest.mark.parametrize("first", [nn.Identity(), nn.Upsample((64, 64), mode="bilinear")])
def test_the_resize_goes_inside_and_replaces_an_earlier_one(first):
    body = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    x = torch.randn(2, 3, 32, 32)
    network = graph.capture(nn.Sequential(first, copy.deepcopy(body)), x)
    sizes = lower_resolutions(network)
    assert sizes == ([(28, 28), (24, 24)] if isinstance(first, nn.Identity) else [(56, 56), (48, 48)])
    lower = graph.capture(at_resolution(network, sizes[1]), x)
    torch.testing.assert_close(lower(x), body(functional.interpolate(x, sizes[1], mode="bilinear")))
    assert lower_resolutions(lower)[0] < sizes[1]
