"""Running a kernel on shares of a batch, on as many threads as PyTorch uses.

Numba's own pool would change PyTorch's thread count when it starts. And any second pool competes with
PyTorch's OpenMP threads, which spin for milliseconds after each operation, so those are used if they exist.
"""

import ctypes
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from netslim.events.cpu.simd import Array

_LEAST_WORK = 2**17  # for each thread; below this many numbers, waking one costs more than it saves
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def spread(job: Callable[[Array], Any], starts: Array, width: int) -> list[Any]:
    """The results of `job(samples)` for shares with equal numbers of rows, each `width` numbers of work."""
    count = min(torch.get_num_threads(), len(starts) - 1, int(starts[-1]) * width // _LEAST_WORK)
    if count < 2:
        return [job(np.arange(len(starts) - 1))]
    lengths = np.diff(starts).tolist()
    loads, shares = [0] * count, [list[int]() for _ in range(count)]
    for sample in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest].append(sample)
        loads[lightest] += lengths[sample]
    return _run([functools.partial(job, np.array(share)) for share in shares])


def _run(tasks: list[Callable[[], Any]]) -> list[Any]:
    if (parallel := _openmp()) is None:
        with ThreadPoolExecutor(len(tasks) - 1) as pool:
            others = [pool.submit(task) for task in tasks[1:]]
            return [tasks[0](), *(other.result() for other in others)]
    waiting, results, errors = iter(enumerate(tasks)), [None] * len(tasks), []

    def work(_: object = None) -> None:
        try:
            for index, task in waiting:
                results[index] = task()
        except BaseException as error:  # Ctrl-C too: nothing may unwind through the C library
            errors.append(error)

    # The whole team, since OpenMP ends and restarts threads whenever a region's size changes.
    parallel(_Task(work), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
    return results


@functools.cache
def _openmp() -> Any:
    """What `#pragma omp parallel` compiles to, in the runtime that PyTorch links; None if it has none."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
