"""LiteRT and TFLite Micro: .tflite files."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter

from netslim.errors import require
from netslim.runtimes import tflite_graph
from netslim.runtimes.calibration import Recipe, fingerprint, weighted_layers
from netslim.runtimes.flat import Flat
from netslim.runtimes.runner import METADATA_KEY, Arrays, Port, Runner, read_versioned
from netslim.runtimes.silence import silenced
from netslim.runtimes.tflite_graph import Graph, schema


def by_litert_torch(flat: Flat, path: Path) -> None:
    require("litert_torch", "litert").convert(flat.module, flat.example).export(str(path))
    graph = Graph(path.read_bytes())
    tflite_graph.tidy(graph)
    _name_tensors(graph, flat)
    entry = schema.MetadataT()
    entry.name = METADATA_KEY
    entry.buffer = graph.add_buffer(
        json.dumps({key: note for key, note in flat.notes.items() if note}).encode()
    )
    graph.model.metadata = [entry, *(m for m in graph.model.metadata if m.name == b"min_runtime_version")]
    graph.save(path)


def _name_tensors(graph: Graph, flat: Flat) -> None:
    """Inputs and outputs get our names, weights their layer's, and the rest a number."""
    for number, tensor in enumerate(graph.tensors):
        tensor.name = f"#{number}".encode()
    prints = {name: fingerprint(layer.weight) for name, layer in weighted_layers(flat.module).items()}
    for operator in filter(graph.has_weights, graph.operators):
        own = fingerprint(torch.tensor(graph.weight(operator)))
        alike = (
            name for name, other in prints.items() if other.shape == own.shape and torch.allclose(other, own)
        )
        graph.tensors[operator.inputs[1]].name = f"{next(alike, '')}#{operator.inputs[1]}".encode()
    (signature,) = graph.model.signatureDefs
    for side, names in (("inputs", flat.inputs), ("outputs", flat.outputs)):
        ports = sorted(getattr(signature, side), key=lambda port: int(port.name.rpartition(b"_")[2]))
        for port, name in zip(ports, names, strict=True):
            port.name = graph.tensors[port.tensorIndex].name = name.encode()
        setattr(signature, side, ports)
        setattr(graph.main, side, [port.tensorIndex for port in ports])


CONVERTERS = (by_litert_torch,)


def quantize(source: Path, path: Path, recipe: Recipe) -> None:
    require("ai_edge_quantizer", "litert")
    from netslim.runtimes import tflite_int8

    tflite_int8.quantize(source, path, recipe)


class File(Runner):
    def __init__(self, path: Path, threads: int | None) -> None:
        super().__init__(path, threads)
        self._content = path.read_bytes()
        with silenced():
            self._interpreter = Interpreter(model_content=self._content, num_threads=threads)
            self._interpreter.allocate_tensors()
        model = schema.Model.GetRootAs(self._content)
        entries = {
            (m := model.Metadata(i)).Name().decode(): m.Buffer() for i in range(model.MetadataLength())
        }
        ours = METADATA_KEY in entries
        self.notes = read_versioned(
            ours and model.Buffers(entries[METADATA_KEY]).DataAsNumpy().tobytes(), path
        )
        inputs, outputs = self._interpreter.get_input_details(), self._interpreter.get_output_details()
        self.inputs, self.outputs = _ports(model, "Inputs", inputs), _ports(model, "Outputs", outputs)
        self._inputs, self._outputs = ([port["index"] for port in ports] for ports in (inputs, outputs))
        self._shapes = [tuple(port["shape"]) for port in inputs]

    def run(self, feeds: Arrays) -> Arrays:
        interpreter = self._interpreter
        if (shapes := [feed.shape for feed in feeds]) != self._shapes:
            for tensor, shape in zip(self._inputs, shapes, strict=True):
                interpreter.resize_tensor_input(tensor, shape)
            interpreter.allocate_tensors()
            self._shapes = shapes
        for tensor, feed in zip(self._inputs, feeds, strict=True):
            interpreter.set_tensor(tensor, feed)
        interpreter.invoke()
        return [interpreter.get_tensor(tensor) for tensor in self._outputs]

    @functools.cached_property
    def peak_ram(self) -> int:
        return tflite_graph.peak_ram(Graph(self._content))


def _ports(model: Any, side: str, details: list[dict[str, Any]]) -> list[Port]:
    """A signature, if the file has one, holds the names that people chose."""
    names = []
    if model.SignatureDefsLength():
        signature = model.SignatureDefs(0)
        entries = map(getattr(signature, side), range(getattr(signature, f"{side}Length")()))
        names = [(entry.TensorIndex(), entry.Name().decode()) for entry in entries]
    ports = []
    for port in details:
        named = next((pair for pair in names if pair[0] == port["index"]), None)
        name = names.pop(names.index(named))[1] if named else port["name"]
        shape = tuple(int(size) if size >= 0 else None for size in port["shape_signature"])
        ports.append(Port(name, shape, np.dtype(port["dtype"]), *port["quantization"]))
    return ports
