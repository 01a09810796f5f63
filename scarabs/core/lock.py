"""Keeps two live runs out of one folder, without leaving anything that would block the run after a killed one."""

import _thread
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import filelock

from scarabs.core.console import warn
from scarabs.core.errors import InputError
from scarabs.core.storage import Place

BEAT_SECONDS = 2.0
# A lease that does not change for this long belongs to a dead run. Watching it needs no agreement on the time.
SILENCE_SECONDS = 10.0


class InUse(InputError):
    """Another process holds the folder."""


def _in_use(folder: Place) -> InUse:
    return InUse(f"Another run is using {folder}. Wait for it or stop it, or choose another output_dir.")


@contextmanager
def locked(folder: Place) -> Iterator[None]:
    """A local folder is locked itself, so no file is left, and the kernel frees it however the process ends."""
    with ExitStack() as stack:
        needs_lease = True
        if folder.is_local:
            descriptor = os.open(folder.path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            with suppress(OSError):  # a file system without locks
                if not filelock.lock_descriptor(descriptor, blocking=False):
                    raise _in_use(folder)
                needs_lease = _is_on_network(folder)
        if needs_lease:
            stack.enter_context(_leased(folder))
        yield


@contextmanager
def in_turn(folder: Place, gives_up: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """`locked`, once it is free."""
    with ExitStack() as stack:
        while True:
            try:
                stack.enter_context(locked(folder))
                break
            except InUse:
                if gives_up():
                    raise
                time.sleep(0.5)
        yield


def _is_on_network(folder: Place) -> bool:
    """NFS and its kin keep the lock of a folder to one machine."""
    path = os.path.realpath(folder.path) + "/"
    try:
        with open("/proc/self/mounts") as file:
            mounts = [line.split()[1:3] for line in file]
    except OSError:
        return False
    above = [(len(point), kind) for point, kind in mounts if path.startswith(point.rstrip("/") + "/")]
    return max(above, default=(0, ""))[1].startswith(("nfs", "cifs", "smb", "lustre", "ceph", "fuse"))


@contextmanager
def _leased(folder: Place) -> Iterator[None]:
    """A file that its owner keeps rewriting. filelock's own leases need a file system, and a bucket is none."""
    lease, owner = folder / ".lease", uuid.uuid4().hex

    def read() -> bytes | None:
        try:
            return lease.read_bytes()
        except FileNotFoundError:
            return None

    found, deadline = read(), time.monotonic() + SILENCE_SECONDS
    while found and time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 4)
        if (latest := read()) and latest != found:
            raise _in_use(folder)
        found = latest
    lease.write_bytes(f"{owner} 0".encode())
    time.sleep(BEAT_SECONDS / 2)  # of two runs that start together, the later writer wins
    if not (read() or b"").startswith(owner.encode()):
        raise _in_use(folder)
    is_over = threading.Event()

    def is_mine() -> bool:
        return (read() or owner.encode()).startswith(owner.encode())

    def beat() -> None:
        while not is_over.wait(BEAT_SECONDS):
            with suppress(OSError):
                if not is_mine():
                    warn(f"This run stalled, and another has taken {folder} over.")
                    return _thread.interrupt_main(signal.SIGTERM)
                lease.write_bytes(f"{owner} {time.monotonic()}".encode())

    heartbeat = threading.Thread(target=beat, daemon=True)
    heartbeat.start()
    try:
        yield
    finally:
        is_over.set()
        heartbeat.join()
        with suppress(OSError):
            if is_mine():
                lease.remove()
