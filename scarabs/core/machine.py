"""What this machine offers."""

import ctypes
import gc
import json
import mmap
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from scarabs.core.errors import InputError

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MOST_MAPPINGS = -1, -3, -4  # of glibc's mallopt
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# A cgroup's limit, its usage, and how the names in its memory.stat begin: in version 2, and in version 1.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
_OMP, _DRIVERS_LIMIT = "OMP_NUM_THREADS", "SCARABS_THREAD_LIMIT"
_MANY_MODULES = 200


def machine_cores() -> int:
    """The cores that this process may run on, under its affinity and its container's quota."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _control_groups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdecimal():  # without a limit it is "max" or -1
            counts.append(int(quota[0]) // int(quota[1]))
    return max(1, min(counts))


def cores() -> int:
    """How many threads this process should keep busy."""
    return threads_for(machine_cores())


def threads_for(cpus: float) -> int:
    """A thread for each whole core, and no more than the user's environment allows."""
    return min([max(int(cpus), 1), *_thread_limits()])


def thread_limit_for_workers() -> dict[str, str]:
    """The variable that takes the user's limit, if there is one, into the processes of Ray."""
    limits = _thread_limits()
    return {_DRIVERS_LIMIT: str(min(limits))} if limits else {}


def _thread_limits() -> list[int]:
    settings = [os.environ.get(name, "") for name in ("OMP_THREAD_LIMIT", "MKL_NUM_THREADS", _DRIVERS_LIMIT)]
    outermost = [setting.partition(",")[0].strip() for setting in (*settings, _users_omp_threads())]  # as in "4,2"
    return [int(count) for count in outermost if count.isdecimal() and int(count) > 0]


def _users_omp_threads() -> str:
    """Ray and torchrun set the variable where the user has not, so it counts only if they were started with it."""
    setting = os.environ.get(_OMP, "")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        is_torchruns_default = setting == "1" and os.environ.get("LOCAL_WORLD_SIZE") != "1"
        return _environment_of_torchrun().get(_OMP, "") if is_torchruns_default else setting
    if raylet := os.environ.get("RAY_RAYLET_PID"):
        submitted = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}
        of_node = _first_environment(raylet)
        default = "" if _looks_like_ray_up(of_node) else of_node.get(_OMP, "")
        return (submitted.get("env_vars") or {}).get(_OMP, default)
    is_on_launched_head = _looks_like_ray_up(os.environ) and (Path.home() / "ray_bootstrap_config.yaml").exists()
    return "" if is_on_launched_head else setting


def _looks_like_ray_up(environment: Mapping[str, str]) -> bool:
    """Ray's cluster launcher puts these two before every command that it runs on a node."""
    return environment.get(_OMP) == "1" and environment.get("PYTHONWARNINGS") == "ignore"


def _environment_of_torchrun() -> dict[str, str]:
    process = str(os.getppid())
    while "TORCHELASTIC_RUN_ID" in (environment := _first_environment(process)):  # a script lies between us
        process = str(_number_after("PPid:", _PROC / process / "status"))
    return environment


def _first_environment(process: str) -> dict[str, str]:
    """The variables that a process was started with, whatever it has set since. Only Linux tells."""
    try:
        entries = os.fsdecode((_PROC / process / "environ").read_bytes()).split("\0")
    except OSError:
        return {}
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def memory_at_hand() -> int:
    """The bytes that this process can still allocate without swapping, under its container's limit."""
    available = _number_after("MemAvailable:", _PROC / "meminfo")
    amounts = [available * 1024 if available else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            limit, usage = _words(group / limit_file), _words(group / usage_file)
            if limit and usage and limit[0].isdecimal():
                # Cached files count as usage, but the kernel drops them when it needs the room.
                kinds = (f"{prefix}active_file", f"{prefix}inactive_file")
                cached = sum(_number_after(kind, group / "memory.stat") for kind in kinds)
                amounts.append(int(limit[0]) - int(usage[0]) + cached)
    return max(0, min(amounts))


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup, in version 1 or 2, and of those above it, whose limits bind it too."""
    for line in _text(_PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top, group = _CGROUPS / controller if controllers else _CGROUPS, Path(path.lstrip("/"))
            yield from (top / folder for folder in (group, *group.parents))


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _number_after(name: str, file: Path) -> int:
    words = _words(file)
    return int(words[words.index(name) + 1]) if name in words else 0


@contextmanager
def importing() -> Iterator[None]:
    """Searching for garbage takes a quarter of the time to import torch and transformers, and finds none."""
    was_collecting, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        # This makes every object old at once. Young ones would be searched again on each step to that age.
        if len(sys.modules) > modules + _MANY_MODULES and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if was_collecting:
            gc.enable()


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel at once, so every step or chunk would fault its own in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
        mallopt(_TRIM_THRESHOLD, 1 << 30)


def release_mapped_pages(address: int, size: int) -> None:
    """Of a file that is mapped for reading. They stay in the page cache, but no longer count as this process's."""
    before = address % mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address - before), ctypes.c_size_t(size + before), mmap.MADV_DONTNEED)


def is_mapped_from_file(address: int, size: int) -> bool:
    """Whether these bytes lie in a safetensors file. False where the system does not say."""
    for line in _text(_PROC / "self/maps").splitlines():
        if " /" in line and ("safetensors" in line or "/blobs/" in line):  # the latter is the hub's cache
            start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
            if start <= address and address + size <= end:
                return True
    return False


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
        return_freed_memory()


def return_freed_memory() -> None:
    """Once something large is gone for good."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _in_words(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:,.1f} MB"


def require_memory(needed: float, at_hand: float, what: str, fix: str) -> None:
    if needed > at_hand:
        raise InputError(
            f"{what} needs at least {_in_words(needed)} of memory, and {_in_words(at_hand)} is at hand. {fix}"
        )
