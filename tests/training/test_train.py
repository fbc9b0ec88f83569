import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.utils import data

from netslim.data import Batch
from netslim.errors import NetslimError
from netslim.training import Callback, clock, evaluate, train

PLAIN = {"optimizer": "sgd", "lr": 0.1, "momentum": 0.0, "schedule": "constant", "label_smoothing": 0.0}


class Fractions(Callback):
    def __init__(self):
        self.seen, self.begun = [], 0

    def before_step(self, model, fraction):
        self.begun += 1

    def after_step(self, model, fraction):
        self.seen.append(fraction)


def test_defaults_learn_and_leave_everything_else_alone(convnet, images):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before, pixels, weight = states(), images[0].clone(), convnet.eval().conv.weight
    with torch.no_grad():
        history = train(convnet, images, epochs=5, batch_size=16)
    assert states() == before and torch.equal(images[0], pixels)
    assert not any(layer.training for layer in convnet.modules())
    assert convnet.conv.weight is weight and weight.is_contiguous() and weight.grad is None
    assert (convnet(pixels).argmax(1) == images[1]).float().mean() > 0.95
    assert (history.steps, history.epochs[-1].train.samples) == (65, 200)


@pytest.mark.parametrize(
    ("name", "kind"), [("sgd", torch.optim.SGD), ("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)]
)
def test_steps_equal_a_plain_loop(convnet, images, name, kind):
    convnet.dropout.p = 0.0
    plain = copy.deepcopy(convnet.double())
    weights, rest = ([p for p in plain.parameters() if (p.dim() > 1) == wide] for wide in (True, False))
    groups = [{"params": weights, "weight_decay": 0.05}, {"params": rest, "weight_decay": 0.0}]
    optimizer = kind(groups, lr=0.01, **({"momentum": 0.9} if name == "sgd" else {"betas": (0.9, 0.99)}))
    for _ in range(4):
        loss = functional.cross_entropy(plain(images[0].double()), images[1], label_smoothing=0.2)
        loss = loss + sum(1e-3 * w.abs().sum() + 1e-2 * w.square().sum() for w in weights)
        optimizer.zero_grad()
        (loss + plain.fc.bias.sum()).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
    options = {"optimizer": name, "lr": 0.01, "weight_decay": 0.05, "schedule": "constant", "clip": 0.5}
    options |= {"l1": 1e-3, "l2": 1e-2, "penalty": lambda model: model.fc.bias.sum(), "label_smoothing": 0.2}
    train(convnet, images, epochs=4, batch_size=200, **options)
    torch.testing.assert_close(convnet.state_dict(), plain.state_dict())


def test_accumulation_equals_one_large_batch(mlp, points):
    large = copy.deepcopy(mlp)
    train(large, points, 2, batch_size=72, **PLAIN)
    train(mlp, points, 2, batch_size=24, accumulate=3, **PLAIN)
    torch.testing.assert_close(mlp.state_dict(), large.state_dict())


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss()])
@pytest.mark.parametrize("end", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_a_final_softmax_changes_nothing(mlp, points, end, loss):
    ended = nn.Sequential(copy.deepcopy(mlp), end)
    for model in (mlp, ended):
        train(model, points, 3, loss=loss, **PLAIN)
    torch.testing.assert_close(ended[0].state_dict(), mlp.state_dict())
    assert evaluate(ended, points).loss == pytest.approx(evaluate(mlp, points).loss, rel=1e-4)


def test_a_softmax_only_in_eval_mode_changes_nothing(mlp, points, same_weights):
    ended = copy.deepcopy(mlp)
    ended.register_forward_hook(lambda model, _, logits: logits if model.training else logits.softmax(1))
    for model in (mlp, ended):
        train(model, points, 2)
    assert same_weights(ended, mlp)


@pytest.mark.parametrize("loss", [None, nn.BCEWithLogitsLoss()])
def test_one_output_is_a_yes_or_a_no(points, loss):
    model, pair = nn.Linear(8, 1), (points[0], points[1] % 2)
    squashed = nn.Sequential(copy.deepcopy(model), nn.Sigmoid(), nn.Flatten(0))
    train(model, pair, 5, loss=loss, **PLAIN)
    train(squashed, pair, 5, **PLAIN)
    torch.testing.assert_close(squashed[0].state_dict(), model.state_dict())
    right = 100 * ((model(pair[0])[:, 0] > 0) == pair[1]).float().mean().item()
    assert evaluate(model, pair).top1 == evaluate(squashed, pair).top1 == pytest.approx(right)
    assert right > 85


def test_a_model_that_is_already_right_moves_less(points):
    model = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 64), nn.Linear(64, 3))
    train(model, points, 10)
    model[1].weight.data += 0.05 * torch.randn(64, 1) * torch.randn(64)  # so that it looks trained
    answers, moves = model(points[0]).argmax(1), []
    for labels in (answers, (answers + 1) % 3):
        twin = copy.deepcopy(model)
        train(twin, (points[0], labels), 1, batch_size=200, schedule="constant")
        moves.append((twin[1].weight - model[1].weight).abs().max())
    assert 3 < moves[1] / moves[0] < 8


