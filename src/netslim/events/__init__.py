"""Event-SSM: classify spikes and event-camera recordings one event at a time. See docs/events.md."""

from netslim.data.events import read_events as read
from netslim.events.model import EventSSM, load
from netslim.events.plots import plot_eigenvalues, plot_raster, plot_time_scales
from netslim.events.presets import PRESETS, Preset, preset
from netslim.events.pruning import prune
from netslim.events.stream import Stream

__all__ = [
    "PRESETS",
    "EventSSM",
    "Preset",
    "Stream",
    "load",
    "plot_eigenvalues",
    "plot_raster",
    "plot_time_scales",
    "preset",
    "prune",
    "read",
]
