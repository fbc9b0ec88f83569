"""Our int8 files beside each runtime's default recipe: accuracy, latency, size and export time.

    python benchmarks/export.py DATA FOLDER [--models resnet8 ...] [--runtimes openvino ...]
    python benchmarks/export.py DATA FOLDER --time

The first form exports and scores. It keeps files and results in FOLDER, so a rerun does only what is missing.
The second times those files, interleaved, and prints the table. Both recipes start from the same float file
and the same 128 samples, which are never scored. All runs on one thread; export time is processor time.
"""

import argparse
import json
import time
from pathlib import Path

import torch

import netslim
from netslim import runtimes
from netslim.data import as_source
from netslim.graph import quiet
from netslim.runtimes.runner import leaves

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


def timed(function, *args, **kwargs):
    start = time.process_time()
    function(*args, **kwargs)
    return time.process_time() - start


def build(name, targets, recipes, data, folder):
    model = netslim.load(MODELS[name][0].format(data=data))
    calibration, test = sources(name, data, model)
    example = example_of(name, calibration, LONGEST_SENTENCE)

    def keep(stem, scored, **facts):
        score = facts | {"top1": netslim.evaluate(scored, test).top1, "samples": len(test)}
        (folder / f"{stem}.score").write_text(json.dumps(score))
        print(stem, score)

    if not (folder / f"{name}.score").exists():
        keep(name, model)
    for target in targets:
        plain, ours, default = files(name, target, folder).values()
        options = {"dynamic": True if name == "distilbert" else "batch"}
        if "ours" in recipes and not (folder / f"{ours.name}.score").exists():
            seconds = timed(netslim.export, model, example, ours, int8=calibration, **options)
            keep(ours.name, ours, seconds=seconds)
        if "default" in recipes and not (folder / f"{default.name}.score").exists():
            seconds = timed(netslim.export, model, example, plain, **options)
            (folder / f"{plain.name}.score").write_text(json.dumps({"seconds": seconds}))
            runner = runtimes.open_file(plain)
            arrays = (
                runner.feeds(runner.arrange(leaves(batch.inputs)))[0] for batch in calibration.batches(1)
            )
            feeds = [{port.name: x for port, x in zip(runner.inputs, xs, strict=True)} for xs in arrays]
            with quiet():
                seconds += timed(DEFAULTS[target], plain, default, feeds, name == "distilbert")
            opened = runtimes.open_file(default)
            opened.notes, opened.preprocessing = runner.notes, runner.preprocessing
            keep(default.name, opened, seconds=seconds)


def files(name, target, folder):
    suffix = runtimes.runtime_for(target).suffix
    return {kind: folder / f"{name}-{kind}{suffix}" for kind in ("float", "ours", "default")}


def report(names, targets, folder):
    print("| Model | Runtime | Top-1 | ms | Speed against default | MB | Export s |")
    print("|---" * 7 + "|")
    for name in names:
        for target in targets:
            paths = files(name, target, folder)
            runners = {kind: runtimes.open_file(paths[kind], 1) for kind in ("default", "float", "ours")}
            shape = (1, *runners["float"].inputs[0].shape[1:])
            example = example_of(name, None, TIMED_TOKENS) if name == "distilbert" else torch.rand(shape)
            timings = netslim.benchmark(runners, example, seconds=1.5)
            scores = {
                kind: json.loads((folder / f"{path.name}.score").read_text()) for kind, path in paths.items()
            }
            scores["float"] |= json.loads((folder / f"{name}.score").read_text())
            columns = [
                " / ".join(f"{measure(kind):{form}}" for kind in ("float", "default", "ours"))
                for measure, form in (
                    (lambda kind, scores=scores: scores[kind]["top1"], ".2f"),
                    (lambda kind, timings=timings: timings[kind].ms, ".3g"),
                    (lambda kind, runners=runners: runners[kind].size / 1e6, ".3g"),
                    (lambda kind, scores=scores: scores[kind]["seconds"], ".0f"),
                )
            ]
            columns.insert(2, f"{timings['ours'].ratio:.2f}x ±{timings['ours'].spread / 2:.0%}")
            print(f"| {name} | {target} | {' | '.join(columns)} |")
    print(f"\nEach cell is float / default int8 / our int8. {runtimes.cpu_name()}, one thread, batch 1.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--runtimes", nargs="+", choices=DEFAULTS, default=list(DEFAULTS))
    parser.add_argument("--recipes", nargs="+", choices=["ours", "default"], default=["ours", "default"])
    parser.add_argument("--time", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.time:
        report(options.models, options.runtimes, options.folder)
        return
    for name in options.models:
        build(name, options.runtimes, options.recipes, options.data, options.folder)


if __name__ == "__main__":
    main()
