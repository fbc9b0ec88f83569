"""Int8 for ONNX files: which operators go, with which ranges, handed to ONNX Runtime's quantizer."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.calibrate import CalibrationMethod, TensorsData
from onnxruntime.quantization.qdq_quantizer import QDQQuantizer
from onnxruntime.quantization.quant_utils import add_infer_metadata, add_pre_process_metadata

from netslim.runtimes.calibration import (
    WEIGHT_LIMIT,
    Observer,
    Range,
    Recipe,
    choose_ranges,
    layer_of,
    observe,
    rounded_weight,
    rounding_shift,
)
from netslim.runtimes.onnx_graph import Index, attribute, session
from netslim.runtimes.onnx_rewrites import ROUTE

_SMALL_PATCH = 3 * 5 * 5
_WEIGHTED = {"Conv", "Gemm", "MatMul"}
_MOVES = {"Flatten", "MaxPool", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
_RECTIFIERS = {"Clip", "Relu"}
_JOINS = {"Add", "Concat", "Mul"}
_FOLLOWERS = _MOVES | _RECTIFIERS | _JOINS | {"AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid"}


def quantize(source: Path, path: Path, recipe: Recipe) -> None:
    model = onnx.shape_inference.infer_shapes(onnx.load(source))
    add_infer_metadata(model)
    add_pre_process_metadata(model)
    if recipe.dynamic:
        # A transformer's activations have outliers that no fixed range holds, so each call finds its own.
        quantization.quantize_dynamic(
            model,
            path,
            ["MatMul", "Gather", "LSTM"],
            per_channel=True,
            reduce_range=True,
            nodes_to_exclude=[n.name for n in model.graph.node if layer_of(n.name) in recipe.keep_float],
        )
        return
    index = Index(model)
    nodes = _choose(index, recipe.keep_float)
    observers = _observe(model, index, nodes, recipe)
    ranges = _ranges(index, nodes, observers, recipe)
    layers = [node for node in nodes if node.op_type in _WEIGHTED]
    seen = [observers[layer.input[0]] if recipe.corrects(layer.name) else None for layer in layers]
    # All are rounded before any is replaced, since layers may share one.
    for weight in [_round_weights(model, index, *pair) for pair in zip(layers, seen, strict=True)]:
        index.constants[weight.name].CopyFrom(weight)
    narrow = [layer for layer in layers if not _is_depthwise(index, layer)]
    overrides = {layer.input[1]: [{"reduce_range": True, "axis": _output_axis(layer)}] for layer in narrow}
    bounds = {name: (np.float32(low), np.float32(high)) for name, (low, high) in ranges.items()}
    quantizer = QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=False,
        weight_qType=quantization.QuantType.QInt8,
        activation_qType=quantization.QuantType.QUInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, bounds),
        nodes_to_quantize=[node.name for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize={node.op_type for node in nodes},
        extra_options={
            "TensorQuantOverrides": overrides,
            "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"],
        },
    )
    # A dense layer can write floats, and does unless int8 follows: scores then keep their full precision.
    for node in nodes:
        for name in index.activations(node):
            quantizer.quantize_activation_tensor(name)
    quantizer.quantize_model()
    _pad_in_int8(model)
    _keep_pooling_in_float(model, {node.name for node in nodes})
    quantizer.model.topological_sort()
    del model.graph.value_info[:]
    onnx.save(model, path)


def _is_weighted(index: Index, node: NodeProto) -> bool:
    weight = index.constants.get(node.input[1]) if node.op_type in _WEIGHTED else None
    is_matrix = weight is not None and (node.op_type == "Conv" or len(weight.dims) == 2)
    return is_matrix and index.activations(node) == node.input[:1]


def _is_depthwise(index: Index, node: NodeProto) -> bool:
    """Depthwise kernels widen before they multiply, so their weights may use all 8 bits."""
    filters, depth = index.constants[node.input[1]].dims[:2]
    return depth == 1 and filters == attribute(node, "group", 1) > 1


def _output_axis(node: NodeProto) -> int:
    return 0 if node.op_type == "Conv" or attribute(node, "transB", 0) else 1


def _choose(index: Index, keep_float: Collection[str]) -> list[NodeProto]:
    """The weighted layers, and the operators between them that have int8 kernels."""
    weighted = [n for n in index.nodes if _is_weighted(index, n) and layer_of(n.name) not in keep_float]
    chosen = {node.name for node in weighted if len(weighted) == 1 or not _is_faster_in_float(index, node)}
    int8: set[str] = set()
    candidates = []
    for node in index.nodes:
        inputs = index.activations(node)
        follows = node.op_type in _FOLLOWERS and any(name in int8 for name in inputs)
        # A constant operand may span any range, such as a mask of -1e9, and would be rounded with it.
        if node.name in chosen or (follows and not (node.op_type == "Mul" and len(inputs) == 1)):
            candidates.append(node)
            int8.update(node.output)
            int8.update(inputs if node.name in chosen else ())
    # Operators behind the last int8 layer stay in float, where they round nothing.
    wanted: set[str] = set()
    nodes = []
    for node in reversed(candidates):
        producer = index.producers.get(node.input[0])
        fused = node.op_type in _RECTIFIERS and producer is not None and producer.op_type == "Conv"
        if node.name in chosen or fused or wanted.intersection(node.output):
            nodes.append(node)
            wanted.update(node.input)
    return nodes[::-1]


def _is_faster_in_float(index: Index, node: NodeProto) -> bool:
    """With under four input channels, int8 spends its time gathering patches: up to 3 times float's."""
    sizes = index.constants[node.input[1]].dims
    narrow = node.op_type == "Conv" and sizes[1] * attribute(node, "group", 1) < 4
    if not narrow or len(sizes) != 4 or np.prod(sizes[1:]) > _SMALL_PATCH:
        return False
    # A residual stream that starts in float is transposed back and forth at every sum.
    readers = index.readers[node.output[0]]
    while len(readers) == 1 and readers[0].op_type in _RECTIFIERS | {"MaxPool"}:
        readers = index.readers[readers[0].output[0]]
    return not any(reader.op_type == "Add" for reader in readers)


