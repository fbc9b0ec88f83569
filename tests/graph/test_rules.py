"""Each family of operators: the widths that must result are worked out by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from netslim import graph

IMAGES = (2, 3, 8, 8), (1, 3, 12, 6), (5, 3, 4, 10)
TOKENS = (2, 5, 6), (1, 9, 6), (3, 2, 6)


def conv(inputs, outputs, size=1, **options):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)


def zero(layer, rows, bias=None):
    layer.weight.data[rows] = 0
    if bias is not None:
        layer.bias.data[rows] = bias


def unread(layer, columns):
    layer.weight.data[:, columns] = 0


def test_constants_fold_into_the_next_bias_through_norm_and_pooling(net, simplified):
    model = net(
        lambda m, x: m.b(F.max_pool2d(m.norm(m.a(x)).tanh(), 2)),
        a=conv(3, 8, 3),
        norm=nn.BatchNorm2d(8),
        b=conv(8, 4, bias=False),
    )
    zero(model.a, [1, 4, 6])
    small = simplified(model, *IMAGES)
    assert (small.a.out_channels, small.norm.num_features, small.b.in_channels) == (5, 5, 5)


@pytest.mark.parametrize(
    "reader",
    [conv(8, 4, 3), nn.Conv2d(8, 4, 3, padding="same", dilation=2), nn.ConvTranspose2d(8, 4, 3, 2, 1)],
)
def test_one_channel_carries_all_constants_past_padding(net, simplified, reader):
    model = net(lambda m, x: m.b(m.a(x).tanh()), a=conv(3, 8), b=reader)
    zero(model.a, [0, 2, 3, 5, 7])
    small = simplified(model, *IMAGES)
    assert small.a.out_channels == 4
    assert "past the padding of b" in graph.explain(small)["a"]
    zero(model.a, [0, 2, 3, 5, 7], bias=0)
    assert simplified(model, *IMAGES).a.out_channels == 3


def test_averaging_over_padding_makes_a_constant_live(net, simplified):
    model = net(lambda m, x: m.b(F.avg_pool2d(m.a(x), 3, 1, 1)), a=conv(3, 6), b=conv(6, 2))
    zero(model.a, [0, 1], bias=0.5)
    zero(model.a, [2], bias=0)
    assert simplified(model, *IMAGES).a.out_channels == 5


def test_unread_channels_go_from_every_branch_of_a_sum(net, simplified):
    model = net(lambda m, x: m.c((m.a(x) + m.b(x)).relu()), a=conv(3, 8), b=conv(3, 8, 3), c=conv(8, 2))
    unread(model.c, [0, 5, 6])
    small = simplified(model, *IMAGES)
    assert small.a.out_channels == small.b.out_channels == 5


def test_a_costly_branch_of_a_sum_is_scattered_and_a_cheap_one_keeps_the_union(net, simplified):
    def forward(m, x):
        y = m.stem(x)
        return m.head(m.cheap(x) + m.norm(m.costly(y)))

    model = net(
        forward,
        stem=conv(3, 64),
        cheap=conv(3, 8),
        costly=conv(64, 8, 3),
        norm=nn.BatchNorm2d(8),
        head=conv(8, 2),
    )
    zero(model.cheap, [0, 1, 2, 3])
    zero(model.costly, [3, 4, 5, 6])
    small = simplified(model, *IMAGES)
    assert (small.cheap.out_channels, small.costly.out_channels, small.head.in_channels) == (7, 4, 7)


def test_a_dead_branch_goes_with_its_relu(net, simplified):
    def forward(m, x):
        y = m.stem(x).relu()
        return m.head((y + m.norm(m.b(m.a(y).relu()))).relu())

    model = net(
        forward, stem=conv(3, 6), a=conv(6, 6, 3), b=conv(6, 6, 3), norm=nn.BatchNorm2d(6), head=conv(6, 2)
    )
    model.norm.weight.data.zero_()
    assert [name for name, _ in simplified(model, *IMAGES).named_children()] == ["stem", "head"]
    model.norm.bias.data.zero_()
    assert [graph.operator_name(node) for node in simplified(model, *IMAGES).graph.nodes].count("relu") == 1


def test_chunk_shuffle_and_concatenation_route_single_channels(net, simplified):
    def forward(m, x):
        left, right = m.a(x).chunk(2, 1)
        y = torch.cat([left, m.b(right), x], 1)
        n, _, h, w = y.shape
        return m.c(y.view(n, 2, -1, h, w).transpose(1, 2).contiguous().view(n, -1, h, w))

    model = net(forward, a=conv(3, 8), b=conv(4, 5), c=conv(12, 2))
    zero(model.a, [0, 3, 5])
    zero(model.b, [2])
    small = simplified(model, *IMAGES)
    assert (small.a.out_channels, small.b.in_channels, small.b.out_channels, small.c.in_channels) == (
        5,
        3,
        4,
        9,
    )


def test_channel_padding_shrinks_with_its_sum(net, simplified):
    model = net(
        lambda m, x: m.c(F.pad(m.a(x)[:, :, ::2, ::2], (0, 0, 0, 0, 2, 2)) + m.b(x)),
        a=conv(3, 4),
        b=conv(3, 8, stride=2),
        c=conv(8, 2),
    )
    unread(model.c, [0, 3, 6, 7])
    small = simplified(model, *IMAGES)
    assert (small.a.out_channels, small.b.out_channels) == (3, 4)


@pytest.mark.parametrize(
    "flatten", [lambda y: y.view(-1, 96), lambda y: y.flatten(1), lambda y: y.reshape(y.size(0), -1)]
)
def test_flatten_takes_a_channel_s_features_with_it(net, simplified, flatten):
    model = net(lambda m, x: m.b(flatten(F.max_pool2d(m.a(x), 2))), a=conv(3, 6), b=nn.Linear(96, 3))
    zero(model.a, [1, 4])
    assert simplified(model, (2, 3, 8, 8), (1, 3, 8, 8)).b.in_features == 64


def test_grouped_layers_lose_whole_groups_or_equally_many(net, simplified):
    model = net(lambda m, x: m.c(m.b(m.a(x))), a=conv(3, 12), b=conv(12, 12, 3, groups=3), c=conv(12, 2))
    unread(model.c, [0, 1, 4, 5, 6, 7, 9, 10, 11])
    small = simplified(model, *IMAGES)
    assert (small.a.out_channels, small.b.groups, small.b.out_channels) == (8, 2, 4)


def test_depthwise_layers_and_gates_follow_their_channels(net, simplified):
    def forward(m, x):
        y = m.depthwise(m.a(x)) * m.scale[:, None, None]
        return m.b(y * m.excite(m.squeeze(y.mean((2, 3), keepdim=True))).sigmoid().expand_as(y))

    layers = {"depthwise": conv(8, 8, 3, groups=8), "squeeze": conv(8, 4), "excite": conv(4, 8)}
    model = net(forward, a=conv(3, 8), b=conv(8, 2), scale=nn.Parameter(torch.ones(8)), **layers)
    model.scale.data[[2, 5, 6]] = 0
    small = simplified(model, *IMAGES)
    assert (small.a.out_channels, small.depthwise.groups, len(small.scale), small.excite.out_channels) == (
        5,
    ) * 4


def test_pixel_shuffle_and_group_norm_lose_whole_runs(net, simplified):
    model = net(
        lambda m, x: m.b(F.pixel_shuffle(m.norm(m.a(x)), 2)),
        a=conv(3, 16),
        norm=nn.GroupNorm(2, 16),
        b=conv(4, 2),
    )
    unread(model.b, [0, 1, 2])
    small = simplified(model, *IMAGES)
    assert (small.a.out_channels, small.norm.num_groups, small.b.in_channels) == (8, 1, 1)


def test_layer_norm_keeps_its_width_and_rms_norm_drops_zeros(net, simplified):
    for norm, width in ((nn.LayerNorm(8), 8), (nn.RMSNorm(8, 0.1), 5)):
        model = net(lambda m, x: m.b(m.norm(m.a(x))), a=nn.Linear(6, 8), norm=norm, b=nn.Linear(8, 2))
        zero(model.a, [1, 2, 6], bias=0)
        small = simplified(model, *TOKENS)
        assert small.a.out_features == width
        assert ("statistics of norm" in graph.explain(small).get("a", "")) == (width == 8)


def test_shared_and_tied_layers_keep_the_union_and_stay_one(net, simplified):
    model = net(
        lambda m, x: m.c(m.first(m.a(x))) + m.d(m.second(m.a(x * 2).tanh())),
        **{name: nn.Linear(6, 6) for name in ("a", "first", "second", "c", "d")},
    )
    model.second.weight = model.first.weight
    zero(model.a, [0, 1], bias=0)
    zero(model.a, [2])  # a constant, but another one in each use
    unread(model.c, [0, 1, 2])
    unread(model.d, [1, 2, 3])
    small = simplified(model, *TOKENS)
    assert small.first.weight is small.second.weight
    assert small.first.weight.shape == (4, 4)


def test_an_embedding_tied_to_the_head_keeps_its_width(net, same):
    model = net(
        lambda m, x: m.head(m.a(m.embed(x)).relu()),
        embed=nn.Embedding(9, 6),
        a=nn.Linear(6, 6),
        head=nn.Linear(6, 9),
    )
    model.head.weight = model.embed.weight
    zero(model.a, [0, 1])
    unread(model.a, [2])
    small = graph.simplify(model, torch.randint(9, (1, 4)))
    same(model, small, torch.randint(9, (3, 7)))
    assert small.head.weight is small.embed.weight


def test_tensors_that_are_also_read_directly_stay_whole_and_tied(net, simplified):
    def forward(m, x):
        y = m.b(F.linear(m.a(x).tanh(), m.a.weight.t()))
        return m.c(y) + m.b.bias.sum()

    model = net(forward, a=nn.Linear(6, 4), b=nn.Linear(6, 5), c=nn.Linear(5, 2))
    zero(model.a, [0])
    unread(model.c, [1, 2])
    assert simplified(model, *TOKENS).state_dict().keys() == model.state_dict().keys()


def test_constants_pass_instance_norm_and_global_max_pooling(net, simplified):
    def forward(m, x):
        y = m.norm(m.a(x))
        return m.b(F.adaptive_max_pool2d(y, 1) + y.max(2, keepdim=True).values)

    model = net(forward, a=conv(3, 6), norm=nn.InstanceNorm2d(6, affine=True), b=conv(6, 2))
    zero(model.a, [0, 4])
    small = simplified(model, *IMAGES)
    assert small.a.out_channels == len(small.norm.weight) == 4


def by_hand(q, k, v):
    return (q @ k.transpose(-2, -1) / 2).softmax(-1) @ v


@pytest.mark.parametrize("attend", [F.scaled_dot_product_attention, by_hand])
def test_heads_leave_a_fused_projection(net, simplified, attend):
    def forward(m, x):
        n, t, _ = x.shape
        q, k, v = m.qkv(x).reshape(n, t, 3, 4, 4).permute(2, 0, 3, 1, 4).unbind()
        return m.out(attend(q, k, v).transpose(1, 2).reshape(n, t, 16))

    model = net(forward, qkv=nn.Linear(6, 48), out=nn.Linear(16, 3))
    unread(model.out, slice(4, 8))
    zero(model.qkv, slice(44, 48), bias=0)  # the last head's values
    small = simplified(model, *TOKENS)
    assert (small.qkv.out_features, small.out.in_features) == (24, 8)


def test_shared_key_heads_go_with_their_last_query(net, simplified):
    def forward(m, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 4)).transpose(1, 2) for layer in (m.q, m.k, m.v))
        return m.out(F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2))

    model = net(forward, q=nn.Linear(6, 16), k=nn.Linear(6, 8), v=nn.Linear(6, 8), out=nn.Linear(16, 3))
    unread(model.out, slice(0, 12))
    small = simplified(model, *TOKENS)
    assert (small.q.out_features, small.k.out_features, small.v.out_features) == (4, 4, 4)


def test_heads_leave_torch_s_own_attention(net, simplified):
    model = net(
        lambda m, x: m.mix(x, x, x, need_weights=False)[0], mix=nn.MultiheadAttention(6, 3, batch_first=True)
    )
    unread(model.mix.out_proj, slice(0, 2))
    assert simplified(model, *TOKENS).mix.in_proj.out_features == 12


def test_in_place_writes(net, simplified):
    def harmless(m, x):
        y = m.a(x)
        y *= 2
        return m.b(y.relu_())

    def through_a_view(m, x):
        y = m.a(x)
        y[:, :3] += x
        return m.b(y)

    for forward, width in ((harmless, 4), (through_a_view, 6)):
        model = net(forward, a=conv(3, 6), b=conv(6, 2))
        zero(model.a, [0, 5])
        small = simplified(model, *IMAGES)
        assert small.a.out_channels == width
    assert "in place" in graph.explain(small)["a"]


def test_an_unknown_operator_is_a_named_boundary(net, simplified):
    model = net(lambda m, x: m.c(m.b(m.a(x).sort(1)[0])), a=conv(3, 6), b=conv(6, 6), c=conv(6, 2))
    zero(model.a, [1, 3])
    zero(model.b, [0])
    small = simplified(model, *IMAGES)
    assert (small.a.out_channels, small.b.out_channels) == (6, 5)
    assert "(1, 3)" in graph.explain(small)["a"] and "aten.sort" in graph.explain(small)["a"]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_stay_layers_at_any_length(net, simplified, kind):
    model = net(
        lambda m, x: m.b(m.a(m.rnn(x)[0])),
        rnn=kind(6, 4, batch_first=True),
        a=nn.Linear(4, 5),
        b=nn.Linear(5, 2),
    )
    zero(model.a, [0])
    small = simplified(model, *TOKENS)
    assert isinstance(small.rnn, kind) and small.a.out_features == 4


def test_a_last_survivor_is_not_squeezed_away(net, simplified):
    model = net(
        lambda m, x: m.b(m.a(x).mean((2, 3), keepdim=True).squeeze()), a=conv(3, 4), b=nn.Linear(4, 2)
    )
    zero(model.a, [0, 1, 3])
    assert simplified(model, *IMAGES).a.out_channels == 1
