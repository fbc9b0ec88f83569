"""Built-in networks, checkpoints, and models from files, modules and hubs."""

from netslim.models.builtin import BUILTIN
from netslim.models.code import find
from netslim.models.describe import described, merged
from netslim.models.example import example_for
from netslim.models.live import usable
from netslim.models.saving import Destination, destination, save, writable
from netslim.models.specs import load_model

__all__ = [
    "BUILTIN",
    "Destination",
    "described",
    "destination",
    "example_for",
    "find",
    "load_model",
    "merged",
    "save",
    "usable",
    "writable",
]
