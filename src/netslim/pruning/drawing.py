"""A picture of which weights of a layer are zero."""

from typing import TYPE_CHECKING

from torch import nn

from netslim import plots
from netslim.errors import NetslimError
from netslim.files import PathLike
from netslim.pruning.criteria import prunable_weights
from netslim.pruning.masks import current
from netslim.pruning.selection import Layers, resolve, within

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PANELS = 6
_MOST_PIXELS = 540  # along a panel; more weights than that are averaged into shades


def draw_mask(
    model: nn.Module | dict[str, nn.Module], layer: Layers = "", path: PathLike | None = None
) -> "Figure":
    """One layer's weights, a row for each output, with the zeros in white. Saved if there is a `path`.

    Give a dict of models by title to see the same layer in each, side by side and to one scale.
    """
    from matplotlib.colors import LinearSegmentedColormap

    pictures = {}
    for title, each in (model if isinstance(model, dict) else {"": model}).items():
        roots = resolve(each, layer, "layer")
        for key, name in prunable_weights(each).items():
            if within(name, roots):
                weight = current(each, key).detach()
                weight = (
                    weight.transpose(0, 1)
                    if getattr(each.get_submodule(name), "transposed", False)
                    else weight
                )
                pictures[", ".join(filter(None, (title, key.removesuffix("weight").rstrip(".")))) or key] = (
                    (weight != 0).flatten(1).float().cpu()
                )
    if not 0 < len(pictures) <= _MAX_PANELS:
        raise NetslimError(
            f"layer={layer!r} selects {len(pictures)} weights. Name from 1 to {_MAX_PANELS} layers."
        )
    canvas, panels = plots.figure(*[("Input weight (index)", "Output (index)")] * len(pictures))
    colours = LinearSegmentedColormap.from_list("kept", ["white", plots.COLOURS[0]])
    height, width = (max(picture.shape[axis] for picture in pictures.values()) for axis in (0, 1))
    for panel, (title, picture) in zip(panels, pictures.items(), strict=True):
        how = "nearest" if max(height, width) <= _MOST_PIXELS else "antialiased"
        panel.imshow(picture.numpy(), cmap=colours, vmin=0, vmax=1, aspect="auto", interpolation=how)
        panel.set_title(f"{title}: {1 - picture.mean():.0%} zeros", parse_math=False)
        panel.grid(False)
        if isinstance(model, dict):
            panel.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5), facecolor="0.92")
    return plots.saved(canvas, path)
