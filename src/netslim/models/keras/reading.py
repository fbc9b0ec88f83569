"""Keras's three ways of holding a model, read into one tree of layers. Only JSON and arrays are read."""

import collections
import dataclasses
import io
import json
import re
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from netslim.errors import NetslimError, require
from netslim.stored import limit, limit_archive

MODELS = ("Functional", "Model", "Pipeline", "Sequential")

_WEIGHTS_ONLY = (
    "it holds weights but no architecture. Build the model in Keras, call load_weights, and then pass the "
    'model to netslim.load or save it whole with model.save("model.keras").'
)


@dataclasses.dataclass(eq=False)
class Layer:
    kind: str
    name: str
    config: dict[str, Any]
    version: int
    """Keras's major version, which a few layers' meaning depends on."""
    calls: list[Any]
    layers: list["Layer"]
    input_shape: Any
    weights: list[np.ndarray] = dataclasses.field(default_factory=list)

    def walk(self) -> Iterator["Layer"]:
        yield self
        for layer in self.layers:
            yield from layer.walk()


def _describe(entry: dict[str, Any], version: int) -> Layer:
    kind, config = entry["class_name"], entry["config"]
    if isinstance(config, list):  # a Sequential from before Keras 2.2
        config = {"layers": config}
    name = entry.get("name") or config.get("name", kind)
    if kind == "Lambda":
        raise NetslimError(
            f"layer {name!r} is a Lambda, which is stored as Python code, and opening a model runs no code. "
            "Replace it with a built-in layer, such as Rescaling, and save the model again."
        )
    module = entry.get("module", "keras") or ""
    if module.split(".")[0] not in ("keras", "tf_keras", "tensorflow") and kind not in MODELS:
        kind = f"the custom {kind}"  # a user's class, even if it has the name of a built-in one
    inner = config["layers"] if kind in MODELS else []
    layers = [_describe(item, version) for item in inner]
    shape = config.get("build_input_shape") or (entry.get("build_config") or {}).get("input_shape")
    return Layer(kind, name, config, version, entry.get("inbound_nodes", []), layers, shape)


def read_live(model: Any) -> Layer:
    def fill(layer: Layer, live: Any) -> None:
        by_name = {child.name: child for child in getattr(live, "layers", ())}
        layer.weights = [] if layer.layers else live.get_weights()
        for child in layer.layers:
            if child.name in by_name:
                fill(child, by_name[child.name])

    package = next(m for base in type(model).__mro__ if "keras" in (m := base.__module__.split(".")[0]))
    described = _describe(json.loads(model.to_json()), int(sys.modules[package].__version__[0]))
    fill(described, model)
    return described


def read_file(path: Path) -> Layer:
    if not path.is_file():
        raise NetslimError("no such file. Check the path.")
    h5py = require("h5py", "keras")
    if h5py.is_hdf5(path):  # Keras 2 wrote HDF5 under either suffix
        with h5py.File(path) as file:
            return _read_hdf5(_self_contained(file, path))
    with zipfile.ZipFile(path) as archive:
        limit_archive(archive, path)
        if "config.json" not in archive.namelist():
            raise NetslimError(_WEIGHTS_ONLY)
        version = int(json.loads(archive.read("metadata.json"))["keras_version"][0])
        model = _describe(json.loads(archive.read("config.json")), version)
        if "model.weights.h5" not in archive.namelist():
            raise NetslimError(
                "its weights are not in one model.weights.h5. They may be pickled, and opening a model runs "
                'no code. Save it again with model.save("model.keras").'
            )
        with h5py.File(io.BytesIO(archive.read("model.weights.h5"))) as file:
            arrays = _arrays(_self_contained(file, path))
    _fill_by_class(model, arrays, "", {})
    return model


def _self_contained(file: Any, path: Path) -> Any:
    """HDF5 can point at other files, which would leak into the weights, and claim arrays that it lacks."""
    h5py, sizes = require("h5py", "keras"), []

    def check(name: str, link: Any) -> str | None:
        item = None if isinstance(link, h5py.ExternalLink) else file[name]
        outside = item is None or (isinstance(item, h5py.Dataset) and (item.external or item.is_virtual))
        sizes.append(getattr(item, "nbytes", 0))
        return name if outside else None

    if found := file.visititems_links(check):
        raise NetslimError(f"{found} points outside the file, which is not read. Save the model again.")
    limit(sum(sizes), path)
    return file


def _arrays(file: Any) -> dict[str, np.ndarray]:
    """Every layer's arrays by path. Keras 2 named the folder differently, and used backslashes on Windows."""
    arrays = {}

    def keep(name: str, item: Any) -> None:
        if hasattr(item, "dtype") and not name.startswith("optimizer"):
            arrays[name.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")] = item[()]

    file.visititems(keep)
    return arrays


def _fill_by_class(model: Layer, arrays: dict[str, np.ndarray], prefix: str, seen: dict[str, Layer]) -> None:
    """A .keras file keeps weights under each layer's class and its count, such as layers/conv2d_1/vars/0."""
    counts: collections.Counter[str] = collections.Counter()
    for layer in model.layers:
        kind = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", layer.kind).lower()
        folder = f"{prefix}{'_pipeline_layers' if model.kind == 'Pipeline' else 'layers'}/{kind}"
        folder += f"_{counts[kind]}/" if counts[kind] else "/"
        counts[kind] += 1
        while (key := f"{folder}vars/{len(layer.weights)}") in arrays:
            layer.weights.append(arrays[key])
        _fill_by_class(layer, arrays, folder, seen)
        if not layer.weights and layer.name in seen:  # shared between nested models, and stored once
            layer.weights = seen[layer.name].weights
        seen[layer.name] = layer


def _read_hdf5(file: Any) -> Layer:
    if "model_config" not in file.attrs:
        raise NetslimError(_WEIGHTS_ONLY)
    version = int(np.asarray(file.attrs.get("keras_version", "2"), str).item()[0])
    model = _describe(json.loads(file.attrs["model_config"]), version)
    for layer in model.layers:
        if layer.name in file["model_weights"]:
            group = file["model_weights"][layer.name]
            # A long list of names is cut into weight_names0, weight_names1 and so on.
            parts = sorted((key for key in group.attrs if "weight_names" in key), key=lambda k: (len(k), k))
            _deal(layer, [group[name][()] for key in parts for name in group.attrs[key]])
    return model


def _deal(layer: Layer, arrays: list[np.ndarray]) -> None:
    """A nested model's weights come as one list: every trainable one first, then the others."""
    if not layer.layers:
        layer.weights = arrays
        return
    remaining = iter(arrays)
    counts = {inner: _weight_counts(inner) for inner in layer.walk()}
    for inner, (trainable, _) in counts.items():
        inner.weights = [array for _, array in zip(range(trainable), remaining, strict=False)]
    for inner, (_, others) in counts.items():
        inner.weights += [array for _, array in zip(range(others), remaining, strict=False)]


def _weight_counts(layer: Layer) -> tuple[int, int]:
    config = layer.config
    learned = sum(
        bool(config.get(key)) for key in ("use_bias", "center", "scale") if layer.kind != "Rescaling"
    )
    learned += ("use_bias" in config) + layer.kind.startswith(("Separable", "Embedding", "PReLU"))
    state = {"BatchNormalization": 2, "Normalization": 3 * (config.get("mean") is None)}.get(layer.kind, 0)
    return (learned, state) if config.get("trainable", True) else (0, learned + state)
