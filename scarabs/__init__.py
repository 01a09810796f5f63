"""One trainer that runs the same job on a laptop and on a Ray cluster."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scarabs.commands.driver import train
    from scarabs.commands.sweep.driver import tune
    from scarabs.core.errors import InputError, TrainingError
    from scarabs.core.job import Job
    from scarabs.core.plugins import Callback, Task, register_callback, register_metric, register_reward, register_task
    from scarabs.core.result import Result
    from scarabs.estimators import Classifier, Regressor
    from scarabs.inference.comparison.driver import compare
    from scarabs.inference.predictor import load
    from scarabs.inference.reading import encoder
    from scarabs.models.custom.registration import register_model

# An idle OpenMP thread spins for milliseconds. If another program has one of the cores, it spins on the very core
# that the thread it waits for needs. The library reads this once, as torch is first imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")

__version__ = "0.3.0"
__all__ = [
    "Callback",
    "Classifier",
    "InputError",
    "Job",
    "Regressor",
    "Result",
    "Task",
    "TrainingError",
    "compare",
    "encoder",
    "load",
    "register_callback",
    "register_metric",
    "register_model",
    "register_reward",
    "register_task",
    "train",
    "tune",
]

# Imported on first use, so that `--help` does not wait for Arrow, torch or Ray.
_HOMES = {
    "Classifier": "scarabs.estimators",
    "Regressor": "scarabs.estimators",
    "InputError": "scarabs.core.errors",
    "Job": "scarabs.core.job",
    "Result": "scarabs.core.result",
    "TrainingError": "scarabs.core.errors",
    "compare": "scarabs.inference.comparison.driver",
    "encoder": "scarabs.inference.reading",
    "load": "scarabs.inference.predictor",
    "train": "scarabs.commands.driver",
    "tune": "scarabs.commands.sweep.driver",
    "register_model": "scarabs.models.custom.registration",
    **dict.fromkeys(
        ["Callback", "Task", "register_callback", "register_metric", "register_reward", "register_task"],
        "scarabs.core.plugins",
    ),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'scarabs' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
