"""Initial weights, after S5 (Smith et al. 2023, arXiv:2208.04933) as Event-SSM scales them."""

import math

import torch
from torch import Tensor, nn

from netslim.events.presets import Preset

_CUT_DEVIATION = 0.87962566  # of a unit normal cut at two deviations


def truncated(rows: int, columns: int, variance: float) -> Tensor:
    deviation = math.sqrt(variance) / _CUT_DEVIATION
    return nn.init.trunc_normal_(torch.empty(rows, columns), 0, deviation, -2 * deviation, 2 * deviation)


def dense(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    layer.load_state_dict({"weight": truncated(outputs, inputs, 1 / inputs), "bias": torch.zeros(outputs)})
    return layer


def hippo(size: int, half: bool = False) -> tuple[Tensor, Tensor]:
    """The eigensystem of the normal part of HiPPO-LegS; with `half`, one of each conjugate pair."""
    root = (2 * torch.arange(size, dtype=torch.float64) + 1).sqrt()
    lower = -0.5 * torch.outer(root, root).tril(-1)
    frequencies, vectors = torch.linalg.eigh(-1j * (lower - lower.T))
    kept = size // 2 if half else size
    return (-0.5 + 1j * frequencies[:kept]).cfloat(), vectors[:, :kept].cfloat()


def system(preset: Preset, inputs: int, outputs: int, size: int) -> dict[str, Tensor]:
    """One layer's λ (S,), log step (S,), B (S, inputs), C (outputs, S) and D, from `size` nominal states."""
    eigenvalues, vectors = hippo(preset.block, preset.conj_sym)
    blocks = size // preset.block
    basis = torch.block_diag(*[vectors] * blocks)
    states = basis.shape[1]
    if preset.c_init == "normal":
        c = torch.randn(outputs, states, dtype=torch.complex64)
    else:
        variance = 1 / (size * outputs) if preset.c_init == "published" else 1 / size
        c = torch.complex(truncated(outputs, size, variance), truncated(outputs, size, variance)) @ basis
    return {
        "eigenvalues": eigenvalues.repeat(blocks),
        "log_step": torch.empty(states).uniform_(math.log(preset.step_min), math.log(preset.step_max)),
        "B": basis.mH @ truncated(size, inputs, 1 / size).to(basis),
        "C": c,
        "D": torch.randn(inputs) if inputs == outputs else truncated(outputs, inputs, 2 / (inputs + outputs)),
    }
