"""The race: `compress` against Torch-Pruning with fine-tuning and int8, on equal terms.

python benchmarks/race.py DATA [TASK ...] [--sides rival compress] [--short] [--threads N] [--work DIR]

DATA holds mnist/, fashion-mnist/, cifar10/, models/resnet56.th and sst2/. Each side gets the same model,
data, threads, budget, margin and minutes, in a fresh process. Each side's latest file is kept in --work, and
the rival runs only once. The files are timed in one interleaved run, and scored on test data that chose
nothing. --short gives a fifth of the minutes, for tuning. --sides alone only prints the table.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from pathlib import Path

import torch
from race_rival import rival
from race_tasks import TASKS

import netslim
from netslim.calls import batch_size
from netslim.runtimes import cpu_name


def ours(task, out, seed):
    result = netslim.compress(
        task.model,
        task.train,
        task.validation,
        task.max_drop,
        task.minutes,
        batch_size=batch_size(task.example),
        example=task.example,
        out=out,
        seed=seed,
        resume=False,
    )
    print(result)
    return result.path, [f"{kind} {factor:.2f}x" for kind, factor in result.steps.items()]


def entry_of(args, name, side):
    return args.work / f"{name}{'-short' * args.short}" / side / "entry.json"


def run(args, name, side):
    torch.set_num_threads(args.threads)
    task, entry = TASKS[name](args.data, args.work), entry_of(args, name, side)
    task.minutes /= 5 if args.short else 1
    began = time.monotonic()
    path, log = rival(task, entry.parent) if side == "rival" else ours(task, entry.parent, args.seed)
    found = {"minutes": (time.monotonic() - began) / 60, "file": path.name, "log": log}
    found["GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    entry.write_text(json.dumps(found, indent=1))


def accuracy(file, task):
    """At the deployment's batch size, on which a transformer's int8 ranges depend. Kept beside the file."""
    kept = file.with_name(f"{file.name}.top1")
    if not kept.exists():
        kept.write_text(str(netslim.evaluate(file, task.test, batch_size=batch_size(task.example)).top1))
    return float(kept.read_text())


def compare(args, name):
    """Print the task's line, and return how many times faster than the rival `compress` is."""
    entries = {side: entry_of(args, name, side) for side in ("rival", "compress")}
    found = {side: json.loads(entry.read_text()) for side, entry in entries.items()}
    files = {side: entry.with_name(found[side]["file"]) for side, entry in entries.items()}
    files["dense"] = entries["rival"].with_name("dense-float.onnx")
    task = TASKS[name](args.data, args.work)
    times = netslim.benchmark(files, task.example, seconds=5)
    top1 = {side: accuracy(file, task) for side, file in files.items()}
    print(f"\n{name}: dense {top1['dense']:.2f}%\n{times}")
    for side, facts in found.items():
        facts["top1"] = top1[side]
        print(
            f"{side}: {facts['file']}, {facts['top1']:.2f}%, {facts['minutes']:.1f} min, {facts['GB']:.1f} GB"
        )
        print("".join(f"  {line}\n" for line in facts["log"]), end="")
    return times["compress"].ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--sides", nargs="*", choices=["rival", "compress"], default=["rival", "compress"])
    parser.add_argument("--short", action="store_true")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for the search")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "netslim-race"))
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in args.tasks:
            for side in args.sides:
                if side != "rival" or not entry_of(args, name, side).exists():
                    pool.apply(run, (args, name, side))
    if len(args.sides) != 1:
        ratios = {name: compare(args, name) for name in args.tasks}
        print(f"\n{cpu_name()}: " + ", ".join(f"{name} {ratio:.2f}x" for name, ratio in ratios.items()))
        print(f"Geometric mean: {statistics.geometric_mean(ratios.values()):.2f}x the rival")


if __name__ == "__main__":
    main()
