"""One layer of Event-SSM: norm, state-space operator, gate and residual, with event pooling."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.nn import functional

from netslim.events import initial
from netslim.events.packing import TIME_FLOOR_US, Packed
from netslim.events.presets import Preset
from netslim.events.scan import choose, kernels, scan
from netslim.events.system import System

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

    def forward(self, given: Packed, system: System, solve: Callable[..., Tensor] = scan) -> Packed:
        """`system` comes from `systems`. `solve` stands in for `scan`, to carry or observe the states."""
        preset, h, stride = self.preset, given.features, self.stride
        gaps = given.gaps if stride == 1 else given.gaps.view(-1, stride).sum(1)
        starts, weights = given.starts // stride, self._weights(given.gaps)
        hold, cpu = preset.discretization == "zoh", _fused(preset, h, system.c.shape[0])
        if cpu and preset.prenorm and solve is scan and self.skip is None and given.rows is None and not hold:
            vectors = torch.stack([*self.norm.affine(h), self.D, self.gate.bias])
            epsilon = 0.0 if self.norm.over_batch else LAYER_EPSILON
            return Packed(
                cpu.layer(given, weights, stride, system, self.gate.weight, vectors, epsilon), gaps, starts
            )

        u = self.norm(h, given.rows) if preset.prenorm else h
        options = {"rows": given.rows, "stride": stride, "hold": hold, "method": preset.scan}
        x = solve(functional.linear(u, system.b), system.rate, given.gaps, given.starts, **options)
        if self.skip is None:
            direct, residual = self._pool(given, u * self.D, weights), self._pool(given, h, weights)
        else:
            direct = functional.linear(self._pool(given, u, weights), self.D)
            residual = self.skip(self._pool(given, h, weights))
        pooled = Packed(residual, gaps, starts)
        if cpu:
            out = cpu.read_out(pooled, x, direct, system, self.gate)
        else:
            y = torch.addmm(direct, x, system.c.T)
            inner, outer = system.masks[pooled.owners()].unbind(1) if self.training else (1, 1)
            out = residual + y * self.gate(functional.gelu(y, approximate="tanh") * inner).sigmoid() * outer
        return Packed(out if preset.prenorm else self.norm(out), gaps, starts)

    def _weights(self, gaps: Tensor) -> Tensor | None:
        """Each position's share of its window."""
        if self.stride == 1:
            return None
        if self.preset.pooling == "avgpool":
            return torch.full_like(gaps, 1 / self.stride)
        if self.preset.pooling == "timepool":
            weights = gaps.view(-1, self.stride) + TIME_FLOOR_US
            return weights.div_(weights.sum(1, keepdim=True)).flatten()
        weights = torch.zeros_like(gaps)
        weights[:: self.stride] = 1  # as published, "last" takes the window's first
        return weights

    def _pool(self, given: Packed, table: Tensor, weights: Tensor | None) -> Tensor:
        rows = given.rows
        if weights is not None and (cpu := _fused(self.preset, table, table.shape[1])):
            rows = torch.arange(len(table), dtype=torch.int32) if rows is None else rows
            return cpu.Pool.apply(table, rows, weights, given.starts, self.stride)
        values = table if rows is None else functional.embedding(rows, table)
        return (
            values if weights is None else (values * weights[:, None]).unflatten(0, (-1, self.stride)).sum(1)
        )


def _fused(preset: Preset, like: Tensor, width: int) -> ModuleType | None:
    """The CPU kernels, if they also take the steps around the scan, which needs rows of whole vectors."""
    if choose(preset.scan, like) == "numba" and width % kernels("numba").LANES == 0:
        return kernels("numba")
    return None
