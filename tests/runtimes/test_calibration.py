import pytest
import torch
import torch.nn.functional as F

from netslim.runtimes.calibration import Observer, rounded_weight, rounding_shift, weight_steps


def squared_error(x, low, high):
    step = (high - low) / 255
    return (torch.fake_quantize_per_tensor_affine(x, step, round(-low / step), 0, 255) - x).square().mean()


@pytest.mark.parametrize("shape", [torch.clone, torch.relu, lambda x: x**3, lambda x: F.silu(3 * x)])
def test_the_chosen_range_is_as_good_as_a_search(shape):
    x, seen = shape(torch.randn(4, 50_000)), Observer()
    for batch in x:
        seen.add(batch)
    shares = torch.linspace(0.3, 1, 8).tolist()
    best = min(squared_error(x, a * seen.low, b * seen.high) for a in shares for b in shares)
    assert squared_error(x, *seen.best_range()) < 1.03 * best


def test_constant_and_masked_tensors_get_finite_ranges():
    zeros, masked = Observer(), Observer()
    zeros.add(torch.zeros(10))
    masked.add(torch.tensor([-torch.inf, 1.0, 2.0]))
    assert zeros.best_range() == (0, 0) and masked.best_range() == (0, 2)


@pytest.mark.parametrize(("groups", "padding"), [(1, 0), (1, 1), (2, 1), (8, 1)])
def test_bias_correction_restores_the_mean_output(groups, padding):
    x, weight = torch.rand(64, 8, 3, 4) + torch.rand(8, 1, 1), torch.randn(16, 8 // groups, 3, 3)
    lost = F.conv2d(x, weight - rounded_weight(weight, 7), padding=padding, groups=groups).mean((0, 2, 3))
    torch.testing.assert_close(
        rounding_shift(weight - rounded_weight(weight, 7), x.mean(0), (padding, padding)), lost
    )


def test_rounding_errors_cancel_within_a_kernel_and_zeros_stay():
    weight = torch.randn(16, 8, 3, 3) * (torch.rand(16, 8, 3, 3) < 0.7)
    rounded, steps = rounded_weight(weight, 64), weight_steps(weight, 64)
    errors = (rounded - weight) / steps
    assert errors.abs().max() < 1 and errors.sum((2, 3)).abs().max() < 0.501
    assert not rounded[weight == 0].any()
    torch.testing.assert_close(weight_steps(rounded, 64), steps)
