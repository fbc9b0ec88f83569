"""AdamW straight on torch's fused kernel.

`torch.optim.AdamW` spends about 0.1 ms in Python on each group of parameters, and we have a group for each
rate, which comes to a quarter of a small model's step. Its first use also imports the compiler.
"""

from typing import Any

import torch
from torch import Tensor


class LeanAdamW:
    """The part of an optimizer that the loop uses. Each group has `params`, `lr` and `weight_decay`."""

    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float]) -> None:
        self.param_groups, self.betas = list[dict[str, Any]](), betas
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        for group in groups:
            self.add_param_group(group)

    def add_param_group(self, group: dict[str, Any]) -> None:
        """A group without `lr` or `weight_decay` takes the last one's."""
        self.param_groups.append((self.param_groups[-1] if self.param_groups else {}) | group)
        for p in group["params"]:
            self.state[p] = {
                "mean": torch.zeros_like(p),
                "square": torch.zeros_like(p),
                "step": p.new_zeros((), dtype=torch.float32),
            }

    @torch.no_grad()
    def step(self) -> None:
        if counters := [state["step"] for p, state in self.state.items() if p.grad is not None]:
            torch._foreach_add_(counters, 1)
        for group in self.param_groups:
            if not (moved := [p for p in group["params"] if p.grad is not None]):
                continue
            means, squares, steps = zip(*(self.state[p].values() for p in moved), strict=True)
            torch._fused_adamw_(
                moved,
                [_dense(p.grad) for p in moved],
                means,
                squares,
                [],
                steps,
                lr=group["lr"],
                beta1=self.betas[0],
                beta2=self.betas[1],
                weight_decay=group["weight_decay"],
                eps=1e-8,
                amsgrad=False,
                maximize=False,
            )

    def state_dict(self) -> dict[str, Any]:
        return {"state": list(self.state.values())}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for state, values in zip(self.state.values(), saved["state"], strict=True):
            for name, tensor in state.items():
                tensor.copy_(values[name])


def _dense(gradient: Tensor) -> Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient
