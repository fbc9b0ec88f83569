"""Calling a user's model: its inputs, its outputs, and leaving everything as it was found."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from netslim.errors import NetslimError

Inputs = Tensor | tuple[Any, ...] | dict[str, Any]
"""One call's arguments: a tensor, a tuple of positional arguments or a dict of keyword arguments."""

Output = str | int | Callable[[Any], Tensor] | None
"""Which part of a nested result counts: a key, an index, a function of it, or None for the main one."""


def arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Spell `inputs` as `(args, kwargs)`."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (tuple(inputs), {}) if isinstance(inputs, tuple | list) else ((inputs,), {})


def call(model: Callable[..., Any], inputs: Inputs) -> Any:
    args, kwargs = arguments(inputs)
    return model(*args, **kwargs)


def tensors(tree: Any) -> list[Tensor]:
    """Every tensor in nested inputs or outputs, in order."""
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, function, tree)


def plain(tree: Any, fields: bool = False) -> Any:
    """Outputs in dicts, lists and tuples, which need no library. With `fields`, a named tuple is a dict."""
    if fields and hasattr(tree, "_asdict"):
        tree = tree._asdict()
    if isinstance(tree, Mapping):
        return {key: plain(value, fields) for key, value in tree.items()}
    if dataclasses.is_dataclass(tree):
        return plain({key: value for key, value in vars(tree).items() if value is not None}, fields)
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(plain(item, fields) for item in tree)
    return tree


def batch_size(tree: Any) -> int:
    """The leading size of the first tensor that has one."""
    return next((len(tensor) for tensor in tensors(tree) if tensor.dim()), 1)


def rebatch(inputs: Any, size: int) -> Any:
    """Cut or repeat a batch to `size` samples. Tensors with another leading size are not per sample."""
    count = batch_size(inputs)
    index = torch.arange(size) % max(count, 1)
    return map_tensors(lambda tensor: tensor[index] if tensor.shape[:1] == (count,) else tensor, inputs)


def pick(outputs: Any, output: Output = None) -> Tensor:
    """The tensor that `output` selects; by default `logits` if there is one, else the first tensor."""
    if callable(output):
        return output(outputs)
    if output is None and isinstance(outputs, Mapping) and "logits" in outputs:
        output = "logits"
    try:
        if isinstance(output, int) and isinstance(outputs, Mapping):
            outputs = list(outputs.values())
        if isinstance(output, str) and not isinstance(outputs, Mapping):
            return tensors(getattr(outputs, output))[0]
        whole = output is None or (output == 0 and isinstance(outputs, Tensor))
        return tensors(outputs if whole else outputs[output])[0]
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        found = f"keys {list(outputs)}" if isinstance(outputs, Mapping) else f"a {type(outputs).__name__}"
        raise NetslimError(
            f"output={output!r} selects no tensor: the model returns {found}. "
            "Pass output= a key, an index or a function of the model's result."
        ) from error


def unwrapped(model: Any) -> Any:
    """The model inside the wrappers of `torch.compile` and of data parallelism."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model


def floats_of(model: object) -> Iterator[Tensor]:
    """A module's float parameters and buffers. The first has the device and precision of its inputs."""
    held = itertools.chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else ()
    return filter(torch.is_floating_point, held)


def send(tree: Any, like: Tensor) -> Any:
    """Put tensors on the device of `like`, and their floats in its precision."""
    if isinstance(tree, Tensor):
        return tree.to(like.device, like.dtype if tree.is_floating_point() else None)
    return None if tree is None else map_tensors(lambda tensor: send(tensor, like), tree)


def move_to(model: object, tree: Any) -> Any:
    """`send` to a model. It searches the model, so a loop calls `send` itself."""
    like = next(floats_of(model), None)
    return tree if like is None else send(tree, like)


@contextlib.contextmanager
def evaluating(model: object) -> Iterator[None]:
    """Eval mode without gradients. Each layer gets its own mode back afterwards."""
    modes = {layer: layer.training for layer in model.modules()} if isinstance(model, nn.Module) else {}
    try:
        if isinstance(model, nn.Module):
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training


@contextlib.contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """Run on a private, seeded random state; the caller's is back afterwards."""
    # Touching an unused GPU's generator would cost seconds and memory to start it.
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield
