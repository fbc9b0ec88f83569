"""One layer of Event-SSM: norm, state-space operator, gate and residual, with event pooling."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from netslim.events import initial
from netslim.events.packing import TIME_FLOOR_US, Packed
from netslim.events.presets import Preset
from netslim.events.scan import as_planes, choose, kernels, scan

LAYER_EPSILON, BATCH_EPSILON, BATCH_MOMENTUM = 1e-6, 1e-5, 0.05


class Norm(nn.Module):
    """Layer norm, or batch norm over every real position of the batch."""

    mean: Tensor
    variance: Tensor

    def __init__(self, width: int, over_batch: bool) -> None:
        super().__init__()
        self.over_batch = over_batch
        self.scale, self.shift = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        if over_batch:
            self.register_buffer("mean", torch.zeros(width))
            self.register_buffer("variance", torch.ones(width))

    def forward(self, h: Tensor, rows: Tensor | None = None) -> Tensor:
        scale, shift = self.affine(h, rows)
        if self.over_batch:
            return torch.addcmul(shift, h, scale)
        return functional.layer_norm(h, h.shape[1:], scale, shift, LAYER_EPSILON)

    def affine(self, h: Tensor, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The scale and shift, with batch norm's statistics (of `h[rows]`, if given) folded in."""
        if not self.over_batch:
            return self.scale, self.shift
        mean, variance = self.mean, self.variance
        if self.training:
            counts = h.new_ones(len(h)) if rows is None else rows.bincount(minlength=len(h)).to(h.dtype)
            shares = counts / counts.sum()
            mean = shares @ h
            variance = shares @ (h - mean).square()
            self.mean.lerp_(mean.detach(), BATCH_MOMENTUM)
            self.variance.lerp_(variance.detach(), BATCH_MOMENTUM)
        scale = self.scale * (variance + BATCH_EPSILON).rsqrt()
        return scale, self.shift - mean * scale


