"""Keeps two live runs out of one folder, without leaving anything that a killed run would have to clean up."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from scarabs.errors import InputError
from scarabs.storage import Place


def _in_use(folder: Place) -> InputError:
    return InputError(f"Another run is using {folder}. Wait for it or stop it, or choose another output_dir.")


@contextmanager
def locked(folder: Place) -> Iterator[None]:
    """The kernel releases the lock when its process ends, however it ends."""
    descriptor = os.open(folder.path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(folder) from None
        yield
    finally:
        os.close(descriptor)
