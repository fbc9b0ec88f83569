"""Whether the budget holds on new data: seeded short runs of `compress`, scored on images that chose nothing.

python benchmarks/budget.py DATA [--runs 20] [--seconds 60] [--max-drop 1]

DATA holds fashion-mnist/. Even seeds validate on 4,000 images that the model never saw. Odd seeds get no
validation data, so that a share of the model's own training set is held out.
"""

import argparse
import tempfile
from pathlib import Path

from race_tasks import fashion

import netslim
from netslim.runtimes import cpu_name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--max-drop", type=float, default=1)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "netslim-race"))
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    task, over = fashion(args.data, args.work), 0
    dense = netslim.evaluate(task.model, task.test).top1
    for seed in range(args.runs):
        validation = None if seed % 2 else task.validation.sample(4000, seed)
        with tempfile.TemporaryDirectory() as out:
            options = {"batch_size": 64, "seed": seed, "out": out, "progress": False}
            result = netslim.compress(
                task.model, task.train, validation, args.max_drop, args.seconds / 60, **options
            )
            drop = dense - netslim.evaluate(result.path, task.test).top1
        over += drop > args.max_drop
        print(
            f"seed {seed:2}: {result.speedup:5.2f}x in {result.seconds:.0f} s, "
            f"drop {result.after.drop:5.2f} confirmed and {drop:5.2f} on test",
            flush=True,
        )
    print(f"{over} of {args.runs} runs lost more than {args.max_drop} points, on {cpu_name()}.")


if __name__ == "__main__":
    main()
