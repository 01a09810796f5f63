"""Hooks keep a model alive long after its last use, and no run is to hold two large ones."""

from torch import nn

from scarabs.core.machine import return_freed_memory
from scarabs.training.engines.engine import Engine
from scarabs.training.engines.shapes import whole_size

LARGE_FROM_WEIGHTS = 20_000_000


def free_engine(engine: Engine) -> None:
    engine.close()
    free_model(engine.model)


def free_model(model: nn.Module) -> None:
    """Under ZeRO-3, a parameter is empty, and this worker's shard is kept beside it."""
    parameters = list(model.parameters())
    if sum(whole_size(parameter) for parameter in parameters) <= LARGE_FROM_WEIGHTS:
        return
    for parameter in parameters:
        for held in parameter, getattr(parameter, "ds_tensor", parameter):
            held.data, held.grad = held.data.new_empty(0), None
    return_freed_memory()
