"""Finding and opening any model: one of scarabs, or another program's causal language model or text classifier."""

import os
import re
from dataclasses import replace

from scarabs.core.checksums import CHECKSUMS_FILE
from scarabs.core.errors import InputError
from scarabs.core.job import is_path
from scarabs.core.job_paths import located
from scarabs.core.storage import Place
from scarabs.pretrained.heads import TEXTS
from scarabs.pretrained.named import ADAPTER_FILE, Named, explained
from scarabs.training.model_folder import PREPROCESSING_FILE
from scarabs.training.tasks.loading import find_model, is_in_old_format, load_task
from scarabs.training.tasks.task import Task

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Without the pickles and other copies of the weights that a repository may hold.
_HUB_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "*.parquet", "*model*.safetensors"]
_HUB_EXPORTS = ["original/*", "onnx/*", "openvino/*", "coreml/*"]


def find_any_model(location: str | os.PathLike[str]) -> Place:
    """As `find_model`, but also another program's folder, or a hub id, whose files are then downloaded."""
    name = os.fspath(location)
    if _HUB_ID.fullmatch(name) and not is_path(located(name)):
        return find_any_model(_downloaded(name))
    folder = Place.of(location)
    return folder if _is_foreign(folder) else find_model(location)


def open_task(folder: Place, is_trusted: bool) -> Task:
    """`is_trusted` lets the model's own code run, which its config and tokenizer may need already."""
    if not _is_foreign(folder):
        return load_task(folder)
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    from scarabs.inference.foreign_tasks import foreign_classifier, foreign_language_model

    named = Named(str(folder), is_trusted)
    named.require_weights()
    if _classifies_text(named):
        return foreign_classifier(replace(named, head=TEXTS))
    config = named.config({})
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_encoder or config.is_encoder_decoder:
        raise InputError(
            f"{folder} has no {PREPROCESSING_FILE}, so it is not a scarabs model, and it is neither a causal language "
            "model nor a text classifier. Train it first, as a job's model.name."
        )
    return foreign_language_model(named)


def _is_foreign(folder: Place) -> bool:
    is_ours = any((folder / name).exists() for name in (PREPROCESSING_FILE, CHECKSUMS_FILE))
    if is_ours or not folder.is_folder() or is_in_old_format(folder):
        return False
    if (folder / ADAPTER_FILE).exists():
        return True
    # A model for tables that has lost its preprocessing has a config too.
    return (folder / "config.json").exists() and Named(str(folder)).has_tokenizer


def _classifies_text(named: Named) -> bool:
    with explained(f"the model {named.name}"):
        if file := named.file(ADAPTER_FILE):
            return file.read_json().get("task_type") == TEXTS.peft_type
        classes = (Place.of(named.name) / "config.json").read_json().get("architectures") or ()
    return any(name.endswith("ForSequenceClassification") for name in classes)


def _downloaded(name: str) -> str:
    from huggingface_hub import snapshot_download

    Named(name).refuse_pickled_on_hub()
    with explained(f"{name}, which is no folder, from the hub", "Check its name"):
        return snapshot_download(name, allow_patterns=_HUB_FILES, ignore_patterns=_HUB_EXPORTS)
