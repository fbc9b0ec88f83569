"""Reading and tidying the graph in a .tflite file."""

import collections
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
WEIGHTED = {"CONV_2D": (0, 3, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2), "FULLY_CONNECTED": (0, 1)}
"""The layers with weights, and the order of axes that gives those PyTorch's layout."""


class Graph:
    """A file's main graph. Tensors are known by their numbers."""

    def __init__(self, content: bytes | bytearray) -> None:
        self.model = flatbuffer_utils.read_model_from_bytearray(bytearray(content))
        for buffer in self.model.buffers:  # anything but an array would be written back a byte at a time
            buffer.data = None if buffer.data is None else np.frombuffer(buffer.data, np.uint8)
        self.main = self.model.subgraphs[0]
        self.tensors, self.operators = self.main.tensors, self.main.operators

    def content(self) -> bytes:
        return bytes(flatbuffer_utils.convert_object_to_bytearray(self.model))

    def kind(self, operator: Any) -> str:
        if operator is None:
            return ""
        code = self.model.operatorCodes[operator.opcodeIndex]
        return _NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]

    def set_kind(self, operator: Any, kind: str) -> None:
        code = schema.OperatorCodeT()
        code.builtinCode = getattr(schema.BuiltinOperator, kind)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        operator.opcodeIndex = len(self.model.operatorCodes)
        self.model.operatorCodes.append(code)

    def type_of(self, tensor: int) -> str:
        return _TYPES[self.tensors[tensor].type]

    def shape(self, tensor: int) -> list[int]:
        return list(self.tensors[tensor].shape or ())

    def is_constant(self, tensor: int) -> bool:
        return tensor < 0 or self.model.buffers[self.tensors[tensor].buffer].data is not None

    def value(self, tensor: int) -> np.ndarray:
        data = self.model.buffers[self.tensors[tensor].buffer].data
        return np.frombuffer(data, self.type_of(tensor)).reshape(self.shape(tensor))

    def add_buffer(self, content: bytes) -> int:
        self.model.buffers.append(schema.BufferT())
        self.model.buffers[-1].data = np.frombuffer(content, np.uint8)
        return len(self.model.buffers) - 1

    def add_constant(self, values: np.ndarray) -> int:
        tensor = schema.TensorT()
        tensor.name = f"added {len(self.tensors)}".encode()
        tensor.shape, tensor.type = list(values.shape), getattr(schema.TensorType, values.dtype.name.upper())
        tensor.buffer = self.add_buffer(values.tobytes())
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def producers(self) -> dict[int, Any]:
        return {tensor: operator for operator in self.operators for tensor in operator.outputs}

    def has_weights(self, operator: Any) -> bool:
        return self.kind(operator) in WEIGHTED and all(map(self.is_constant, operator.inputs[1:]))

    def weight(self, operator: Any) -> np.ndarray:
        """As PyTorch lays it out: (out, in, height, width) or (out, in)."""
        return self.value(operator.inputs[1]).transpose(WEIGHTED[self.kind(operator)])

    def set_weight(self, operator: Any, weight: np.ndarray) -> None:
        operator.inputs[1] = self.add_constant(weight.transpose(np.argsort(WEIGHTED[self.kind(operator)])))

    def save(self, path: Path) -> None:
        self.drop_unused()
        path.write_bytes(self.content())

    def drop_unused(self) -> None:
        """Remove the operators, tensors, buffers and operator codes that nothing uses. Numbers change."""
        needed, kept = set(self.main.outputs), []
        for operator in reversed(self.operators):
            if needed.intersection(operator.outputs):
                needed.update(operator.inputs, operator.outputs, operator.intermediates or ())
                kept.append(operator)
        self.operators[:] = kept[::-1]
        tensors = _keep(self.tensors, needed.union(self.main.inputs) - {-1}) | {-1: -1}
        for holder in (self.main, *self.operators):
            holder.inputs, holder.outputs = (
                [tensors[t] for t in ts] for ts in (holder.inputs, holder.outputs)
            )
        for signature in self.model.signatureDefs or ():
            for port in (*signature.inputs, *signature.outputs):
                port.tensorIndex = tensors[port.tensorIndex]
        holders = [tensor for graph in self.model.subgraphs for tensor in graph.tensors] + self.model.metadata
        empty = {n for n, buffer in enumerate(self.model.buffers) if buffer.data is None}
        buffers = _keep(self.model.buffers, {0} | {holder.buffer for holder in holders} - empty)
        for holder in holders:
            holder.buffer = buffers.get(holder.buffer, 0)
        operators = [operator for graph in self.model.subgraphs for operator in graph.operators or ()]
        codes = _keep(self.model.operatorCodes, {operator.opcodeIndex for operator in operators})
        for operator in operators:
            operator.opcodeIndex = codes[operator.opcodeIndex]


