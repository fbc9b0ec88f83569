"""Capturing a model as a graph, and every change to its shapes."""

from netslim.graph.capture import capture
from netslim.graph.copying import copy_of
from netslim.graph.inplace import operator_name
from netslim.graph.network import Network
from netslim.graph.nodes import named_arguments
from netslim.graph.sizes import is_tensor, shape
from netslim.graph.tracing import quiet, to_program

__all__ = ["Network", "capture", "copy_of", "is_tensor", "named_arguments", "operator_name", "quiet", "shape", "to_program"]
