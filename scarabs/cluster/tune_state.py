"""Keeps Ray Tune from storing its own state. Like `workarounds`, this reaches into Ray's internals."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from ray.tune.execution.tune_controller import TuneController
from ray.tune.impl.tuner_internal import TunerInternal


def _save_no_trials(controller: TuneController) -> None:
    """Tune looks for this file when the search ends."""
    folder = Path(controller._storage.experiment_driver_staging_path)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / controller.experiment_state_file_name).write_text('{"trial_data": []}')


@contextmanager
def without_tune_state() -> Iterator[None]:
    """Tune would pickle the job, with the secrets of its URIs, into the sweep's folder. Nothing reads that back."""
    with (
        patch.object(TunerInternal, "__getstate__", lambda self: {}),
        patch.object(TuneController, "save_to_dir", _save_no_trials),
    ):
        yield
