"""Exporting to, running in and timing in ONNX Runtime, OpenVINO and LiteRT."""

from netslim.runtimes.aware import QuantizationAware
from netslim.runtimes.companions import copy_export
from netslim.runtimes.export import export, quantize
from netslim.runtimes.runner import Port, Runner
from netslim.runtimes.simulation import sensitivity
from netslim.runtimes.targets import SUFFIXES, Runtime, open_file, runtime_for, runtime_of
from netslim.runtimes.timer import Timing, Timings, benchmark, cpu_name

__all__ = [
    "SUFFIXES",
    "Port",
    "QuantizationAware",
    "Runner",
    "Runtime",
    "Timing",
    "Timings",
    "benchmark",
    "copy_export",
    "cpu_name",
    "export",
    "open_file",
    "quantize",
    "runtime_for",
    "runtime_of",
    "sensitivity",
]
