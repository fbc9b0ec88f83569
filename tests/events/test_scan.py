import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from netslim import NetslimError
from netslim.events.scan import scan


def loop(values, rate, gaps, starts, rows, stride, hold):
    """The recurrence as it is defined, one event at a time."""
    values = torch.complex(*(values if rows is None else values[rows]).chunk(2, 1))
    decays = (gaps[:, None] * torch.complex(*rate.chunk(2))).exp()
    states = []
    for k, (a, v) in enumerate(zip(decays, values, strict=True)):
        states.append((0 if k in starts else a * states[-1]) + ((a - 1) * v if hold else v))
    states = torch.stack(states[::stride])
    return torch.cat([states.real, states.imag], 1)


def problem(states, stride, table, windows):
    starts = np.cumsum([0, *windows]) * stride
    count = int(starts[-1])
    # As in a model: eigenvalues near -1/2 + 20i, with steps that give memories of 10 to 10,000 events.
    rate = torch.cat([-0.3 - torch.rand(states), torch.randn(states) * 20]) * torch.logspace(
        -1, -4, states
    ).repeat(2)
    gaps = torch.rand(count).square() * 3 * (torch.rand(count) < 0.7)
    gaps[count // 2] = 40
    values = torch.randn(table or count, 2 * states)
    return values, rate, gaps, starts, torch.randint(table, (count,)) if table else None


def check(method, device, states, stride, table, hold, windows=(1, 37, 2, 9)):
    values, rate, gaps, starts, rows = problem(states, stride, table, windows)
    weights = torch.randn(len(gaps) // stride, 2 * states)
    exact = [part.double().requires_grad_() for part in (values, rate)]
    expected = loop(*exact, gaps.double(), starts.tolist(), rows, stride, hold)
    given = [part.to(device).requires_grad_() for part in (values, rate)]
    rows = rows if rows is None else rows.to(device)
    found = scan(*given, gaps.to(device), starts, rows=rows, stride=stride, hold=hold, method=method)
    ours = found, *torch.autograd.grad(found, given, weights.to(device))
    theirs = expected, *torch.autograd.grad(expected, exact, weights.double())
    for one, other in zip(ours, theirs, strict=True):
        assert (one.cpu() - other).abs().max() < 3e-5 * other.abs().max()


CASES = [(16, 1, 0, False), (5, 3, 7, False), (20, 1, 7, True), (32, 4, 0, True), (8, 5, 0, False)]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("method", ["parallel", "numba"])
def test_matches_a_float64_loop(method, case):
    check(method, "cpu", *case)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*CASES, (200, 8, 50, False, (700, 1, 90)), (16, 100, 0, False, (2, 1))])
@pytest.mark.parametrize("method", ["parallel", "triton"])
def test_matches_a_float64_loop_on_a_gpu(method, case):
    check(method, "cuda", *case)


def test_triton_matches_in_its_interpreter():
    pytest.importorskip("triton")
    # Triton reads the switch when it is first imported, so this needs a process of its own.
    done = subprocess.run(
        [sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()


def test_slow_decay_survives_microsecond_gaps():
    """exp(rate gap) is 1 - 1e-7 here, which float32 cannot hold."""
    count, rate = 200_000, torch.tensor([-1e-7, 3e-6])
    values = torch.zeros(count, 2)
    values[0, 0] = 1
    last = scan(values, rate, torch.ones(count), [0, count])[-1]
    assert complex(*last.tolist()) == pytest.approx(np.exp(complex(*rate.tolist()) * (count - 1)), abs=5e-3)


@pytest.mark.parametrize("openmp", [True, False])
def test_threads_give_the_same_result(monkeypatch, openmp):
    if not openmp:
        monkeypatch.setattr("netslim.events.cpu.threads._openmp", lambda: None)
    values, rate, gaps, starts, rows = problem(128, 2, 30, [900, 300, 1, 1500, 940])
    results = []
    for threads in (3, 1):
        torch.set_num_threads(threads)
        given = [part.clone().requires_grad_() for part in (values, rate)]
        states = scan(*given, gaps, starts, rows=rows, stride=2)
        results.append([states, *torch.autograd.grad(states.square().sum(), given)])
        assert torch.get_num_threads() == threads
    for one, other in zip(*results, strict=True):
        assert (one - other).abs().max() <= 1e-5 * other.abs().max()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"starts": [0, 3, 8]}, "whole windows"),
        ({"starts": [0, 12]}, "do not fit"),
        ({"rows": torch.arange(8) + 1}, "outside the table"),
        ({"method": "fast"}, "unknown"),
        ({"method": "numba", "values": torch.zeros(8, 4).double()}, "float32"),
    ],
)
def test_refuses_what_would_overrun(change, message):
    given = {"values": torch.zeros(8, 4), "rate": torch.zeros(4), "gaps": torch.ones(8), "starts": [0, 8]}
    with pytest.raises(NetslimError, match=message):
        scan(**given | change, stride=2)


if __name__ == "__main__":
    from netslim.events import cuda

    torch.manual_seed(0)
    cuda.CHUNK = 4  # several levels of carries from few events
    for each in CASES:
        check("triton", "cpu", *each, windows=(1, 11, 2))
