"""Sparsity that is imposed while the model trains."""

from typing import Any

import torch
from torch import Tensor, nn

from netslim.calls import Inputs
from netslim.errors import NetslimError
from netslim.graph import Group
from netslim.pruning.criteria import by_unit
from netslim.pruning.masks import attach, current, masks_of, owner
from netslim.pruning.penalties import coupled_groups
from netslim.pruning.ranking import input_axis, keep_globally, keep_n_of_m, keep_share
from netslim.pruning.request import Amount, Pattern, Request, amounts_by_layer
from netslim.pruning.selection import Layers, Selection
from netslim.pruning.sparse import selected_weights
from netslim.pruning.structured import unit_masks
from netslim.training import Callback

_MEMORY_STEPS = 100  # of the running mean of squared gradients


class SparsitySchedule(Callback):
    """Masks the smallest weights as training goes: `train(model, data, callbacks=[SparsitySchedule(0.9)])`.

    In your own loop, call `start(model)` once and `after_step(model, fraction_done)` after each step.

    Args:
        amount: the final share removed from each layer, or a dict of shares by layer name.
        shape: "cubic" rises from `initial` at `begin` to `amount` at `end`, fast at first (Zhu and Gupta
            2017). "constant" removes it all at `begin`. Both are fractions of the run.
        updates: how often the masks are tightened on the way.
        pattern: "weights", a ratio such as "2:4", or "channels" and "heads", which need `example`.
        criterion: "l1" ranks by magnitude. "taylor" ranks by the weight times its gradient's recent root
            mean square, which compares layers of any scale, and is better where very few weights stay.
    """

    def __init__(
        self,
        amount: Amount | None = None,
        shape: str = "cubic",
        *,
        begin: float = 0.0,
        end: float = 0.7,
        initial: float = 0.0,
        updates: int = 50,
        pattern: str = "weights",
        criterion: str = "l1",
        scope: str = "layer",
        include: Layers = None,
        ignore: Layers = None,
        example: Inputs | None = None,
    ) -> None:
        end = begin if shape == "constant" else end
        if shape not in ("cubic", "constant"):
            raise NetslimError(f'shape={shape!r} is unknown. Use "cubic" or "constant".')
        if criterion not in ("l1", "taylor"):
            raise NetslimError(f'A schedule has no criterion={criterion!r}. Use "l1" or "taylor".')
        if not (0 <= begin <= end <= 1 and 0 <= initial < 1 and updates >= 1):
            raise NetslimError(
                f"begin={begin}, end={end}, initial={initial} and updates={updates} make no schedule. "
                "Give 0 <= begin <= end <= 1, a share for initial, and at least one update."
            )
        self.pattern = Pattern.parse(pattern)
        if "blocks" in self.pattern.structures or (self.pattern.structures and example is None):
            raise NetslimError(
                f"A schedule for {pattern!r} needs example=, and cannot drop blocks. Use prune for those."
            )
        self.amount, self.begin, self.end, self.initial, self.updates = amount, begin, end, initial, updates
        self.scope, self.include, self.ignore, self.example = scope, include, ignore, example
        self.criterion = criterion
        self._level = -1
        self._squares: dict[str, Tensor] = {}
        self._groups: list[Group] = []
        self._shares: dict[str, float] = {}

    def start(self, model: nn.Module) -> None:
        selection = Selection.of(model, self.include, self.ignore)
        Request(self.pattern, "l1", selection, self.scope).check(model, self.amount, None)
        amount = 1 - self.pattern.n / self.pattern.m if self.pattern.m else self.amount or 0.0
        if self.pattern.structures:
            self._groups = coupled_groups(model, self.example, self.pattern.structures, selection)
            layers = {group.name: list(group.writers) for group in self._groups}
        else:
            layers = {path: [name] for path, name in selected_weights(model, selection, self.pattern).items()}
        shares = amounts_by_layer(
            model, amount, [n for names in layers.values() for n in names], "it is not selected"
        )
        self._shares = {
            key: shares[name] for key, names in layers.items() for name in names if name in shares
        }
        # Every mask is attached now, so that checkpoints and distributed copies see one set of tensors.
        paths = [
            path for group in self._groups for path in unit_masks(model, group, torch.arange(group.size))
        ]
        attach(model, dict.fromkeys(paths or self._shares, torch.ones(())))
        self._level, self._squares = -1, {}
        if self.criterion == "l1":  # the other waits for the first gradients
            self.after_step(model, 0.0)

    def after_step(self, model: nn.Module, fraction: float) -> None:
        if not self._shares:
            self.start(model)
        if self.criterion == "taylor" and self._level < self.updates:
            self._watch(model)
        level = self.updates if fraction >= self.end else int(self.updates * self._progress(fraction))
        if fraction >= self.begin and level > self._level:
            self._level = level
            with torch.no_grad():
                masks = self._masks(model, (1 - level / self.updates) ** 3)
            attach(model, masks)

    def settled(self, fraction: float) -> bool:
        return fraction >= self.end

    def state_dict(self) -> dict[str, Any]:
        return {"level": self._level, "squares": self._squares}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._level, self._squares = state["level"], dict(state["squares"])

    def _watch(self, model: nn.Module) -> None:
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if name.endswith("_orig") and parameter.grad is not None:
                path, square = name.removesuffix("_orig"), parameter.grad.to_dense().float().square()
                self._squares[path] = (
                    self._squares.get(path, square).to(square).lerp(square, 1 / _MEMORY_STEPS)
                )

    def _score(self, model: nn.Module, path: str) -> Tensor:
        magnitude = current(model, path).abs()
        if self.criterion == "l1":
            return magnitude
        if path not in self._squares:
            raise NetslimError(
                f'criterion="taylor" found no gradient for {path}. Call after_step before zero_grad, '
                "and ignore= the layers that do not train."
            )
        return magnitude * self._squares[path].sqrt()

    def _progress(self, fraction: float) -> float:
        return (fraction - self.begin) / max(self.end - self.begin, 1e-9)

    def _masks(self, model: nn.Module, to_come: float) -> dict[str, Tensor]:
        shares = {key: share - max(share - self.initial, 0) * to_come for key, share in self._shares.items()}
        if self._groups:
            chosen = [group for group in self._groups if group.name in shares]
            norms = {g.name: by_unit(model, g, lambda path: self._score(model, path)) for g in chosen}
            scores = {name: values / values.mean() for name, values in norms.items()}
        else:
            held = masks_of(model)
            scores = {path: self._score(model, path).masked_fill(~held[path], -1) for path in shares}
        if self.pattern.m:  # of the weights that the pattern will take, the smallest go first
            for path, values in scores.items():
                axis = input_axis(owner(model, path)[0])
                values[keep_n_of_m(values, self.pattern.n, self.pattern.m, axis)] = torch.inf
        if self.scope == "global":
            masks = keep_globally(scores, max(shares.values()))
        else:
            masks = {key: keep_share(values, shares[key]) for key, values in scores.items()}
        if not self._groups:
            return masks
        rows: dict[str, Tensor] = {}
        for group in chosen:
            for path, mask in unit_masks(model, group, (~masks[group.name]).nonzero()[:, 0].cpu()).items():
                rows[path] = mask & rows.get(path, True)
        return rows
