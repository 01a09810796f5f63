"""The share of Frappe's default run that goes into saving a checkpoint each epoch."""

import time

from common import arguments, data_section, report, train

from scarabs.training.loop import Loop

saves: list[float] = []
save = Loop.save


def timed_save(loop: Loop) -> None:
    started = time.perf_counter()
    save(loop)
    saves.append(time.perf_counter() - started)


if __name__ == "__main__":
    Loop.save = timed_save
    data = data_section(arguments(__doc__, data=True).parse_args().data / "frappe")
    steps = train({"data": data, "train": {"epochs": 8}, "cluster": {"workers": 0}}).train_seconds
    row = [len(saves), f"{sum(saves):.2f}", f"{steps:.1f}", f"{sum(saves) / steps:.1%}"]
    report(["Saves", "Seconds saving", "Seconds in steps", "Added"], [row])