def test_the_seed_alone_decides(convnet, images, same_weights):
    twins = [copy.deepcopy(convnet) for _ in range(3)]
    for twin, seed in zip(twins, (1, np.int64(1), 2), strict=True):
        torch.rand(3)
        train(twin, images, 1, seed=seed, augment=["crop", "flip", "mixup"])
    assert same_weights(twins[0], twins[1]) and not same_weights(twins[0], twins[2])


def test_the_best_epoch_is_kept(mlp, points):
    class Wreck(Callback):
        def after_step(self, model, fraction):
            if fraction == 1:
                model[2].weight.data.neg_()

    history = train(mlp, points, 4, validation=points, callbacks=[Wreck()])
    assert history.best_epoch < 4 and history.epochs[-1].validation.top1 < 50
    assert evaluate(mlp, points).top1 == history.best.top1 == max(e.validation.top1 for e in history.epochs)
    assert "val top-5" in repr(history) and history.to_dict()["epochs"][0]["train"]["samples"] == 200
    drawn = history.plot().axes[0].lines[1].get_ydata()
    assert list(drawn) == [epoch.validation.top1 for epoch in history.epochs]


def test_an_unsettled_epoch_is_never_the_best(mlp, points):
    class Rising(Callback):
        def settled(self, fraction):
            return fraction > 0.6

    falling = iter(range(0, -10, -1))
    history = train(mlp, points, 4, 0.25, callbacks=[Rising()], metric=lambda *_: next(falling))
    assert (history.best_epoch, history.best.samples, history.epochs[0].train.samples) == (3, 50, 150)


def test_an_epoch_from_before_a_mask_is_never_the_best(mlp, points):
    class Late(Callback):
        def after_step(self, model, fraction):
            if fraction == 0.75:
                prune.l1_unstructured(model[0], "weight", 0.99)

    assert train(mlp, points, 4, points, callbacks=[Late()]).best_epoch >= 3
    assert (mlp[0].weight != 0).sum() == 1


def test_seconds_end_on_time(mlp, points, monkeypatch):
    fractions = Fractions()
    monkeypatch.setattr(clock.time, "perf_counter", lambda: 0.25 * fractions.begun)
    history = train(mlp, points, seconds=10, callbacks=[fractions])
    assert 9.5 <= history.seconds <= 10 and len(history.epochs) > 3
    assert fractions.seen == sorted(fractions.seen) and fractions.seen[-1] == 1 > fractions.seen[-2]


def test_the_users_optimizer_and_schedules(convnet, images):
    optimizer, rates = torch.optim.Adam(convnet.parameters(), 0.01, fused=True), []

    class Watch(Callback):
        def before_step(self, model, fraction):
            rates.append(optimizer.param_groups[0]["lr"])

    options = {"optimizer": optimizer, "callbacks": [Watch()], "batch_size": 50}
    train(convnet, images, 1, schedule=lambda fraction: 1 - fraction, **options)
    train(convnet, images, 1, **options)
    train(convnet, images, 1, schedule=torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), **options)
    assert rates == pytest.approx([0.01, 0.0075, 0.005, 0.0025] + [0.01] * 6 + [0.005] * 2)
    assert optimizer.state[convnet.conv.weight]["exp_avg"].stride() == convnet.conv.weight.stride()
    assert train(convnet, images, 1, optimizer=torch.optim.RMSprop, lr=1e-3).epochs[0].train.top1 > 80


def test_a_model_brings_its_own_defaults(mlp, points):
    def soften(batch):
        return Batch(batch.inputs, functional.one_hot(batch.labels, 3) * 0.7 + 0.1)

    def optimizer(parameters):
        return torch.optim.AdamW(parameters, 0.05)

    mlp.training_defaults = lambda given: {
        "epochs": 7,
        "batch_size": 10,
        "augment": soften,
        "optimizer": optimizer,
        "label_smoothing": 0,
    }
    assert train(mlp, points, batch_size=20).steps == 70
    assert mlp(points[0]).softmax(1).max(1).values.mean().item() == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize("loss", [None, functional.l1_loss])
