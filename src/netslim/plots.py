"""The style that every plot shares. Figures are made without pyplot, so they need no display."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")


def figure(*labels: tuple[str, str]) -> tuple["Figure", list["Axes"]]:
    """A row of panels, one for each `(x label, y label)`. Labels carry their units."""
    from matplotlib.figure import Figure  # half a second, so only when something is drawn

    canvas = Figure(figsize=(5.2 * len(labels), 3.8), dpi=120, layout="constrained")
    panels = list(canvas.subplots(1, len(labels), squeeze=False)[0])
    for panel, (x, y) in zip(panels, labels, strict=True):
        panel.set(xlabel=x, ylabel=y, axisbelow=True)
        panel.set_prop_cycle(color=COLOURS)
        panel.grid(color="0.9")
        panel.spines[["top", "right"]].set_visible(False)
    return canvas, panels
