"""Taking users' registered code to Ray's workers, which may have neither its files nor its notebook.

The driver's access to the hub travels with it.
"""

import pickle
import sys
from collections.abc import Collection
from types import ModuleType
from typing import Any

from ray import cloudpickle

from scarabs.cluster.hub_access import HubAccess
from scarabs.core import plugins
from scarabs.core.errors import InputError
from scarabs.core.job import Job


def send_by_value() -> None:
    for name in plugins.own_modules():
        cloudpickle.register_pickle_by_value(sys.modules[name])


def bundle(job: Job) -> bytes:
    return _pickled(
        {name: task for name, task in plugins.TASKS.items() if name == job.task},
        plugins.MODELS if job.needs_code or job.starts_from_folder else {},
        plugins.metrics_among(job.train.metrics),
        {name: reward for name, reward in plugins.REWARDS.items() if name in job.train.rewards},
        {name: plugins.CALLBACKS[name] for name in job.train.callbacks},
    )


def bundle_for_model(needs_code: Collection[str], rewards: Collection[str] = ()) -> bytes:
    send_by_value()
    used = ({name: own[name] for name in needs_code if name in own} for own in (plugins.TASKS, plugins.MODELS))
    return _pickled(*used, {}, {name: plugins.REWARDS[name] for name in rewards if name in plugins.REWARDS}, {})


def _pickled(*used: Any) -> bytes:
    try:
        return cloudpickle.dumps((HubAccess(), plugins.IMPORTED, *used))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(
            f"Your registered code cannot be sent to the workers: {error}. Create that object inside a method."
        ) from None


def install(bundled: bytes) -> None:
    hub, files, tasks, models, metrics, rewards, callbacks = pickle.loads(bundled)  # from the driver, never a file
    hub.install()
    plugins.IMPORTED.update(files)
    plugins.TASKS.update(tasks)
    plugins.METRICS.update(metrics)
    plugins.REWARDS.update(rewards)
    plugins.CALLBACKS.update(callbacks)
    for name, (model, settings) in models.items():
        from scarabs.models.custom.registration import register_model

        sys.modules.setdefault(model.__module__, ModuleType(model.__module__))  # transformers looks there
        register_model(name, **settings)(model)
