"""What this machine offers."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MOST_MAPPINGS = -1, -3, -4  # of glibc's mallopt


def cores() -> int:
    """The cores that this process may use, under its affinity and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(count, int(quota) // int(period)))
    except (OSError, ValueError):  # no cgroup, or the quota "max"
        return count


@contextmanager
def importing() -> Iterator[None]:
    """Searching for garbage takes a quarter of the time to import torch and transformers, and finds none."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel at once, so every step or chunk would fault its own in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
        mallopt(_TRIM_THRESHOLD, 1 << 30)


@contextmanager
def keeping_all_freed_memory() -> Iterator[None]:
    """Even blocks as large as the gradient of a vocabulary's embeddings, until the run ends."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    keep_freed_memory()
    libc.mallopt(_MOST_MAPPINGS, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_MOST_MAPPINGS, 1 << 16)
        keep_freed_memory()
        libc.malloc_trim(0)
