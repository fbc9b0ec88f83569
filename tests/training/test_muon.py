import torch
from torch import nn

import netslim
from netslim.training.muon import affordable, orthogonalised


def test_singular_vectors_stay_and_their_values_come_near_one():
    for shape in [(8, 30), (30, 8)]:
        u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
        core = u.T @ orthogonalised(u * torch.logspace(0, -2, 8) @ v) @ v.T
        torch.testing.assert_close(core, core.diag().diag(), atol=1e-3, rtol=0)
        assert core.diag().min() > 0.6 and core.diag().max() < 1.25


def test_large_matrices_are_left_to_adam():
    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 4))
    assert affordable(model, step_macs=3 * 512 * 516 * 64) == {model[1].weight}


def test_it_trains_a_convolutional_classifier():
    x = torch.randn(1500, 2, 6, 6)
    y = (x[:, 0].mean((1, 2)) > x[:, 1].mean((1, 2))).long()
    model = nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(288, 2))
    netslim.train(model, (x[:1200], y[:1200]), epochs=5, optimizer="muon", device="cpu")
    assert netslim.evaluate(model, (x[1200:], y[1200:])).top1 > 88
