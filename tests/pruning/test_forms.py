"""Low rank and smaller kernels: chosen where they are free, and fitted as least squares would."""

import pytest
import torch
from torch import nn

from netslim import graph, pruning
from netslim.data import as_source
from netslim.graph.cost import LayerCost, count_macs
from netslim.pruning.choose import least_within, savings
from netslim.pruning.forms import Form
from netslim.pruning.survey import FORMS


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_low_rank_matches_the_truncated_svd_of_the_weighted_outputs(shape):
    weight, x, scale = (
        torch.randn(shape),
        torch.randn(200, shape[1]) @ torch.randn(shape[1], shape[1]),
        torch.rand(shape[0]) + 0.5,
    )
    weight, x, scale = weight.double(), x.double(), scale.double()
    fitted = Form(rank=3).fitter((x.T @ x)[None], scale.square().diag()[None])(weight[None])[0]
    u, values, v = torch.linalg.svd(x @ weight.T * scale, full_matrices=False)
    torch.testing.assert_close(x @ fitted.T * scale, u[:, :3] * values[:3] @ v[:3])


def test_a_smaller_kernel_matches_least_squares():
    weight, x = torch.randn(4, 18).double(), (torch.randn(200, 18) @ torch.randn(18, 18)).double()
    fitted = Form(0, (1, 3), (3, 3)).fitter((x.T @ x)[None], torch.eye(4)[None])(weight[None])[0]
    torch.testing.assert_close(fitted[:, 6:12], torch.linalg.lstsq(x[:, 6:12], x @ weight.T).solution.T)
    assert not fitted[:, :6].any() and not fitted[:, 12:].any()


def test_forms_that_lose_nothing_are_found_and_cost_what_was_predicted():
    model = nn.Sequential(*(nn.Conv2d(32, 32, 3, padding=1) if at % 2 == 0 else nn.Tanh() for at in range(5)))
    model[0].weight.data *= nn.functional.pad(torch.ones(1, 1), [1] * 4)
    model[2].weight.data = (torch.randn(32, 8) @ torch.randn(8, 288)).view(32, 32, 3, 3) / 50
    x = torch.randn(600, 32, 6, 6)
    survey = pruning.survey(graph.capture(model, x[:2]), as_source(x), structures=FORMS)
    choice = pruning.choose(survey, None, least_within(survey, LayerCost.macs_at, 1e-4, 8, 1) + 1e-6)
    assert choice.forms == {"0": Form(0, (1, 1), (3, 3)), "2": Form(8)}
    small = pruning.apply(survey, choice)
    assert count_macs(small, x[:2]) / count_macs(model, x[:2]) == pytest.approx(choice.kept, rel=1e-3)
    factors = savings(survey, LayerCost.macs_at, choice, 8)
    assert factors["ranks"] * factors["kernels"] * choice.kept == pytest.approx(1)
    new = torch.randn(50, 32, 6, 6)
    assert (small(new) - model(new)).norm() < 0.01 * model(new).norm()
