"""The numerical kernels, against brute force."""

import itertools

import pytest
import torch
from torch import nn

from netslim.pruning import matrix as matrix_module
from netslim.pruning.admm import Sparsifier
from netslim.pruning.eliminate import Reader, eliminate, removal
from netslim.pruning.matrix import Matrix
from netslim.pruning.moments import Moments, draw_rows
from netslim.pruning.ranking import keep_share

LAYERS = [
    (lambda: nn.Linear(6, 4), (3, 5, 6)),
    (lambda: nn.Conv1d(4, 6, 4, padding="same", dilation=2), (2, 4, 11)),
    (lambda: nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 0), groups=2), (2, 4, 7, 6)),
    (lambda: nn.Conv2d(4, 8, 3, padding=1, groups=4, padding_mode="reflect"), (2, 4, 5, 6)),
    (lambda: nn.Conv3d(2, 3, 2, stride=2), (2, 2, 4, 5, 4)),
    (lambda: nn.ConvTranspose2d(4, 6, (3, 2), 2, (1, 0), (1, 0), groups=2), (2, 4, 4, 5)),
    (lambda: nn.ConvTranspose1d(4, 3, 2, 3, padding=2, dilation=2), (2, 4, 6)),
]


@pytest.mark.parametrize("limit", [5000, 3])
@pytest.mark.parametrize(("make", "shape"), LAYERS)
@torch.no_grad()
def test_patches_times_the_matrix_is_the_layer(make, shape, limit, monkeypatch):
    monkeypatch.setattr(matrix_module, "MAX_FEATURES", limit)
    layer, x = make().double(), torch.randn(shape, dtype=torch.float64)
    layer.bias.zero_()
    matrix, y = Matrix(layer), layer(x)
    rows = torch.randperm(len(matrix.rows(y)))[:9]
    computed = [matrix.response(matrix.weight(), patch) for patch in matrix.patches(x, y, rows).unbind(1)]
    torch.testing.assert_close(torch.stack(computed), matrix.rows(y)[rows])
    torch.testing.assert_close(matrix.apply(layer.weight, x, y), y)
    assert torch.equal(matrix.unfold(matrix.weight()), layer.weight)


def regression_of(x, y=None, weights=None):
    moments = Moments()
    for rows in torch.arange(len(x)).split(97):
        moments.add(
            x[None, rows],
            torch.ones(len(rows)) if weights is None else weights[rows],
            y if y is None else y[None, rows],
        )
    return moments.regression()


def test_batched_float32_moments_survive_a_large_mean():
    x, y, weights = torch.randn(900, 250) + 1000, torch.randn(900, 3), torch.rand(900)
    found = regression_of(x, y, weights)
    expected = torch.cov(torch.cat([x, y], 1).double().T, correction=0, aweights=weights.double()).float()
    torch.testing.assert_close(
        found.hessian[0] - found.damping[0].diag(), expected[:250, :250], atol=1e-5, rtol=0
    )
    torch.testing.assert_close(found.cross[0], expected[250:, :250], atol=1e-5, rtol=0)


@pytest.mark.parametrize("x", [torch.zeros(5, 8), torch.ones(1, 8), torch.arange(3.0)[:, None].expand(3, 8)])
def test_singular_statistics_give_a_small_correction(x):
    assert regression_of(x, torch.randn(len(x), 2)).correction().abs().max() < 2


def test_drawn_rows_are_unbiased_and_skip_what_does_not_matter():
    importance = torch.rand(500) ** 4 * (torch.arange(500) % 3 > 0)
    values = torch.rand(500)
    draws = [draw_rows(importance, 60) for _ in range(200)]
    estimate = sum((values[rows] * weights).sum() for rows, weights in draws) / len(draws)
    assert estimate == pytest.approx(float((values * importance).sum()), rel=0.02)
    assert all(importance[rows].all() and len(rows) <= 61 for rows, _ in draws)


def problem(features, outputs=3):
    x = torch.randn(4 * features, features, dtype=torch.float64) @ torch.randn(features, features).double()
    return x.T @ x / len(x) + 0.01 * torch.eye(features), torch.randn(features, outputs, dtype=torch.float64)


def least_error(hessian, weight, kept):
    change = -weight.clone()
    change[kept] += torch.linalg.solve(hessian[kept][:, kept], hessian[kept] @ weight)
    return float((change * (hessian @ change)).sum()), change


def test_elimination_is_the_greedy_order_of_refitting_from_scratch():
    labels = [torch.tensor([0, 1, 2, 3, 4, 0, 1, 2, 3, 4, -1]), torch.tensor([4, 4, 4, 1, -1, 2, 2])]
    problems = [problem(len(units)) for units in labels]
    order, added = eliminate(
        [Reader.of(u, h.inverse(), w) for u, (h, w) in zip(labels, problems, strict=True)], 5
    )

    def error(gone):
        masks = [~torch.isin(units, torch.tensor(gone)) for units in labels]
        return sum(least_error(*each, kept)[0] for each, kept in zip(problems, masks, strict=True))

    for step in range(5):
        gone = order[:step].tolist()
        assert order[step] == min(set(range(5)) - set(gone), key=lambda unit: error([*gone, unit]))
        assert added[: step + 1].sum() == pytest.approx(error(order[: step + 1].tolist()))


def test_elimination_in_rounds_reports_true_errors_and_spares_one_of_two_twins():
    x = torch.randn(2000, 100, dtype=torch.float64)
    x[:, 50:] = x[:, :50]
    hessian, weight = x.T @ x / 2000 + 1e-6 * torch.eye(100), torch.randn(100, 8, dtype=torch.float64)
    order, added = eliminate([Reader.of(torch.arange(100), hessian.inverse(), weight)], 100)
    assert sorted((order[:50] % 50).tolist()) == list(range(50))
    kept = ~torch.isin(torch.arange(100), order[:77])
    error, change = least_error(hessian, weight, kept)
    assert added[:77].sum() == pytest.approx(error, rel=1e-5)
    torch.testing.assert_close(
        removal(hessian.inverse()[None], weight.T[None], ~kept[None])[0], change.T, atol=1e-4, rtol=0
    )


def test_admm_comes_close_to_the_best_of_all_masks():
    found = best = by_magnitude = 0
    for _ in range(8):
        hessian, weight = problem(8, 1)
        sparse, mask = Sparsifier(hessian[None], torch.ones(1, 1, 1)).solve(
            weight.T[None], lambda s: keep_share(s, 0.5)
        )
        assert mask.sum() == 4 and not sparse[~mask].any()
        change = sparse[0].T - weight
        found += float(change.T @ hessian @ change)
        best += min(
            least_error(hessian, weight, list(kept))[0] for kept in itertools.combinations(range(8), 4)
        )
        by_magnitude += least_error(hessian, weight, keep_share(weight[:, 0].abs(), 0.5))[0]
    assert best <= found < min(1.6 * best, by_magnitude)
