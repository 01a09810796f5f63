"""The shares of Frappe's default run that go into checkpoints, checksums and the proof of the model."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from common import arguments, data_section, report, train

from scarabs.core import checksums
from scarabs.data import cache
from scarabs.training import delivery
from scarabs.training.loop import Loop

seconds: Counter[str] = Counter()


def time_calls(part: str, owner: Any, name: str) -> None:
    real: Callable[..., Any] = getattr(owner, name)

    def timed(*arguments: Any, **options: Any) -> Any:
        started = time.perf_counter()
        try:
            return real(*arguments, **options)
        finally:
            seconds[part] += time.perf_counter() - started

    setattr(owner, name, timed)


if __name__ == "__main__":
    time_calls("Saving checkpoints", Loop, "save")
    for owner, name in (checksums, "file_checksum"), (checksums, "checksum"), (cache, "xxh3_64_intdigest"):
        time_calls("Checksums", owner, name)
    time_calls("The proof", Loop, "score_sample")
    time_calls("The proof", delivery, "prove")
    data = data_section(arguments(__doc__, data=True).parse_args().data / "frappe")
    started = time.perf_counter()
    train({"data": data, "cluster": {"workers": 0}})
    whole = time.perf_counter() - started
    rows = [[part, f"{spent:.2f}", f"{spent / whole:.1%}"] for part, spent in seconds.items()]
    report(["Part", "Seconds", "Of the run"], [*rows, ["The run", f"{whole:.1f}", ""]])
