"""Pruning channels, heads and blocks."""

import copy
import math
import time

import pytest
import torch
from torch import nn
from torch.nn.utils import prune as torch_prune

from netslim import NetslimError
from netslim.calls import call, pick
from netslim.data import as_source
from netslim.graph.cost import count_macs, count_parameters
from netslim.pruning import Pruner, apply, choose, masks_of, matrix, prune, survey, walk


@torch.no_grad()
def error(result, model, x):
    """The squared error as a share of the outputs' variance."""
    expected = pick(call(model, x))
    return float((pick(call(result, x)) - expected).square().mean() / expected.var(0).mean())


@pytest.mark.parametrize("kind", ["mlp", "resnet", "branchy", "encoder"])
def test_repair_beats_magnitude_and_the_masked_form_is_the_same_function(models, kind):
    model, x = models(kind)
    small, plain = prune(model, x, 0.5), prune(model, x, 0.5, criterion="l1")
    assert error(small, model, x) < 0.6 * error(plain, model, x)
    assert count_parameters(small) < 0.7 * count_parameters(model)
    masked = prune(model, x, 0.5, shrink=False)
    assert type(masked) is type(model) and count_parameters(masked) == count_parameters(model)
    assert error(masked, small, x) < 1e-6


def test_every_layer_is_halved_but_the_outputs(models):
    model, x = models("resnet")
    small = prune(model, None, 0.5, example=x[:1])
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d):
            assert small.get_submodule(name).out_channels == layer.out_channels // 2
    assert small.linear.out_features == 10


def test_duplicated_neurons_go_for_free():
    model, x = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3)), torch.randn(4000, 6)
    with torch.no_grad():
        model[0].weight[8:], model[0].bias[8:] = 2 * model[0].weight[:8], 2 * model[0].bias[:8]
    assert error(prune(model, x, 0.5), model, torch.randn(200, 6)) < 1e-4


@pytest.mark.parametrize(
    ("kind", "keep", "multiple"), [("resnet", 0.4, 4), ("branchy", 0.6, 1), ("encoder", 0.6, 1)]
)
def test_keep_macs_is_met_closely(models, kind, keep, multiple):
    model, x = models(kind)
    small = prune(model, x, keep_macs=keep, multiple=multiple)
    assert keep - 0.05 < count_macs(small, x) / count_macs(model, x) <= keep
    assert all(
        layer.out_channels % multiple == 0 for layer in small.modules() if isinstance(layer, nn.Conv2d)
    )


@pytest.mark.parametrize(("pattern", "widths"), [("heads", (24, 32)), ("feedforward", (48, 16))])
def test_transformer_patterns_touch_only_their_layers(models, pattern, widths):
    small = prune(*models("encoder"), 0.5, pattern=pattern)
    assert (small.qkv.out_features, small.up.out_features) == widths


@pytest.mark.parametrize("criterion", ["repair", "l1"])
def test_the_weakest_block_is_dropped(models, criterion):
    model, x = models("encoder")
    model = copy.deepcopy(model)
    model.down.weight.data *= 0.01
    small = prune(model, x, 0.5, pattern="blocks", criterion=criterion)
    assert hasattr(small, "qkv") and not hasattr(small, "up")


def test_padding_has_no_say(models):
    model, x = models("encoder")
    other = {"ids": x["ids"].where(x["mask"], 7), "mask": x["mask"]}
    assert error(prune(model, x, 0.5), prune(model, other, 0.5), x) < 1e-6


def test_amounts_by_name_and_selection(models):
    model, x = models("mlp")

    def widths(*args, **options):
        small = prune(model, x, *args, **options)
        return small[0].out_features, small[2].out_features, small[4].out_features

    assert widths({"0": 0.75}) == (8, 16, 4)
    assert widths(0.5, ignore="0") == widths(0.5, include=[model[2]]) == (32, 8, 4)
    assert widths(0.4, multiple=8) == (16, 8, 4)
    assert widths(0.99) == widths(0.99, scope="global", criterion="l2") == (1, 1, 4)
    assert sum(widths(0.5, scope="global")[:2]) == 24


@pytest.mark.parametrize(("criterion", "n"), [("l1", 1), ("l2", 2), (torch_prune.LnStructured(0.3, 1, 0), 1)])
def test_magnitude_masks_are_those_of_torch(models, criterion, n):
    model, x = models("mlp")
    masks = masks_of(prune(model, x, 0.3, criterion=criterion, shrink=False))
    for name in "02":
        expected = torch_prune.ln_structured(copy.deepcopy(model.get_submodule(name)), "weight", 0.3, n, 0)
        assert torch.equal(masks[f"{name}.weight"], expected.weight_mask.bool())
    assert "4.weight" not in masks


def test_own_scores_and_taylor_choose_the_units(models):
    model, x = models("mlp")
    small = prune(model, x, {"0": 0.5}, criterion=lambda layer: torch.arange(layer.out_features))
    assert torch.equal(small[0].weight, model[0].weight[16:])
    model = copy.deepcopy(model)
    model[2].weight.data[:, :16] *= 1e-3  # large rows that hardly reach the output
    model[0].weight.data[:16] *= 5
    for data in (x, (x, torch.randint(4, (len(x),)))):
        assert error(prune(model, data, {"0": 0.5}, criterion="taylor"), model, x) < 0.05


def test_batch_norms_fit_the_repaired_layers(models):
    model, x = models("resnet")
    small = prune(model, x, 0.5)
    assert all(parameter.requires_grad for parameter in small.parameters())
    assert error(copy.deepcopy(small).train(), small, x) < 1e-3


