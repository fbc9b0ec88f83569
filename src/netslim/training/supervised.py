"""`train`: the loop on labels."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from torch import nn

from netslim.data import as_source
from netslim.training.clock import Clock
from netslim.training.history import History
from netslim.training.loop import fit
from netslim.training.objective import Objective
from netslim.training.recipe import recipe_for
from netslim.training.scoring import require_labels


def train(
    model: nn.Module,
    data: Any,
    epochs: int | None = None,
    validation: Any = None,
    *,
    transform: Callable[[Any], Any] | None = None,
    **options: Any,
) -> History:
    """Train `model` in place, for 3 epochs unless `epochs` or `seconds=` says otherwise.

    `validation` is data, or a share of `data` to hold out; with it, the model keeps its best epoch.
    `options` are the fields of `Recipe`. The default rates suit new and pretrained weights alike.
    The model comes back on its own device, in its own mode.

        history = train(model, (images, labels), epochs=3, validation=0.1)
    """
    recipe = recipe_for(model, options | {"epochs": epochs})
    clock = Clock(recipe.seconds)
    source = as_source(data, transform=transform, model=model)
    if isinstance(validation, Real):
        source, validation = source.split(float(validation), recipe.seed)
    elif validation is not None:
        validation = as_source(validation, transform=transform, split="validation", model=model)
        require_labels(validation, "Validation")
    require_labels(source, "train")
    return fit(Objective(model, source, validation, recipe), clock)
