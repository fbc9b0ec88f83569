"""ONNX Runtime: .onnx files."""

import dataclasses
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, fx, nn

from netslim.graph import is_tensor, named_arguments, operator_name
from netslim.runtimes import onnx_graph
from netslim.runtimes.calibration import Recipe
from netslim.runtimes.flat import Flat
from netslim.runtimes.onnx_rewrites import for_onnx_runtime
from netslim.runtimes.runner import METADATA_KEY, Arrays, Port, Runner, read_versioned

_OPSET = 20


def by_tracing(flat: Flat, path: Path) -> None:
    """PyTorch's tracing exporter. A captured graph has no branches to miss, and this is 20 times quicker."""
    buffer: Any = io.BytesIO()
    axes = dict(zip(flat.inputs + flat.outputs, flat.axes + flat.output_axes, strict=True))
    torch.onnx.export(
        _Traceable(for_onnx_runtime(flat.module)),
        flat.example,
        buffer,
        dynamo=False,
        opset_version=_OPSET,
        input_names=flat.inputs,
        output_names=flat.outputs,
        dynamic_axes=axes,
        do_constant_folding=False,  # it would rename the weights
    )
    _finish(onnx.load_from_string(buffer.getvalue()), flat, path)


class _Traceable(nn.Module):
    """Runs a graph so that the tracer follows its sizes, which it sees only in PyTorch's Python methods."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__()
        self._modules, self._parameters, self._buffers = module._modules, module._parameters, module._buffers
        self._interpreter = _SizeFollower(module)

    def forward(self, *inputs: Tensor) -> Any:
        return self._interpreter.run(*inputs)


class _SizeFollower(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        name = operator_name(node)
        if not name or (name != "sym_size" and all(map(is_tensor, node.all_input_nodes))):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if name == "sym_size":
            return args[0].size(args[1])
        if name == "slice":
            given: Any = self.map_nodes_to_values(named_arguments(node), node)
            part = slice(given["start"], given["end"], given["step"])
            return args[0][(slice(None),) * (given["dim"] % args[0].dim()) + (part,)]
        homes = torch, Tensor, torch._C._nn
        function = next((getattr(home, name) for home in homes if hasattr(home, name)), node.target)
        return function(*args, **kwargs)  # type: ignore[operator]


def by_exporting(flat: Flat, path: Path) -> None:
    """PyTorch's torch.export-based exporter, which knows more operators."""
    program = torch.onnx.export(
        dataclasses.replace(flat, module=for_onnx_runtime(flat.module)).program(),
        opset_version=_OPSET,
        input_names=flat.inputs,
        output_names=flat.outputs,
        verbose=False,
        optimize=False,
    )
    assert program is not None
    _finish(program.model_proto, flat, path)


def _finish(model: onnx.ModelProto, flat: Flat, path: Path) -> None:
    onnx_graph.name_layers(model)
    model = onnx_graph.fold(model, path)
    onnx_graph.keep_norms_unfused(model)
    ports = (*model.graph.input, *model.graph.output)
    results: Any = flat.module.graph.output_node().args[0]
    known = [*(x.shape for x in flat.example), *(node.meta.get("sizes") for node in results)]
    for port, axes, sizes in zip(ports, flat.axes + flat.output_axes, known, strict=True):
        if sizes is not None:
            shape = [axes.get(axis, size) for axis, size in enumerate(sizes)]
            port.type.CopyFrom(onnx.helper.make_tensor_type_proto(port.type.tensor_type.elem_type, shape))
    for node in model.graph.node:
        node.ClearField("metadata_props")  # stack traces, with the paths of this machine
        node.ClearField("doc_string")
    onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(flat.notes)})
    onnx.save(model, path)


CONVERTERS = (by_tracing, by_exporting)


def quantize(source: Path, path: Path, recipe: Recipe) -> None:
    from netslim.runtimes import onnx_int8  # its imports are of no use to those who only run files

    onnx_int8.quantize(source, path, recipe)


class File(Runner):
    def __init__(self, path: Path, threads: int | None) -> None:
        super().__init__(path, threads)
        self._session = onnx_graph.session(path, threads)
        self.inputs = [_port(value) for value in self._session.get_inputs()]
        self.outputs = [_port(value) for value in self._session.get_outputs()]
        self.notes = read_versioned(self._session.get_modelmeta().custom_metadata_map.get(METADATA_KEY), path)
        self._input_names = [port.name for port in self.inputs]
        self._output_names = [port.name for port in self.outputs]

    def run(self, feeds: Arrays) -> Arrays:
        return self._session.run(self._output_names, dict(zip(self._input_names, feeds, strict=True)))

    @property
    def files(self) -> list[Path]:
        if self.notes:
            return [self.path]
        weights = onnx.load(self.path, load_external_data=False).graph.initializer
        places = {
            entry.value for weight in weights for entry in weight.external_data if entry.key == "location"
        }
        return [self.path, *(self.path.parent / place for place in sorted(places))]


def _port(value: Any) -> Port:
    kind = value.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) and size >= 0 else None for size in value.shape)
    return Port(value.name, shape, np.dtype("float32" if kind == "float" else kind))
