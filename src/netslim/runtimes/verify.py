"""Running a new file in its runtime, and comparing it with what it was made from."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from netslim.errors import NetslimError, brief
from netslim.files import raise_if_full
from netslim.graph.sizes import evaluate
from netslim.graph.verify import Mismatch, compare, noisy, run
from netslim.runtimes.flat import Flat
from netslim.runtimes.runner import Runner
from netslim.runtimes.silence import silenced
from netslim.runtimes.targets import Runtime, open_file

Converter = Callable[[Flat, Path], None]


def convert(flat: Flat, runtime: Runtime, path: Path, locate: bool = True) -> None:
    """Write a float file that agrees with `flat`, by the first of the runtime's converters that manages.

    locate: whether a mismatch is worth a second conversion, to name its place.
    """
    trials = list(_trials(flat))
    wrong: tuple[Converter, tuple[Tensor, ...]] | None = None
    failure: BaseException
    for converter in runtime.backend.CONVERTERS:
        try:
            with silenced():
                converter(flat, path)
            runner = open_file(path)
            failed = next((x for x, y in trials if _first_difference(runner, x, y) is not None), None)
        except Exception as error:  # converters raise anything
            if isinstance(error.__cause__, ImportError) and isinstance(error, NetslimError):
                raise  # a missing extra, which names its own remedy
            raise_if_full(error, path)
            failure = error
            continue
        if failed is None:
            return
        wrong = converter, failed
    if wrong is None:
        while failure.__cause__ and not isinstance(failure, NetslimError):
            failure = failure.__cause__
        raise NetslimError(
            f"{path.name} was not written: {runtime.name} cannot convert the model: {brief(failure)}. "
            "Replace that operator, or choose another format."
        ) from failure
    place = _culprit(flat, *wrong, path) if locate else "its outputs"
    raise NetslimError(
        f"{path.name} was not written: in {runtime.name} it differs from the PyTorch model, first at "
        f"{place}. Replace that step, or choose another format."
    )


def _trials(flat: Flat) -> Iterator[tuple[tuple[Tensor, ...], Sequence[Tensor]]]:
    """Inputs with PyTorch's outputs: the example, and a noisy one with every free axis at another size."""
    yield flat.example, run(flat.module, flat.example)
    shaken = noisy(flat.example)
    sizes = {
        name: x.shape[axis] for x, axes in zip(shaken, flat.axes, strict=True) for axis, name in axes.items()
    }
    changes = (lambda n: n + 1 + n // 4, lambda n: n + 32, lambda n: 2 * n, lambda n: n - 1, lambda n: n)
    for change in changes:
        new = {name: 1 + (size == 1) if name == "batch" else change(size) for name, size in sizes.items()}
        if any(evaluate(condition, new) is False for condition in flat.notes["conditions"]):
            continue
        inputs = tuple(_resized(x, axes, new) for x, axes in zip(shaken, flat.axes, strict=True))
        try:
            outputs = run(flat.module, inputs)
        except (RuntimeError, IndexError):  # the model itself has no use for this size
            continue
        yield inputs, outputs
        return


def _resized(x: Tensor, axes: dict[int, str], sizes: dict[str, int]) -> Tensor:
    for axis, name in axes.items():
        x = x.index_select(axis, torch.arange(sizes[name]) % x.shape[axis])
    return x


def _first_difference(runner: Runner, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> int | None:
    results = runner.run([port.encode(x.numpy()) for port, x in zip(runner.inputs, inputs, strict=True)])
    for index, (wanted, result) in enumerate(zip(expected, results, strict=True)):
        try:
            compare(wanted, torch.tensor(result).to(wanted.dtype), torch.float32)
        except Mismatch:
            return index
    return None


def _culprit(flat: Flat, converter: Converter, inputs: tuple[Tensor, ...], path: Path) -> str:
    """Convert again with every tensor as an output, to find the first that differs."""
    probe = flat.probed()
    try:
        with silenced():
            converter(probe, path)
        index = _first_difference(open_file(path), inputs, run(probe.module, inputs))
    except Exception:  # the difference is the news, not this second attempt
        index = None
    return "its outputs" if index is None else probe.notes["layers"][index]


@dataclasses.dataclass(frozen=True)
class Agreement:
    """How closely int8 follows float.

    `error` is the root mean square difference as a share of the float outputs' spread, for the worst output.
    `top1` is the percentage of equal predictions, if the first output holds class scores.
    """

    top1: float | None
    error: float
    samples: int

    @property
    def collapsed(self) -> bool:
        # Near ties flip predictions at any precision, so disagreement alone proves nothing.
        return not self.error < 0.5 or (self.error > 0.15 and self.top1 is not None and self.top1 < 70)

    @property
    def poor(self) -> bool:
        return self.collapsed or self.error > (0.1 if self.top1 is None or self.top1 < 90 else 0.25)

    def __str__(self) -> str:
        same = "" if self.top1 is None else f"{self.top1:.1f}% the same predictions, "
        return f"{same}outputs within {self.error:.1%} on {self.samples} samples"


def agreement(expected: Iterable[Sequence[np.ndarray]], actual: Iterable[Sequence[np.ndarray]]) -> Agreement:
    """Each argument gives, for each batch, the outputs in order."""
    sums: dict[int, np.ndarray] = {}
    matches, samples = [], 0
    for olds, news in zip(expected, actual, strict=True):
        samples += len(np.atleast_1d(olds[0]))
        if olds[0].ndim == 2 and olds[0].shape[1] > 1 and olds[0].dtype.kind == "f":
            matches.append(olds[0].argmax(1) == news[0].argmax(1))
        for index, (old, new) in enumerate(zip(olds, news, strict=True)):
            if old.shape == new.shape:  # detections may differ in number
                known = np.isfinite(old)
                a, b = old[known].astype(np.float64), new[known].astype(np.float64)
                sums[index] = sums.get(index, 0) + np.array([a.size, a.sum(), a @ a, (a - b) @ (a - b)])
    errors = [
        # Outputs that hardly vary, such as a lone probability, are measured against their size.
        np.sqrt(wrong / max(squares - total**2 / count, 0.01 * squares, 1e-30))
        for count, total, squares, wrong in sums.values()
        if count
    ]
    top1 = 100 * float(np.concatenate(matches).mean()) if matches else None
    return Agreement(top1, float(np.max(errors, initial=0.0)), samples)
