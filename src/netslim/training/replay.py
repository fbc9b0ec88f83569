"""Replaying a whole step as one CUDA graph: launching kernels is most of a small model's time."""

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from netslim.calls import map_tensors, tensors
from netslim.data.probe import random_state
from netslim.training.ledger import Figures
from netslim.training.objective import Example
from netslim.training.optimizers import Schedule
from netslim.training.ranks import Ranks
from netslim.training.recipe import Recipe
from netslim.training.step import Step

_EAGER_STEPS = 8  # a capture costs a few steps, so only a shape that has come this often gets one
_MOST_GRAPHS = 32


def can_replay(recipe: Recipe, device: torch.device, ranks: Ranks) -> bool:
    """A replay runs no Python, which callbacks and unknown optimizers need."""
    plain = recipe.optimizer in ("adamw", "adam", "sgd") and not (recipe.callbacks or recipe.compile)
    return recipe.cuda_graphs and device.type == "cuda" and plain and ranks.count == recipe.accumulate == 1


class Replay:
    """Called like `Step`. A model that reads values on the host or keeps state in Python stays eager."""

    def __init__(self, step: Step, schedule: Schedule) -> None:
        self.step, self.schedule = step, schedule
        self.peaks = torch.tensor(schedule.peaks, device="cuda")
        self.rates = self.peaks.clone()
        self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self.seen: Counter[Any] = Counter()
        self.graphs: dict[Any, tuple[torch.cuda.CUDAGraph, list[Tensor], Figures]] = {}
        self.possible = True

    def __call__(
        self, examples: Sequence[Example], weights: Sequence[float], fraction: float
    ) -> list[Figures]:
        if not self.possible:
            return self.step(examples, weights, fraction)
        (example,) = examples
        leaves = pytree.tree_leaves(example)
        key = tuple(leaf.shape if isinstance(leaf, Tensor) else repr(leaf) for leaf in leaves)
        self.seen[key] += 1
        if self.seen[key] == _EAGER_STEPS + 1 and len(self.graphs) < _MOST_GRAPHS:
            self._capture(key, example)
        if key not in self.graphs:
            return self._eager(example, fraction, watch=2 <= self.seen[key] <= 3)
        graph, slots, figures = self.graphs[key]
        for slot, tensor in zip(slots, (leaf for leaf in leaves if isinstance(leaf, Tensor)), strict=True):
            slot.copy_(tensor)
        torch.mul(self.peaks, self.schedule.now, out=self.rates)
        graph.replay()
        return [tuple(map(torch.clone, figures))]

    def _eager(self, example: Example, fraction: float, watch: bool) -> list[Figures]:
        """On the stream that captures, since autograd ties each gradient to the stream that first made it."""
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                return (self._watched if watch else self.step)([example], [1.0], fraction)
        finally:
            torch.cuda.current_stream().wait_stream(self.stream)

    def _watched(
        self, examples: Sequence[Example], weights: Sequence[float], fraction: float
    ) -> list[Figures]:
        before, mode = _host_state(self.step.model), torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                torch.cuda.set_sync_debug_mode("warn")
                figures = self.step(examples, weights, fraction)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        waited = any("called a synchronizing" in str(warning.message) for warning in caught)
        self.possible = not waited and before == _host_state(self.step.model)
        return figures

    def _capture(self, key: Any, example: Example) -> None:
        example = map_tensors(torch.clone, example)
        groups = self.step.optimizer.param_groups
        settings = [dict(group) for group in groups]
        graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[torch.cuda.current_device()]
        draws = generator.clone_state()
        try:
            for group, rate in zip(groups, self.rates, strict=True):
                group.update(lr=rate, capturable=True)
            self.step.clear()
            with (
                warnings.catch_warnings(action="ignore"),
                torch.cuda.stream(self.stream),  # a failed capture does not go back to the earlier stream
                torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"),
            ):
                (figures,) = self.step([example], [1.0], 0.0)
            self.graphs[key] = graph, tensors(example), figures
        except Exception:  # nothing ran, and the same step is known to work eagerly
            self.possible = False
            generator.graphsafe_set_state(draws)  # it would otherwise wait for the capture's end for ever
        finally:
            for group, setting in zip(groups, settings, strict=True):
                group.clear()
                group.update(setting)


def _host_state(model: nn.Module) -> list[Any]:
    """What a step could change outside the GPU: generators, counters, lists and rebound buffers."""
    values = [value for layer in model.modules() for value in vars(layer).values()]
    return [
        random_state(),
        [value for value in values if isinstance(value, int | float | str)],
        [len(value) for value in values if isinstance(value, list | dict)],
        [buffer.data_ptr() for buffer in model.buffers()],
    ]
