"""Built-in networks, checkpoints, and models from files, modules and hubs."""

from netslim.models.builtin import BUILTIN

__all__ = ["BUILTIN"]
