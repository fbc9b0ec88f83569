import copy
import math

import pytest
import torch
from torch.nn import functional

from netslim import NetslimError
from netslim.data.events_source import pack, unpack
from netslim.events import EventSSM, initial
from netslim.events.layer import Norm

VARIANTS = [
    {},
    {"gaps": "after", "pooling": "timepool", "head": "timepool", "clip_eigs": True, "expansion": 2},
    {"discretization": "zoh", "norm": "batch", "conj_sym": True, "time_scale": 2.0},
    {"discretization": "dirac", "prenorm": False, "pooling": "last", "head": "last", "gaps": "after"},
    {"norm": "batch", "stride": 1, "states": 24, "width": 32},
    {"width": 6, "pooling": "timepool", "stages": 3, "layers": 1, "stride": 2, "expansion": 2},
]


def reference(model, times, channels):
    """One sample in eval mode, from the model's definition, with no packing, folding or scan."""
    preset, gaps = model.preset, torch.tensor(times).diff().double() / 1000
    tokens = torch.tensor(channels).long()
    tokens, gaps = (tokens[:-1], gaps) if preset.gaps == "after" else (tokens, functional.pad(gaps, (1, 0)))
    h = model.embedding[tokens]

    def norm(module, v):
        if preset.norm == "batch":
            return (v - module.mean) / (module.variance + 1e-5).sqrt() * module.scale + module.shift
        centred = v - v.mean(1, keepdim=True)
        return centred / (centred.square().mean(1, keepdim=True) + 1e-6).sqrt() * module.scale + module.shift

    def pool(v, weights, q):
        parts = [(v[j : j + q], weights[j : j + q]) for j in range(0, len(v) - q + 1, q)]
        return torch.stack([w @ rows / w.sum() if preset.pooling != "last" else rows[0] for rows, w in parts])

    for layer in model.layers:
        q, u = layer.stride, norm(layer.norm, h) if preset.prenorm else h
        real, imaginary = layer.eigenvalues.unbind(1)
        lam = torch.complex(real.clamp(max=-1e-4) if preset.clip_eigs else real, imaginary)
        rate = lam * layer.log_step.exp() * preset.time_scale
        b, c = torch.view_as_complex(layer.B), torch.view_as_complex(layer.C)
        x, states = 0, []
        for gap, row in zip(gaps, u, strict=True):
            a = (rate * gap).exp()
            gain = {"zoh": (a - 1) / lam, "dirac": 1, "async": (rate.exp() - 1) / lam}[preset.discretization]
            x = a * x + gain * (b @ row.cdouble())
            states.append(x)
        weights = gaps + 1e-6 if preset.pooling == "timepool" else torch.ones_like(gaps)
        u, r = pool(u, weights, q), pool(h, weights, q)
        y = (1 + preset.conj_sym) * (torch.stack(states[::q][: len(u)]) @ c.T).real
        y = y + (u * layer.D if layer.D.dim() == 1 else u @ layer.D.T)
        gelu = y * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))) / 2
        h = (layer.skip(r) if layer.skip else r) + y * layer.gate(gelu).sigmoid()
        h = h if preset.prenorm else norm(layer.norm, h)
        gaps = gaps[: len(h) * q].view(-1, q).sum(1)
    summaries = {"pool": h.mean(0), "timepool": (gaps + 1e-6) @ h / gaps.sum(), "last": h[-1]}
    return model.head(summaries[preset.head])


def assert_alike(ours, ours_model, theirs, theirs_model):
    weights = torch.randn(theirs.shape)
    pairs = [
        [logits, *torch.autograd.grad(logits, list(model.parameters()), weights.to(logits))]
        for logits, model in ((ours, ours_model), (theirs, theirs_model))
    ]
    for name, one, other in zip(["logits", *dict(ours_model.named_parameters())], *pairs, strict=True):
        assert (one.cpu() - other).abs().max() <= 1e-4 * other.abs().max() + 1e-6, name


