"""Weights from an earlier model whose vocabularies may be smaller, or larger."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from scarabs.core.errors import InputError
from scarabs.core.storage import Place
from scarabs.nova.encoder import Encoder
from scarabs.nova.models.base import NovaModel, read_weights

_TABLE = "net.embedding.table.weight"


def _outline(encoder: Encoder) -> list[object]:
    """Whatever decides the meaning of the weights, but for the vocabularies."""
    rule = {"target", "name", "minv", "maxv", "sep"}
    return [(own.name, own.table, own.grows, own.feature.model_dump(include=rule)) for own in encoder.columns]


def inherit(
    model: NovaModel,
    earlier: Encoder,
    folder: Place,
    resized: Callable[[str, torch.Size, torch.Size], None] = lambda name, before, now: None,
) -> Callable[[str, Tensor], Tensor]:
    """A key keeps its row, and a new key the one that it was made with. Returns the same for an optimizer's state."""
    encoder = model.encoder
    if encoder.old != earlier.old or _outline(encoder) != _outline(earlier):
        raise InputError(
            f"The model in {folder} has other features, or encodes them in another way. To go on from it, start "
            f"from {folder / 'config.json'}."
        )
    origins, weights = encoder.origins(earlier), read_weights(folder)
    for name, own in model.views().items():
        table, before = model.table_of(name), weights.get(name)
        # A weight that does not fit is left for the strict load to name.
        if table and before is not None and before.shape == (earlier.tables[table], *own.shape[1:]):
            weights[name] = _moved(before, origins[table], own.cpu())
            if before.shape != own.shape:
                resized(name, before.shape, own.shape)
    model.load_state_dict(weights, source=folder)

    starts = np.cumsum([1, *earlier.tables.values()])
    fused = np.concatenate(
        [[0], *(np.where(own < 0, -1, own + at) for own, at in zip(origins.values(), starts, strict=False))]
    )

    def carry(name: str, moment: Tensor) -> Tensor:
        return _moved(moment, fused, moment.new_zeros(1)) if name == _TABLE and moment.ndim else moment

    return carry


def _moved(before: Tensor, origins: np.ndarray, fresh: Tensor) -> Tensor:
    rows = torch.from_numpy(origins)
    return torch.where(rows[:, None] < 0, fresh, before[rows])
