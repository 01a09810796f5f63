"""`scarabs export --format merged`: a whole model in a chosen type, which needs neither peft nor a base."""

from typing import Any

from scarabs.core.checksums import CHECKSUMS_FILE, read_checksums, write_checksums
from scarabs.core.errors import InputError, disk_errors
from scarabs.core.machine import return_freed_memory
from scarabs.core.node_copies import keeping_copies
from scarabs.core.storage import Place, refuse_file_as_folder
from scarabs.inference.exporting import (
    TORCH_TYPES,
    checked_dtype,
    find_transformer,
    read_weight,
    refuse_overflow,
    stored_dtype,
    unread_model,
)
from scarabs.pretrained.heads import IMAGES
from scarabs.pretrained.named import ADAPTER_FILE, Named
from scarabs.pretrained.tokens import Tokens, is_tokenizer_file, processor_files
from scarabs.training.model_folder import PREPROCESSING_FILE, STATE_FILE, WEIGHTS_INDEX, own_files

_NOT_COPIED = (ADAPTER_FILE, CHECKSUMS_FILE, STATE_FILE, WEIGHTS_INDEX, "config.json")


@keeping_copies()
def export_merged(
    location: str, output: str, trusted: bool, dtype: str | None = None, original_base: bool = False
) -> str:
    """Returns the type of the weights, which by default is that of the adapter's base."""
    dtype = dtype and checked_dtype(dtype, "merged", list(TORCH_TYPES))
    target = Place.of(output)
    refuse_file_as_folder(target, "--output")
    if target.sizes():
        raise InputError(f"--output {target} holds files. Name a new or empty folder.")
    named = find_transformer(location, trusted, original_base)
    if not (dtype or named.adapted()):
        raise InputError(
            f"{location} has no adapter to fold in. A model trained without model.lora is whole already. "
            "To get it in another type, pass --dtype."
        )
    named.verify()

    from scarabs.models.loading import save_model
    from scarabs.pretrained.building import accept_generation_config

    model = unread_model(named)
    dtype = dtype or stored_dtype(named)
    _cast(model, dtype)
    accept_generation_config(model)
    with disk_errors(target), target.publishing(last="config.json") as staging:
        save_model(model, staging)
        _add_other_files(named, Place.of(staging))
    return dtype


def _cast(model: Any, dtype: str) -> None:
    """A weight at a time, so that the model is never whole in fp32. Those that transformers keeps in fp32 stay so."""
    import torch

    kind = getattr(torch, TORCH_TYPES[dtype])
    spared = [*(model._keep_in_fp32_modules_strict or ())]
    if dtype == "f16":
        spared += model._keep_in_fp32_modules or ()
    for name, parameter in model.named_parameters():
        values = read_weight(parameter)
        is_spared = any(f".{part}." in f".{name}." for part in spared)
        if values.is_floating_point() and values.dtype != kind and not is_spared:
            refuse_overflow(name, values, torch.finfo(kind).max, dtype)
            parameter.data = values.to(kind)
            del values
            return_freed_memory()
    for key in model.config.sub_configs:
        if part := getattr(model.config, key, None):
            part.dtype = kind


def _add_other_files(named: Named, staging: Place) -> None:
    if not named.record():  # another program's adapter may leave these to its base
        if named.has_tokenizer and named.head != IMAGES:
            Tokens(named.tokenizer(), []).save(staging)
        for name, content in processor_files(named).items():
            (staging / name).write_bytes(content)
    if not named.folder:
        return
    beside = {*own_files(named.folder), *filter(is_tokenizer_file, named.folder.sizes())}
    for name in beside.difference(_NOT_COPIED):
        if "/" in name or not name.endswith(".safetensors"):
            (named.folder / name).copy_to(staging / name)
    if named.on_original_base:  # so it may be quantised again
        (staging / PREPROCESSING_FILE).write_json(named.record() | {"quantize": None})
    if named.record():  # with checksums, another program's model would pass for one of scarabs
        inputs = (read_checksums(named.folder) or {}).get("inputs", [])
        write_checksums(staging, staging.sizes(), inputs=inputs)
