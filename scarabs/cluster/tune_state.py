"""Keeps Ray Tune from storing its own state. Like `workarounds`, this reaches into Ray's internals."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from ray.tune.execution.tune_controller import TuneController
from ray.tune.impl.tuner_internal import TunerInternal


@contextmanager
def without_tune_state() -> Iterator[None]:
    """Tune would pickle the job, with the secrets of its URIs, into the sweep's folder. Nothing reads that back."""
    with (
        patch.object(TunerInternal, "__getstate__", lambda self: {}),
        patch.object(TuneController, "save_to_dir", lambda self: None),
    ):
        yield
