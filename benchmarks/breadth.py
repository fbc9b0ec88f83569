"""Every verb beside a plain script for the same job, as a library call and as a whole command.

    python benchmarks/breadth.py [--cases train evaluate] [--sizes small] [--rounds 3]

Times are CPU seconds on one thread. A call runs in this warm process; a command starts a new one, as does its
script. Linux only, for the peak memory. It needs no data: the images are the bundled Fashion-MNIST sample.
"""

import argparse
import contextlib
import io
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import resources
from pathlib import Path

import breadth_plain as plain
import numpy as np
import torch
from PIL import Image

import netslim
from netslim.runtimes import cpu_name

SIZES = {"small": ("small", "photos"), "large": ("large", "set.npz"), "tenfold": ("small", "more-photos")}
SECONDS = 3  # for compress, which follows the clock
SWEEP = {"amounts": [0.5, 0.9], "patterns": ["weights"], "criterion": "l1"}

# The words after `netslim`, and the same as a call with a model, its data and an example.
CASES = {
    "load": ("load {name}.pt2", lambda model, data, x: netslim.load(f"{model.name}.pt2")),
    "summary": ("summary {model}", lambda model, data, x: netslim.summary(model, x)),
    "simplify": ("simplify {masked}", lambda model, data, x: netslim.simplify(plain.masked(model), x)),
    "mask": (
        "prune {model} --amount 0.8 --pattern weights",
        lambda model, data, x: netslim.prune(model, amount=0.8, pattern="weights"),
    ),
    "export": ("export {model}", lambda model, data, x: netslim.export(model, x, "m.onnx")),
    "benchmark": (
        "benchmark {name}.onnx --seconds 0.3",
        lambda model, data, x: netslim.benchmark(f"{model.name}.onnx", x, seconds=0.3),
    ),
    "evaluate": ("evaluate {model} --data {data}", lambda model, data, x: netslim.evaluate(model, data)),
    "train": ("train {model} --data {data} --epochs 1", lambda model, data, x: netslim.train(model, data, 1)),
    "distill": (
        "distill {model} small.onnx --data {data} --epochs 1",
        lambda model, data, x: netslim.distill(model, "small.onnx", data, 1),
    ),
    "int8": (
        "export {model} --int8 {data}",
        lambda model, data, x: netslim.export(model, x, "m.onnx", int8=data),
    ),
    "sweep": (
        "sweep {model} --data {data} --validation {data} --amounts 0.5,0.9 --patterns weights --criterion l1",
        lambda model, data, x: netslim.sweep(model, data, validation=data, **SWEEP),
    ),
    "prune": (
        "prune {model} --data {data} --amount 0.5 --samples 256",
        lambda model, data, x: netslim.prune(model, data, amount=0.5, samples=256),
    ),
    "compress": (
        f"compress {{model}} --data {{data}} --max-drop 5 --minutes {SECONDS / 60}",
        lambda model, data, x: netslim.compress(model, data, max_drop=5, minutes=SECONDS / 60),
    ),
}

# A child starts with its parent's peak memory, so a small process stands between this one and the command.
METER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)"""


def prepare():
    """Folders of 400 and 4,000 JPEGs, 400 images as arrays, and the two models in each form."""
    with np.load(resources.files("netslim.data") / "samples" / "fashion-mnist.npz") as sample:
        pixels, labels = sample["x_train"][:4000], sample["y_train"][:4000]
    for place, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        for folder in ("photos", "more-photos")[place >= 400 :]:
            Path(folder, str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).resize((64, 64)).convert("RGB").save(f"{folder}/{label}/{place}.jpg")
    x, y = map(torch.cat, zip(*plain.batches("photos"), strict=True))
    np.savez("set.npz", x=(255 * x).round().byte().permute(0, 2, 3, 1), y=y)
    for name, epochs in (("small", 8), ("large", 2)):
        model = netslim.load(getattr(plain, name), size=plain.SIDE, divisor=255)
        netslim.train(model, "set.npz", epochs, batch_size=32)
        for suffix in (".pt2", ".onnx"):
            netslim.export(model, x[:1], name + suffix, progress=False)
        torch.save(model.state_dict(), f"{name}.pt")
        torch.save(plain.masked(model).state_dict(), f"{name}-masked.pt")


def call_seconds(function, name, data):
    model = plain.trained(name)
    model.preprocessing = {"size": [plain.SIDE] * 2, "divisor": 255}
    began = time.process_time()
    with contextlib.redirect_stderr(io.StringIO()):
        function(model, data, plain.example())
    return time.process_time() - began


def process(*words):
    """CPU seconds and peak MiB of a Python process."""
    metered = [sys.executable, "-c", METER, sys.executable, *words]
    done = subprocess.run(metered, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return map(float, done.stdout.split())


def measure(case, name, data):
    (words, verb), script = CASES[case], plain.CASES.get(case)
    model = f"{plain.__file__}:{name} --size {plain.SIDE} --divisor 255 --weights {name}"
    words = words.format(name=name, data=data, model=f"{model}.pt", masked=f"{model}-masked.pt").split()
    ours = call_seconds(verb, name, data), *process("-m", "netslim", *words)
    if script is None:
        return ours
    return *ours, call_seconds(script, name, data), *process(plain.__file__, case, name, data)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=1, help="the median is shown")
    parser.add_argument("--folder", type=Path, help="keep the inputs here, for the next run")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(options.folder or scratch):
        if not Path("large-masked.pt").exists():
            prepare()
        for case in ("load", "summary", "int8", "train"):  # so that no timed call pays for an import
            for function in (CASES[case][1], plain.CASES[case]):
                call_seconds(function, "small", "set.npz")
        print(f"{cpu_name()}, torch {torch.__version__}, one thread, CPU seconds")
        print("| Case | Input | Call | Plain | Command | Script | Command MiB | Script MiB |")
        for case, size in itertools.product(options.cases, options.sizes):
            if size != "tenfold" or "{data}" in CASES[case][0]:
                rounds = [measure(case, *SIZES[size]) for _ in range(options.rounds)]
                medians = map(statistics.median, zip(*rounds, strict=True))
                cells = [format(*pair) for pair in zip(medians, itertools.cycle((".2f", ".1f", ".0f")))]
                ordered = itertools.chain(*itertools.zip_longest(cells[:3], cells[3:], fillvalue=""))
                print("|", " | ".join([case, size, *ordered]), "|", flush=True)


if __name__ == "__main__":
    main()
