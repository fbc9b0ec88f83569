"""Removing an Event-SSM's least useful states."""

import copy
import fnmatch
import functools
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from netslim import display
from netslim.calls import move_to
from netslim.data import Source, as_source
from netslim.errors import NetslimError
from netslim.events.costs import macs
from netslim.events.layer import Layer
from netslim.events.model import EventSSM
from netslim.events.packing import sequences
from netslim.events.scan import as_complex, scan
from netslim.events.system import systems
from netslim.pruning.eliminate import Reader, eliminate

_DAMPING = 1e-6  # of each state's own energy


def prune(
    model: EventSSM,
    data: Any = None,
    amount: float | Mapping[str, float] | None = None,
    *,
    keep_macs: float | None = None,
    multiple: int = 1,
    ignore: str | Sequence[str] | None = None,
    samples: int | None = None,
    seed: int = 0,
    progress: bool = True,
    **others: Any,
) -> EventSSM:
    """A copy in eval mode with the share `amount` of each layer's states removed, or `keep_macs` kept.

    With data (no labels needed), the states that the others can best stand in for go, and the read-out C
    is refitted by least squares. Without, those with the least energy in their impulse response go.
    `amount` may be a dict by layer name, such as "layers.2". The kept counts are multiples of `multiple`.
    """
    usual = (None, "layer", "states", "repair", True)  # the defaults of the options for other networks
    if strange := [key for key, value in others.items() if key != "example" and value not in usual]:
        raise NetslimError(
            f"prune removes an Event-SSM's states, and {strange[0]}= does not apply to that. "
            "Use amount, keep_macs, multiple, ignore, samples and seed."
        )
    counts = _counts(
        model, amount, keep_macs, multiple, [ignore] if isinstance(ignore, str) else ignore or ()
    )
    small = copy.deepcopy(model).eval()
    with torch.no_grad():
        grams: Sequence[Tensor | None] = [None] * len(counts)
        if data is not None:
            grams = _grams(small, as_source(data, model=model).sample(samples or 128, seed), progress)
        for layer, gram, count in zip(small.layers, grams, counts, strict=True):
            if count < len(layer.B):
                kept = _by_energy(layer, count) if gram is None else _by_repair(layer, gram, count)
                layer.keep_states(kept.to(layer.B.device))
    return small


def _counts(model: EventSSM, amount: Any, keep_macs: Any, multiple: int, ignore: Sequence[str]) -> list[int]:
    """How many states each layer keeps."""
    sizes = {f"layers.{index}": len(layer.B) for index, layer in enumerate(model.layers)}
    if (amount is None) == (keep_macs is None):
        raise NetslimError("prune needs either amount= or keep_macs=. Give one, such as amount=0.5.")
    patterns = amount if isinstance(amount, Mapping) else {"*": amount or 0}
    for pattern in (*patterns, *ignore):
        if not isinstance(pattern, str) or not fnmatch.filter(sizes, pattern):
            raise NetslimError(f"The model has no layer {pattern!r}. Choose from {', '.join(sizes)}.")
    shares = [*patterns.values(), *([] if keep_macs is None else [1 - keep_macs])]
    if multiple < 1 or not all(isinstance(share, Real) and 0 <= float(share) < 1 for share in shares):
        raise NetslimError(
            f"amount={amount}, keep_macs={keep_macs}, multiple={multiple}: out of range. "
            "Remove a share from 0 to below 1, in multiples of 1 or more."
        )
    free = [name for name in sizes if not any(fnmatch.fnmatch(name, pattern) for pattern in ignore)]
    if keep_macs is not None:
        costs = dict(zip(sizes, macs(model), strict=True))
        whole = sum(state * sizes[name] + rest for name, (state, rest) in costs.items())
        removable = sum(costs[name][0] * sizes[name] for name in free)
        if (1 - keep_macs) * whole >= removable:
            raise NetslimError(
                f"keep_macs={keep_macs} is out of reach: {1 - removable / whole:.0%} of the MACs do not "
                "depend on the states. Keep more, or distill into a narrower model."
            )
        patterns = {"*": (1 - keep_macs) * whole / removable}
    counts = dict(sizes)
    for pattern, share in patterns.items():
        for name in fnmatch.filter(free, pattern) if share else ():
            steps = sizes[name] * (1 - share) / multiple
            counts[name] = min(
                max(round(steps) if keep_macs is None else int(steps), 1) * multiple, sizes[name]
            )
    return list(counts.values())


def _grams(model: EventSSM, source: Source, progress: bool) -> list[Tensor]:
    """For each layer, X'X of the states that its read-out sees."""
    grams = [torch.zeros(2 * len(layer.B), 2 * len(layer.B), dtype=torch.float64) for layer in model.layers]

    def observe(gram: Tensor, *arguments: Any, **options: Any) -> Tensor:
        states = scan(*arguments, **options)
        wide = states.cpu().double()
        gram.addmm_(wide.T, wide)
        return states

    solvers = [functools.partial(observe, gram) for gram in grams]
    with display.progress("Measuring states", len(source), progress) as update:
        for done, batch in enumerate(source.batches(4), 1):
            model.encode(*sequences(model.preset, **move_to(model, batch.inputs)), solvers)
            update(4 * done)
    if not all(gram.isfinite().all() for gram in grams):
        raise NetslimError(f"The model's states on {source.name} are not finite. Check its weights.")
    return grams


def _by_energy(layer: Layer, count: int) -> Tensor:
    rate, b, c, _ = next(systems([layer]))
    gain = b.square().sum(1).view(2, -1).sum(0) * c.square().sum(0).view(2, -1).sum(0)
    if layer.preset.discretization == "zoh":
        gain = gain * as_complex(rate).abs().square()  # the factor a - 1, for a short gap
    return (gain / as_complex(rate).real.abs()).topk(count).indices.sort().values


def _by_repair(layer: Layer, gram: Tensor, count: int) -> Tensor:
    """Choose by Optimal Brain Surgeon, and move what the others carried into the survivors' columns of C."""
    states, weight = len(layer.B), next(systems([layer])).c.cpu().double().T
    scale = gram.diagonal().sqrt().clamp_min(1e-30)
    gram = gram / scale / scale[:, None] + _DAMPING * torch.eye(2 * states)
    weight = weight * scale[:, None]
    order, _ = eliminate([Reader.of(torch.arange(2 * states) % states, gram.inverse(), weight)], states)
    kept = order[-count:].sort().values
    rows = torch.cat([kept, kept + states])
    real, imaginary = (
        torch.linalg.solve(gram[rows][:, rows], gram[rows] @ weight) / scale[rows, None]
    ).chunk(2)
    both = 2 if layer.preset.conj_sym else 1
    layer.C[:, kept] = (torch.stack([real.T, -imaginary.T], 2) / both).to(layer.C)
    return kept
