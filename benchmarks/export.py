"""Our int8 files beside each runtime's default recipe: accuracy, latency, size and export time.

    python benchmarks/export.py DATA FOLDER [--models resnet8 ...] [--steps export score time]

Files and figures stay in FOLDER, so a rerun does only what is missing, and `--steps time` can wait for a
quiet machine. Both recipes start from the same float file and the same 128 samples, which are never scored.
Everything runs on one thread; export time is processor time.
"""

import argparse
import itertools
import json
import math
import time
from functools import partial
from pathlib import Path

import torch

import netslim
from netslim import runtimes
from netslim.data import as_source
from netslim.runtimes.runner import leaves
from netslim.runtimes.silence import silenced

MODELS = {
    "resnet8": ("{data}/models/mlperf_resnet8.h5", "cifar10", "cifar10"),
    "mnist_cnn": ("{data}/models/mnist_cnn.keras", "mnist", "mnist"),
    "resnet18": ("timm:resnet18.a1_in1k", "photos", None),
    "resnet50": ("timm:resnet50.a1_in1k", "photos", None),
    "distilbert": (
        "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "sst2/train.tsv",
        "sst2/dev.tsv",
    ),
}
KINDS = ("float", "default", "ours")
STEPS = ["export", "score", "time"]
SAMPLES = 128
TIMED_TOKENS = 32
LONGEST_SENTENCE = 56  # a .tflite has one length


def onnxruntime_default(plain, path, feeds, text):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = iter(feeds)

        def get_next(self):
            return next(self.remaining, None)

    if text:
        quantization.quantize_dynamic(plain, path)
    else:
        quantization.quantize_static(plain, path, Reader())


def openvino_default(plain, path, feeds, text):
    import nncf
    import openvino

    kind = nncf.ModelType.TRANSFORMER if text else None
    model = nncf.quantize(openvino.Core().read_model(plain), nncf.Dataset(feeds), model_type=kind)
    openvino.save_model(model, path, compress_to_fp16=False)


def litert_default(plain, path, feeds, text):
    from ai_edge_quantizer import quantizer, recipe

    tool = quantizer.Quantizer(str(plain), recipe.dynamic_wi8_afp32() if text else recipe.static_wi8_ai8())
    ranges = tool.calibrate({"serving_default": feeds}, num_threads=1)
    path.write_bytes(tool.quantize(ranges, enable_progress_report=False).quantized_model)


DEFAULTS = {"onnxruntime": onnxruntime_default, "openvino": openvino_default, "litert": litert_default}


def sources(name, data, model):
    """(calibration, test)"""
    _, train, test = MODELS[name]
    source = as_source(data / train, model=model)
    if test is None:
        return source.split(SAMPLES / len(source))[::-1]
    return source.sample(SAMPLES), as_source(data / test, split="test", model=model)


def example_of(name, source, tokens):
    if name != "distilbert":
        return source.example(1)
    return {
        "input_ids": torch.arange(1000, 1000 + tokens)[None],
        "attention_mask": torch.ones(1, tokens).long(),
    }


def default_export(model, example, calibration, target, plain, path, **options):
    netslim.export(model, example, plain, **options)
    runner = runtimes.open_file(plain)
    arrays = (runner.feeds(runner.arrange(leaves(batch.inputs)))[0] for batch in calibration.batches(1))
    feeds = [{port.name: x for port, x in zip(runner.inputs, xs, strict=True)} for xs in arrays]
    with silenced():
        DEFAULTS[target](plain, path, feeds, isinstance(example, dict))


def kept(path, measure=None):
    """A figure from an earlier run, or else measured now and stored."""
    if measure and not path.exists():
        path.write_text(json.dumps(measure()))
        print(path.name, path.read_text())
    return json.loads(path.read_text()) if path.exists() else math.nan


def build(name, options):
    model = netslim.load(MODELS[name][0].format(data=options.data))
    calibration, test = sources(name, options.data, model)
    example = example_of(name, calibration, LONGEST_SENTENCE)
    dynamic = True if name == "distilbert" else "batch"

    def export(target, recipe):
        paths, start = files(name, target, options.folder), time.process_time()
        if recipe == "ours":
            netslim.export(model, example, paths["ours"], int8=calibration, dynamic=dynamic)
        else:
            default_export(
                model, example, calibration, target, paths["float"], paths[recipe], dynamic=dynamic
            )
        return time.process_time() - start

    def top1(scored):
        return netslim.evaluate(scored, test).top1

    if "score" in options.steps:
        kept(options.folder / f"{name}.top1", partial(top1, model))
    for target, recipe in itertools.product(options.runtimes, options.recipes):
        path = files(name, target, options.folder)[recipe]
        kept(Path(f"{path}.seconds"), partial(export, target, recipe))
        if "score" in options.steps:
            kept(Path(f"{path}.top1"), partial(top1, path))


def files(name, target, folder):
    suffix = runtimes.runtime_for(target).suffix
    return {kind: folder / f"{name}-{kind}{suffix}" for kind in KINDS}


def row(name, target, folder):
    paths = {kind: path for kind, path in files(name, target, folder).items() if path.exists()}
    runners = {kind: runtimes.open_file(path, 1) for kind, path in paths.items()}
    shape = runners["ours"].inputs[0].shape[1:]
    example = example_of(name, None, TIMED_TOKENS) if name == "distilbert" else torch.rand(1, *shape)
    timings = netslim.benchmark(runners, example, seconds=1.5)
    top1 = {kind: kept(Path(f"{path}.top1")) for kind, path in paths.items()}
    columns = (
        (top1 | {"float": kept(folder / f"{name}.top1")}, ".2f", KINDS),
        ({kind: timing.ms for kind, timing in timings.items()}, ".3g", KINDS),
        ({kind: runner.size / 1e6 for kind, runner in runners.items()}, ".3g", KINDS),
        ({kind: kept(Path(f"{path}.seconds")) for kind, path in paths.items()}, ".0f", KINDS[1:]),
    )
    cells = [
        " / ".join(f"{found.get(kind, math.nan):{form}}" for kind in kinds) for found, form, kinds in columns
    ]
    gain = timings["ours"].ratio / timings["default"].ratio if "default" in timings else math.nan
    cells.insert(2, f"{gain:.2f}x ±{max(timing.spread for timing in timings.values()) / 2:.0%}")
    return f"| {name} | {target} | {' | '.join(cells)} |".replace("nan", "-")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--runtimes", nargs="+", choices=DEFAULTS, default=list(DEFAULTS))
    parser.add_argument("--recipes", nargs="+", choices=["ours", "default"], default=["ours", "default"])
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.models if options.steps != ["time"] else ():
        build(name, options)
    if "time" in options.steps:
        print("| Model | Runtime | Top-1 | ms | Speed against default | MB | Export s |\n" + "|---" * 7 + "|")
        for name, target in itertools.product(options.models, options.runtimes):
            print(row(name, target, options.folder))
        print(f"Cells are float / default int8 / our int8. {runtimes.cpu_name()}, one thread, batch 1.")


if __name__ == "__main__":
    main()
