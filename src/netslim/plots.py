"""The style that every plot shares. Figures are made without pyplot, so they need no display."""

import functools
import io
from typing import TYPE_CHECKING

from netslim.errors import NetslimError, brief
from netslim.files import PathLike, atomic

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")


def figure(*labels: tuple[str, str], columns: int = 3) -> tuple["Figure", list["Axes"]]:
    """A panel for each `(x label, y label)`, in rows of at most `columns`. Labels carry their units."""
    from matplotlib.figure import Figure  # half a second, so only when something is drawn

    rows = -(-len(labels) // columns)
    columns = -(-len(labels) // rows)
    canvas = Figure(figsize=(5.2 * columns, 3.8 * rows), dpi=120, layout="constrained")
    panels = [canvas.add_subplot(rows, columns, place + 1) for place in range(len(labels))]
    for panel, (x, y) in zip(panels, labels, strict=True):
        panel.set_xlabel(x, parse_math=False)
        panel.set_ylabel(y, parse_math=False)
        panel.set_axisbelow(True)
        panel.set_prop_cycle(color=COLOURS)
        panel.grid(color="0.9")
        panel.spines[["top", "right"]].set_visible(False)
    # A notebook learns to show figures only once pyplot has made one.
    vars(canvas)["_repr_png_"] = functools.partial(encoded, canvas, "png")
    return canvas, panels


def encoded(canvas: "Figure", kind: str) -> bytes:
    """The figure as the bytes of a "png" or "svg" file."""
    file = io.BytesIO()
    canvas.savefig(file, format=kind)
    return file.getvalue()


def saved(canvas: "Figure", path: PathLike | None) -> "Figure":
    """The figure, after writing it if there is a `path`."""
    if path is not None:
        with atomic(path) as draft:
            try:
                canvas.savefig(draft, format=draft.suffix[1:] or "png")
            except ValueError as error:
                raise NetslimError(f"Cannot draw {path}: {brief(error)}. Change the suffix.") from error
    return canvas
