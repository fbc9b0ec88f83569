"""Following how a Keras model connects its layers."""

from collections.abc import Callable
from typing import Any

from torch.utils import _pytree as pytree

from netslim.errors import NetslimError
from netslim.models.keras import layers, shaping  # noqa: F401  (they fill the table of translators)
from netslim.models.keras.module import Builder, KerasModel, Shape, Value
from netslim.models.keras.reading import MODELS, Layer
from netslim.models.keras.settings import Unsupported, translator

Reference = tuple[str, int, int]
"""A tensor: the layer that makes it, which of that layer's calls, and which of that call's outputs."""


def translate(model: Layer) -> KerasModel:
    if model.kind not in MODELS:
        raise NetslimError(
            f"it is a {model.kind}, whose layers are connected by Python code. "
            "Rebuild it as a Sequential or Functional model."
        )
    unknown = {x.kind: x.name for x in model.walk() if x.kind not in MODELS and not translator(x.kind)}
    if unknown:
        found = ", ".join(f"{kind} (layer {name!r})" for kind, name in unknown.items())
        raise NetslimError(f"netslim cannot translate {found}. Rebuild that part from supported layers.")
    builder = Builder(_input_shapes(model))
    outputs = _apply(builder, model, builder.inputs)
    result = builder.model
    result.output_slots = pytree.tree_map(lambda value: builder.laid_out(value, False).slot, outputs)
    result.preprocessing = _preprocessing(model, list(result.input_shapes.values()))
    return result.eval()


def _input_shapes(model: Layer) -> dict[str, Shape]:
    entries = model.layers[:1]
    if "input_layers" in model.config:
        by_name = {layer.name: layer for layer in model.layers}
        entries = [by_name[name] for name, _, _ in _references(model.config["input_layers"])]
    shapes = {}
    for layer in entries:
        shape = layer.config.get("batch_shape") or layer.config.get("batch_input_shape") or model.input_shape
        if not shape:
            raise NetslimError("it has no input shape. Begin the model with keras.Input(shape).")
        shapes[layer.name] = (None, *(shape["items"] if isinstance(shape, dict) else shape)[1:])
    declared = model.config.get("input_layers")
    if isinstance(declared, dict) and len(declared) == len(shapes):  # callers use the dict's keys
        return dict(zip(declared, shapes.values(), strict=True))
    return shapes


def _preprocessing(model: Layer, shapes: list[Shape]) -> dict[str, Any]:
    """What the file tells about its images. Only a model that scales them itself reveals their scale."""
    shape = shapes[0]
    if len(shapes) > 1:
        return {}
    scales = any(layer.kind in ("Normalization", "Rescaling") for layer in model.walk())
    record: dict[str, Any] = {"divisor": 1} if scales else {}
    if len(shape) == 4:
        first = any(layer.config.get("data_format") == "channels_first" for layer in model.walk())
        channels, *size = shape[1:] if first else (shape[3], *shape[1:3])
        record |= {"layout": "NCHW" if first else "NHWC", "channels": channels}
        record |= {} if None in size else {"size": size}
    return record


def _apply(builder: Builder, layer: Layer, inputs: list[Any]) -> Any:
    if "input_layers" in layer.config:
        return _functional(builder, layer, inputs)
    if layer.kind in MODELS:
        result: Any = inputs
        for inner in layer.layers:
            result = _within(builder, inner, pytree.tree_leaves(result))
        return result
    try:
        return translator(layer.kind)(builder, layer, *inputs)
    except Unsupported as error:
        raise NetslimError(
            f"layer {layer.name!r} ({layer.kind}) has {error}, which netslim cannot translate. "
            "Rebuild the layer without it."
        ) from error


def _within(builder: Builder, layer: Layer, inputs: list[Any]) -> Any:
    outer = builder.scope
    builder.scope = (*outer, layer.name)
    result = _apply(builder, layer, inputs)
    builder.scope = outer
    return result


def _functional(builder: Builder, model: Layer, inputs: list[Value]) -> Any:
    entries = _references(model.config["input_layers"])
    made = {(name, 0): [value] for (name, _, _), value in zip(entries, inputs, strict=True)}
    pending = [(layer, n, _arguments(call)) for layer in model.layers for n, call in enumerate(layer.calls)]
    # A nested model's own definition may count as its first call. Every call that is saved is also read,
    # so the highest number in use tells where the count starts.
    counts = {layer.name: max(len(layer.calls), 1) for layer in model.layers}
    functional = {layer.name for layer in model.layers if "input_layers" in layer.config}
    outputs = model.config["output_layers"]
    if model.version > 2:  # Keras 3 counts it for outputs only
        outputs = _replace(outputs, lambda name, n, index: [name, max(n - (name in functional), 0), index])
    starts: dict[str, int] = {}
    for name, number, _ in _references([outputs, [arguments for _, _, arguments in pending]]):
        starts[name] = max(starts.get(name, 0), number + 1 - counts[name])

    def find(name: str, number: int, index: int) -> Value | None:
        values = made.get((name, max(number - starts[name], 0)))
        return values and values[index]  # type: ignore[return-value]

    while pending:  # a shared layer's later calls depend on layers listed after it
        waiting = []
        for layer, number, arguments in pending:
            if all(find(*reference) for reference in _references(arguments)):
                result = _within(builder, layer, _flat(_replace(arguments, find)))
                made[layer.name, number] = _flat(result)
            else:
                waiting.append((layer, number, arguments))
        if len(waiting) == len(pending):
            raise ValueError(f"nothing makes the input of layer {waiting[0][0].name!r}")
        pending = waiting
    result = _replace(outputs, find)
    return result[0] if isinstance(result, list) and len(result) == 1 else result


def _arguments(call: Any) -> list[Any]:
    """The tensors and numbers that one call passes, in Keras 3's form or Keras 2's."""
    if isinstance(call, dict):
        positional, keywords = call["args"], call.get("kwargs", {})
    else:
        calls = [call] if isinstance(call[0], str) else call
        positional = [item[:3] if item[0] != "_CONSTANT_VALUE" else item[2] for item in calls]
        keywords = calls[0][3] if len(calls[0]) > 3 else {}
    return [*positional, *(keywords[key] for key in ("inputs", "x", "x1", "x2", "y") if key in keywords)]


def _replace(tree: Any, function: Callable[[str, int, int], Any]) -> Any:
    """`tree` with `function` applied to each reference."""
    if isinstance(tree, dict) and "class_name" in tree:
        config = tree.get("config", tree)
        if tree["class_name"] == "__keras_tensor__":
            return function(*config["keras_history"])
        return _replace(config.get("value", config.get("items")), function)
    if isinstance(tree, dict):
        return {key: _replace(item, function) for key, item in tree.items()}
    if isinstance(tree, list) and tree and isinstance(tree[0], str):
        return function(*tree[:3])
    return [_replace(item, function) for item in tree] if isinstance(tree, list) else tree


def _references(tree: Any) -> list[Reference]:
    found: list[Reference] = []
    _replace(tree, lambda *reference: found.append(reference))
    return found


def _flat(tree: Any) -> list[Any]:
    """The values in a tree, with each constant array left whole."""
    if not any(isinstance(leaf, Value) for leaf in pytree.tree_leaves(tree)) or isinstance(tree, Value):
        return [tree]
    return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in _flat(item)]
