"""Where the loop's news goes. The first worker writes and reports; the others hold the silent base class."""

import time
from typing import Any

from scarabs.training.history import History
from scarabs.training.plan import Channel, Plan
from scarabs.training.progress import Progress


class Recorder:
    def stepped(self, progress: Progress) -> None:
        pass

    def log(self, progress: Progress, line: dict[str, float]) -> None:
        pass

    def validated(self, progress: Progress, metrics: dict[str, Any]) -> None:
        pass

    def upload(self) -> None:
        pass

    def close(self) -> None:
        pass


class WritingRecorder(Recorder):
    def __init__(self, plan: Plan, channel: Channel, from_step: int) -> None:
        self.channel, self.steps_per_epoch = channel, plan.order.steps_per_epoch
        self.history = History(plan.folder, from_step)
        self._loss, self._shown_at = float("nan"), 0.0
        self._reward: float | None = None

    def stepped(self, progress: Progress) -> None:
        if time.monotonic() - self._shown_at > 0.1:
            self._shown_at = time.monotonic()
            loss = progress.loss_sum / progress.loss_terms if progress.loss_terms else self._loss
            # Where answers are sampled, the loss is near zero whatever the model has learnt.
            shown = ("loss", loss) if self._reward is None else ("reward", self._reward)
            self.channel.send(
                "stepped", step=progress.step, shown=shown, rate=progress.examples / progress.train_seconds
            )

    def log(self, progress: Progress, line: dict[str, float]) -> None:
        self._loss, self._reward = line["loss"], line.get("reward")
        self.history.add(progress.step, progress.step / self.steps_per_epoch, "train", line)

    def validated(self, progress: Progress, metrics: dict[str, Any]) -> None:
        epoch, is_best = progress.step / self.steps_per_epoch, progress.best_step == progress.step
        self.history.add(progress.step, epoch, "valid", metrics)
        self.channel.send("validated", step=progress.step, epoch=epoch, metrics=metrics, is_best=is_best)

    def upload(self) -> None:
        self.history.upload()

    def close(self) -> None:
        self.history.close()
