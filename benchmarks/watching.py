"""The CPU time and peak memory of a process and of all that it starts.

Nothing waits for most of Ray's processes, so they are sampled while they run, five times a second.
"""

import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

DRIVER = "the driver"
ANY_RAY_WORKER = "ray::"


class Usage:
    """Peaks are kept by a process's title, which for a worker of Ray names its task or actor."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._cpu_seconds: dict[int, float] = {}
        self._resident, self._private = Counter[str](), Counter[str]()

    def sample(self, driver: psutil.Process) -> None:
        children = []
        with suppress(psutil.Error):
            children = driver.children(recursive=True)
        for process in [driver, *children]:
            with suppress(psutil.Error):
                title = DRIVER if process is driver else " ".join(process.cmdline())
                memory = process.memory_info()
                self._resident[title] = max(self._resident[title], memory.rss)
                self._private[title] = max(self._private[title], memory.rss - getattr(memory, "shared", 0))
                self._cpu_seconds[process.pid] = sum(process.cpu_times()[:2])

    @property
    def cpu_seconds(self) -> float:
        return sum(self._cpu_seconds.values())

    def peak_megabytes(self, *titles: str, private: bool = False) -> str:
        """Of any one process whose title begins so. Pages of a mapped file are not private."""
        peaks = self._private if private else self._resident
        sizes = [size for title, size in peaks.items() if title.startswith(titles)]
        return f"{max(sizes) / 1e6:,.0f}" if sizes else "not seen"

    def cells(self) -> list[str]:
        """Seconds, CPU seconds, and the peak MB of the driver and of any worker of Ray."""
        peaks = self.peak_megabytes(DRIVER), self.peak_megabytes(ANY_RAY_WORKER)
        return [f"{self.seconds:.0f}", f"{self.cpu_seconds:.0f}", *peaks]


@contextmanager
def watching(driver: psutil.Process) -> Iterator[Usage]:
    usage, has_ended, started = Usage(), threading.Event(), time.perf_counter()

    def watch() -> None:
        while not has_ended.wait(0.2):
            usage.sample(driver)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield usage
    finally:
        usage.seconds = time.perf_counter() - started
        has_ended.set()
        watcher.join()


def watched(*arguments: object) -> tuple[str, Usage]:
    """Runs Python. Returns what it printed, and what it used."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        driver = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=output, stderr=errors)
        with watching(psutil.Process(driver.pid)) as usage:
            driver.wait()
        output.seek(0)
        errors.seek(0)
        if driver.returncode:
            sys.exit(f"This failed: {arguments}\n{errors.read()}")
        return output.read(), usage
