"""Capturing a model as a graph, and every change to its shapes."""

from netslim.graph.archive import from_program, load, save
from netslim.graph.capture import capture
from netslim.graph.copying import copy_of
from netslim.graph.groups import Group, fixed_widths, groups
from netslim.graph.network import Network
from netslim.graph.nodes import named_arguments, operator_name
from netslim.graph.simplify import explain, shrink, simplify
from netslim.graph.sizes import is_tensor, shape
from netslim.graph.tidy import fold_batch_norms
from netslim.graph.tracing import quiet, to_program

__all__ = [
    "Group",
    "Network",
    "capture",
    "copy_of",
    "explain",
    "fixed_widths",
    "fold_batch_norms",
    "from_program",
    "groups",
    "is_tensor",
    "load",
    "named_arguments",
    "operator_name",
    "quiet",
    "save",
    "shape",
    "shrink",
    "simplify",
    "to_program",
]
