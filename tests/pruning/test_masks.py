"""Single weights and N:M, and masks through training, copying and saving."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune as torch_prune

import netslim
from netslim import NetslimError
from netslim.calls import call, pick
from netslim.pruning import (
    GroupLasso,
    L1Penalty,
    SparsitySchedule,
    draw_mask,
    load_masked,
    make_permanent,
    masks_of,
    prune,
)
from netslim.training import distill, train


def zeros(tensor):
    return float((tensor == 0).float().mean())


@torch.no_grad()
def error(result, model, x):
    return float(F.mse_loss(pick(call(result, x)), pick(call(model, x))))


def weighted(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)}


@pytest.mark.parametrize("scope", ["layer", "global"])
@pytest.mark.parametrize("criterion", [None, "l2", torch_prune.L1Unstructured])
def test_magnitude_masks_are_those_of_torch(models, scope, criterion):
    model, _ = models("resnet")
    masks = masks_of(prune(model, amount=0.37, pattern="weights", scope=scope, criterion=criterion))
    layers = weighted(copy.deepcopy(model))
    for chosen in [layers.values()] if scope == "global" else [[layer] for layer in layers.values()]:
        torch_prune.global_unstructured(
            [(layer, "weight") for layer in chosen], torch_prune.L1Unstructured, amount=0.37
        )
    assert masks.keys() == {f"{name}.weight" for name in layers}
    assert all(
        torch.equal(masks[f"{name}.weight"], layer.weight_mask.bool()) for name, layer in layers.items()
    )


def test_a_users_pruning_method_works(models):
    class EveryOther(torch_prune.BasePruningMethod):
        PRUNING_TYPE = "unstructured"

        def compute_mask(self, t, default_mask):
            return default_mask * (torch.arange(t.numel()) % 2).view_as(t)

    masked = prune(models("mlp")[0], criterion=EveryOther)
    assert not masked[0].weight[:, ::2].any() and masked[0].weight[:, 1::2].all()


@pytest.mark.parametrize("kind", ["mlp", "branchy", "encoder"])
@pytest.mark.parametrize("scope", ["layer", "global"])
def test_repair_beats_magnitude_at_the_same_sparsity(models, kind, scope):
    model, x = models(kind)
    repaired, plain = (prune(model, data, 0.6, pattern="weights", scope=scope) for data in (x, None))
    assert type(repaired) is type(model)
    assert error(repaired, model, x) < 0.6 * error(plain, model, x)
    assert zeros(torch.cat([mask.flatten() for mask in masks_of(repaired).values()])) == pytest.approx(
        0.6, abs=0.005
    )


@pytest.mark.parametrize("criterion", ["repair", "l1", "random", "taylor"])
def test_n_of_m_runs_along_the_input_channels(models, criterion, capsys):
    model, x = models("resnet")
    masked = prune(model, x, pattern="2:4", criterion=criterion, ignore=nn.Linear)
    for name, layer in weighted(masked).items():
        if name in ("conv1", "linear"):
            assert torch.equal(layer.weight, model.get_submodule(name).weight)
        else:
            assert ((layer.weight != 0).movedim(1, -1).reshape(-1, 4).sum(1) == 2).all()
    said = capsys.readouterr().err
    assert "no multiple of 4: conv1" in said and "not time" in said


@pytest.mark.parametrize("criterion", ["repair", "random"])
def test_pruning_again_keeps_earlier_zeros(models, criterion):
    model, x = models("mlp")
    first = prune(model, x, 0.5, pattern="weights", criterion="random", seed=1)
    second = prune(first, x, {"0": 0.75}, pattern="weights", criterion=criterion)
    assert zeros(second[0].weight) == 0.75 and not second[0].weight[first[0].weight == 0].any()
    assert torch.equal(masks_of(second)["2.weight"], masks_of(first)["2.weight"])


@pytest.mark.parametrize("shrink", [True, False])
def test_removing_channels_keeps_the_masks_of_what_stays(models, shrink):
    model, x = models("mlp")
    sparse = prune(model, x, 0.5, pattern="weights")
    small = prune(sparse, x, {"0": 0.25}, shrink=shrink)
    assert error(small, sparse, x) < 0.1 * float(model(x).detach().var(0).mean())
    removed = small[2].weight == 0
    own_loop(small, x)
    assert zeros(small[2].weight) > 0.4 and torch.equal(make_permanent(small)[2].weight == 0, removed)


def test_masks_come_back_from_a_pt2_unless_made_permanent(models, tmp_path):
    model, x = models("mlp")
    masked = prune(model, amount=0.75, pattern="weights")
    loaded = netslim.load(netslim.export(masked, x[:2], tmp_path / "masked.pt2"))
    own_loop(loaded, x)
    assert torch.equal(make_permanent(loaded)[0].weight == 0, masked[0].weight == 0)
    assert not masks_of(netslim.load(netslim.export(loaded, x[:2], tmp_path / "plain.pt2")))


def test_a_model_that_cannot_be_captured_is_repaired_layer_by_layer(models):
    class Branching(nn.Sequential):
        def forward(self, x):
            return super().forward(x if x.abs().max() < 1e6 else -x)

    model, x = models("mlp")
    repaired, plain = (prune(Branching(*model), data, 0.6, pattern="weights") for data in (x, None))
    assert error(repaired, model, x) < 0.3 * error(plain, model, x)


def test_a_tied_embedding_is_not_harmed():
    model = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 12, bias=False))
    model[3].weight = model[0].weight
    masked = make_permanent(prune(model, torch.randint(12, (64, 5)), 0.5, pattern="weights"))
    assert torch.equal(masked[0].weight, model[0].weight) and zeros(masked[3].weight) == 0.5
    model.insert(3, nn.Linear(8, 8))
    small = prune(model, torch.randint(12, (64, 5)), 0.5)
    assert small[1].out_features == 4 and torch.equal(small[0].weight, model[0].weight)


def test_a_bare_layer_stays_one():
    masked = prune(nn.Conv2d(4, 4, 3), torch.randn(8, 4, 5, 5), pattern="2:4")
    assert type(masked) is nn.Conv2d and zeros(masked.weight) == 0.5


def own_loop(model, x, steps=3, extra=lambda: 0):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(x).square().mean() + extra()).backward()
        optimizer.step()


def test_masks_hold_through_training_copying_and_saving(models):
    model, x = models("mlp")
    masked = prune(model, amount=0.75, pattern="weights")
    removed, start = masked[0].weight == 0, masked[0].weight.detach().clone()
    own_loop(masked, x)
    masked = copy.deepcopy(masked)
    train(masked, (x, torch.randint(4, (len(x),))), 1, progress=False)
    distill(masked, model, x, 1, progress=False)
    torch.save(masked, file := io.BytesIO())
    file.seek(0)
    masked = load_masked(copy.deepcopy(model), torch.load(file, weights_only=False).state_dict())
    own_loop(masked, x)
    expected = masked(x)
    assert make_permanent(masked).state_dict().keys() == model.state_dict().keys()
    assert torch.equal(masked[0].weight == 0, removed) and not torch.equal(masked[0].weight, start)
    assert torch.equal(masked(x), expected) and not masked._forward_pre_hooks


def test_masks_hold_where_a_weight_is_read_without_a_call():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(4, 3, 8)
    masked = prune(layer, amount=0.5, pattern="weights").train()
    start = masked.self_attn.out_proj.weight.detach().clone()
    own_loop(masked, x)
    attention = make_permanent(masked).self_attn
    assert zeros(attention.out_proj.weight) == zeros(attention.in_proj_weight) == 0.5
    assert not torch.equal(attention.out_proj.weight, start)


def test_the_cubic_schedule_follows_its_formula(models):
    model = copy.deepcopy(models("mlp")[0])
    schedule = SparsitySchedule(0.8, begin=0.2, end=0.6, initial=0.1, updates=400)
    schedule.start(model)
    for fraction, expected in [(0.1, 0), (0.2, 0.1), (0.3, 0.8 - 0.7 * 0.75**3), (0.6, 0.8), (1.0, 0.8)]:
        schedule.after_step(model, fraction)
        assert zeros(model[2].weight) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(
    "options",
    [
        {"shape": "constant"},
        {"scope": "global"},
        {"pattern": "2:4"},
        {"pattern": "channels"},
        {"criterion": "taylor", "shape": "constant", "scope": "global"},
        {"criterion": "taylor", "pattern": "channels"},
    ],
)
def test_schedules_end_at_their_amount_even_when_an_earlier_epoch_scored_better(models, options):
    model, x = models("mlp")
    data, model = (x, model(x).argmax(1)), copy.deepcopy(model)
    schedule = SparsitySchedule(0.5, ignore="4", example=x[:2], **options)
    train(model, data, 4, validation=data, callbacks=[schedule], progress=False)
    make_permanent(model)
    assert (
        zeros(torch.cat([model[0].weight.flatten(), model[2].weight.flatten()])) == 0.5
        and model[4].weight.all()
    )
    if options.get("pattern") == "channels":
        assert zeros(model[2].weight.abs().sum(1)) == 0.5
    if options.get("pattern") == "2:4":
        assert ((model[2].weight != 0).reshape(-1, 4).sum(1) == 2).all()


def test_a_taylor_schedule_keeps_the_weights_that_matter_and_not_the_large_ones():
    model, x = (
        nn.Sequential(nn.Linear(4, 1, bias=False)),
        torch.randn(64, 4) * torch.tensor([1e-4, 1e-4, 9, 9]),
    )
    model[0].weight.data = torch.tensor([[5.0, 5, 1, 1]])
    schedule = SparsitySchedule(0.5, "constant", criterion="taylor")
    schedule.start(model)
    with pytest.raises(NetslimError, match="before zero_grad"):
        copy.deepcopy(schedule).after_step(model, 0.1)
    model(x).square().mean().backward()
    schedule.after_step(model, 0.1)
    assert model[0].weight.tolist() == [[0, 0, 1, 1]]


def test_penalties_have_their_textbook_values_and_shrink_weights(models):
    model, x = models("mlp")
    model = prune(model, amount=0.25, pattern="weights")
    lasso, l1 = GroupLasso(model, x[:2], 0.1), L1Penalty(model, 0.1, ignore="0")
    torch.testing.assert_close(lasso(model), 0.1 * sum(model[i].weight.norm(dim=1).sum() for i in (0, 2)))
    torch.testing.assert_close(l1(model), 0.1 * sum(model[i].weight.abs().sum() for i in (2, 4)))
    before = lasso(model).item()
    own_loop(model, x, 20, lambda: lasso(model))
    train(model, (x, torch.zeros(len(x), dtype=torch.long)), 1, penalty=lasso, progress=False)
    assert lasso(model) < 0.5 * before


def test_a_mask_is_drawn_with_a_row_for_each_output(models):
    model, _ = models("mlp")
    masked = prune(model, amount=0.5, pattern="weights")
    dense, sparse = draw_mask({"dense": model, "sparse": masked}, "2").axes
    assert dense.images[0].get_array().all()
    assert (sparse.images[0].get_array() == masks_of(masked)["2.weight"].numpy()).all()
    with pytest.raises(NetslimError, match="selects 0 weights"):
        draw_mask(model, "1")