@pytest.mark.parametrize("settings", VARIANTS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_outputs_and_gradients_match_the_definition(small, batch, settings, device):
    model, inputs = small(**settings), batch(41, 19, 30)
    exact = copy.deepcopy(model).double()
    expected = torch.stack([reference(exact, *sample) for sample in unpack(inputs)])
    found = model.to(device)(**{key: value.to(device) for key, value in inputs.items()})
    assert_alike(found, model, expected, exact)


@pytest.mark.parametrize("settings", [*VARIANTS, {"stride": 100, "stages": 1, "channels": 5000}])
def test_fused_training_matches_plain_pytorch(small, batch, settings):
    """With dropout and batch statistics, over several tiles and two threads."""
    fused, plain = small(**settings).train(), small(**settings, scan="parallel").train()
    plain.load_state_dict(fused.state_dict())
    inputs = batch(*[700, 9, 1000, 333] * (8 if not settings else 1))
    torch.set_num_threads(2)
    try:
        with torch.random.fork_rng():
            ours = fused(**inputs)
        assert_alike(ours, fused, plain(**inputs), plain)
    finally:
        torch.set_num_threads(1)
    with torch.no_grad():
        assert torch.allclose(fused.eval()(**inputs), plain.eval()(**inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("settings", VARIANTS)
def test_a_sample_does_not_depend_on_its_batch_however_short(small, batch, settings):
    model, inputs = small(**settings), batch(1, 200, 2, 8, 9, 10, 57)
    together = model(**inputs)
    alone = torch.cat([model(**pack([sample])) for sample in unpack(inputs)])
    assert together.isfinite().all()
    assert torch.allclose(together, alone, atol=1e-4)


@pytest.mark.parametrize("settings", VARIANTS)
def test_simultaneous_events_and_one_event_train(small, batch, settings):
    model = small(**settings).train()
    for inputs in (batch(30, 4), batch(1)):
        model(**inputs | {"times": inputs["times"] * 0}).sum().backward()
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_it_stays_in_full_precision(small, batch):
    model, inputs = small(), batch(60)
    with torch.autocast("cpu"):
        lowered = model(inputs)
    assert torch.equal(lowered, model(**inputs))
    with pytest.raises(NetslimError, match="more precision"):
        model.half()(**inputs)


def test_only_differences_of_time_count(small, batch):
    model, inputs = small(), batch(60)
    assert torch.equal(model(**inputs), model(**inputs | {"times": inputs["times"] + 1_700_000_000_000_000}))


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("tutorial", 19_586),
        ("shd", 423_956),
        ("ssc", 598_115),
        ("ssc-small", 122_915),
        ("dvs-gesture", 5_433_739),
    ],
)
def test_parameter_counts_are_the_published_ones(name, count):
    assert sum(parameter.numel() for parameter in EventSSM(preset=name).parameters()) == count


def test_initial_weights():
    values, vectors = initial.hippo(8)
    legs = torch.tensor(
        [
            [-math.sqrt((2 * a + 1) * (2 * b + 1)) * (a > b) - (a + 1) * (a == b) for b in range(8)]
            for a in range(8)
        ]
    )
    low_rank = (torch.arange(8) + 0.5).sqrt()
    rebuilt = vectors @ values.diag() @ vectors.mH
    assert torch.allclose(rebuilt.real, legs + torch.outer(low_rank, low_rank), atol=1e-4)
    layer = EventSSM(preset="shd").layers[1].requires_grad_(False)
    assert layer.B.square().sum(2).mean() == pytest.approx(1 / 128, rel=0.05)
    assert layer.C.square().mean() == pytest.approx(1 / (128 * 96), rel=0.05)
    assert layer.gate.weight.var() == pytest.approx(1 / 96, rel=0.05)
    assert 0.004 <= layer.log_step.exp().min() < layer.log_step.exp().max() <= 0.1


def test_batch_norm_of_a_table_counts_each_event():
    table, rows, norm = torch.randn(5, 3) * 2 + 1, torch.tensor([0, 0, 0, 1, 3, 3]), Norm(3, over_batch=True)
    events = table[rows]
    assert torch.allclose(
        norm(table, rows)[rows], functional.batch_norm(events, None, None, training=True), atol=1e-5
    )
    assert torch.allclose(norm.mean, 0.05 * events.mean(0))
    assert torch.allclose(norm.variance, 0.95 + 0.05 * events.var(0, correction=0))


def test_dropout_is_constant_over_a_sample(small, batch):
    model = small(stages=1, layers=1, stride=1, dropout=0.5).train()
    inputs, seen = batch(40, 40), []
    model.layers[0].register_forward_hook(lambda *call: seen.append(call[2].features))
    model(**inputs)
    dropped = (seen[0] == model.embedding[inputs["channels"]]).view(2, 40, -1)
    assert torch.equal(dropped.any(1), dropped.all(1))
    assert not torch.equal(*dropped.all(1))


@pytest.mark.parametrize(
    ("key", "place", "value", "message"),
    [
        ("channels", 12, 12, "Sample 1 of the batch has channel 12"),
        ("channels", 0, -1, "Sample 0 of the batch has channel -1"),
        ("times", 19, -5, "Sample 1 of the batch has times that go backwards"),
        ("lengths", 0, 11, "do not describe"),
    ],
)
def test_a_faulty_batch_is_refused(small, batch, key, place, value, message):
    inputs = batch(10, 10)
    inputs[key][place] = value
    with pytest.raises(NetslimError, match=message):
        small()(**inputs)
