"""How sparsity schedules, quantization and the user's own code join the loop."""

from typing import Any

from torch import nn


class Callback:
    """Override any of these. `fraction` is the share of the run that is done, from 0 to 1.

    Convolution weights may be channels-last between `start` and `finish`: `reshape` them, never `view`.
    """

    def start(self, model: nn.Module) -> None:
        """Before the optimizer is built and a checkpoint is loaded: attach masks and parameters here."""

    def before_step(self, model: nn.Module, fraction: float) -> None:
        """The gradients are ready and the weights have not moved."""

    def after_step(self, model: nn.Module, fraction: float) -> None:
        """The weights have moved. The last call of a whole run has a `fraction` of exactly 1."""

    def finish(self, model: nn.Module) -> None:
        """The model holds the weights that it keeps. Also called after Ctrl-C or an error."""

    def settled(self, fraction: float) -> bool:
        """Whether an epoch that ends here may be kept as the best; not while sparsity is still rising."""
        return True

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values that a checkpoint must hold, beyond the model's own state."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""
