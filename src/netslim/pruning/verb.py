"""`prune`: every pattern, criterion and amount behind one call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from netslim.calls import Inputs, Output, seeded
from netslim.data import as_source, check
from netslim.errors import NetslimError
from netslim.pruning.criteria import Criterion, is_method
from netslim.pruning.request import Amount, Pattern, Request
from netslim.pruning.selection import Layers, Selection
from netslim.pruning.sparse import SparsePruner
from netslim.pruning.structured import StructuredPruner


def prune(
    model: nn.Module,
    data: Any = None,
    amount: Amount | None = None,
    *,
    keep_macs: float | None = None,
    pattern: str | None = None,
    criterion: Criterion | None = None,
    scope: str = "layer",
    multiple: int = 1,
    include: Layers = None,
    ignore: Layers = None,
    shrink: bool = True,
    example: Inputs | None = None,
    samples: int | None = None,
    transform: Callable[..., Any] | None = None,
    output: Output = None,
    seed: int = 0,
    progress: bool = True,
) -> nn.Module:
    """A pruned copy of `model`, in eval mode. By default what stays is repaired from `data`, without labels.

    Args:
        amount: the share to remove from each layer, or a dict of shares by layer name.
        keep_macs: instead, the share of the multiply-accumulates to keep, spread over the model.
        pattern: "channels", "heads", "feedforward" or "blocks", or several joined by "+"; the default is
            "channels+heads". These make the model smaller and faster. "weights", or a ratio such as "2:4",
            attach masks, which save zipped size and not time.
        criterion: "repair" (the default with data), "l1" (the default without), "l2", "random", "taylor", a
            function from a layer to scores, or a `torch.nn.utils.prune.BasePruningMethod`.
        scope: "global" ranks all layers together, so that `amount` holds only in total.
        multiple: narrowed widths are multiples of this.
        include, ignore: layer names, wildcards, types or modules. An ignored layer keeps its outputs.
        shrink: False returns the model at full size, with masks.
        example: inputs to capture the model with, when there is no data.
        samples: how many to calibrate on. The default is 512, and up to 8,192 for small models.

    >>> small = prune(model, images, keep_macs=0.5, multiple=8)  # doctest: +SKIP
    """
    pruner = Pruner(
        model,
        data,
        pattern=pattern,
        criterion=criterion,
        scope=scope,
        multiple=multiple,
        include=include,
        ignore=ignore,
        shrink=shrink,
        example=example,
        samples=samples,
        transform=transform,
        output=output,
        seed=seed,
        progress=progress,
    )
    return pruner(amount, keep_macs)


class Pruner:
    """`prune` in two steps: give the options once, then call with each amount. Statistics are reused."""

    def __init__(
        self,
        model: nn.Module,
        data: Any = None,
        *,
        pattern: str | None = None,
        criterion: Criterion | None = None,
        include: Layers = None,
        ignore: Layers = None,
        example: Inputs | None = None,
        transform: Callable[..., Any] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise NetslimError(
                f"prune needs a torch.nn.Module, not a {type(model).__name__}. Prune before export."
            )
        criterion = ("l1" if data is None else "repair") if criterion is None else criterion
        whole_rows = (
            getattr(criterion, "PRUNING_TYPE", "") == "structured" and getattr(criterion, "dim", 0) == 0
        )
        masks_only = is_method(criterion) and not whole_rows
        parsed = Pattern.parse(
            ("weights" if masks_only else "channels+heads") if pattern is None else pattern
        )
        if is_method(criterion) and (
            parsed.m or "blocks" in parsed.structures or (masks_only and parsed.structures)
        ):
            raise NetslimError(
                f"A torch pruning method brings its own pattern. Leave pattern={pattern!r} out."
            )
        self.request = Request(parsed, criterion, Selection.of(model, include, ignore), **options)
        if data is None and criterion in ("repair", "taylor"):
            raise NetslimError(
                f'criterion={criterion!r} needs data. Pass some inputs, or use criterion="l1".'
            )
        if data is None and example is None and parsed.structures:
            raise NetslimError(
                'To find coupled channels the model must run. Pass data or example=, or pattern="weights".'
            )
        self.model, self.example = model, example
        self.source = None if data is None else as_source(data, transform=transform, model=model)
        self._worker: SparsePruner | StructuredPruner | None = None

    def __call__(self, amount: Amount | None = None, keep_macs: float | None = None) -> nn.Module:
        self.request.check(self.model, amount, keep_macs)
        with seeded(self.request.seed), torch.inference_mode(False), torch.no_grad():
            self._worker = self._worker or self._start()
            return self._worker(amount, keep_macs)  # type: ignore[arg-type]

    def _start(self) -> SparsePruner | StructuredPruner:
        source, request = self.source, self.request
        if source is not None:
            check(
                self.model, source if request.criterion == "taylor" else source.unlabelled(), request.output
            )
        if not request.pattern.structures:
            return SparsePruner(self.model, source, request)
        example = source.example(2) if source is not None and self.example is None else self.example
        return StructuredPruner(self.model, source, example, request)  # type: ignore[arg-type]
