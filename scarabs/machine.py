"""What this machine offers."""

import ctypes
import os
import platform
from pathlib import Path


def cores() -> int:
    """The cores that this process may use, under its affinity and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(count, int(quota) // int(period)))
    except (OSError, ValueError):  # no cgroup, or the quota "max"
        return count


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel at once, so every step or chunk would fault its own in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)  # the most that it allows
        mallopt(trim_threshold, 1 << 30)
