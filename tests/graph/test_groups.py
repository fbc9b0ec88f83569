import torch
import torch.nn.functional as F
from torch import nn

from netslim import graph
from netslim.graph.merge import merge_pool, pooled_convolutions

X = torch.randn(2, 3, 8, 8, dtype=torch.float64)


def test_a_residual_stream_is_one_group_and_outputs_are_in_none(net):
    def forward(m, x):
        y = m.stem(x)
        y = y + m.b(m.depthwise(m.norm(m.a(y))))
        return m.head(torch.cat([m.side(x), y], 1))

    convs = {"stem": (3, 4), "a": (4, 6), "b": (6, 4), "side": (3, 2), "head": (6, 5)}
    layers = {name: nn.Conv2d(*widths, 1) for name, widths in convs.items()}
    model = net(forward, norm=nn.BatchNorm2d(6), depthwise=nn.Conv2d(6, 6, 1, groups=6), **layers)
    found = {g.name: g for g in graph.groups(graph.capture(model, X))}
    assert {name: (g.size, set(g.writers), set(g.readers), set(g.norms)) for name, g in found.items()} == {
        "stem": (4, {"stem", "b"}, {"a", "head"}, set()),
        "a": (6, {"a", "depthwise"}, {"b"}, {"norm"}),
        "side": (2, {"side"}, {"head"}, set()),
    }
    assert found["stem"].readers["head"].tolist() == [-1, -1, 0, 1, 2, 3]


def test_a_head_is_one_unit_across_queries_keys_and_values(net):
    model = net(lambda m, x: m.mix(x, x, x, need_weights=False)[0], mix=nn.MultiheadAttention(4, 2))
    (group,) = graph.groups(graph.capture(model, torch.randn(5, 2, 4, dtype=torch.float64)))
    assert (group.kind, group.writers["mix.in_proj"].tolist()) == ("heads", [0, 0, 1, 1] * 3)


def test_a_merged_pool_averages_the_convolution_at_odd_sizes_too(net, same):
    layers = {"a": nn.Conv2d(3, 4, (3, 2), padding=(1, 0)), "b": nn.Conv2d(4, 2, 1)}
    network = graph.capture(net(lambda m, x: m.b(F.max_pool2d(m.a(x).relu(), (2, 3))), **layers), X)
    assert list(pooled_convolutions(network)) == ["a"]
    averaged = net(lambda m, x: m.b(F.avg_pool2d(m.a(x), (2, 3)).relu()), **layers)
    network.load_state_dict(averaged.state_dict())
    for size in ((8, 8), (7, 11), (5, 6)):
        same(averaged, merge_pool(network, "a"), torch.randn(3, 3, *size, dtype=torch.float64))