def _rectifier_after(index: Index, name: str, chosen: Collection[str]) -> NodeProto | None:
    readers = index.readers[name]
    alone = len(readers) == 1 and name not in index.ends
    return readers[0] if alone and readers[0].op_type in _RECTIFIERS and readers[0].name in chosen else None


def _observe(model: ModelProto, index: Index, nodes: list[NodeProto], recipe: Recipe) -> dict[str, Observer]:
    """Run the float file on the calibration data, and watch each tensor that will be rounded."""
    chosen = {node.name for node in nodes}
    touched = dict.fromkeys(name for node in nodes for name in (*index.activations(node), *node.output))
    names = [name for name in touched if not _rectifier_after(index, name, chosen)]
    averaged = {node.input[0] for node in nodes if node.op_type in _WEIGHTED}
    count = len(model.graph.output)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in index.ends)
    probe = session(model.SerializeToString(), torch.get_num_threads())
    inputs, outputs = [port.name for port in model.graph.input], [port.name for port in model.graph.output]
    del model.graph.output[count:]
    feeds = (dict(zip(inputs, batch, strict=True)) for batch in recipe.batches)
    runs = (feed | dict(zip(outputs, probe.run(None, feed), strict=True)) for feed in feeds)
    return observe(({name: values[name] for name in names} for values in runs), averaged)


def _ranges(
    index: Index, nodes: list[NodeProto], observers: dict[str, Observer], recipe: Recipe
) -> dict[str, Range]:
    moves = [node for node in nodes if node.op_type in _MOVES or node.name.startswith(ROUTE)]
    scores = [node.input[0] for node in index.nodes if node.op_type in ("Softmax", "LogSoftmax")]
    layers = {node.input[0]: layer_of(node.name) for node in nodes if layer_of(node.name) in recipe.ranges}
    ranges = choose_ranges(
        observers,
        sources={name: node.input[0] for node in moves for name in node.output},
        peaks={node.output[0] for node in moves if node.op_type == "MaxPool"},
        unclipped=index.ends.union(scores),
        learned={name: recipe.ranges[layer] for name, layer in layers.items()},
    )
    # With its output's range on its input too, a rectifier has nothing left to do, and is removed.
    for node in reversed(nodes):
        if node.op_type in _RECTIFIERS and node.input[0] not in ranges:
            ranges[node.input[0]] = ranges[node.output[0]]
    return ranges


def _round_weights(model: ModelProto, index: Index, node: NodeProto, seen: Observer | None) -> TensorProto:
    """The layer's weight, on the grid that the quantizer will find.

    The layer gets a bias of its own, since its integers depend on the layer's scales. With `seen`, that
    bias also makes up for the rounding.
    """
    weight = torch.tensor(index.value(node.input[1])).movedim(_output_axis(node), 0)
    rounded = rounded_weight(weight, 127 if _is_depthwise(index, node) else WEIGHT_LIMIT)
    if node.op_type != "MatMul" and attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1:
        bias = index.value(node.input[2]) if len(node.input) > 2 else np.zeros(len(weight), np.float32)
        if seen:
            padding = attribute(node, "pads", [])[: weight.dim() - 2]
            bias = bias + rounding_shift(weight - rounded, seen.mean, padding).numpy()
        node.input[2:] = [f"{node.name}.bias"]
        model.graph.initializer.append(numpy_helper.from_array(bias, node.input[2]))
    return numpy_helper.from_array(rounded.movedim(0, _output_axis(node)).numpy(), node.input[1])


def _pad_in_int8(model: ModelProto) -> None:
    """Pad the integers with their zero point. ONNX Runtime would convert to float and back to do it."""
    index = Index(model)
    for node in index.nodes:
        if node.op_type != "Pad" or len(index.readers[node.output[0]]) != 1:
            continue
        before, after = index.producers.get(node.input[0]), index.readers[node.output[0]][0]
        if before and after.op_type == "QuantizeLinear" and before.input[1:] == after.input[1:]:
            node.input[:] = [before.input[0], node.input[1], before.input[2], *node.input[3:]]
            node.output[0], after.output[0] = after.output[0], node.output[0]
    Index(model).drop_unused()


def _keep_pooling_in_float(model: ModelProto, chosen: Collection[str]) -> None:
    """ONNX Runtime moves rounding in front of a float layer's pooling, which is then 30 times slower.

    A clip to the range stops it, and is itself removed later.
    """
    index = Index(model)
    for node in index.nodes:
        before = index.producers.get(node.input[0]) if node.op_type == "QuantizeLinear" else None
        if before is not None and before.op_type in _MOVES and before.name not in chosen:
            scale, zero = (index.value(name) for name in node.input[1:])
            names = [f"{node.name}.{part}" for part in ("low", "high", "clipped")]
            for name, level in zip(names, (0, 255), strict=False):
                model.graph.initializer.append(
                    numpy_helper.from_array(scale * np.float32(level - int(zero)), name)
                )
            model.graph.node.append(
                onnx.helper.make_node("Clip", [node.input[0], *names[:2]], names[2:], names[2])
            )
            node.input[0] = names[2]
