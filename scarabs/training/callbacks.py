"""Calling users' callbacks from the loop."""

import json
from collections.abc import Sequence
from typing import Any

from scarabs.core import plugins
from scarabs.core.errors import InputError
from scarabs.training.engines.engine import Engine
from scarabs.training.progress import Progress


class Callbacks:
    def __init__(self, names: Sequence[str], engine: Engine, progress: Progress, output_dir: str) -> None:
        self.engine, self.progress, self.output_dir = engine, progress, output_dir
        self.callbacks = {name: plugins.CALLBACKS[name]() for name in names}

    def call(self, event: str, *details: dict[str, Any]) -> None:
        """Every worker calls them, so that what they do to the model is done to every copy."""
        progress, world = self.progress, self.engine.world
        for name, callback in self.callbacks.items():
            state = progress.callbacks.setdefault(name, {})
            run = plugins.Run(progress.step, self.engine.model, world.is_first, self.output_dir, state)
            with self.engine.running_model():
                getattr(callback, event)(run, *map(dict, details))
            try:
                progress.callbacks[name] = json.loads(json.dumps(run.state))  # as a continued run would find it
            except (TypeError, ValueError) as error:
                raise InputError(f"The state of the callback {name} cannot be saved: {error}. Keep it JSON.") from None
            progress.stopped_early |= world.is_true_anywhere(run.is_stopping)
