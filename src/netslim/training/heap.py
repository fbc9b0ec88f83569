"""Keeping freed memory between steps.

glibc hands a step's activations back to the system, and the next step faults them in again page by page.
"""

import contextlib
import ctypes
import os
import platform
import threading
from collections.abc import Iterator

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
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, _LARGEST)
    mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        mallopt(_TRIM_THRESHOLD, 2 * _LARGEST)
        _inside.release()