def _keep(items: list[Any], numbers: set[int]) -> dict[int, int]:
    """Cut a list down to these positions, and return where each went."""
    items[:] = [items[number] for number in sorted(numbers)]
    return {old: new for new, old in enumerate(sorted(numbers))}


def tidy(graph: Graph) -> None:
    """Remove the copies that conversion from PyTorch's layout leaves. Each costs time, and RAM on a chip."""
    transposes = (
        _pad_before_transpose,
        _merge_transposes,
        _reduce_before_transpose,
        _transpose_weights_instead,
    )
    for rewrite in (*transposes, _pad_in_convolution):
        producers = graph.producers()
        readers = collections.Counter(
            [*graph.main.outputs, *(t for op in graph.operators for t in op.inputs)]
        )
        for operator in list(graph.operators):
            rewrite(graph, operator, producers, readers)


def _pad_before_transpose(graph: Graph, operator: Any, producers: Any, readers: Any) -> None:
    """Transpose, pad and transpose back is one pad."""
    pad = producers.get(operator.inputs[0])
    if graph.kind(operator) == "TRANSPOSE" and graph.kind(pad) in ("PAD", "MIRROR_PAD"):
        source = _undone(graph, operator, producers.get(pad.inputs[0]))
        if source is not None:
            sides = graph.value(pad.inputs[1])[graph.value(operator.inputs[1])]
            operator.inputs = [source, graph.add_constant(sides)]
            operator.opcodeIndex = pad.opcodeIndex
            operator.builtinOptionsType, operator.builtinOptions = pad.builtinOptionsType, pad.builtinOptions


def _undone(graph: Graph, transpose: Any, earlier: Any) -> int | None:
    """The input of `earlier`, if that is a transpose which `transpose` undoes."""
    if graph.kind(earlier) != "TRANSPOSE":
        return None
    order = graph.value(earlier.inputs[1])[graph.value(transpose.inputs[1])]
    return earlier.inputs[0] if order.tolist() == sorted(order) else None


def _merge_transposes(graph: Graph, operator: Any, producers: Any, readers: Any) -> None:
    for position, tensor in enumerate(operator.inputs):
        if graph.kind(second := producers.get(tensor)) == "TRANSPOSE":
            source = _undone(graph, second, producers.get(second.inputs[0]))
            operator.inputs[position] = tensor if source is None else source


def _reduce_before_transpose(graph: Graph, operator: Any, producers: Any, readers: Any) -> None:
    """A mean over an image can run in either layout."""
    before = producers.get(operator.inputs[0])
    if graph.kind(operator) in ("MEAN", "REDUCE_MAX", "SUM") and graph.kind(before) == "TRANSPOSE":
        order, axes = graph.value(before.inputs[1]), graph.value(operator.inputs[1])
        remaining = np.delete(order, axes).tolist()
        if remaining == sorted(remaining) and not operator.builtinOptions.keepDims:
            operator.inputs = [before.inputs[0], graph.add_constant(order[axes])]


