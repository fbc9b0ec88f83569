"""Int8 for .tflite files: our ranges and biases, handed to LiteRT's quantizer."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer
from ai_edge_quantizer import recipe as recipes

from netslim.errors import NetslimError
from netslim.runtimes.calibration import (
    Observer,
    Range,
    Recipe,
    choose_ranges,
    layer_of,
    observe,
    rounded_weight,
    rounding_shift,
)
from netslim.runtimes.tflite_graph import Graph, schema

_MOVES = ("MAX_POOL_2D", "MIRROR_PAD", "PAD", "PADV2", "RESHAPE", "SLICE", "STRIDED_SLICE", "TRANSPOSE")
_STAND_INS = {
    "ELU": "GELU",
    "LEAKY_RELU": "GELU",
    "LOG_SOFTMAX": "GELU",
    "RELU6": "GELU",
    "REDUCE_MAX": "REDUCE_MIN",
}
"""The quantizer skips these, though the runtimes have int8 kernels. It is shown one with the same rules."""

_LOG_SOFTMAX_RANGE = -255 / 16, 0.0  # fixed by the format
_VALUES_AT_ONCE = 2**25


def quantize(source: Path, path: Path, recipe: Recipe) -> None:
    graph = Graph(source.read_bytes())
    if recipe.dynamic:
        result = _run_quantizer(graph, recipes.dynamic_wi8_afp32(), None)
    else:
        result = _full_integer(graph, recipe)
        _refuse_floats(result, path)
    for number, tensor in enumerate(result.tensors):
        if number not in (*result.main.inputs, *result.main.outputs):
            tensor.name = None  # flash is scarce
    for signature in result.model.signatureDefs:
        for port in (*signature.inputs, *signature.outputs):
            result.tensors[port.tensorIndex].name = port.name
    result.save(path)


def _run_quantizer(graph: Graph, settings: Any, ranges: Any) -> Graph:
    graph.drop_unused()
    tool = quantizer.Quantizer(bytearray(graph.content()), settings)
    return Graph(
        tool.quantize(ranges, enable_progress_bar=False, enable_progress_report=False).quantized_model
    )


def _full_integer(graph: Graph, recipe: Recipe) -> Graph:
    layers = [operator for operator in graph.operators if graph.has_weights(operator)]
    observers = observe(_activations(graph, recipe), {layer.inputs[0] for layer in layers})
    ranges = _ranges(graph, layers, observers, recipe)
    for layer in layers:
        _round_weights(graph, layer, observers[layer.inputs[0]], recipe)
    hidden = {}
    for operator in graph.operators:
        kind = graph.kind(operator)
        if kind == "PADV2" and np.isneginf(graph.value(operator.inputs[2])).all():  # in front of max pooling
            operator.inputs[2] = graph.add_constant(np.array(ranges[operator.inputs[0]][0], np.float32))
        if kind == "LOG_SOFTMAX":
            ranges[operator.outputs[0]] = _LOG_SOFTMAX_RANGE
        if kind in _STAND_INS:
            hidden[graph.tensors[operator.outputs[0]].name] = kind
            graph.set_kind(operator, _STAND_INS[kind])
    statistics = {
        graph.tensors[tensor].name.decode(): {
            key: np.full([1] * len(graph.shape(tensor)), bound, np.float32)
            for key, bound in zip(("min", "max"), span, strict=True)
        }
        for tensor, span in ranges.items()
    }
    result = _run_quantizer(graph, recipes.static_wi8_ai8(), statistics)
    for operator in result.operators:
        if real := hidden.get(result.tensors[operator.outputs[0]].name):
            result.set_kind(operator, real)
    return result


def _activations(graph: Graph, recipe: Recipe) -> Iterator[dict[int, np.ndarray]]:
    """Every float tensor on the calibration data, for several of the file's fixed batches at a time."""
    ends, inputs = graph.main.outputs, graph.main.inputs
    made = [tensor for tensor in graph.producers() if graph.type_of(tensor) == "float32"]
    graph.main.outputs = made
    probe = Interpreter(model_content=graph.content(), num_threads=torch.get_num_threads())
    graph.main.outputs = ends
    probe.allocate_tensors()

    def run(feeds: list[np.ndarray]) -> dict[int, np.ndarray]:
        for tensor, values in zip(inputs, feeds, strict=True):
            probe.set_tensor(tensor, values)
        probe.invoke()
        given = {tensor: x for tensor, x in zip(inputs, feeds, strict=True) if x.dtype == np.float32}
        return given | {tensor: np.atleast_1d(probe.get_tensor(tensor)) for tensor in made}

    count = max(_VALUES_AT_ONCE // max(sum(int(np.prod(graph.shape(tensor))) for tensor in made), 1), 1)
    runs = map(run, recipe.batches)
    while group := list(itertools.islice(runs, min(count, 32))):
        yield {tensor: np.concatenate([values[tensor] for values in group]) for tensor in group[0]}


def _ranges(
    graph: Graph, layers: list[Any], observers: dict[int, Observer], recipe: Recipe
) -> dict[int, Range]:
    def of_kind(*kinds: str) -> list[Any]:
        return [operator for operator in graph.operators if graph.kind(operator) in kinds]

    names = {layer.inputs[0]: layer_of(graph.tensors[layer.inputs[1]].name.decode()) for layer in layers}
    scores = [operator.inputs[0] for operator in of_kind("SOFTMAX", "LOG_SOFTMAX")]
    return choose_ranges(
        observers,
        sources={operator.outputs[0]: operator.inputs[0] for operator in of_kind(*_MOVES)},
        peaks={operator.outputs[0] for operator in of_kind("MAX_POOL_2D")},
        unclipped={*graph.main.inputs, *graph.main.outputs, *scores},
        learned={tensor: recipe.ranges[name] for tensor, name in names.items() if name in recipe.ranges},
    )


def _round_weights(graph: Graph, layer: Any, seen: Observer, recipe: Recipe) -> None:
    """Put the weights on the grid that the quantizer will find, and give the layer a corrected bias."""
    weight, mean, padding = torch.tensor(graph.weight(layer)), seen.mean, []
    if weight.dim() == 4:
        mean = mean.movedim(-1, 0)
        padding = [
            taps // 2 * (layer.builtinOptions.padding == schema.Padding.SAME) for taps in weight.shape[2:]
        ]
    rounded = rounded_weight(weight, 127)
    shift = rounding_shift(weight - rounded, mean, padding).numpy()
    shift *= recipe.corrects(graph.tensors[layer.inputs[1]].name.decode())
    has_bias = len(layer.inputs) > 2 and layer.inputs[2] >= 0
    layer.inputs[2:] = [graph.add_constant(shift + graph.value(layer.inputs[2]) if has_bias else shift)]
    if weight.dim() == 4:
        graph.set_weight(layer, rounded.numpy())


def _refuse_floats(graph: Graph, path: Path) -> None:
    floating = {
        graph.kind(operator): None
        for operator in graph.operators
        if any(t >= 0 and "float" in graph.type_of(t) for t in (*operator.inputs, *operator.outputs))
    }
    if floating:
        named = [kind for kind in floating if "QUANTIZE" not in kind] or list(floating)
        raise NetslimError(
            f"{path.name} was not written: {', '.join(named)} would stay in float, which a full-integer file "
            "cannot hold. Replace that operator in the model, or export to .onnx or .xml."
        )
