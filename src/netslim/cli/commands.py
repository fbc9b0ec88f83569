"""Each command: load the model, call the library's verb with the other options, and write what it made."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from netslim import api, models, runtimes
from netslim.cli.demo import demo
from netslim.cli.options import INPUTS
from netslim.cli.records import Change, Exported, Facts, Written
from netslim.cli.values import Code
from netslim.data import as_source, record_of, remember
from netslim.display import Record
from netslim.events import EventSSM, store
from netslim.events.model import NAME
from netslim.graph.cost import count_parameters
from netslim.report.summary import summarise
from netslim.runtimes.targets import record_path
from netslim.training import is_writer

Options = dict[str, Any]
_INPUT_KEYS = [option.usage.split()[0][2:].replace("-", "_") for option in INPUTS]


def run(name: str, options: Options) -> Record | None:
    """The command's result. Under torchrun, only one process has it."""
    options = {key: _imported(value) if isinstance(value, Code) else value for key, value in options.items()}
    return _COMMANDS[name](options)


def _imported(name: Code) -> Any:
    found = models.find(name)
    return found() if isinstance(found, type) and issubclass(found, nn.Module) else found  # such as a loss


def _loader(options: Options) -> Callable[..., Any]:
    """Takes the options of `load` out of `options`."""
    inputs = {key: options.pop(key) for key in _INPUT_KEYS if key in options}
    own = {"weights": options.pop("weights", None), "arguments": dict(options.pop("arg", ()))}

    def load(name: str, **other: Any) -> Any:
        given: Options = own | other
        if name.partition(":")[0] == NAME and "data" in options:  # a new Event-SSM is sized by its data
            given["arguments"] = {"data": options["data"], **given["arguments"]}
        return api.load(name, **inputs, **given, seed=options.get("seed", 0))

    return load


def _destination(model: Any, out: str | None, stem: str) -> models.Destination:
    if not isinstance(model, EventSSM):
        return models.destination(out, f"{stem}.pt2")
    place = models.destination(out, stem + store.SUFFIX)
    store.check_name(place.path)
    return place


def _save(model: Any, example: Any, place: models.Destination) -> Path:
    return place.write(model.save if isinstance(model, EventSSM) else partial(models.save, model, example))


def _model(options: Options) -> Any:
    return _loader(options)(options.pop("model"))


def _plot_file(options: Options) -> Path | None:
    plot = options.pop("plot", None)
    return plot and models.writable(Path(plot), (".png", ".svg", ".pdf"))


def _compress(options: Options) -> Record:
    model = _model(options)
    if "example" in options:
        options["example"] = models.example_for(model, options["example"], transform=options.get("transform"))
    return api.compress(model, **options)


def _trained(verb: Callable[..., Any], model: Any, options: Options, *others: Any) -> Record | None:
    place, plot = _destination(model, options.pop("out", None), "trained"), _plot_file(options)
    history = verb(model, *others, **options)
    if not is_writer():
        return None
    path = _save(model, models.example_for(model, options["data"], transform=options.get("transform")), place)
    if plot:
        history.plot(plot)
    return Written(history, path)


def _train(options: Options) -> Record | None:
    return _trained(api.train, _model(options), options)


def _distill(options: Options) -> Record | None:
    load = _loader(options)
    own = {"weights": options.pop("teacher_weights", None), "arguments": dict(options.pop("teacher_arg", ()))}
    teacher = load(options.pop("teacher"), **own)
    return _trained(api.distill, load(options.pop("student")), options, teacher)


def _reshaped(model: Any, small: Any, example: Any, place: models.Destination) -> Record:
    path = _save(small, example, place)
    return Written(Change(summarise(model, example, with_reasons=False), api.summary(small, example)), path)


def _prune(options: Options) -> Record:
    model = _model(options)
    place = _destination(model, options.pop("out", None), "pruned")
    if "data" in options:
        options["data"] = as_source(options["data"], model=model, transform=options.pop("transform", None))
        remember(model, options["data"].preprocessing)
    example = models.example_for(model, options.pop("example", options.get("data")))
    return _reshaped(model, api.prune(model, example=example, **options), example, place)


def _simplify(options: Options) -> Record:
    model, place = _model(options), models.destination(options.pop("out", None), "simplified.pt2")
    example = models.example_for(model, options.pop("example", None))
    return _reshaped(model, api.simplify(model, example, **options), example, place)


def _export(options: Options) -> Record:
    model, place = _model(options), models.destination(options.pop("out", None), "model.onnx")
    given = options.pop("example", options.get("int8"))
    example = models.example_for(model, given, transform=options.get("transform"))
    path = place.write(partial(api.export, model, example, **options))
    return Exported(path, json.loads(record_path(path).read_bytes()))


def _evaluate(options: Options) -> Record:
    options.setdefault("progress", True)
    return api.evaluate(_model(options), **options)


def _benchmark(options: Options) -> Record:
    load = _loader(options)
    loaded = {name: load(name) for name in options.pop("models")}
    described = max(loaded.values(), key=lambda model: bool(record_of(model)))
    example = models.example_for(described, options.pop("example", None), options.pop("batch_size", None))
    return api.benchmark(loaded, example, **options)


def _summary(options: Options) -> Record:
    model = _model(options)
    return api.summary(model, models.example_for(model, options.get("example")))


def _sweep(options: Options) -> Record:
    plot = _plot_file(options)
    result = api.sweep(_model(options), **options)
    if plot:
        result.plot(plot)
    return result


def _load(options: Options) -> Record:
    facts = {"model": options["model"]}
    model = _model(options)
    if isinstance(model, runtimes.Runner):
        facts |= {"bytes": model.size, "inputs": ", ".join(map(str, model.inputs))}
    else:
        facts["parameters"] = count_parameters(model)
    record = Facts(facts | {"preprocessing": record_of(model)})
    if "out" not in options:
        return record
    place = _destination(model, options["out"], "model")
    if isinstance(model, EventSSM):
        return Written(record, place.write(model.save))
    example = models.example_for(model, options.get("example"))
    return Written(record, place.write(partial(api.export, model, example, progress=False)))


_COMMANDS: dict[str, Callable[[Options], Record | None]] = {
    "compress": _compress,
    "demo": lambda options: demo(**options),
    "train": _train,
    "distill": _distill,
    "prune": _prune,
    "simplify": _simplify,
    "export": _export,
    "evaluate": _evaluate,
    "benchmark": _benchmark,
    "summary": _summary,
    "sweep": _sweep,
    "load": _load,
}
