"""The command line that the examples share. Each example is a few stages that pass on files in --out."""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import netslim
from netslim.data import as_source


class Run(argparse.Namespace):
    """The options, and what every stage does with them."""

    def named(self, name):
        return "fashion-mnist-sample" if self.quick and name == "fashion-mnist" else name

    def source(self, name, model, split="train"):
        """A data set, ready for `model`. Quick runs take only a sample of it."""
        whole = as_source(self.named(name), split=split, model=model)
        return whole.sample(2000 if split == "train" else 500) if self.quick else whole

    def epochs(self, count):
        return 1 if self.quick else count

    def save(self, model, data, name):
        netslim.export(model, data.example(2), self.out / f"{name}.pt2", progress=False)

    def open(self, name):
        if not (path := self.out / f"{name}.pt2").exists():
            raise netslim.NetslimError(f"There is no {path} yet. Run the earlier stages with this --out.")
        return netslim.load(path)

    def show(self, title, record):
        """Print a result, and keep it in results.json."""
        print(f"\n{title}\n{record}", flush=True)
        path = self.out / "results.json"
        earlier = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(earlier | {title: record.to_dict()}, indent=2))


def main(about, stages, minutes=None, **options):
    """Run the stages that the command line names, or all. `options` are more, as for `add_argument`."""
    by_name = {stage.__name__: stage for stage in stages}
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(by_name)}; by default all, in turn")
    parser.add_argument("--data", type=Path, help="holds a folder for each data set, or gets the downloads")
    parser.add_argument("--out", type=Path, default=Path("netslim-out", Path(sys.argv[0]).stem))
    parser.add_argument("--quick", action="store_true", help="a short trial on a few samples")
    if minutes:
        parser.add_argument("--minutes", type=float, help=f"for compress ({minutes}; 0.1 if quick)")
    for name, settings in options.items():
        parser.add_argument(f"--{name}", **settings)
    run = parser.parse_args(namespace=Run())
    if unknown := set(run.stages) - set(by_name):
        parser.error(f"there is no stage {unknown.pop()!r}; choose from {', '.join(by_name)}")
    if minutes and run.minutes is None:
        run.minutes = 0.1 if run.quick else minutes
    if run.data:
        os.environ["NETSLIM_DATA"] = str(run.data)
    run.out.mkdir(parents=True, exist_ok=True)
    for name in run.stages or by_name:
        began, used = time.perf_counter(), time.process_time()
        try:
            by_name[name](run)
        except netslim.NetslimError as error:
            sys.exit(f"{name}: {error}")
        print(
            f"\n{name} took {time.perf_counter() - began:.0f} s ({time.process_time() - used:.0f} s of CPU)"
        )


REFERENCE = {"action": "store_true", "help": "follow the tutorial's recipe instead of ours"}
MODEL = {"help": "start from this trained model, such as a .keras or .h5 file, instead of training one"}
