"""Reading and tidying ONNX graphs."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, NodeProto, numpy_helper


def session(
    model: Path | bytes, threads: int | None, disabled: Sequence[str] = (), **settings: Any
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 4  # failures are raised, and then reported in our words
    # Workers that spin after a call would steal time from whatever is trained or timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for name, value in settings.items():
        setattr(options, name, value)
    return onnxruntime.InferenceSession(
        model, options, ["CPUExecutionProvider"], disabled_optimizers=disabled
    )


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


class Index:
    """Who writes and reads each tensor of a graph."""

    def __init__(self, model: ModelProto) -> None:
        graph = self.graph = model.graph
        self.nodes = list(graph.node)
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.ends = {port.name for port in (*graph.input, *graph.output)}
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.readers: dict[str, list[NodeProto]] = collections.defaultdict(list)
        for node in self.nodes:
            for name in _reads(node):
                self.readers[name].append(node)
        typed = (*graph.input, *graph.value_info, *graph.output)
        self._floats = {v.name for v in typed if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}

    def value(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[name])

    def activations(self, node: NodeProto) -> list[str]:
        """The node's float inputs that depend on the data."""
        return [name for name in node.input if name in self._floats and name not in self.constants]

    def drop_unused(self) -> None:
        """Remove the nodes and constants that no output needs."""
        needed, pending = set(), list(self.ends)
        while pending:
            name = pending.pop()
            if name not in needed:
                needed.add(name)
                pending += _reads(self.producers[name]) if name in self.producers else []
        for position in reversed(range(len(self.nodes))):
            if needed.isdisjoint(self.nodes[position].output):
                del self.graph.node[position]
        for position in reversed(range(len(self.graph.initializer))):
            if self.graph.initializer[position].name not in needed:
                del self.graph.initializer[position]


def _reads(node: NodeProto) -> list[str]:
    """A node's inputs, and what its branches and loop bodies take from outside."""
    return [*node.input, *(name for a in node.attribute for inner in a.g.node for name in _reads(inner))]


def name_layers(model: ModelProto) -> None:
    """Name each weighted node after its PyTorch layer, and make every name unique."""
    index = Index(model)
    for number, node in enumerate(index.nodes):
        weight = node.input[1] if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") else ""
        while weight in index.producers and index.producers[weight].op_type in ("Identity", "Transpose"):
            weight = index.producers[weight].input[0]
        layer = weight.removesuffix(".weight") if weight in index.constants else node.op_type
        node.name = f"{layer}#{number}"


def keep_norms_unfused(model: ModelProto) -> None:
    """Spell a residual addition before a layer norm as Sum, which ONNX Runtime does not fuse with it.

    On a CPU the fused SkipLayerNormalization takes five times as long as the two apart.
    """
    index = Index(model)
    for node in index.nodes:
        normed = any(reader.op_type == "LayerNormalization" for reader in index.readers[node.output[0]])
        if node.op_type == "Add" and normed and index.constants.keys().isdisjoint(node.input):
            node.op_type = "Sum"


def fold(model: ModelProto, scratch: Path) -> ModelProto:
    """Fold constants and remove idle nodes, with ONNX Runtime's passes that keep to standard operators."""
    session(
        model.SerializeToString(),
        1,
        graph_optimization_level=onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
        optimized_model_filepath=str(scratch),
        disabled=["MatMulAddFusion"],  # it would hide a transformer's layers from the dynamic quantizer
    )
    folded = onnx.load(scratch)
    used = {node.domain for node in folded.graph.node} | {""}
    imports = [entry for entry in folded.opset_import if entry.domain in used]
    del folded.opset_import[:]
    folded.opset_import.extend(imports)
    del folded.graph.value_info[:]
    for number, node in enumerate(folded.graph.node):  # the quantizer tells nodes apart by name
        node.name = node.name or f"{node.op_type}#{number}.inlined"
    return folded
