"""What `simplify` takes, what it returns, and what it refuses."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import netslim
from netslim import NetslimError, graph


def classifier():
    layers = [
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.Dropout(0.5),
        nn.Conv2d(8, 4, 1),
    ]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).double()
    model[1].running_mean.normal_()
    prune.ln_structured(model[0], "weight", amount=0.5, n=1, dim=0)
    return model


def images(batch=2, size=8):
    return torch.randn(batch, 3, size, size, dtype=torch.float64)


def test_the_argument_and_the_random_state_are_untouched(same):
    model, x = classifier().train(), images()
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    small = netslim.simplify(model, x)
    assert torch.equal(random, torch.get_rng_state()) and model.training and prune.is_pruned(model)
    same(model.eval(), small, x)
    for tensor in small.state_dict().values():
        tensor.zero_()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_the_result_trains_with_working_norm_and_dropout():
    small, x = netslim.simplify(classifier(), images()), images(4)
    assert "(0): Conv2d(3, 4" in repr(small) and small[3].p == 0.5 and not small.training
    before = small[1].running_mean.clone()
    assert not torch.equal(small.train()(x), small(x))
    assert not torch.equal(small[1].running_mean, before)
    small(x).square().sum().backward()
    assert all(parameter.grad is not None for parameter in small.parameters())


def test_the_result_copies_pickles_and_simplifies_again(same):
    small = netslim.simplify(classifier(), images())
    for other in (copy.deepcopy(small), pickle.loads(pickle.dumps(small)), netslim.simplify(small, images())):
        same(small, other, images(3, 11))
        assert other[0].weight is not small[0].weight


def test_literals_follow_the_dtype(net):
    model = net(lambda m, x: m.a(x + torch.ones(x.shape, dtype=x.dtype, device=x.device)), a=nn.Linear(3, 2))
    small, x = netslim.simplify(model, torch.randn(2, 3).double()).float(), torch.randn(4, 3)
    torch.testing.assert_close(small(x), model.float()(x))


@pytest.mark.gpu
def test_the_result_moves_between_devices(net, tmp_path):
    model = net(lambda m, x: m.body(x + torch.ones_like(x[:1]).to(x.device)), body=classifier()).float()
    x = images().float()
    from_cpu, from_gpu = netslim.simplify(model, x), netslim.simplify(graph.copy_of(model).cuda(), x)
    torch.testing.assert_close(from_gpu(x.cuda()), from_cpu.cuda()(x.cuda()), rtol=1e-2, atol=1e-3)
    torch.testing.assert_close(graph.load(graph.save(from_gpu, x, tmp_path / "m.pt2"))(x), model(x))


def test_batch_norm_folds_only_on_request(same):
    model = classifier().eval()
    small = netslim.simplify(model, images(), fold_norms=True)
    same(model, small, images(3, 9))
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in small.modules())


def test_parametrizations_are_baked_in_and_stay_on_the_original(same):
    model = nn.Sequential(parametrizations.weight_norm(nn.Linear(4, 6)), nn.Linear(6, 2)).double()
    model[0].parametrizations.weight.original0.data[:2] = 0
    small, x = netslim.simplify(model, torch.randn(1, 4)), torch.randn(3, 4).double()
    same(model, small, x)
    assert type(small[0]) is nn.Linear and small[0].out_features == 4


def test_standardised_weights_become_a_plain_layer(net, simplified):
    def forward(m, x):
        weight = nn.functional.batch_norm(m.a.weight.view(1, 6, -1), None, None, training=True)
        return m.b(nn.functional.conv2d(x, weight.view_as(m.a.weight)))

    model = net(forward, a=nn.Conv2d(3, 6, 3), b=nn.Conv2d(6, 2, 1))
    model.a.weight.data[:2] = 0
    assert simplified(model, (2, 3, 5, 5)).a.out_channels == 4


def test_no_grad_regions_are_inlined_and_conditionals_stay(net, simplified):
    def forward(m, x):
        with torch.autocast("cpu", enabled=False), torch.enable_grad():
            y = m.b(m.a(x))
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))

    model = net(forward, a=nn.Linear(3, 4), b=nn.Linear(4, 2))
    model.a.weight.data[0] = 0
    assert simplified(model, (2, 3), (5, 3)).a.out_features == 3


def test_a_bare_layer_keeps_its_outputs_unless_asked():
    layer, x = nn.Conv2d(3, 4, 3).double(), images()
    layer.weight.data[[0, 2]] = 0
    assert netslim.simplify(layer, x).out_channels == 4
    small = netslim.simplify(layer, x, drop_outputs=True)
    assert isinstance(small, nn.Conv2d) and small.kept_outputs == [[1, 3]]
    torch.testing.assert_close(small(x), layer(x)[:, [1, 3]])


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(3, 2)

    def forward(self, x, pair, scale=1, shift=None):
        return {"y": self.a(x) * scale + (0 if shift is None else shift), "rest": (pair[0] + pair[1], None)}


def test_arguments_go_by_position_or_name_and_outputs_keep_their_structure():
    model, x, pair = Keywords(), torch.randn(4, 3), (torch.randn(4), torch.randn(4))
    small = netslim.simplify(model, {"pair": pair, "x": x})
    for result in (small(x, pair), small(x, pair=pair), small(x, pair, 1, None)):
        torch.testing.assert_close(result, model(x, pair))
    for wrong in ({"scale": 2}, {"shift": x}):
        with pytest.raises(NetslimError, match="captured without the argument"):
            small(x, pair, **wrong)
    with pytest.raises(NetslimError, match="scale=2 and only that"):
        netslim.simplify(model, (x, pair, 2))(x, pair, 3)


def test_hugging_face_outputs_come_back_as_such(same):
    import transformers

    sizes = {"vocab_size": 30, "dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 12}
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))
    model.double().eval().distilbert.transformer.layer[0].attention.out_lin.weight.data[:, :4] = 0
    inputs = {"input_ids": torch.randint(30, (3, 7)), "attention_mask": torch.ones(3, 7).long().tril(3)}
    small = netslim.simplify(model, {name: x[:1, :5] for name, x in inputs.items()})
    same(model, small, inputs)
    assert type(small(**inputs)) is type(model(**inputs))
    assert small.distilbert.transformer.layer[0].attention.q_lin.out_features == 4


@pytest.mark.parametrize(
    ("function", "refused"),
    [
        (lambda x: x * 2 if x.shape[1] > 8 else x, (2, 9, 3)),
        (lambda x: x * 2 if len(x) == 5 else x, (5, 6, 3)),
        (lambda x: x * 2 if x.shape[0] == 1 else x, (1, 6, 3)),
        (lambda x: sum(part.sum(1) for part in x.split(2, 1)), (2, 8, 3)),
        (lambda x: sum(x.unbind(1)), (2, 7, 3)),
        (lambda x: x / int(x.shape[1]), (2, 7, 3)),
        (lambda x: (y := x.mean(1).squeeze()) * y.dim(), (1, 6, 3)),
        (lambda x: x, (2, 3)),
        (lambda x: x, (2, 6, 4)),
    ],
)
def test_inputs_outside_the_trace_are_refused(net, same, function, refused):
    model = net(lambda m, x: function(m.a(x)), a=nn.Linear(3, 3))
    x = torch.randn(2, 6, 3).double()
    small = netslim.simplify(model, x)
    same(model, small, x)
    with pytest.raises(NetslimError, match="example"):
        small(torch.randn(refused).double())


class Flattens(nn.Linear):
    def forward(self, x):
        return super().forward(x.view(len(x), -1))


def test_len_leaves_the_batch_free():
    model, x = Flattens(6, 2), torch.randn(5, 2, 3)
    torch.testing.assert_close(netslim.simplify(model, x[:1])(x), model(x))
    assert "len" not in globals()


def test_errors_point_to_the_user_s_line(net):
    def forward(m, x):
        return x if x.sum() > 0 else m.a(x)

    model, line = net(forward, a=nn.Linear(3, 3)), forward.__code__.co_firstlineno + 1
    with pytest.raises(NetslimError, match=rf"cannot be captured at .*test_simplify.py:{line} "):
        netslim.simplify(model, torch.ones(2, 3))
    with pytest.raises(NetslimError, match=r"does not run on the example of shape \[\(2, 5\)\]"):
        netslim.simplify(model, -torch.ones(2, 5))


def test_a_model_that_tracing_gets_wrong_raises(net):
    def forward(m, x):
        return m.a(x) + (1 if torch.compiler.is_exporting() else 0)

    with pytest.raises(NetslimError, match="not the same function"):
        netslim.simplify(net(forward, a=nn.Linear(3, 3)), torch.ones(2, 3))
