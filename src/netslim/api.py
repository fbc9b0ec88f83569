"""The public verbs. Wherever one only reads a model, a name or a path will do as well as a module."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import nn

from netslim import events, graph, models, pruning, runtimes, training
from netslim.calls import Inputs, seeded
from netslim.data import Source, record_of, remember
from netslim.errors import NetslimError
from netslim.events.model import from_name, names_one
from netslim.files import PathLike
from netslim.models import hub, keras
from netslim.models.weights import load_weights
from netslim.report import summary as summaries
from netslim.report.page import add_report
from netslim.search import compress as search
from netslim.search import sweep as sweeps

Options = ParamSpec("Options")
Result = TypeVar("Result")


def load(
    model: Any,
    weights: PathLike | None = None,
    *,
    size: int | Sequence[int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    divisor: float | None = None,
    class_names: Sequence[str] | PathLike | None = None,
    tokenizer: str | None = None,
    max_length: int | None = None,
    threads: int | None = None,
    seed: int = 0,
    arguments: Mapping[str, Any] | None = None,
    **more_arguments: Any,
) -> Any:
    """A module in eval mode; or, for a .onnx, .xml or .tflite file, a callable that runs it on `threads`.

    Args:
        model: a built-in name, `file.py:Class`, `package.module:function`, `timm:NAME`, `hf:NAME`, a hub
            folder, a .pt2, .keras or .h5 file, an exported file, `event-ssm:PRESET`, a saved Event-SSM, or a
            live model, which is copied.
        weights: a state dict or safetensors file to fill it from.
        size, mean, std, divisor: raw pixels are resized, and become `(pixel / divisor - mean) / std`.
        class_names: the classes in the order of the outputs, or a file that lists them.
        tokenizer, max_length: a hub tokenizer for sentences, and the most tokens that it keeps.
        seed: for the weights of a new model.
        arguments: for the constructor, as is any other keyword.

    >>> model = load("resnet56", "resnet56.th")  # doctest: +SKIP
    """
    arguments = {**(arguments or {}), **more_arguments}
    given = models.described(
        size=size,
        mean=mean,
        std=std,
        divisor=divisor,
        class_names=class_names,
        tokenizer=tokenizer,
        max_length=max_length,
    )
    loaded: Any
    if _is_exported(model):
        if weights or arguments:
            raise NetslimError(f"{model} is an exported file, which holds its weights. Leave out the rest.")
        loaded = runtimes.open_file(Path(model).expanduser(), threads)
    elif names_one(model):
        with seeded(seed):
            loaded = from_name(model, arguments)
        if weights is not None:
            load_weights(loaded, weights)
    else:
        loaded = models.load_model(model, weights, arguments, seed)
    if given:
        remember(loaded, models.merged(record_of(loaded), given))
    return loaded


def _is_exported(model: Any) -> bool:
    return isinstance(model, str | os.PathLike) and Path(model).suffix.lower() in runtimes.SUFFIXES


def _opened(model: Any) -> Any:
    return (
        load(model) if isinstance(model, str | os.PathLike) or keras.is_keras(model) else models.usable(model)
    )


def _module(model: Any, verb: str) -> nn.Module:
    if _is_exported(model) or isinstance(model, runtimes.Runner):
        raise NetslimError(
            f"{verb} needs a PyTorch model, and {getattr(model, 'path', model)} can only be run. "
            "Give the .pt2 or the model that it was exported from."
        )
    if not isinstance(model := _opened(model), nn.Module):
        raise NetslimError(f"{verb} needs a torch.nn.Module, not a {type(model).__name__}. Pass the model.")
    return model


def _capturable(model: Any, verb: str) -> nn.Module:
    if isinstance(model := _module(model, verb), events.EventSSM):
        raise NetslimError(model.not_capturable)
    return model


def _trainable(model: Any, verb: str) -> nn.Module:
    if isinstance(model, str | os.PathLike) or keras.is_keras(model):
        raise NetslimError(f"{verb} changes a model in place. Pass the result of netslim.load, and keep it.")
    return _module(model, verb)


def _taking(
    convert: Callable[[Any, str], Any], verb: Callable[Concatenate[Any, Options], Result]
) -> Callable[Concatenate[Any, Options], Result]:
    """`verb`, with its model put through `convert` first."""

    @functools.wraps(verb)
    def public(model: Any, *args: Options.args, **kwargs: Options.kwargs) -> Result:
        with torch.inference_mode(False):  # its tensors can be neither traced nor trained
            return verb(convert(model, verb.__name__), *args, **kwargs)

    return public


evaluate = _taking(lambda model, _: _opened(model), training.evaluate)
export = _taking(lambda model, verb: hub.with_preprocessing(_capturable(model, verb)), runtimes.export)
simplify = _taking(_capturable, graph.simplify)
summary = _taking(_module, summaries.summary)
sweep = _taking(_capturable, sweeps.sweep)
train = _taking(_trainable, training.train)


@functools.wraps(search.compress)
def compress(model: Any, *args: Any, **kwargs: Any) -> Any:
    model = _capturable(model, "compress")
    with torch.inference_mode(False):
        result = search.compress(model, *args, **kwargs)
    add_report(result, pruning.Selection.of(model, ignore=kwargs.get("ignore")), kwargs.get("output"))
    return result


@functools.wraps(pruning.prune)
def prune(model: Any, *args: Any, **kwargs: Any) -> Any:
    model = _module(model, "prune")
    verb: Callable[..., Any] = events.prune if isinstance(model, events.EventSSM) else pruning.prune
    return verb(model, *args, **kwargs)


@functools.wraps(training.distill)
def distill(student: nn.Module, teacher: Any, *args: Any, **kwargs: Any) -> training.History:
    return training.distill(_trainable(student, "distill"), _opened(teacher), *args, **kwargs)


@functools.wraps(runtimes.benchmark)
def benchmark(models: Any, example: Inputs, *args: Any, **kwargs: Any) -> runtimes.Timings:
    if isinstance(models, list | tuple):
        models = {
            str(each) if isinstance(each, str | os.PathLike) else f"model {place + 1}": each
            for place, each in enumerate(models)
        }
    elif not isinstance(models, Mapping):
        models = {Path(models).name if isinstance(models, str | os.PathLike) else "model": models}
    # The timer opens exported files itself, with its own number of threads.
    opened = {name: model if _is_exported(model) else _opened(model) for name, model in models.items()}
    example = example.example(1) if isinstance(example, Source) else example
    return runtimes.benchmark(opened, example, *args, **kwargs)
