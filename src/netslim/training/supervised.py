"""`train`: the loop on labels."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from torch import nn

from netslim.data import Source, as_source, check, remember
from netslim.errors import NetslimError
from netslim.training.clock import Clock
from netslim.training.fitting import fit
from netslim.training.history import History
from netslim.training.losses import is_cross_entropy
from netslim.training.objective import Objective
from netslim.training.ranks import unwrapped
from netslim.training.recipe import Recipe, recipe_for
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
    model = unwrapped(model)
    recipe = recipe_for(model, data, options | {"epochs": epochs})
    clock = Clock(recipe.seconds)
    source, validation = read(model, data, validation, transform, recipe)
    require_labels(source, "train")
    if validation is not None:
        require_labels(validation, "Validation")
    return fit(Objective(model, source, validation, recipe), clock)


def read(
    model: nn.Module, data: Any, validation: Any, transform: Callable[[Any], Any] | None, recipe: Recipe
) -> tuple[Source, Source | None]:
    """The checked training and validation sets. The model remembers their class names and pixel scale."""
    source = as_source(data, transform=transform, model=model, learning=True)
    earlier = getattr(model, "preprocessing", None)
    remember(model, source.preprocessing)
    try:
        _check(model, source, recipe)
        if isinstance(validation, Real):
            source, validation = source.split(float(validation), recipe.seed)
        elif validation is not None:
            validation = as_source(validation, transform=transform, split="validation", model=model)
            _check(model, validation, recipe)
    except NetslimError:
        if earlier is None:
            vars(model).pop("preprocessing", None)
        else:
            model.preprocessing = earlier
        raise
    # A model may train on its own view of the data, such as slices of long recordings.
    return getattr(model, "training_data", lambda whole: whole)(source), validation


def _check(model: nn.Module, source: Source, recipe: Recipe) -> None:
    # The user's own loss may give whole numbers another meaning than classes.
    own = recipe.loss is not None and not is_cross_entropy(recipe.loss)
    scan = min(1.0, (recipe.seconds or 50) / 50)
    check(model, source.unlabelled() if own else source, recipe.output, scan_seconds=scan)
