"""Event-SSM's accuracy, and the two gap conventions side by side.

    python benchmarks/events_accuracy.py DATA tutorial nmnist shd    # scored on the test sets
    python benchmarks/events_accuracy.py DATA gaps-shd --seeds 3     # on a fifth of the training sets
    python benchmarks/events_accuracy.py DATA shd prune --out DIR    # prunes the model that shd saves

DATA holds spoken-digit-spikes/ and nmnist-small/.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch

import netslim
from netslim.events import EventSSM, read

TASKS: dict[str, tuple[str, Any, dict[str, Any]]] = {
    "tutorial": ("spoken-digit-spikes", [0, 1], {"validation": 0.2}),
    "shd": ("spoken-digit-spikes", None, {"epochs": 10}),
    "nmnist": ("nmnist-small", None, {}),
}
COMPARISONS = {
    "gaps-shd": ("shd", "spoken-digit-spikes"),
    "gaps-tutorial": ("tutorial", "spoken-digit-spikes"),
    "gaps-nmnist": ("nmnist", "nmnist-small"),
    "gaps-lags": ("tutorial", None),
}


def lags(count: int = 1000) -> list[tuple[dict[str, np.ndarray], int]]:
    """Two bursts every 40 ms, 4, 6, 9 or 13 ms apart. Counts, order and duration say nothing of the class."""
    random, samples = np.random.default_rng(0), []
    for label in random.integers(4, size=count).tolist():
        onsets = np.arange(8)[:, None] * 40_000 + [0, (4000, 6000, 9000, 13_000)[label]]
        times = onsets[..., None] + random.integers(3000, size=(8, 2, 50))
        channels = np.array([[0], [350]]) + random.integers(350, size=times.shape)
        samples.append(({"t": times.ravel(), "x": channels.ravel()}, label))
    return samples


def trained(
    preset: str, data: Any, seed: int, options: dict[str, Any], **settings: Any
) -> tuple[EventSSM, Any]:
    torch.manual_seed(seed)
    model = EventSSM(preset, data=data, **settings)
    return model, netslim.train(model, data, seed=seed, progress=False, **options)


def report(title: str, scores: list[float]) -> None:
    print(
        f"{title:34} {statistics.mean(scores):6.2f}%   seeds: {', '.join(f'{score:.1f}' for score in scores)}"
    )


def compare_gaps(task: str, folder: Path, seeds: range) -> None:
    preset, name = COMPARISONS[task]
    rest, held_out = read(folder / name if name else lags()).split(0.2)
    for gaps in ("before", "after"):
        models = [
            trained(preset, rest, seed, {"epochs": 10} if preset == "shd" else {}, gaps=gaps)[0]
            for seed in seeds
        ]
        report(f"{task}, gaps={gaps}", [netslim.evaluate(model, held_out).top1 for model in models])


def pruned(path: Path, folder: Path) -> None:
    model, data = netslim.load(path), folder / "spoken-digit-spikes"
    example = read(data).example()
    for amount in (0.25, 0.5, 0.75):
        smaller = netslim.prune(model, data, amount, progress=False), netslim.prune(model, None, amount)
        repaired, blind = (netslim.evaluate(each, data).top1 for each in smaller)
        share = netslim.summary(smaller[0], example).macs / netslim.summary(model, example).macs
        print(f"{amount:.0%} of the states removed, {share:.0%} of the MACs kept: ", end="")
        print(f"{repaired:.2f}%; {blind:.2f}% without data")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="+", choices=[*TASKS, *COMPARISONS, "prune"])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--out", type=Path, help="a folder for the models")
    options = parser.parse_args()
    for task in options.tasks:
        if task == "prune":
            pruned(options.out / "shd-0.safetensors", options.data)
            continue
        if task in COMPARISONS:
            compare_gaps(task, options.data, range(options.seeds))
            continue
        name, classes, recipe = TASKS[task]
        data, test = (read(options.data / name, classes=classes, split=split) for split in ("train", "test"))
        scores = []
        for seed in range(options.seeds):
            model, history = trained(task, data, seed, recipe)
            scores.append(netslim.evaluate(model, test).top1)
            print(f"  seed {seed}: {scores[-1]:.2f}% after {history.seconds:.1f} s on {history.device}")
            if options.out:
                model.save(options.out / f"{task}-{seed}.safetensors")
        report(f"{task}, {len(test)} test samples", scores)


if __name__ == "__main__":
    main()
