"""An adapter's base as the job changed it: with another config, more tokens or an earlier adapter folded in.

peft puts an adapter on whatever adapter_config.json names, and knows nothing of such changes. So the run writes that
model out for peft. scarabs itself repeats the changes on the original, and never reads this folder.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from scarabs.core import checksums
from scarabs.core.storage import Place
from scarabs.models.loading import save_model
from scarabs.pretrained.frozen import with_updates
from scarabs.pretrained.kept import link_or_copy
from scarabs.pretrained.named import Named
from scarabs.training.model_folder import WEIGHTS_INDEX


def write_changed_base(
    model: Any, same_weights: Named | None, folder: Place, add: Callable[[Place], object], dtype: torch.dtype | None
) -> None:
    """`same_weights` has the model's weights, if they are unchanged. `add` writes the tokenizer and the like.

    A draft's matrices are rounded to any `dtype` where an earlier adapter changes them.
    """
    is_first_worker = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    is_whole = (folder / checksums.CHECKSUMS_FILE).exists() and not checksums.damaged_file(folder, with_weights=False)
    if is_whole or not is_first_worker:
        return
    with folder.publishing(last=checksums.CHECKSUMS_FILE) as staging:
        new = Place.of(staging)
        if same_weights:
            _save_with_links(model, same_weights, staging)
        else:
            save_model(model, staging, _compact_weights(model, dtype))
        add(new)
        checksums.write_checksums(new, new.sizes())


def _save_with_links(model: Any, source: Named, folder: Path) -> None:
    with source.located(with_weights=True) as location:
        for file in replace(source, name=location).shards():
            link_or_copy(file, Place.of(folder) / file.name)
    if index := source.file(WEIGHTS_INDEX):
        index.copy_to(Place.of(folder) / WEIGHTS_INDEX)
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)


def _compact_weights(model: Any, dtype: torch.dtype | None) -> dict[str, Tensor]:
    """In bf16 wherever that loses nothing, as in most of a base that was published so. Tied weights stay one."""
    state, compact = model.state_dict(keep_vars=True), dict[int, Tensor]()
    for tensor in state.values():
        values = with_updates(tensor, dtype)
        is_exact = values.dtype == torch.float32 and torch.equal(values.bfloat16().float(), values)
        compact[id(tensor)] = values.bfloat16() if is_exact else values
    return {name: compact[id(tensor)] for name, tensor in state.items()}
