"""Find what is wrong with a model's data before long work starts."""

import time
import weakref
from typing import Any

from torch import Tensor

from netslim.calls import Output, map_tensors, pick, tensors
from netslim.data import probe
from netslim.data.labels import GIVE_NAMES, some
from netslim.data.source import Source
from netslim.errors import NetslimError, brief

IGNORED = -100
"""The label that PyTorch's losses skip."""
_scanned: weakref.WeakSet[Source] = weakref.WeakSet()


def check(model: Any, source: Source, output: Output = None, scan_seconds: float = 1.0) -> None:
    """Raise unless the model takes the source's inputs and has an output for each of its labels.

    Data in memory was searched for NaN when it became a source. Data that is read on demand is read for up to
    `scan_seconds`, once; a fault beyond that is reported when it is reached.
    """
    if not source.streamed and not len(source):
        raise NetslimError(f"There are no samples in {source.name}. Give at least one.")
    with probe.private_random():
        inputs = source.example(2)
        try:
            result = probe.run(model, inputs)
        except NetslimError:
            raise
        except Exception as error:
            raise NetslimError(_refusal(model, source, inputs, error)) from error
        if not tensors(result):
            return
        outputs = pick(result, output)
        if outputs.isnan().any():
            raise NetslimError(
                f"The model returns NaN for the first samples of {source.name}. Check its weights and the "
                "scale of the inputs."
            )
        classes = outputs.shape[1] if outputs.dim() == 2 and outputs.shape[1] > 1 else None
        if classes and source.labelled:
            _check_names(model, source, classes)
            _check_range(source.labels, classes, source.name, whole=True)
        if source.lazy and scan_seconds and source not in _scanned:
            deadline = time.monotonic() + scan_seconds
            for batch in source.batches(32):
                if classes:
                    _check_range(batch.labels, classes, source.name, whole=False)
                if time.monotonic() > deadline:
                    break
            _scanned.add(source)


def _refusal(model: Any, source: Source, inputs: Any, error: Exception) -> str:
    shapes = map_tensors(lambda tensor: " x ".join(map(str, tensor.shape[1:])) or "1", inputs)
    record = probe.record_of(model)
    remedy = "Check that the data suits the model, or give --size or a transform."
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False) and "decoder" not in str(shapes):
        if "decoder_input_ids" in probe.argument_names(model):
            remedy = "Its decoder needs decoder_input_ids in each sample too; or pass model.get_encoder()."
    elif "size" in record and "channels" in record and "transform" not in source.preprocessing:
        height, width = record["size"]
        remedy = f"It takes images of {record['channels']} x {height} x {width}; --size converts others."
    return f"The model refuses the samples of {source.name}, of shape {shapes}: {brief(error)}. {remedy}"


def _check_names(model: Any, source: Source, classes: int) -> None:
    names = source.classes or []
    if source.by_name and len(names) > classes:
        raise NetslimError(
            f"{source.name} has {len(names)} classes ({some(names)}), but the model has {classes} outputs. "
            "Build it with that many, or remove the stray classes."
        )
    known = probe.record_of(model).get("classes")
    if source.by_name and len(names) < classes and known != names:
        raise NetslimError(
            f"{source.name} has {len(names)} classes ({some(names)}), and the model has {classes} outputs "
            f"without names, so it is not clear which is which. {GIVE_NAMES}"
        )


def _check_range(labels: Tensor | None, classes: int, name: str, whole: bool) -> None:
    if labels is None or labels.dim() != 1 or labels.is_floating_point():
        return
    wrong = (((labels < 0) & (labels != IGNORED)) | (labels >= classes)).nonzero()
    if len(wrong):
        place = int(wrong[0])
        from_one = whole and (int(labels.min()), int(labels.max())) == (1, classes)
        remedy = "They seem to count from 1: subtract 1." if from_one else "Fix the labels or the model."
        raise NetslimError(
            f"{f'Sample {place}' if whole else 'A sample'} of {name} has label {int(labels[place])}, but the "
            f"model has {classes} outputs, so labels must be 0 to {classes - 1}. {remedy}"
        )
