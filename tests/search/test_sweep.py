import pytest
import torch
from torch import nn

from netslim import NetslimError
from netslim.pruning import calibration, prune
from netslim.search.sweep import sweep
from netslim.training import evaluate


@pytest.fixture
def task():
    model, x = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4, bias=False)), torch.randn(600, 8)
    return model, x, model(x).argmax(1)


def test_points_equal_separate_prunings_from_one_calibration_a_pattern(task, monkeypatch, tmp_path):
    model, x, y = task
    data, held = (x[:400], y[:400]), (x[400:], y[400:])
    gathered, gather = [], calibration.Calibration.gather
    monkeypatch.setattr(calibration.Calibration, "gather", lambda *args: gathered.append(gather(*args)))
    found = sweep(model, data, [0.5, 0.9], ["weights", "channels", "2:4"], validation=held, epochs=1)
    assert len(gathered) == 3 and len(found.points) == 5 and found.dense.score == 100
    for point in found.points:
        assert point.score == evaluate(prune(model, data, point.amount, pattern=point.pattern), held).top1
        assert point.parameters < found.dense.parameters and point.tuned is not None
        assert (point.macs < found.dense.macs) == (point.pattern == "channels")
    assert len(found.plot(tmp_path / "sweep.png").axes[0].get_legend().get_texts()) == 6
    assert (tmp_path / "sweep.png").exists() and "not time" in repr(found)


def test_without_labels_it_measures_agreement(task):
    model, x, _ = task
    found = sweep(model, x, [0.0, 0.9], "weights", criterion="l1")
    assert found.measure == "agreement %" and found.points[0].score == 100 > found.points[1].score


@pytest.mark.parametrize(
    ("options", "message"),
    [({"amounts": [0.5, 90]}, "not a share"), ({"patterns": []}, "nothing"), ({"lr": 0.1}, "need epochs")],
)
def test_mistakes_are_caught_before_the_work(task, options, message):
    with pytest.raises(NetslimError, match=message):
        sweep(task[0], task[1:], **options)
