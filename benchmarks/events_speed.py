"""Event-SSM's speed and memory.

    python benchmarks/events_speed.py DATA train threads scans length
    python benchmarks/events_speed.py DATA scans bandwidth --device cuda

DATA holds spoken-digit-spikes/; only `train` and `threads` read it. The authors' JAX code is not run. Its
times were taken on a machine where a 1024 x 1024 x 1024 float32 product took 23.6 ms on one thread, and are
scaled here by this machine's time for that product.
"""

import argparse
import functools
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import netslim
from netslim.data.events_source import Events, pack
from netslim.events import EventSSM, read
from netslim.events.scan import scan
from netslim.runtimes import cpu_name

AUTHORS_US, AUTHORS_PRODUCT_MS = {"tutorial": 7.0, "shd": 75.0}, 23.6


def race(jobs: dict[Any, Callable[[], Any]], rounds: int, warm: bool = True) -> dict[Any, list[float]]:
    """Seconds for each job in each round, taking turns."""
    times: dict[Any, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + warm):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: each[warm:] for name, each in times.items()}


def shown(values: Any, unit: str) -> str:
    return f"{statistics.median(values):.3g}{unit} ({min(values):.3g} to {max(values):.3g})"


def training(folder: Path, preset: str, threads: int = 1, **options: Any) -> tuple[Callable[[], Any], int]:
    """A whole run, from opening the file, and the events that it trains on, counted before augmentation."""
    classes, samples, epochs = ([0, 1], 240, 5) if preset == "tutorial" else (None, 160, 2)

    def opened() -> Any:
        return read(folder / "spoken-digit-spikes", classes=classes).subset(range(samples))

    def run(data: Any = None, epochs: int = epochs) -> None:
        torch.set_num_threads(threads)
        data = opened() if data is None else data
        netslim.train(EventSSM(preset, data=data), data, epochs, device="cpu", progress=False, **options)

    run(opened().sample(4), 1)  # imports, and Numba's cache
    return run, epochs * sum(len(batch.inputs["times"]) for batch in opened().batches(32))


def against_authors(options: argparse.Namespace) -> None:
    matrix = torch.randn(1024, 1024)
    for preset, size in (("tutorial", 16), ("tutorial", 32), ("shd", 32)):
        run, events = training(options.data, preset, batch_size=size)
        times = race(
            {"ours": run, "product": lambda: [matrix @ matrix for _ in range(4)]}, options.rounds, False
        )
        ours, product = np.array(times["ours"]) / events * 1e6, np.array(times["product"]) / 4 * 1e3
        ratios = AUTHORS_US[preset] * product.min() / AUTHORS_PRODUCT_MS / ours
        print(
            f"{preset}, batch {size}: {shown(ours, ' µs an event')}; product {shown(product, ' ms')}; ",
            end="",
        )
        print(f"{shown(ratios, 'x')} the authors' code, calibrated")


def two_threads(options: argparse.Namespace) -> None:
    for preset in ("tutorial", "shd"):
        times = race({n: training(options.data, preset, n)[0] for n in (1, 2)}, options.rounds, False)
        print(f"{preset}: two threads give {shown(np.divide(times[1], times[2]), 'x')} one")
    torch.set_num_threads(1)


def step_of(preset: str, lengths: Any, device: str = "cpu", **settings: Any) -> Callable[[], None]:
    """One update on random events, 60 µs apart on average."""
    random, model = np.random.default_rng(0), EventSSM(preset, **settings).to(device)
    gaps = [random.exponential(60, n).astype(np.int64) for n in lengths]
    inputs = pack([Events(g.cumsum(), random.integers(700, size=len(g), dtype=np.int32)) for g in gaps])
    inputs = {key: value.to(device) for key, value in inputs.items()}
    labels, optimizer = (
        torch.zeros(len(gaps), dtype=torch.long, device=device),
        model.training_defaults({})["optimizer"](None),
    )

    def step() -> None:
        model.zero_grad()
        torch.nn.functional.cross_entropy(model(**inputs), labels).backward()
        optimizer.step()

    return step


def scans(options: argparse.Namespace) -> None:
    cpu = options.device == "cpu"
    for preset, size in (("tutorial", 32), ("shd", 4 if cpu else 32)):
        lengths = np.random.default_rng(0).integers(4000, 11_000, size)
        steps = {
            method: step_of(preset, lengths, options.device, scan=method) for method in ("parallel", "auto")
        }
        plain, fused = (
            np.array(each) * 1e3 for each in race(steps, options.rounds * (1 if cpu else 8)).values()
        )
        print(
            f"{preset}, batch {size}, a step: parallel {shown(plain, ' ms')}, fused {shown(fused, ' ms')}, ",
            end="",
        )
        print(shown(plain / fused, "x"))


def one_length(events: int) -> tuple[float, float]:
    """Seconds and bytes for a step on one sample, in a process of its own."""
    torch.set_num_threads(1)
    step_of("shd", [1000])()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = min(race({0: step_of("shd", [events])}, 2, False)[0])
    return seconds, 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


def length(options: argparse.Namespace) -> None:
    sizes = (150_000, 500_000, 1_500_000)
    # A spawned process would start from this one's peak memory.
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        for events, (seconds, size) in zip(sizes, pool.map(one_length, sizes, 1), strict=True):
            print(f"{events:9,} events: {seconds:.2f} s and {size / 2**20:.0f} MiB, ", end="")
            print(f"{seconds / events * 1e6:.2f} µs and {size / events:.0f} bytes an event")


def bandwidth(options: argparse.Namespace) -> None:
    """The scan's least traffic: it reads v and writes x, then reads x and its gradient and writes v's."""
    for count in (240_000, 1_500_000):
        values = torch.randn(count, 256, device=options.device, requires_grad=True)
        rate = torch.cat([-torch.rand(128), torch.randn(128)]).to(values).mul(1e-3).requires_grad_()
        gaps, starts = torch.rand(count, device=options.device) * 120, np.arange(0, count + 1, 7500)
        forward, other = functools.partial(scan, values, rate, gaps, starts), torch.randn_like(values)
        backward = functools.partial(torch.autograd.grad, forward(), (values, rate), other, retain_graph=True)
        jobs = {
            "copy": functools.partial(other.copy_, values.detach()),
            "forward": forward,
            "backward": backward,
        }
        times = race(
            {name: lambda job=job: [job() is None for _ in range(10)] for name, job in jobs.items()}, 10
        )
        rates = {
            name: passes * 10 * values.nbytes / np.array(times[name]) / 1e9
            for name, passes in zip(jobs, (2, 2, 3), strict=True)
        }
        for name, each in rates.items():
            share = np.median(each / rates["copy"])
            print(f"{count:,} x 128 states, {name}: {shown(each / 1e3, ' TB/s')}, {share:.0%} of a copy")


PARTS = {
    "train": against_authors,
    "threads": two_threads,
    "scans": scans,
    "length": length,
    "bandwidth": bandwidth,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(
        cpu_name() if options.device == "cpu" else torch.cuda.get_device_name(),
        "with torch",
        torch.__version__,
    )
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
