"""Sends Ray's own chatter to a file."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from scarabs.core.storage import Place

_LOGGERS = ("ray", "ray.data", "ray.train", "ray.tune", "ray.serve")


class RayLog:
    """Kept aside until training starts, so that a refused job leaves its folder as it was."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("w+", encoding="utf-8")  # noqa: SIM115
        self._handler = logging.StreamHandler(self._file)
        self._handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        self._handler.setLevel(logging.INFO)
        self.place: Place | None = None

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Each Ray library sets its logger up when it is imported, so call this after the import."""
        before = {logger: (logger.handlers, logger.propagate) for logger in map(logging.getLogger, _LOGGERS)}
        for logger in before:
            logger.handlers, logger.propagate = [self._handler], False
        try:
            yield
        finally:
            for logger, (handlers, propagate) in before.items():
                logger.handlers, logger.propagate = handlers, propagate

    def keep_at(self, place: Place) -> None:
        self.place = place
        self._earlier = place.read_bytes() if place.exists() else b""
        self.flush()

    def flush(self) -> None:
        if self.place:
            self._handler.acquire()
            self._file.seek(0)
            text = self._file.read()
            self._handler.release()
            with suppress(OSError):  # a full disk is reported by the run itself
                self.place.write_bytes(self._earlier + text.encode())

    def close(self) -> None:
        self._file.close()
