"""The ways of recovering that only slow networks take, in one short round on a small one."""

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


@pytest.mark.parametrize("way", ["features", "labels"])
def test_training_mends_a_deep_cut(way, monkeypatch, tmp_path):
    model, found = Residual(), {}
    netslim.train(model, samples(2000, 0.3 if way == "labels" else 0), epochs=2, device="cpu")
    monkeypatch.setattr(recovery, "_RELEARNING_SAMPLES", 1e12)
    monkeypatch.setattr(recovery, "_MANY_LABELS", 1000 if way == "labels" else 1e12)
    # A number of samples in place of the seconds, so that the machine's speed does not matter.
    monkeypatch.setattr(
        recovery, "distill", lambda *args, seconds, **more: netslim.training.distill(*args, epochs=2, **more)
    )

    def one_round(rounds):
        network = rounds.moves.keeping(rounds.first.network, 0.3).make()
        for parameter in network.parameters():  # the repair leaves too little to mend
            parameter.data *= 1 + 0.3 * torch.randn_like(parameter)
        found["cut"] = rounds.contest.measure(network)
        rounds.recovery.train(network, 1, 0.3)
        found.update(trained=rounds.contest.measure(network), gain=rounds.recovery.gain, network=network)

    monkeypatch.setattr(compress, "descend", one_round)
    netslim.compress(model, samples(1500), samples(2000), objective="size", out=tmp_path, device="cpu")
    assert all(parameter.requires_grad for parameter in found["network"].parameters())
    if way == "labels":
        assert found["gain"] > 0 and found["trained"].score > found["cut"].score
    else:
        assert found["gain"] == 0 and found["trained"].divergence < found["cut"].divergence / 2


def test_embeddings_are_judged_by_their_cosine(tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64)), torch.randn(400, 8)
    result = netslim.compress(model, x, minutes=1e-4, out=tmp_path)
    assert result.metric == "cosine" and result.after.score == pytest.approx(100)
    exam = Exam(netslim.data.as_source(x), torch.eye(2).repeat(200, 1), compress.job.cosine)
    assert exam.mark(torch.ones(400, 2)).score == pytest.approx(100 * 0.5**0.5)
