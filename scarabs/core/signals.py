"""Ctrl-C and SIGTERM as a request to save and stop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int = signal.SIGINT, saved_step: int | None = None) -> None:
        super().__init__(signal_number, saved_step)
        self.signal_number, self.saved_step = int(signal_number), saved_step


class StopRequest:
    """A signal raises at once, except that during training it waits for a checkpoint."""

    def __init__(self) -> None:
        self.can_wait = False
        self.signal_number: int | None = None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.signal_number is None:
            self.signal_number, self._first_at = number, time.monotonic()
        # Launchers pass on signals that their children have had already, so only a later Ctrl-C insists.
        insists = number == signal.SIGINT and time.monotonic() - self._first_at > 0.5
        if insists or not self.can_wait:
            raise Interrupted(number)

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
