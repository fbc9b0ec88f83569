"""Inputs to capture, export or time a model with, when the user has only named the model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from netslim import graph
from netslim.calls import Inputs, map_tensors, rebatch, seeded, tensors
from netslim.data import Preprocessing, as_source, check, probe, tokenizer
from netslim.errors import NetslimError
from netslim.graph.sizes import spec
from netslim.runtimes import Runner

TOKENS, EVENTS = 32, 8192
_SENTENCE = "A small network that answers quickly is often the more useful one. "


def example_for(
    model: Any, given: Any = None, batch_size: int | None = None, transform: Any = None
) -> Inputs:
    """One batch for `model`, from `given`: data in any form, or a batch's shape as a tuple of numbers.

    With neither, the values are random, in the shape that the model's preprocessing or its file records.
    """
    record = probe.record_of(model)
    if batch_size is not None and batch_size < 1:
        raise NetslimError(f"batch_size={batch_size} holds no samples. Give 1 or more.")
    if given is None or (isinstance(given, tuple) and all(isinstance(size, int) for size in given)):
        if given and min(given) < 1:
            raise NetslimError(f"The shape {given} is empty. Give sizes from 1, as in 1,3,224,224.")
        with seeded():
            made = _of_shape(model, record, given) if given else _from_record(model, record)
        batch_size = batch_size or (given[0] if given else 1)
        source = as_source((made, None), model=model)
        source.name = "the example"
    else:
        source = as_source(given, model=model, transform=transform).unlabelled()
    check(model, source, scan_seconds=0)
    return source.example(batch_size or 1)


def _of_shape(model: Any, record: Preprocessing, shape: Sequence[int]) -> Inputs:
    if "tokenizer" in record:
        text = [_SENTENCE * shape[-1]]
        return dict(
            tokenizer(record["tokenizer"])(text, truncation=True, max_length=shape[-1], return_tensors="pt")
        )
    if len(shape) == 2 and (tables := probe.layers(model, nn.Embedding)):
        return torch.randint(tables[0].num_embeddings, tuple(shape))
    return torch.randn(*shape)


def _from_record(model: Any, record: Preprocessing) -> Inputs:
    if "events" in record:
        return {
            "t": torch.randint(10**6, (EVENTS,)),
            "channel": torch.randint(record["events"]["channels"], (EVENTS,)),
        }
    if "tokenizer" in record:
        return _of_shape(model, record, (1, min(TOKENS, record.get("max_length", TOKENS))))
    if "size" in record:
        channels = record.get("channels") or probe.image_channels(model) or 3
        return torch.randint(256, (2, channels, *record["size"]), dtype=torch.uint8)
    inputs = _declared(model)
    if not inputs or any(None in shape[1:] for shape, _ in inputs.values()):
        raise NetslimError(
            "The model does not say what shape its inputs have. Give --example a batch's shape, such as "
            "1,3,224,224, or data."
        )
    made = {name: torch.ones(2, *shape[1:], dtype=dtype) for name, (shape, dtype) in inputs.items()}
    made = map_tensors(lambda x: torch.randn_like(x) if x.is_floating_point() else x, made)
    return rebatch(made if len(made) > 1 else tensors(made)[0], 2)


def _declared(model: Any) -> dict[str, tuple[Any, torch.dtype]]:
    """The shape and dtype of each input that a saved model records."""
    if isinstance(model, graph.Network):
        nodes = model.graph.find_nodes(op="placeholder")
        named = zip(model.interface.leaves, nodes, strict=True)
        return {
            name: (graph.shape(node), spec(node).dtype) for (name, _), node in named if graph.is_tensor(node)
        }
    if isinstance(model, Runner):
        whole = {port.name: port.dtype.kind in "iu" and not port.scale for port in model.inputs}
        return {
            port.name: (port.shape, torch.long if whole[port.name] else torch.float32)
            for port in model.inputs
        }
    return {name: (shape, torch.float32) for name, shape in getattr(model, "input_shapes", {}).items()}
