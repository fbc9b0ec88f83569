"""Running a kernel on shares of a batch, on as many threads as PyTorch uses.

Numba's own pool would change PyTorch's thread count when it starts. And any second pool competes with
PyTorch's OpenMP threads, which spin for milliseconds after each operation, so those are used if they exist.
"""

import ctypes
import functools
import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from netslim.events.cpu.simd import Array

_LEAST_WORK = 2**19  # for each thread; below this many numbers, waking one costs more than it saves
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def spread(kernel: Callable[..., None], starts: Array, width: int, arguments: Callable[[], tuple]) -> None:
    """Call `kernel(samples, starts, *arguments())` for shares of the rows, each `width` numbers of work.

    Every share's arguments are made first: threads that run Python would queue for the interpreter.
    """
    count = min(torch.get_num_threads(), len(starts) - 1, int(starts[-1]) * width // _LEAST_WORK)
    if count < 2:
        return kernel(np.arange(len(starts) - 1), starts, *arguments())
    lengths = np.diff(starts).tolist()
    loads, shares = [0] * count, [list[int]() for _ in range(count)]
    for sample in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest].append(sample)
        loads[lightest] += lengths[sample]
    _run([functools.partial(kernel, np.array(share), starts, *arguments()) for share in shares])


def _run(tasks: list[Callable[[], Any]]) -> None:
    if (parallel := _openmp()) is None:
        with ThreadPoolExecutor(len(tasks)) as pool:
            list(pool.map(operator.call, tasks))
        return
    waiting, errors = iter(tasks), []

    def work(_: object = None) -> None:
        try:
            for task in waiting:
                task()
        except BaseException as error:  # Ctrl-C too: nothing may unwind through the C library
            errors.append(error)

    # The whole team, since OpenMP ends and restarts threads whenever a region's size changes.
    parallel(_Task(work), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]


@functools.cache
def _openmp() -> Any:
    """What `#pragma omp parallel` compiles to, in the runtime that PyTorch links; None if it has none."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
