"""Int8 for OpenVINO: NNCF decides where to round, and our ranges, weights and biases are put there."""

import collections
from pathlib import Path
from typing import Any

import nncf
import numpy as np
import openvino
import torch
from nncf.quantization.range_estimator import RangeEstimatorParametersSet

from netslim.runtimes import calibration
from netslim.runtimes.calibration import WEIGHT_LIMIT, Observer, Range, Recipe, layer_of
from netslim.runtimes.ov import compiled, core

Place = tuple[str, int]
"""A tensor's identity, which is the same in the float model and the quantized one."""

_WEIGHTED = ("Convolution", "GroupConvolution", "MatMul")
_MOVES = ("MaxPool", "Reshape", "Transpose")


def quantize(source: Path, path: Path, recipe: Recipe) -> None:
    model = core().read_model(source)
    kept = [name for name in _layers(model) if layer_of(name) in recipe.keep_float]
    # NNCF's own statistics stay only in transformers, and in the per-channel ranges of depthwise layers.
    needs_data = recipe.dynamic or _of_kind(model, "GroupConvolution")
    batches = [tuple(batch) for batch in recipe.batches[: None if needs_data else 1]]
    quantized = nncf.quantize(
        model.clone(),
        nncf.Dataset(batches),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(batches),
        model_type=nncf.ModelType.TRANSFORMER if recipe.dynamic else None,  # moves outliers into weights
        ignored_scope=nncf.IgnoredScope(names=kept),
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix.ENABLE,
            disable_bias_correction=not recipe.dynamic,  # it ignores padding, and can double the error
            batchwise_statistics=False,
            activations_range_estimator_params=RangeEstimatorParametersSet.MINMAX,
        ),
    )
    if not recipe.dynamic:
        _refine(quantized, model, recipe)
    openvino.save_model(quantized, path, compress_to_fp16=False)


def _of_kind(model: Any, *kinds: str) -> list[Any]:
    return [node for node in model.get_ordered_ops() if node.get_type_name() in kinds]


def _layers(model: Any) -> dict[str, Any]:
    return {node.get_friendly_name(): node for node in _of_kind(model, *_WEIGHTED)}


def _source(node: Any, port: int = 0) -> Any:
    return node.input_value(port).get_node()


def _is_constant(node: Any, port: int) -> bool:
    return _source(node, port).get_type_name() == "Constant"


def _set(node: Any, port: int, values: Any) -> None:
    node.input(port).replace_source_output(openvino.opset13.constant(values).output(0))


def _place(tensor: Any) -> Place:
    return tensor.get_node().get_friendly_name(), tensor.get_index()


def _refine(quantized: Any, model: Any, recipe: Recipe) -> None:
    tensors = {_place(tensor): tensor for node in model.get_ordered_ops() for tensor in node.outputs()}
    steps = [
        step
        for step in _of_kind(quantized, "FakeQuantize")
        if _bounds(step)[0].size == 1 and _place(step.input_value(0)) in tensors and not _is_constant(step, 0)
    ]
    originals = {name: layer for name, layer in _layers(model).items() if _is_constant(layer, 1)}
    averaged = [_place(layer.input_value(0)) for layer in originals.values()]
    places = list(dict.fromkeys([*(_place(step.input_value(0)) for step in steps), *averaged]))
    probe = compiled(
        openvino.Model([tensors[p] for p in places], model.get_parameters()), torch.get_num_threads()
    )
    runs = (dict(zip(places, probe(batch).to_tuple(), strict=True)) for batch in recipe.batches)
    observers = calibration.observe(runs, set(averaged))
    learned = {}
    for name, layer in _layers(quantized).items():
        if name in originals and _source(layer, 1).get_type_name() == "Multiply":
            seen = observers[_place(originals[name].input_value(0))]
            _round_weights(layer, originals[name], seen if recipe.corrects(name) else None)
        step = _source(layer)
        while step.get_type_name() in _MOVES:
            step = _source(step)
        if step.get_type_name() == "FakeQuantize" and layer_of(name) in recipe.ranges:
            learned[_place(step.input_value(0))] = recipe.ranges[layer_of(name)]
    ends = {_place(port) for port in model.inputs}
    _set_ranges(steps, calibration.choose_ranges(observers, {}, (), ends, learned))


def _round_weights(layer: Any, original: Any, seen: Observer | None) -> None:
    """Round the weights on the grid that all runtimes share, and correct the bias for it."""
    product, stored = _source(layer, 1), _source(original, 1).get_data()
    settings, kind = original.get_attributes(), original.get_type_name()
    integers, scales = _source(product), _source(product, 1).get_data()
    weight = torch.tensor(stored).flatten(0, 1 if kind == "GroupConvolution" else 0)
    if kind == "MatMul" and (stored.ndim != 2 or settings["transpose_a"] or not settings["transpose_b"]):
        return
    if integers.get_type_name() != "Convert" or scales.size != len(weight):
        return
    limit = 127 if _source(integers).get_data().max() > WEIGHT_LIMIT else WEIGHT_LIMIT
    steps, rounded = calibration.weight_steps(weight, limit), calibration.rounded_weight(weight, limit)
    _set(integers, 0, (rounded / steps).round().to(torch.int8).numpy().reshape(stored.shape))
    _set(product, 1, steps.numpy().reshape(scales.shape))
    readers = [port.get_node() for port in layer.output(0).get_target_inputs()]
    if seen and len(readers) == 1 and readers[0].get_type_name() == "Add" and _is_constant(readers[0], 1):
        bias = _source(readers[0], 1).get_data()
        if bias.size == len(weight):
            shift = calibration.rounding_shift(weight - rounded, seen.mean, settings.get("pads_begin", ()))
            _set(readers[0], 1, bias + shift.numpy().reshape(bias.shape))


def _set_ranges(steps: list[Any], ranges: dict[Place, Range]) -> None:
    # Steps that NNCF gave one range, such as the inputs of a concatenation, must keep sharing one.
    sharing = collections.defaultdict(list)
    for step in steps:
        sharing[tuple(bound.item() for bound in _bounds(step))].append(step)
    for group in sharing.values():
        low, high = calibration.union(ranges[_place(step.input_value(0))] for step in group)
        size = max(high - low, 1e-8) / 255
        zero = round(-low / size)
        for step in group:
            for port, level in enumerate((0, 255, 0, 255), start=1):
                _set(step, port, np.float32((level - zero) * size))


def _bounds(step: Any) -> list[np.ndarray]:
    return [_source(step, port).get_data() for port in (1, 2)]
