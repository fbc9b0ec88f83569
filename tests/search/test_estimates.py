"""The statistics and the latency model that steer the search, against independent answers."""

import math

import numpy as np
import pytest
import torch
from torch.nn.functional import one_hot

from netslim.data import as_source
from netslim.graph.cost import LayerCost
from netslim.search.costs import Latency
from netslim.search.exam import Exam
from netslim.search.steering import Steering


def answers(right, labels):
    return one_hot(torch.where(right, labels, 1 - labels), 2).float() * 4 - 2


def paired(count, lost, gained, metric=None):
    """The mark of a candidate that spoils and mends these shares of the answers."""
    labels, draw = torch.randint(2, (count,)), torch.rand(count)
    before = (draw < 0.8) | (draw >= 0.8 + gained + 0.05)
    after = (before & (draw >= lost)) | ((draw >= 0.8) & (draw < 0.8 + gained))
    exam = Exam(as_source((torch.zeros(count, 1), labels)), answers(before, labels), metric)
    return exam.mark(answers(after, labels)), 100 * (before.double() - after.double())


@pytest.mark.parametrize("metric", [None, lambda outputs, labels: 100.0 * (outputs.argmax(1) == labels)])
def test_drop_and_error_are_those_of_the_paired_differences(metric):
    mark, differences = paired(4000, 0.04, 0.03, metric)
    assert mark.drop == pytest.approx(float(differences.mean()), abs=1e-4)
    assert mark.error == pytest.approx(float(differences.std()) / math.sqrt(4000), rel=0.3)


def test_a_file_right_on_the_budget_passes_about_one_time_in_ten():
    passes = sum(paired(600, 0.04, 0.03)[0].bound <= 1 for _ in range(150))
    assert 3 <= passes <= 24


def test_few_samples_confirm_nothing_even_if_no_answer_changed():
    assert paired(60, 0, 0)[0].bound > 1 > paired(6000, 0, 0)[0].bound


def test_a_passed_confirmation_gives_more_room_only_where_samples_are_few():
    gains = []
    for count in (600, 60_000):
        odds = 4 * torch.randn(count)
        labels = (torch.rand(count) > odds.sigmoid()).long()
        exam = Exam(as_source((torch.zeros(count, 1), labels)), scores(odds), None)
        steering, mark = Steering(exam, 3 * count, 1, 0), exam.mark(scores(odds + 0.4 * torch.randn(count)))
        before = steering.headroom(mark)
        steering.learn(mark, 0, mark, accepted=True)
        gains.append((steering.headroom(mark) - before) / mark.divergence)
    assert gains[0] > 0.1 and 0 <= gains[1] < 0.01


def scores(leads):
    return torch.stack([leads, -leads], 1) / 2


def test_the_smooth_drop_follows_the_true_one_with_less_noise():
    found = []
    for _ in range(30):
        odds = 4 * torch.randn(1500)  # calibrated, by construction
        labels = (torch.rand(1500) > odds.sigmoid()).long()
        exam = Exam(as_source((torch.zeros(1500, 1), labels)), scores(odds), None)
        mark = exam.mark(3 * scores(odds + torch.randn(1500)))
        found.append((mark.drop, mark.smooth))
    hard, smooth = torch.tensor(found).T
    assert smooth.mean() == pytest.approx(hard.mean(), rel=0.25) and smooth.std() < 0.7 * hard.std()


def test_memorised_samples_do_not_hide_a_drop():
    new, noise = 9 + 5 * torch.randn(6000), 2.5 * torch.randn(6000)
    memorised = torch.maximum(new, 7 + torch.randn(6000))  # training has pushed the hard samples over
    source = as_source((torch.zeros(6000, 1), torch.zeros(6000, dtype=torch.long)))

    def bound(leads, seen):
        return Exam(source, scores(leads), None, seen).mark(scores(leads + noise)).bound

    assert bound(memorised, seen=False) < 1 < bound(new, seen=False) < bound(memorised, seen=True)
    assert bound(new, seen=True) == bound(new, seen=False)


def test_the_latency_model_learns_that_time_goes_on_outputs_and_not_on_macs():
    def layer(inputs, outputs):
        return LayerCost(
            "",
            "",
            9 * inputs * outputs,
            9 * inputs * outputs * 1024,
            0,
            inputs,
            outputs,
            1,
            (outputs, 32, 32),
        )

    latency = Latency(1, "float")
    for widths in np.random.default_rng(0).choice([16, 32, 64, 128], (8, 2)).tolist():
        latency.observe([layer(*widths)], 0.01 * widths[1])
    dense = layer(64, 64)
    assert latency(dense, 32, 64) / latency(dense, 64, 64) == pytest.approx(1, abs=0.1)
    assert latency(dense, 64, 32) / latency(dense, 64, 64) == pytest.approx(0.5, abs=0.1)
