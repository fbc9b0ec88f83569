"""The ways of recovering that only slow networks take, in one short round on a small one."""

import functools

import pytest
import torch
from torch import nn

import netslim
from netslim.search import compress, recovery
from netslim.search.exam import Exam


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(2, 24, 3, 2, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(24, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 24, 1)
            )
            for _ in range(2)
        )
        self.head = nn.Linear(24, 2)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = (x + block(x)).relu()
        return self.head(x.mean((2, 3)))


def samples(count, threshold=0.0):
    x = torch.randn(count, 2, 1, 1) + 0.5 * torch.randn(count, 2, 8, 8)
    return x, (x.mean((2, 3)).prod(1) > threshold).long()


def by_epochs(verb, *args, seconds, **options):
    """So that the machine's speed does not matter."""
    return verb(*args, epochs=2, **options)


@pytest.mark.parametrize("way", ["features", "poor original", "poor labels"])
def test_training_mends_a_deep_cut(way, monkeypatch, tmp_path):
    model, found, data = Residual(), {}, samples(1500, 1 if way == "poor labels" else 0)
    netslim.train(model, samples(2000, 0.3 if way == "poor original" else 0), epochs=2, device="cpu")
    monkeypatch.setattr(recovery, "_RELEARNING_SAMPLES", 1e12)
    monkeypatch.setattr(recovery, "_STEP_SECONDS", 0)
    monkeypatch.setattr(recovery, "_MANY_LABELS", 1e12 if way == "features" else 1000)
    for name in ("distill", "train"):
        monkeypatch.setattr(recovery, name, functools.partial(by_epochs, getattr(recovery, name)))

    def one_round(rounds):
        network = rounds.moves.keeping(rounds.first.network, 0.3).make()
        for parameter in network.parameters():  # the repair leaves too little to mend
            parameter.data *= 1 + 0.3 * torch.randn_like(parameter)
        found["cut"] = rounds.contest.measure(network)
        rounds.recovery.train(network, 1, 0.3)
        found.update(trained=rounds.contest.measure(network), recovery=rounds.recovery, network=network)

    monkeypatch.setattr(compress, "descend", one_round)
    netslim.compress(model, data, samples(2000), objective="size", out=tmp_path, device="cpu")
    assert all(parameter.requires_grad for parameter in found["network"].parameters())
    assert (found["recovery"].gain == 0) == (way == "features")
    if way == "features":
        assert found["recovery"].taught and found["trained"].divergence < found["cut"].divergence / 2
    elif way == "poor original":
        assert not found["recovery"].taught and found["trained"].drop < -5
    else:
        assert found["recovery"].taught


def test_embeddings_are_judged_by_their_cosine(tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64)), torch.randn(400, 8)
    result = netslim.compress(model, x, minutes=1e-4, out=tmp_path)
    assert result.metric == "cosine" and result.after.score == pytest.approx(100)
    exam = Exam(netslim.data.as_source(x), torch.eye(2).repeat(200, 1), compress.job.cosine)
    assert exam.mark(torch.ones(400, 2)).score == pytest.approx(100 * 0.5**0.5)
