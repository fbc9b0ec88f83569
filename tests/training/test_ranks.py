"""Two CPU ranks against one process. This file is also the script that `torchrun` starts."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from netslim.training import Callback, distill, is_writer, train


class Stop(Callback):
    def after_step(self, model, fraction):
        if fraction > 0.5:
            raise KeyboardInterrupt


def runs(folder, rank=0):
    def network(width, *last, seed=rank):  # ranks must agree even if they start apart
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(6, width), nn.Tanh(), *last, nn.Linear(width, 7)).double()

    torch.manual_seed(0)
    inputs = torch.randn(148, 6, dtype=torch.float64)
    labels = inputs.argmax(1)
    data, held = (inputs[:107], labels[:107]), (inputs[107:], labels[107:])
    options = {"epochs": 3, "validation": held, "batch_size": 12, "device": "cpu"}
    model, student = network(9), network(5)
    history = train(model, data, accumulate=2, metric=lambda outputs, _: outputs.std(), **options)
    distill(student, model, inputs, features=True, **options)

    whole, resumed = (network(9, nn.BatchNorm1d(9), nn.Dropout()) for _ in range(2))
    train(whole, data, **options)
    saving = {"checkpoint": folder / "run.pt", "checkpoint_seconds": 1e-9}
    train(resumed, data, callbacks=[Stop()], **saving, **options)
    train(resumed, data, **saving, **options)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert train(whole, data, seconds=0.2, device="cpu").steps

    scores = [epoch[part] for epoch in history.to_dict()["epochs"] for part in ("train", "validation")]
    return {
        "model": model.state_dict(),
        "student": student.state_dict(),
        "scores": scores,
        "norm": whole.state_dict(),
    }


def test_two_ranks_train_as_one_process_does(tmp_path):
    command = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([sys.executable, *command, __file__, tmp_path], check=True, timeout=600)
    expected = runs(tmp_path / "alone")
    assert [score["samples"] for score in expected["scores"]] == [107, 41] * 3
    ranks = [torch.load(tmp_path / name) for name in ("writer.pt", "other.pt")]
    torch.testing.assert_close(ranks[0]["norm"], ranks[1]["norm"], rtol=0, atol=0)
    for found in ranks:
        for score, alone in zip(found["scores"], expected["scores"], strict=True):
            assert score == pytest.approx(alone)
        for part in ("model", "student"):
            torch.testing.assert_close(found[part], expected[part])


if __name__ == "__main__":
    results = runs(Path(sys.argv[1]), rank=int(not is_writer()))
    torch.save(results, Path(sys.argv[1], "writer.pt" if is_writer() else "other.pt"))