def _transpose_weights_instead(graph: Graph, operator: Any, producers: Any, readers: Any) -> None:
    """A dense layer can read a flattened image in any order, if its columns are in that order too."""
    if graph.kind(operator) != "FULLY_CONNECTED" or not graph.has_weights(operator):
        return
    reader, before = operator, producers.get(operator.inputs[0])
    if graph.kind(before) == "RESHAPE" and readers[before.outputs[0]] == 1:
        reader, before = before, producers.get(before.inputs[0])
    if graph.kind(before) != "TRANSPOSE" or (reader is operator and operator.builtinOptions.keepNumDims):
        return
    order, sizes = graph.value(before.inputs[1]), graph.shape(before.outputs[0])
    weight = graph.value(operator.inputs[1])
    if order[0] == 0 and np.prod(sizes[1:]) == weight.shape[1]:
        columns = weight.reshape(-1, *sizes[1:]).transpose(np.argsort(order))
        operator.inputs[1] = graph.add_constant(columns.reshape(weight.shape))
        reader.inputs[0] = before.inputs[0]


def _pad_in_convolution(graph: Graph, operator: Any, producers: Any, readers: Any) -> None:
    """Padding that equals the format's own "same" needs no operator."""
    pad, options = producers.get(operator.inputs[0]), operator.builtinOptions
    if graph.kind(operator) not in ("CONV_2D", "DEPTHWISE_CONV_2D") or graph.kind(pad) != "PAD":
        return
    sizes, taps = np.array(graph.shape(pad.inputs[0])[1:3]), np.array(graph.shape(operator.inputs[1])[1:3])
    strides = np.array([options.strideH, options.strideW])
    spans = (taps - 1) * [options.dilationHFactor, options.dilationWFactor] + 1
    totals = np.maximum((-(-sizes // strides) - 1) * strides + spans - sizes, 0)
    same = [[0, 0], *([total // 2, total - total // 2] for total in totals), [0, 0]]
    if options.padding == schema.Padding.VALID and graph.value(pad.inputs[1]).tolist() == same:
        operator.inputs[0], options.padding = pad.inputs[0], schema.Padding.SAME


def peak_ram(graph: Graph) -> int:
    """The arena that TFLite Micro needs: tensors packed as its greedy planner does, and its bookkeeping."""
    lives = {tensor: [0, 0] for tensor in graph.main.inputs}
    blocks = []
    for step, operator in enumerate(graph.operators, start=1):
        for tensor in (*operator.inputs, *operator.outputs):
            if not graph.is_constant(tensor):
                lives.setdefault(tensor, [step, step])[1] = step
        if (
            graph.kind(operator) in ("MEAN", "SUM", "TRANSPOSE_CONV")
            and graph.type_of(operator.outputs[0]) == "int8"
        ):
            blocks.append((4 * int(np.prod(graph.shape(operator.outputs[0]))), step, step))  # 32-bit sums
    for tensor in graph.main.outputs:
        lives.setdefault(tensor, [0, 0])[1] = len(graph.operators)
    for tensor, (first, last) in lives.items():
        blocks.append(
            (int(np.prod(graph.shape(tensor))) * np.dtype(graph.type_of(tensor)).itemsize, first, last)
        )
    placed: list[tuple[int, int, int, int]] = []
    for size, first, last in sorted(blocks, reverse=True):
        offset, size = 0, -(-size // 16) * 16
        for start, end, born, dies in sorted(placed):
            if born <= last and first <= dies and start < offset + size:
                offset = max(offset, end)
        placed.append((offset, offset + size, first, last))
    # A multiplier and a shift for each output channel; the other sizes are those of its 64-bit build.
    scaled = [op for op in graph.operators if graph.kind(op) in (*WEIGHTED, "TRANSPOSE_CONV")]
    channels = sum(graph.shape(operator.outputs[0])[-1] for operator in scaled)
    bookkeeping = 8 * channels + 24 * len(graph.tensors) + 160 * len(graph.operators) + 640
    return max(end for _, end, _, _ in placed) + bookkeeping