@pytest.mark.parametrize("data", [torch.zeros(20, 8), torch.randn(1, 8), torch.randn(3, 8)])
@pytest.mark.parametrize("pattern", ["channels", "weights"])
def test_degenerate_data_is_no_worse_than_none(models, data, pattern):
    model, x = models("mlp")
    blind = error(prune(model, x, 0.5, pattern=pattern, criterion="random"), model, x)
    assert error(prune(model, data, 0.5, pattern=pattern), model, x) < 3 * blind


def test_shared_and_very_wide_layers_are_repaired(monkeypatch):
    class Siamese(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.head = nn.Linear(2, 24), nn.Linear(24, 48), nn.Linear(96, 3)

        def forward(self, a, b):
            return self.head(torch.cat([self.second(self.first(x).relu()).relu() for x in (a, b)], 1))

    monkeypatch.setattr(matrix, "MAX_FEATURES", 50)
    model, x = Siamese(), {"a": torch.randn(1000, 2), "b": torch.randn(1000, 2)}
    assert error(prune(model, x, 0.5), model, x) < 0.05 * error(
        prune(model, x, 0.5, criterion="l1"), model, x
    )


def test_a_model_without_gradients_is_still_repaired(models):
    class Detached(nn.Sequential):
        def forward(self, x):
            return super().forward(x).detach()

    model, x = models("mlp")
    assert error(prune(Detached(*model), x, keep_macs=0.5), model, x) < 0.1


def test_nothing_of_the_callers_changes_and_results_repeat(models):
    model, x = models("resnet")
    model = copy.deepcopy(model).train()
    model.conv1.weight.requires_grad = False
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        pruner = Pruner(model, x)
        first, _, again = pruner(0.5), pruner(0.25), pruner(0.5)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    torch.testing.assert_close(first.state_dict(), again.state_dict(), atol=0, rtol=0)
    assert model.training and torch.equal(random, torch.get_rng_state())
    assert not first.conv1.weight.requires_grad and all(p.grad is None for p in model.parameters())


def test_a_survey_predicts_and_serves_any_cost(networks, monkeypatch):
    network, x = networks("resnet")
    found = survey(network, as_source(x))
    choices = [
        choose(found, lambda layer, inputs, outputs: inputs * outputs, keep, 4) for keep in (0.8, 0.4, 1e-9)
    ]
    assert choices[0].kept <= 0.8 and choices[1].kept <= 0.4 < choices[0].kept
    assert choices[0].error < choices[1].error < choices[2].error and len(choices[2].dropped) == 3
    assert not choose(found, None, 0.1, block_bias=math.inf).dropped
    small = apply(found, choices[1])
    with torch.no_grad():
        assert 0.1 < float((small(x) - network(x)).square().mean() / network(x).var()) / choices[1].error < 3
    assert error(apply(found, choices[1], thorough=True), network, x) < error(small, network, x)

    held = []
    advance = walk.Walk._advance
    monkeypatch.setattr(walk, "STATE_BYTES", 400_000)
    monkeypatch.setattr(walk.Walk, "_advance", lambda *args: held.append(args[1]) or advance(*args))
    sizes = []
    capped = apply(
        found,
        choices[1],
        update=lambda _: sizes.append(
            sum(walk._bytes(s.dense) + walk._bytes(s.pruned) for s in {id(s): s for s in held}.values())
        ),
    )
    assert max(sizes) <= 400_000
    assert error(capped, network, x) < 2 * error(small, network, x)


def test_a_passed_deadline_still_gives_a_survey(networks):
    network, x = networks("mlp")
    found = survey(network, as_source(x), deadline=time.monotonic())
    assert len(found.refit.calibration.batches) == 2
    assert error(apply(found, choose(found, None, 0.5)), network, x) < 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "how much"),
        ({"amount": 50}, "not a share"),
        ({"amount": 1.0}, "not a share"),
        ({"amount": 0.5, "keep_macs": 0.5}, "one of them"),
        ({"keep_macs": 0.001}, "cannot be met"),
        ({"keep_macs": 0.5, "pattern": "weights"}, "no MACs"),
        ({"amount": 0.9, "pattern": "2:4"}, "always removes 50%"),
        ({"amount": 0.5, "pattern": "4:2"}, "unknown"),
        ({"amount": 0.5, "pattern": "heads"}, "no heads"),
        ({"amount": 0.5, "criterion": "l3"}, "unknown"),
        ({"amount": 0.5, "criterion": lambda layer: torch.ones(3)}, "shape"),
        ({"amount": 0.5, "ignore": "fc"}, "no layer"),
        ({"amount": 0.5, "ignore": nn.Linear}, "Check include"),
        ({"amount": {"4": 0.5}}, "outputs reach"),
        ({"amount": 0.5, "data": None}, "example="),
        ({"amount": 0.5, "data": None, "criterion": "taylor"}, "needs data"),
        ({"amount": 0.5, "data": torch.full((4, 8), torch.nan)}, "NaN"),
    ],
)
def test_bad_requests_are_explained(models, options, message):
    model, x = models("mlp")
    with pytest.raises(NetslimError, match=message):
        prune(model, **{"data": x, **options})


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["branchy", "encoder"])
@pytest.mark.parametrize(
    "options",
    [
        {"keep_macs": 0.6, "pattern": "channels+heads+blocks"},
        {"amount": 0.5, "shrink": False},
        {"amount": 0.5, "criterion": "taylor"},
        {"amount": 0.6, "pattern": "weights", "scope": "global"},
        {"pattern": "2:4"},
    ],
)
def test_a_model_on_a_gpu_is_pruned_there(models, kind, options):
    model, x = models(kind)
    result = prune(copy.deepcopy(model).cuda(), x, **options)
    assert all(parameter.is_cuda for parameter in result.parameters())
    assert error(result.cpu(), model, x) < 2 * error(prune(model, x, **options), model, x) + 0.02
