"""The report's account of layers: what became of each, and why some kept their width."""

import dataclasses
import re
from collections import defaultdict

from netslim import graph
from netslim.calls import batch_size, rebatch
from netslim.graph.cost import LayerCost, layer_costs
from netslim.pruning import Selection
from netslim.search.result import Result


@dataclasses.dataclass(frozen=True)
class Change:
    """A layer of the original, and those that stand for it now: none, itself or its factors."""

    before: LayerCost
    after: list[LayerCost]
    ms_before: float
    ms_after: float
    kernels: tuple[str, str]

    @property
    def kept_width(self) -> bool:
        return [_width(layer) for layer in self.after] == [_width(self.before)]

    @property
    def fate(self) -> str:
        if len(self.after) != 1:
            return f"split at rank {self.after[0].outputs}" if self.after else "removed"
        old, new = self.before, self.after[0]
        fates = {
            "narrowed": not self.kept_width,
            "fewer inputs": self.kept_width and new.inputs != old.inputs,
            "lower resolution": bool(self.kernels[0]) and new.shape[1:] != old.shape[1:],
            "kernel {} → {}".format(*self.kernels): self.kernels[0] != self.kernels[1],
        }
        return ", ".join(fate for fate, happened in fates.items() if happened)


def _width(layer: LayerCost) -> tuple[int, ...]:
    return (layer.outputs,) if layer.outputs else layer.shape[-1:]


def changes(result: Result) -> list[Change]:
    """Every layer that multiplies or holds a matrix. Norms and the like follow the layers before them."""
    evidence = result.evidence
    example = rebatch(evidence.example, min(batch_size(evidence.example), 2))
    before = layer_costs(evidence.original, example)
    after = before if result.model is evidence.original else layer_costs(result.model, example)
    heirs = defaultdict(list)
    for name, layer in after.items():
        while name and name not in before:
            name = name.rpartition(".")[0]
        heirs[name].append(layer)
    old_ms, new_ms = evidence.layer_ms
    old, new = (
        {
            name: "×".join(map(str, getattr(layer, "kernel_size", ())))
            for name, layer in network.named_modules()
        }
        for network in (evidence.original, result.model)
    )
    return [
        Change(
            layer,
            heirs[name],
            old_ms.get(name, 0.0),
            sum(new_ms.get(heir.name, 0.0) for heir in heirs[name]),
            (old[name], new.get(name, "")),
        )
        for name, layer in before.items()
        if layer.macs or layer.kind == "Embedding"
    ]


def obstacles(result: Result, layers: list[Change], selection: Selection) -> dict[str, list[str]]:
    """The layers that are as wide as they were, by the reason."""
    assert isinstance(result.model, graph.Network)
    fixed = graph.fixed_widths(result.model)
    unpaid = "narrowing is possible, but the search found no cut that paid within the budget and the time"
    reasons = defaultdict(list)
    for layer in layers:
        if layer.kept_width and (name := layer.before.name):
            free = unpaid if layer.before.outputs != 1 else "one channel is the least"
            reason = "named in ignore=" if selection.ignores(name) else fixed.get(name, free)
            reasons[re.sub(r"\.\d+\.", ".*.", reason)].append(name)  # repeated blocks share a line
    return dict(sorted(reasons.items(), key=lambda item: item[0] == unpaid))
