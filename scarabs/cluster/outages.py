"""Outlasting an object store that fails for a while. Arrow repeats a request only for a few seconds."""

import re
import time
from collections.abc import Callable
from typing import TypeVar

from scarabs.core.console import warn
from scarabs.core.signals import Interrupted, StopRequest

T = TypeVar("T")

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 5, 60
# Arrow raises a plain OSError for all of them, and for a denied request too.
_PASSING = re.compile(
    r"AWS Error (NETWORK_CONNECTION|SLOW_DOWN|THROTTLING|INTERNAL_FAILURE|SERVICE_UNAVAILABLE|REQUEST_TIMEOUT)"
    r"|AWS Error UNKNOWN \(HTTP status (408|429|5\d\d)\)"
    r"|google::cloud::Status\((UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|INTERNAL)"
)


def outage_behind(error: BaseException | None) -> str | None:
    """The store's complaint, if this error or one that led to it is likely to pass."""
    while error:
        if found := _PASSING.search(str(error)):
            return found[0]
        error = error.__context__
    return None


def outlasting_outages(run: Callable[[], T], most_restarts: int, stop: StopRequest) -> T:
    """`run` must continue where it stopped when it is called again."""
    for restarts in range(most_restarts):
        try:
            return run()
        except Exception as error:
            if not (outage := outage_behind(error)):
                raise
        pause = min(FIRST_PAUSE_SECONDS * 2**restarts, LONGEST_PAUSE_SECONDS)
        warn(f"The object store failed with {outage}. Trying again in {pause:g} s.")
        deadline = time.monotonic() + pause
        while time.monotonic() < deadline and stop.signal_number is None:
            time.sleep(0.1)
        if stop.signal_number is not None:
            raise Interrupted(stop.signal_number)
    return run()
