"""Built-in networks, checkpoints, and models from files, modules and hubs."""

from netslim.models.builtin import BUILTIN
from netslim.models.code import find
from netslim.models.describe import described
from netslim.models.specs import load_model

__all__ = ["BUILTIN", "described", "find", "load_model"]
