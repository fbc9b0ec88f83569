import copy
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from netslim.errors import NetslimError
from netslim.training import Callback, distill, evaluate, predict, train

pytestmark = pytest.mark.gpu


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (calls.append(1), replay(graph)))
    return calls


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_graph_trains_as_eager_steps_do(convnet, images, replays, optimizer):
    eager = copy.deepcopy(convnet)
    options = {"epochs": 4, "batch_size": 18, "optimizer": optimizer, "clip": 1.0, "l2": 1e-4}
    expected = train(eager, images, cuda_graphs=False, **options)
    assert not replays
    history = train(convnet, images, **options)
    assert len(replays) > 20 and history.device == "cuda:0"
    assert history.epochs[-1].train.loss == pytest.approx(expected.epochs[-1].train.loss, rel=0.02)
    torch.testing.assert_close(convnet.eval()(images[0]), eager.eval()(images[0]), atol=0.05, rtol=0.05)


def test_a_seed_repeats_and_everything_comes_home(convnet, images, same_weights, replays):
    twin, state = copy.deepcopy(convnet), torch.cuda.get_rng_state()
    for model in (convnet, twin):
        prune.l1_unstructured(model.conv, "weight", 0.5)
        train(model, images, epochs=3, batch_size=16, augment="crop flip mixup", precision="bfloat16")
    assert replays and same_weights(convnet, twin) and torch.equal(torch.cuda.get_rng_state(), state)
    assert convnet.conv.weight.is_cpu and (convnet.conv.weight == 0).float().mean() == 0.5


class Moody(nn.Linear):
    """Does one of the things that a graph would freeze."""

    def __init__(self, habit):
        super().__init__(8, 3)
        self.habit, self.calls = habit, 0

    def forward(self, x):
        if self.habit == "counts":
            self.calls += 1
        if (self.habit == "draws" and random.random() < 0.5) or (self.habit == "reads" and x.sum() > 0):
            x = x * 1.01
        if self.habit == "waits":
            torch.cuda.synchronize()
        return super().forward(nn.functional.dropout(x, 0.05, self.training))


@pytest.mark.parametrize("habit", ["counts", "draws", "reads", "waits"])
def test_a_model_that_needs_python_stays_eager(points, replays, habit):
    model = Moody(habit)
    train(model, points, epochs=10, batch_size=16, lr=0.05)
    assert not replays and evaluate(model, points).top1 > 90


def test_distilling_with_features_and_seconds(convnet, images, same_weights, replays):
    student = copy.deepcopy(convnet)
    train(convnet, images, epochs=8, batch_size=16)
    before = copy.deepcopy(convnet)
    distill(student, convnet, images[0], epochs=12, batch_size=16, features=True, validation=0.2)
    assert replays and same_weights(before, convnet) and evaluate(student, images).top1 > 85
    outputs = predict(convnet, images, device="cuda")
    torch.testing.assert_close(outputs, predict(convnet, images), atol=0.02, rtol=0.02)
    assert distill(student, outputs, images, seconds=0.5).steps > 0


def test_a_run_resumes_on_the_gpu_or_the_cpu(convnet, images, tmp_path):
    class Stop(Callback):
        def after_step(self, model, fraction):
            if fraction > 0.4:
                raise KeyboardInterrupt

    for device in ("cuda", "cpu"):
        model, options = copy.deepcopy(convnet), {"checkpoint": tmp_path / device, "batch_size": 16}
        assert train(model, images, 8, callbacks=[Stop()], **options).interrupted
        assert len(train(model, images, 8, device=device, **options).epochs) == 8
        assert evaluate(model, images).top1 > 85


def test_nan_in_a_replay_names_its_step(convnet, images):
    with pytest.raises(NetslimError, match=r"NaN or infinite at step \d+"):
        train(convnet, images, epochs=5, batch_size=8, optimizer="sgd", lr=1e30)
    assert all(parameter.isfinite().all() and parameter.is_cpu for parameter in convnet.parameters())
