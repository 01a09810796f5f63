"""Copies of distant files on this node's disk. Its processes share each one, and the last of them removes it.

Whoever uses a copy holds a shared lock on its folder. The kernel frees that however the process ends, so what a killed
process left is removed with the next copy that is made or given up.
"""

import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

_AT_ONCE = 8  # files
_kept: ContextVar[ExitStack | None] = ContextVar("kept", default=None)


@contextmanager
def node_copy(key: str, names: Iterable[str], fetch: Callable[[str, Path], object]) -> Iterator[Path]:
    """A folder with these files, only to be read. Equal keys mean equal files. `fetch` must write atomically."""
    with _root() as root, ExitStack() as stack:
        stack.callback(_remove_unused, root)
        _remove_unused(root)
        folder = root / _folder_name(key)
        with _locked(root, fcntl.LOCK_EX):
            (files := folder / "files").mkdir(parents=True, exist_ok=True)
            stack.enter_context(_locked(folder, fcntl.LOCK_SH))
        with _locked(files, fcntl.LOCK_EX), ThreadPoolExecutor(_AT_ONCE) as pool:
            missing = [name for name in names if not (files / name).exists()]
            list(pool.map(fetch, missing, [files / name for name in missing]))
        yield files


def remove_copy(key: str) -> None:
    """Even if it is in use, by processes that are about to be killed."""
    with _root() as root, _locked(root, fcntl.LOCK_EX):
        shutil.rmtree(root / _folder_name(key), ignore_errors=True)


@contextmanager
def keeping_copies() -> Iterator[None]:
    """Within it, what is `kept` lasts to its end, and so is fetched once however often it is read."""
    with ExitStack() as stack:
        token = _kept.set(_kept.get() or stack)
        try:
            yield
        finally:
            _kept.reset(token)


@contextmanager
def kept(copy: AbstractContextManager[Path]) -> Iterator[Path]:
    with ExitStack() as own:
        yield (_kept.get() or own).enter_context(copy)


def _folder_name(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()[:24]


@contextmanager
def _root() -> Iterator[Path]:
    """Named after the host too, since locks on a network's disk may hold on one host alone."""
    shared = Path(tempfile.gettempdir(), f"scarabs-copies-{os.getuid()}-{os.uname().nodename}")
    if _can_share(shared):
        yield shared
        return
    with tempfile.TemporaryDirectory() as private:
        yield Path(private)


def _can_share(root: Path) -> bool:
    """Not if another user could have put files there, nor on a disk without locks."""
    try:
        with suppress(FileExistsError):
            root.mkdir(0o700)
        found = root.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
            return False
        with _locked(root, fcntl.LOCK_SH) as has_locks:
            return has_locks
    except OSError:
        return False


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[bool]:
    """Gives whether it got the lock."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        is_locked = False
        with suppress(OSError):
            fcntl.flock(descriptor, how)
            is_locked = True
        yield is_locked
    finally:
        os.close(descriptor)


def _remove_unused(root: Path) -> None:
    with suppress(FileNotFoundError), _locked(root, fcntl.LOCK_EX):
        for folder in root.iterdir():
            with _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_unused:
                if is_unused:
                    shutil.rmtree(folder, ignore_errors=True)
