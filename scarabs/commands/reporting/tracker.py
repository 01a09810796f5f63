"""MLflow. The driver follows `metrics.jsonl`, so workers need no credentials and no step waits for a server."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from scarabs.core.console import warn
from scarabs.core.errors import optional
from scarabs.core.location import Location
from scarabs.core.settings.base import flatten
from scarabs.training.plan import Plan

_SECONDS_BETWEEN_UPDATES, _LAST_WAIT_SECONDS = 5, 60
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "1",
}


def imported_mlflow() -> Any:
    for key, value in _DEFAULTS.items():
        os.environ.setdefault(key, value)
    mlflow = optional("mlflow")
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    return mlflow


class _Follower:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.mlflow, self.run = plan, imported_mlflow(), ""
        where = plan.job.train.mlflow
        self.uri = Location(where if isinstance(where, str) else self.mlflow.get_tracking_uri())
        self.sent: dict[str, int] = {}  # the last step of each metric
        self.status, self.has_ended = "FAILED", threading.Event()

    def follow(self) -> None:
        """What could not be sent is tried again at the next update."""
        has_warned = is_last = False
        while not is_last:
            is_last = self.has_ended.wait(_SECONDS_BETWEEN_UPDATES)
            try:
                self.run = self.run or self._open()
                self._send(is_last)
            except Exception as error:
                if is_last or not has_warned:
                    cause = self.uri.hidden_in(error).partition("\n")[0][:300]
                    warn(f"MLflow missed an update: {cause} The run is not affected.")
                has_warned = True

    def _open(self) -> str:
        """A continued run finds its earlier record."""
        plan = self.plan
        self.client = client = self.mlflow.MlflowClient(self.uri.with_secrets)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "scarabs")
        if not client.get_experiment_by_name(name):
            with suppress(self.mlflow.MlflowException):  # another trial came first
                client.create_experiment(name)
        experiment = client.get_experiment_by_name(name).experiment_id
        for run in client.search_runs([experiment], f"tags.scarabs_run = '{plan.run_id}'"):
            for key in run.data.metrics:
                self.sent[key] = max(point.step for point in client.get_metric_history(run.info.run_id, key))
            client.update_run(run.info.run_id, "RUNNING")
            return run.info.run_id
        run = client.create_run(experiment, tags={"scarabs_run": plan.run_id}, run_name=plan.folder.place.name)
        keys = {key: value for key, value in flatten(plan.job.to_dict()).items() if value not in (None, {}, [])}
        settings = [
            self.mlflow.entities.Param(_named(key), str(value)[:500])
            for key, value in keys.items()
            if not key.startswith("data.features.")
        ]
        client.log_batch(run.info.run_id, params=settings)
        return run.info.run_id

    def _send(self, is_last: bool) -> None:
        folder = self.plan.folder
        lines = folder.read_metrics() if folder.run_id() == self.plan.run_id else []  # not a run that this replaces
        if is_last and self.status == "FINISHED":
            report = folder.result.read_json()
            lines.append({"step": report["steps"], **{f"test_{key}": x for key, x in report.get("test", {}).items()}})
        points = [
            self.mlflow.entities.Metric(_named(key), value, int(time.time() * 1000), line["step"])
            for line in lines
            for key, value in line.items()
            if key not in ("step", "epoch") and value is not None and line["step"] > self.sent.get(_named(key), -1)
        ]
        if points:
            self.client.log_batch(self.run, points)
            self.sent |= {point.key: point.step for point in points}
        if is_last:
            self.client.set_terminated(self.run, self.status)


def _named(key: str) -> str:
    """MLflow takes few signs in a name."""
    return "".join(letter if letter.isalnum() or letter in "_-. " else "_" for letter in key)[:250]


@contextmanager
def tracked(plan: Plan) -> Iterator[None]:
    follower = _Follower(plan)
    thread = threading.Thread(target=follower.follow, daemon=True)
    thread.start()
    try:
        yield
        follower.status = "FINISHED"
    except KeyboardInterrupt:
        follower.status = "KILLED"
        raise
    finally:
        follower.has_ended.set()
        thread.join(_LAST_WAIT_SECONDS)
