"""From a layer's complex parameters to the real matrices that one step computes with."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from netslim.events.presets import Preset
from netslim.events.scan import as_planes


class System(NamedTuple):
    """In the scan's layout: the real parts of the S states, then their imaginary parts."""

    rate: Tensor
    """(2S,): λΔ per microsecond."""
    b: Tensor
    """(2S, inputs), with the discretization's gain."""
    c: Tensor
    """(outputs, 2S), such that c @ x is κ Re(C x)."""
    masks: Tensor
    """(samples, 2, outputs): dropout before and after the gate, constant over a sample's time."""


def dynamics(preset: Preset, eigenvalues: Tensor, log_step: Tensor) -> tuple[Tensor, Tensor]:
    """λ, and λΔ: the complex rate per millisecond."""
    values = torch.view_as_complex(eigenvalues)
    if preset.clip_eigs:
        values = torch.complex(values.real.clamp(max=-1e-4), values.imag)
    step = log_step.exp()
    return values, values * (step if preset.time_scale == 1 else step * preset.time_scale)


def systems(layers: Iterable[Any], samples: int = 1) -> Iterator[System]:
    """One for each layer. Neighbours of one shape go together: the calls cost more than the arithmetic."""
    for (*_, training), run in itertools.groupby(
        layers, lambda each: (each.B.shape, each.C.shape, each.training)
    ):
        alike = list(run)
        preset = alike[0].preset
        names = "eigenvalues", "log_step", "B", "C"
        *poles, b, c = (torch.stack([getattr(layer, name) for layer in alike]) for name in names)
        eigenvalues, rate = dynamics(preset, *poles)
        b = torch.view_as_complex(b)
        if preset.discretization == "async":
            b = b * (rate.expm1() / eigenvalues)[..., None]
        elif preset.discretization == "zoh":
            b = b / eigenvalues[..., None]  # the scan supplies the factor a - 1
        b = torch.view_as_real(b).movedim(-1, 1).flatten(1, 2)
        real, imaginary = (2 * c if preset.conj_sym else c).unbind(-1)
        masks = functional.dropout(c.new_ones(len(c), samples, 2, c.shape[1]), preset.dropout, training)
        parts = as_planes(rate) * 1e-3, b, torch.cat([real, -imaginary], -1), masks
        yield from map(System, *(part.unbind() for part in parts))
