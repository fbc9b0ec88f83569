"""Which samples each step of each rank trains on, and how they reach the device."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from netslim.data import Batch, Source
from netslim.errors import NetslimError
from netslim.training.randomness import derive
from netslim.training.ranks import Ranks
from netslim.training.recipe import Recipe

_POOL = 50  # batches of text that are sorted by length together


class Feed:
    """Every rank draws the same order and takes its share of each batch, so ranks do not change a run."""

    def __init__(self, source: Source, model: nn.Module, recipe: Recipe, ranks: Ranks, like: Tensor) -> None:
        self.source, self.recipe, self.ranks = source, recipe, ranks
        self.local = -(-recipe.batch_size // ranks.count)
        self.size = self.local * ranks.count
        # Each rank needs a sample in each batch, and two for batch norm. A shorter last batch is left out.
        paired = any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules())
        least = ranks.count * (2 if paired and self.local > 1 and len(source) > 1 else 1)
        spare = len(source) % self.size
        self.samples = len(source) - (spare if spare < least else 0)
        if not self.samples:
            raise NetslimError(
                f"{source.name} has {len(source)} samples, too few for {ranks.count} ranks. Use fewer ranks."
            )
        self.batches = math.ceil(self.samples / self.size)
        self.steps = math.ceil(self.batches / recipe.accumulate)
        self.resident = _resident(source, like) if like.is_cuda and not callable(recipe.augment) else None

    def samples_in(self, step: int) -> int:
        """Over all ranks and accumulated batches."""
        full = self.size * self.recipe.accumulate
        return min(full, self.samples - step * full)

    def epoch(self, number: int, done: int) -> Iterator[tuple[Tensor, Batch]]:
        """This rank's (indices, batch) for an epoch, after `done` steps of it."""
        order = self._order(number)[self.ranks.rank :: self.ranks.count]
        skipped = done * self.recipe.accumulate
        if self.source.repeatable:
            order, skipped = order[skipped * self.local :], 0
        indices = order.split(self.local)
        if self.resident is None:
            batches = self.source.batches(self.local, order)
        else:
            inputs, labels = self.resident
            on_device = order.to(inputs.device).split(self.local)  # type: ignore[union-attr]
            batches = (Batch(inputs[i], None if labels is None else labels[i]) for i in on_device)
        pairs = zip(indices, batches, strict=False)
        # Workers and streams have a state of their own, which only reading again brings back.
        next(itertools.islice(pairs, skipped, skipped), None)
        augment = self.recipe.augment
        return ((index, Batch(*augment(batch))) for index, batch in pairs) if callable(augment) else pairs

    def _order(self, number: int) -> Tensor:
        if self.source.streamed:
            return torch.arange(self.samples)
        generator = torch.Generator().manual_seed(derive(self.recipe.seed, number))
        order = torch.randperm(len(self.source), generator=generator)[: self.samples]
        lengths = self.source.lengths
        if lengths is None or self.samples < 2 * self.size:
            return order
        # Texts of like length share a batch, which then holds little padding.
        whole = self.samples // self.size * self.size
        pools = [pool[lengths[pool].argsort(stable=True)] for pool in order[:whole].split(_POOL * self.size)]
        batches = torch.cat(pools).view(-1, self.size)
        return torch.cat(
            [batches[torch.randperm(len(batches), generator=generator)].flatten(), order[whole:]]
        )


def _resident(source: Source, like: Tensor) -> Batch | None:
    """All the data on the GPU, if it takes under an eighth of its memory: a step then copies nothing."""
    first = source.head(1)
    if not source.repeatable or not isinstance(first.inputs, Tensor):
        return None
    if source.labelled and source.labels is None:
        return None
    if first.inputs.nbytes * len(source) > torch.cuda.mem_get_info(like.device)[0] / 8:
        return None
    inputs = first.inputs.new_empty(len(source), *first.inputs.shape[1:], device=like.device)
    size = max(1, 2**24 // max(first.inputs.nbytes, 1))
    for part, batch in zip(inputs.split(size), source.batches(size), strict=True):
        if not isinstance(batch.inputs, Tensor) or batch.inputs.shape != part.shape:
            return None
        part.copy_(batch.inputs)
    return Batch(inputs, None if source.labels is None else source.labels.to(like.device))
