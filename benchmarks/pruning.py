"""Pruning with no training: repair beside magnitude pruning and Torch-Pruning, on whole test sets.

python benchmarks/pruning.py DATA [TASK ...] [--methods repair ...] [--cache scores.json] [--device cuda]

DATA holds cifar10/, models/resnet56.th, sst2/ and photos/. Repair sees 512 unlabelled training samples.
Each figure comes from a fresh process, so that its peak memory is its own. The task `memory` prunes
ResNet-56 from ten times the samples.
"""

import argparse
import functools
import json
import multiprocessing
import resource
import time
from pathlib import Path

import torch
from race_rival import torch_pruned

import netslim
from netslim.calls import move_to
from netslim.data import as_source
from netslim.graph.cost import count_macs
from netslim.runtimes import cpu_name

SAMPLES = 512


def resnet56(data, samples=SAMPLES):
    model = netslim.load("resnet56", data / "models/resnet56.th")
    train, test = (as_source(data / f"cifar10/{split}.npz", model=model) for split in ("train", "test"))
    return model, train.sample(samples), test


def distilbert(data):
    model = netslim.load("hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    train, test = (as_source(data / f"sst2/{split}.tsv", model=model) for split in ("train", "test"))
    return model, train.sample(SAMPLES), test


def resnet50(data):
    model = netslim.load("timm:resnet50.a1_in1k")
    photos = as_source(data / "photos", model=model)
    test, train = photos.split(SAMPLES / len(photos))
    return model, train, test


TASKS = {
    "resnet56-macs": (resnet56, {"keep_macs": 0.5}),
    "resnet56-weights": (resnet56, {"pattern": "weights", "amount": 0.8}),
    "resnet56-weights-global": (resnet56, {"pattern": "weights", "amount": 0.8, "scope": "global"}),
    "resnet56-2:4": (resnet56, {"pattern": "2:4"}),
    "distilbert-0.6": (distilbert, {"keep_macs": 0.6}),
    "distilbert-0.5": (distilbert, {"keep_macs": 0.5}),
    "resnet50": (resnet50, {"keep_macs": 0.7}),
    "memory": (
        functools.partial(resnet56, samples=10 * SAMPLES),
        {"keep_macs": 0.5, "samples": 10 * SAMPLES},
    ),
}


def torch_pruning(model, example, keep_macs):
    """Group L2 magnitude at one ratio, found by bisection."""
    pruned = functools.partial(torch_pruned, model, example)
    low, high, budget = 0.0, 0.8, keep_macs * count_macs(model, example)
    for _ in range(6):
        middle = (low + high) / 2
        low, high = (low, middle) if count_macs(pruned(middle), example) <= budget else (middle, high)
    return pruned(high)


def measure(data, task, method, device):
    build, options = TASKS[task]
    model, train, test = build(data)
    model = model.to(device)
    example = move_to(model, train.example(2))
    wall, cpu = time.perf_counter(), time.process_time()
    if method == "dense":
        result = model
    elif method == "torch-pruning":
        result = torch_pruning(model, example, options["keep_macs"])
    else:
        criterion = {"repair": "repair", "magnitude": "l1"}[method]
        result = netslim.prune(model, train.unlabelled(), criterion=criterion, progress=False, **options)
    found = {"seconds": time.perf_counter() - wall, "CPU seconds": time.process_time() - cpu}
    found["peak GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    found["MACs kept"] = count_macs(result, example) / count_macs(model, example)
    return {"top-1": netslim.evaluate(result, test).top1, **found}


def main():
    methods = ["dense", "repair", "magnitude", "torch-pruning"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--cache", type=Path, help="keeps every score but repair's between runs")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    known = json.loads(args.cache.read_text()) if args.cache and args.cache.exists() else {}
    print(f"{cpu_name()}, {torch.get_num_threads()} threads, {args.device}, torch {torch.__version__}")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for task in args.tasks:
            for method in ["repair"] if task == "memory" else args.methods:
                if method == "torch-pruning" and "keep_macs" not in TASKS[task][1]:
                    continue  # it removes only whole channels and heads
                key = f"{task.split('-')[0] if method == 'dense' else task} {method}"
                if method == "repair" or key not in known:
                    known[key] = pool.apply(measure, (args.data, task, method, args.device))
                print(
                    f"{task:24} {method:14}",
                    "  ".join(f"{k} {v:.4g}" for k, v in known[key].items()),
                    flush=True,
                )
                if args.cache:
                    args.cache.write_text(json.dumps(known, indent=1))


if __name__ == "__main__":
    main()