def test_regression_does_not_broadcast(points, loss):
    model, slopes = nn.Linear(8, 1), torch.linspace(-1, 1, 8)
    history = train(model, (points[0], points[0] @ slopes), 30, 0.1, loss=loss, lr=0.1, batch_size=32)
    torch.testing.assert_close(model.weight[0], slopes, atol=0.05, rtol=0)
    assert history.best.top1 is None and history.best.loss == min(e.validation.loss for e in history.epochs)


def test_per_pixel_labels_follow_their_pixels():
    def dice(outputs, labels):
        return (
            1
            - (
                outputs.softmax(1).view(len(labels), 2, -1)[:, 1] * (2 * labels.view(len(labels), -1) - 1)
            ).mean()
        )

    pixels = torch.randn(64, 3, 8, 10)
    labels = (pixels[:, 0] > 0).long()
    for loss, truth in ((None, labels.masked_fill(pixels[:, 1] > 1, -100)), (dice, labels)):
        model = nn.Conv2d(3, 2, 3, padding=1)
        train(model, (pixels, truth), 8, loss=loss, batch_size=16, lr=0.1, augment="crop flip")
        assert evaluate(model, (pixels, truth)).top1 > 93


def test_masks_frozen_layers_and_half_precision_survive(convnet, images):
    prune.l1_unstructured(convnet.conv, "weight", 0.5)
    mask = convnet.conv.weight_mask.clone()
    convnet.norm.eval().requires_grad_(False)
    train(convnet.bfloat16(), images, 3, validation=0.2, batch_size=16)
    twin = copy.deepcopy(convnet)
    assert torch.equal(twin.conv.weight, twin.conv.weight_orig * mask.bfloat16())
    assert twin.fc.weight.dtype == torch.bfloat16 and not twin.norm.running_mean.any()
    assert evaluate(twin, images).top1 > 80


def test_bfloat16_learns(convnet, images):
    assert train(convnet, images, 3, batch_size=16, precision="bfloat16").precision == "bfloat16"
    assert convnet.fc.weight.dtype == torch.float32 and evaluate(convnet, images).top1 > 90


def test_a_last_batch_of_one_does_not_break_batch_norm(mlp, points):
    model = nn.Sequential(nn.BatchNorm1d(8), mlp)
    assert train(model, points, 1, batch_size=199).epochs[0].train.samples == 199
    with pytest.raises(NetslimError, match="batches of 1"):
        train(model, points, batch_size=1)


def test_streams_and_loaders(mlp, points):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return zip(*points, strict=True)

    for form, steps in ((Stream(), 40), (data.DataLoader(list(Stream()), batch_size=40), 50)):
        model = copy.deepcopy(mlp)
        assert train(model, form, 10).steps == steps and evaluate(model, form).top1 > 90


def test_nan_names_the_step_and_gives_the_weights_back(mlp, points, same_weights):
    before = copy.deepcopy(mlp)
    with pytest.raises(NetslimError, match=r"at step [2-4]\b.*too high a rate"):
        train(mlp, points, optimizer="sgd", lr=1e25)
    with pytest.raises(NetslimError, match=r"at step 1\b.*the loss"):
        train(mlp, points, loss=lambda outputs, _: outputs.log())
    assert same_weights(mlp, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs=0"),
        ({"lr": float("nan")}, "lr=nan"),
        ({"batchsize": 8}, "Did you mean batch_size"),
        ({"optimizer": "lion"}, "adamw, adam, sgd"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "none of this model's"),
        ({"optimizer": torch.optim.LBFGS}, "LBFGS"),
        ({"augment": True}, "wrong kind"),
        ({"device": "gpu"}, "device='gpu'"),
        ({"augment": "crop"}, "batch of images"),
        ({"loss": nn.MSELoss}, "instance"),
        ({"loss": lambda outputs: outputs}, "loss= failed"),
        ({"metric": "f1"}, "metric='f1'"),
        ({"metric": lambda outputs: 1}, "metric= cannot be called"),
        ({"validation": 1.5}, "hold out"),
        ({"validation": torch.zeros(5, 8)}, "needs labels"),
        ({"validation": (torch.zeros(5, 8), torch.arange(5))}, "3 outputs"),
    ],
)
def test_bad_options_are_refused_before_a_weight_moves(mlp, points, same_weights, options, message):
    before = copy.deepcopy(mlp)
    with pytest.raises(NetslimError, match=message):
        train(mlp, points, **options)
    assert same_weights(mlp, before)


def test_logs_stay_quiet_and_terminals_get_a_bar(mlp, points, capfd, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    train(mlp, points, 1)
    assert capfd.readouterr() == ("", "")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    train(mlp, points, 1)
    assert "epoch 1, loss" in capfd.readouterr().err