class Layer(nn.Module):
    """Complex parameters are stored with a last axis of (real, imaginary)."""

    eigenvalues: nn.Parameter
    log_step: nn.Parameter
    B: nn.Parameter
    C: nn.Parameter
    D: nn.Parameter

    def __init__(self, preset: Preset, inputs: int, outputs: int, size: int, stride: int) -> None:
        super().__init__()
        self.preset, self.stride = preset, stride
        for name, value in initial.system(preset, inputs, outputs, size).items():
            setattr(
                self, name, nn.Parameter(torch.view_as_real(value).clone() if value.is_complex() else value)
            )
        self.norm = Norm(inputs if preset.prenorm else outputs, preset.norm == "batch")
        self.gate = initial.dense(outputs, outputs)
        self.skip = None if inputs == outputs else initial.dense(inputs, outputs)

    def extra_repr(self) -> str:
        return f"{self.B.shape[1]} -> {len(self.C)}, states={len(self.B)}, stride={self.stride}"

    def keep_states(self, index: Tensor) -> None:
        """Remove every state but these."""
        for name, axis in (("eigenvalues", 0), ("log_step", 0), ("B", 0), ("C", 1)):
            old = getattr(self, name)
            setattr(self, name, nn.Parameter(old.detach().index_select(axis, index), old.requires_grad))

    def dynamics(self) -> tuple[Tensor, Tensor]:
        """λ, and λΔ: the complex rate per millisecond."""
        eigenvalues = torch.view_as_complex(self.eigenvalues)
        if self.preset.clip_eigs:
            eigenvalues = torch.complex(eigenvalues.real.clamp(max=-1e-4), eigenvalues.imag)
        step = self.log_step.exp()
        return eigenvalues, eigenvalues * (
            step if self.preset.time_scale == 1 else step * self.preset.time_scale
        )

    def system(self) -> tuple[Tensor, Tensor, Tensor]:
        """In the scan's real layout: the rate per microsecond, B with the input's gain, and C with κ Re()."""
        eigenvalues, rate = self.dynamics()
        b = torch.view_as_complex(self.B).T
        if self.preset.discretization == "async":
            b = b * (rate.expm1() / eigenvalues)
        elif self.preset.discretization == "zoh":
            b = b / eigenvalues  # the scan supplies the factor a - 1
        both = 2.0 if self.preset.conj_sym else 1.0
        real, imaginary = self.C.unbind(2)
        return as_planes(rate) * 1e-3, as_planes(b).T, torch.cat([real * both, imaginary * -both], 1)

    def forward(self, given: Packed, solve: Callable[..., Tensor] = scan) -> Packed:
        """`solve` stands in for `scan`, to carry states between chunks or to observe them."""
        preset, h = self.preset, given.features
        rate, b, c = self.system()
        gaps = given.gaps if self.stride == 1 else given.gaps.view(-1, self.stride).sum(1)
        pooled = Packed(h, gaps, given.starts // self.stride)
        masks = self._masks(len(given.starts) - 1)
        hold = preset.discretization == "zoh"
        fused = _fused(preset, h, len(c))
        if fused and solve is scan and preset.prenorm and self._plain(given) and not hold:
            vectors = torch.stack([*self.norm.affine(h), self.D, self.gate.bias])
            system = b, rate, 0 if self.norm.over_batch else LAYER_EPSILON
            out = kernels("numba").block(
                h, gaps, given.starts, masks, vectors, c, self.gate.weight, system=system
            )
            return Packed(out, gaps, given.starts)

        u = self.norm(h, given.rows) if preset.prenorm else h
        options = {"rows": given.rows, "stride": self.stride, "hold": hold, "method": preset.scan}
        x = solve(functional.linear(u, b), rate, given.gaps, given.starts, **options)
        direct, residual = self._pool(given, u, h)
        if self.skip is None:
            direct = direct * self.D
        else:
            direct, residual = functional.linear(direct, self.D), self.skip(residual)
        if fused:
            vectors = self.gate.bias.expand(4, -1)
            out = kernels("numba").block(
                residual, gaps, pooled.starts, masks, vectors, c, self.gate.weight, scanned=(x, direct)
            )
        else:
            y = torch.addmm(direct, x, c.T)
            inner, outer = masks[pooled.owners()].unbind(1) if self.training else (1, 1)
            out = residual + y * self.gate(functional.gelu(y, approximate="tanh") * inner).sigmoid() * outer
        return Packed(out if preset.prenorm else self.norm(out), gaps, pooled.starts)

    def _plain(self, given: Packed) -> bool:
        return self.stride == 1 and self.skip is None and given.rows is None

    def _masks(self, samples: int) -> Tensor:
        """Dropout before and after the gate: one draw for each sample and feature, constant over time."""
        return functional.dropout(
            self.C.new_ones(samples, 2, len(self.C)), self.preset.dropout, self.training
        )

    def _pool(self, given: Packed, *tables: Tensor) -> list[Tensor]:
        """One row for each window of `stride` positions."""
        stride, rows = self.stride, given.rows
        if stride == 1 or self.preset.pooling == "last":  # as published, "last" takes the window's first
            return [
                table[::stride] if rows is None else table.index_select(0, rows[::stride]) for table in tables
            ]
        if self.preset.pooling == "timepool":
            weights = given.gaps.view(-1, stride) + TIME_FLOOR_US
            weights /= weights.sum(1, keepdim=True)
        else:
            weights = given.gaps.new_full((len(given.gaps) // stride, stride), 1 / stride)
        if _fused(self.preset, tables[0], tables[0].shape[1]):
            rows = torch.arange(len(given.gaps), dtype=torch.int32) if rows is None else rows
            pool = kernels("numba").Pool.apply
            return [pool(table, rows, weights.flatten(), given.starts, stride) for table in tables]
        expanded = (table if rows is None else functional.embedding(rows, table) for table in tables)
        return [(table.unflatten(0, (-1, stride)) * weights[..., None]).sum(1) for table in expanded]


def _fused(preset: Preset, like: Tensor, width: int) -> bool:
    """Whether the CPU kernels also take the steps around the scan, which needs rows of whole vectors."""
    return choose(preset.scan, like) == "numba" and width % kernels("numba").LANES == 0
