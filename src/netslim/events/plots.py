"""Pictures of a model's dynamics and of a sample."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from netslim.data.events import read_events
from netslim.data.events_source import unpack
from netslim.errors import NetslimError
from netslim.events.model import EventSSM
from netslim.events.system import dynamics
from netslim.files import PathLike
from netslim.plots import figure, saved

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Models = EventSSM | Mapping[str, EventSSM]
"""One model, or several by title, such as {"before": ..., "after": ...}, for a panel each."""

_MOST_DOTS = 200_000


def plot_eigenvalues(models: Models, path: PathLike | None = None) -> "Figure":
    """Each layer's discrete eigenvalues exp(λΔ) against the unit circle. Outside it, a state grows."""
    rates = _rates(models)
    canvas, panels = figure(*[("Real part of exp(λΔ)", "Imaginary part")] * len(rates))
    circle = np.exp(1j * np.linspace(0, 2 * np.pi, 361))
    for panel, (title, layers) in zip(panels, rates.items(), strict=True):
        panel.plot(circle.real, circle.imag, color="0.5", linewidth=0.8)
        for index, values in enumerate(map(np.exp, layers)):
            panel.plot(values.real, values.imag, ".", markersize=4, label=f"layer {index}")
        panel.set_title(title, parse_math=False)
        panel.set_aspect("equal")
    panels[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return saved(canvas, path)


def plot_time_scales(models: Models, path: PathLike | None = None) -> "Figure":
    """A histogram of the states' time scales 1 / (|λ|Δ), in powers of two, stacked by layer."""
    scales = {title: [1 / abs(rate) for rate in layers] for title, layers in _rates(models).items()}
    octaves = np.log2(np.concatenate([scale for layers in scales.values() for scale in layers]))
    bins = 2 ** np.arange(np.floor(octaves.min()), np.floor(octaves.max()) + 1.1, 0.5)
    canvas, panels = figure(*[("Time scale 1 / (|λ|Δ) (ms)", "States")] * len(scales))
    for panel, (title, layers) in zip(panels, scales.items(), strict=True):
        panel.hist(layers, bins.tolist(), stacked=True, label=[f"layer {i}" for i in range(len(layers))])
        panel.set_xscale("log", base=2)
        panel.set_title(title, parse_math=False)
    panels[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return saved(canvas, path)


def plot_raster(data: Any, index: int = 0, path: PathLike | None = None) -> "Figure":
    """One sample's events by time and channel; for a camera by row, beside a picture of their counts."""
    source = read_events(data)
    if not 0 <= index < len(source):
        raise NetslimError(f"{source.name} has no sample {index}. Choose from 0 to {len(source) - 1}.")
    inputs, labels = source.take([index])
    (events,), sensor = unpack(inputs), source.preprocessing["events"]["sensor"]
    title = f"Sample {index}: {len(events.times):,} events"
    if labels is not None:
        title += f", class {source.classes[int(labels)] if source.classes else int(labels)}"
    shown = events.at(slice(None, None, len(events.times) // _MOST_DOTS + 1))
    dots: dict[str, Any] = {"markersize": 1.5, "markeredgewidth": 0, "rasterized": True}
    if sensor:
        canvas, (panel, picture) = figure(("Time (ms)", "Row"), ("Column", "Row"))
        shape = 2, sensor[1], sensor[0]
        polarity, row, _ = np.unravel_index(shown.channels, shape)
        for value, label in enumerate(("off", "on")):
            panel.plot(shown.times[polarity == value] / 1e3, row[polarity == value], ".", label=label, **dots)
        panel.legend(markerscale=6, loc="upper right")
        panel.invert_yaxis()
        picture.imshow(np.bincount(events.channels, minlength=np.prod(shape)).reshape(shape).sum(0), "Greys")
        picture.grid(False)
    else:
        canvas, (panel,) = figure(("Time (ms)", "Channel"))
        panel.plot(shown.times / 1e3, shown.channels, ".", **dots)
    panel.set_title(title, parse_math=False)
    return saved(canvas, path)


def _rates(models: Models) -> dict[str, list[np.ndarray]]:
    named = models if isinstance(models, Mapping) else {"": models}
    return {
        title: [
            dynamics(model.preset, layer.eigenvalues, layer.log_step)[1].numpy(force=True)
            for layer in model.layers
        ]
        for title, model in named.items()
    }
