"""Writing a model as a file for a runtime. None takes its final name before it has been run and checked."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from netslim import graph
from netslim.calls import Inputs, map_tensors, rebatch, seeded
from netslim.data import as_source
from netslim.data.probe import record_of
from netslim.display import say
from netslim.errors import NetslimError
from netslim.files import PathLike, atomic
from netslim.graph.capture import capture_copy
from netslim.graph.tracing import Dynamic, exportable
from netslim.graph.verify import compare, run
from netslim.runtimes import companions, pt2
from netslim.runtimes.calibration import learned_ranges, weighted_layers
from netslim.runtimes.equalize import equalize
from netslim.runtimes.flat import Flat, flatten
from netslim.runtimes.int8 import calibration_batches, to_int8
from netslim.runtimes.simulation import rank_layers, without_strays
from netslim.runtimes.targets import Runtime, open_file, runtime_of
from netslim.runtimes.verify import convert


def export(
    model: nn.Module,
    example: Inputs,
    path: PathLike,
    int8: Any = None,
    *,
    dynamic: Dynamic = True,
    batch_size: int | None = None,
    channels_last: bool | None = None,
    keep_float: Collection[str] | Literal["auto"] = "auto",
    samples: int = 128,
    transform: Callable[[Any], Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    c_array: bool = False,
    progress: bool = True,
) -> Path:
    """Write `model` as .onnx, .xml (OpenVINO), .tflite or .pt2, checked in that runtime against PyTorch.

    int8: calibration data in any form, of which `samples` are used; None writes float.
    dynamic: True frees the batch, and image sizes or lengths where the model allows; "batch" only the batch.
    batch_size: the batch of a file with fixed shapes. A .tflite always has them, by default with batch 1.
    channels_last: take images as (N, H, W, C). The default for .tflite, whose kernels work that way.
    keep_float: layers to leave out of int8; "auto" leaves the most sensitive if agreement is poor.
    c_array: also write a .tflite as a C header, for microcontrollers.

    The file's record, with the preprocessing and label names, is written to `<path>.json`.
    """
    path = Path(path).expanduser()
    runtime = None if path.suffix.lower() == ".pt2" else runtime_of(path)
    for_micro = bool(runtime and runtime.full_integer)
    _check_options(path, int8, dynamic, batch_size, keep_float)
    if c_array and not for_micro:
        raise NetslimError(f"c_array needs a .tflite file, not {path.name}. Change the suffix.")
    if runtime is None and (channels_last or input_names or output_names):
        raise NetslimError("A .pt2 is called like the model. Leave out channels_last and the names.")
    with seeded(), atomic(path) as draft, tempfile.TemporaryDirectory(dir=draft.parent) as scratch:
        source = None if int8 is None else as_source(int8, transform=transform, model=model)
        batches = [] if source is None else calibration_batches(source, samples)
        example = map_tensors(torch.Tensor.detach, example)
        if for_micro or dynamic is False:
            dynamic, size = False, batch_size or (1 if for_micro else None)
            example = rebatch(example, size) if size else example
        network = _network(model, example, keep_precision=runtime is None and source is None)
        kept = () if keep_float == "auto" else _known_layers(network, keep_float)
        if source is not None and not _has_weights(network):
            raise NetslimError("The model has no layer with weights for int8 to round. Export it in float.")
        quantized = None
        if runtime is None:
            quantized = pt2.write(network, example, draft, batches, kept)
        else:
            last = for_micro if channels_last is None else channels_last
            example = map_tensors(lambda x: x.cpu().float() if x.is_floating_point() else x.cpu(), example)
            _prepare(network, example, batches)
            flat = functools.partial(flatten, network, example, last, input_names, output_names)
            plain = draft if source is None else Path(scratch, path.name)
            _convert_freely(flat, dynamic, runtime, plain)
            if source is not None:
                rank = functools.partial(rank_layers, network, batches) if keep_float == "auto" else None
                calm = functools.partial(without_strays, network, batches)
                quantized = to_int8(plain, draft, batches, kept, calm, rank)
        preprocessing = (
            source.preprocessing if source is not None and source.preprocessing else record_of(model)
        )
        line = companions.write(draft, preprocessing, quantized, c_array)
    if progress:
        say(f"Wrote {path}: {line}")
    return path


def quantize(
    float_path: PathLike,
    path: PathLike,
    data: Any,
    *,
    keep_float: Collection[str] = (),
    samples: int = 128,
    c_array: bool = False,
    progress: bool = True,
) -> Path:
    """Write the int8 form of a float file from `export`, without converting the model again.

    Channels are not evened out first, as `export` does, since that edits the model.
    """
    path, original = Path(path), open_file(float_path)
    if runtime_of(path) != runtime_of(float_path):
        raise NetslimError(f"{path.name} and {original.path.name} differ in format. Give both one suffix.")
    with seeded(), atomic(path) as draft:
        source = as_source(data, model=original)
        batches = calibration_batches(source, samples)
        quantized = to_int8(original.path, draft, batches, keep_float)
        line = companions.write(draft, original.preprocessing or source.preprocessing, quantized, c_array)
    if progress:
        say(f"Wrote {path}: {line}")
    return path


def _check_options(path: Path, int8: Any, dynamic: Any, batch_size: int | None, keep_float: Any) -> None:
    if path.suffix.lower() == ".xml" and path.with_suffix(".bin").exists() and not path.exists():
        raise NetslimError(f"{path} would put its weights in place of {path.stem}.bin. Choose another name.")
    if isinstance(int8, bool):
        raise NetslimError(f"int8={int8} is not data. Pass about 100 real inputs to calibrate on, or None.")
    if dynamic not in (True, False, "batch"):
        raise NetslimError(f'dynamic={dynamic!r} is not known. Give True, False or "batch".')
    if batch_size is not None and batch_size < 1:
        raise NetslimError(f"batch_size={batch_size} holds no samples. Give 1 or more.")
    if isinstance(keep_float, str) and keep_float != "auto":
        raise NetslimError(f'keep_float={keep_float!r} is not a list. Give [{keep_float!r}], or "auto".')


def _network(model: nn.Module, example: Inputs, keep_precision: bool) -> graph.Network:
    """A private copy of the model as a graph, in float32 on the CPU, as the runtimes compute."""
    copy: Any = exportable(model)
    copy = copy.cpu() if keep_precision else copy.cpu().float()
    return copy if isinstance(copy, graph.Network) else capture_copy(copy, example)


def _convert_freely(flat: Callable[[Dynamic], Flat], dynamic: Dynamic, runtime: Runtime, path: Path) -> None:
    """Some operators, such as adaptive pooling to 7 x 7, convert only at a fixed image size."""
    first = flat(dynamic)
    if any(axis for axes in first.axes for axis in axes):
        with contextlib.suppress(NetslimError):
            return convert(first, runtime, path, locate=False)
        first = flat("batch")
    return convert(first, runtime, path)


def _has_weights(network: graph.Network) -> bool:
    return bool(weighted_layers(network)) or any(
        isinstance(layer, nn.Embedding) for layer in network.modules()
    )


def _prepare(network: graph.Network, example: Inputs, batches: Sequence[Inputs]) -> None:
    """The file is compared with the rewritten network, so that in turn is compared with the model."""
    expected = run(network, example)
    graph.fold_batch_norms(network)
    if batches and not learned_ranges(network):
        equalize(network, batches)
    compare(expected, run(network, example), torch.float32)


def _known_layers(network: graph.Network, names: Collection[str]) -> list[str]:
    """The weighted layers that are, or lie within, the modules of these names."""
    layers = list(weighted_layers(network))
    found = {name: [layer for layer in layers if f"{layer}.".startswith(f"{name}.")] for name in names}
    if unknown := [name for name, inner in found.items() if not inner]:
        raise NetslimError(f"keep_float names {unknown}, which hold no weights. Choose from {layers[:8]}...")
    return [layer for inner in found.values() for layer in inner]
