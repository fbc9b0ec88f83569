"""Keeping freed memory between steps.

glibc hands a step's activations back to the system, and the next step faults them in again page by page.
"""

import contextlib
import ctypes
import os
import platform
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_LARGEST = 2**25  # the mmap threshold that glibc reaches by itself; it trims at twice that


_inside = threading.Lock()  # only the outermost use puts the threshold back


@contextlib.contextmanager
def retained() -> Iterator[None]:
    """Does nothing on other C libraries, or where the user has tuned the allocator."""
    tuned = any(name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUNABLES")) for name in os.environ)
    if tuned or platform.libc_ver()[0] != "glibc" or not _inside.acquire(blocking=False):
        yield
        return
    mallopt, began = ctypes.CDLL(None).mallopt, time.process_time()
    mallopt(_MMAP_THRESHOLD, _LARGEST)
    mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        mallopt(_TRIM_THRESHOLD, 2 * _LARGEST)
        _inside.release()
        _trim_after(began)  # kernels cached meanwhile pin the heap's top, and gigabytes under it


def trimmed(items: Iterable[Item]) -> Iterator[Item]:
    """The opposite, for loops that keep some tensors of each step: give freed pages back every few seconds.

    Kept tensors leave holes in glibc's heap that aligned requests of the same size cannot reuse.
    """
    last = time.process_time()
    for item in items:
        yield item
        last = _trim_after(last)


def _trim_after(last: float) -> float:
    """Give freed pages back if some seconds of work have passed since `last`. Returns the new `last`."""
    if time.process_time() - last < 2 or platform.libc_ver()[0] != "glibc":
        return last
    ctypes.CDLL(None).malloc_trim(0)
    return time.process_time()
