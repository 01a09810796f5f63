"""A run's curves, in `metrics.jsonl` and for TensorBoard."""

import json
import math
import tempfile
import time
from contextlib import suppress
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from scarabs.core.storage import Place
from scarabs.training.run_folder import RunFolder


class History:
    def __init__(self, folder: RunFolder, from_step: int) -> None:
        """Lines past `from_step` were lost with the steps that they describe, and will be written again."""
        self.folder = folder
        self._lines = [json.dumps(line).encode() + b"\n" for line in folder.read_metrics() if line["step"] <= from_step]
        folder.metrics.write_bytes(b"".join(self._lines))
        # An object store cannot append, so files are kept here and uploaded with each checkpoint.
        self._staging = None if folder.place.is_local else tempfile.TemporaryDirectory()
        self._events = Place.of(self._staging.name) if self._staging else folder.tensorboard
        self._events.make_folder()
        # Not `SummaryWriter`, whose thread would die on a full disk and leave the run waiting for it.
        self._board = EventsWriter((self._events / "events").path)
        self._add_event(from_step + 1, session_log=SessionLog(status=SessionLog.START))  # hides the lost steps

    def _add_event(self, step: int, **content: Any) -> None:
        self._board.write_event(Event(wall_time=time.time(), step=step, **content))
        self._board.flush()

    def add(self, step: int, epoch: float, split: str, values: dict[str, Any]) -> None:
        values = {name: value if value is None or math.isfinite(value) else None for name, value in values.items()}
        prefix = "" if split == "train" else f"{split}_"
        line = {"step": step, "epoch": round(epoch, 4), **{prefix + name: value for name, value in values.items()}}
        self._lines.append(json.dumps(line).encode() + b"\n")
        if not self._staging:
            with open(self.folder.metrics.path, "ab") as file:
                file.write(self._lines[-1])
        shown = {f"{split}/{name}": value for name, value in values.items() if value is not None and name != "rows"}
        self._add_event(step, summary=Summary(value=[{"tag": tag, "simple_value": x} for tag, x in shown.items()]))

    def upload(self) -> None:
        if self._staging:
            self.folder.metrics.write_bytes(b"".join(self._lines))
            for file in self._events.children():
                file.copy_to(self.folder.tensorboard / file.name)

    def close(self) -> None:
        with suppress(OSError):  # a finished run has uploaded everything with its last checkpoint
            self._board.close()
            self.upload()
