"""`scarabs export --format gguf`: a language model with its tokenizer and chat template, as one file for llama.cpp."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from scarabs.core.console import say, warn
from scarabs.core.errors import InputError, counted, disk_errors, listed, optional
from scarabs.core.machine import return_freed_memory
from scarabs.core.node_copies import keeping_copies
from scarabs.core.storage import Place, refuse_file_as_folder, refuse_other_files
from scarabs.inference import gguf_model
from scarabs.inference.exporting import (
    checked_dtype,
    find_transformer,
    in_rotary_pairs,
    read_weight,
    refuse_overflow,
    unread_model,
)
from scarabs.inference.gguf_model import Weight
from scarabs.inference.gguf_tokenizer import describe_tokenizer, read_vocabulary
from scarabs.pretrained.causal.chats.messages import BadChat, Chat
from scarabs.pretrained.causal.chats.template import ANSWER, QUESTION
from scarabs.pretrained.causal.chats.turns import ChatWriter
from scarabs.pretrained.causal.prompts import Prompter
from scarabs.pretrained.heads import CAUSAL
from scarabs.training.model_folder import scratch_model

FILE = "model.gguf"
_F16_MAX = 65504.0
_LARGEST = {"f16": _F16_MAX, "q8_0": 127 * _F16_MAX, "bf16": 3.38e38, "f32": float("inf")}
_Q8_BLOCK = 32  # the values of a row that share a scale
_VALUES_AT_ONCE = 1 << 20


@keeping_copies()
def export_gguf(
    location: str, output: str, trusted: bool = False, dtype: str | None = None, original_base: bool = False
) -> Place:
    """`output` is a file that ends in .gguf, or a folder for one. Returns the file."""
    dtype = checked_dtype(dtype or "f16", "gguf", list(_LARGEST))
    target = Place.of(output)
    _check_output(target)
    gguf = optional("gguf")
    named = find_transformer(location, trusted, original_base)
    if named.head != CAUSAL:
        raise InputError(f"{location} is {named.head.what}, and the export to GGUF takes causal language models.")
    named.verify(with_weights=False)
    config = named.config({})
    gguf_model.check_config(location, config)
    if not named.has_tokenizer:
        raise InputError(f"{location} has no tokenizer. Save the model's tokenizer into that folder.")
    tokenizer = named.tokenizer()
    prompter = Prompter(ChatWriter(tokenizer), named.record().get("is_chat", bool(tokenizer.chat_template)))
    # An adapter's base gets a row for each token that was added.
    rows = max(config.vocab_size, len(tokenizer)) if named.adapted() else config.vocab_size
    vocabulary = read_vocabulary(location, tokenizer, rows, _sample_prompt(prompter))

    named.verify()
    model = unread_model(named)
    with disk_errors(target), _staging(target) as path:
        writer = gguf.GGUFWriter(path, gguf_model.ARCHITECTURES[config.model_type])
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        gguf_model.describe_model(writer, model.config)
        if named.record().get("format_version") != 1:  # such a model does not follow the settings of its base
            gguf_model.describe_sampling(writer, model)
        describe_tokenizer(writer, vocabulary, _further_stops(prompter, model))
        _write(writer, list(gguf_model.weights_of(model)), dtype)
    if (length := gguf_model.context_length(config)) < config.max_position_embeddings:
        say(f"llama.cpp has no sliding window for this model, so the file's context is {length:,} tokens.")
    for note in vocabulary.notes:
        say(note)
    return target if _is_file(target) else target / FILE


def _is_file(target: Place) -> bool:
    return target.name.lower().endswith(".gguf")


def _check_output(target: Place) -> None:
    if not _is_file(target):
        refuse_other_files(target, [FILE], "--output")
    elif target.is_folder():
        raise InputError(f"--output {target} is a folder. Choose another name for the file.")
    else:
        refuse_file_as_folder(target.parent, "--output")


@contextmanager
def _staging(target: Place) -> Iterator[Path]:
    """A local file to write, which appears at the target whole or not at all."""
    if not _is_file(target):
        with target.publishing(last=FILE) as folder:
            yield folder / FILE
        return
    with scratch_model(target.parent) as scratch:
        scratch.make_folder()
        yield Path(scratch.path, FILE)
        with Path(scratch.path, FILE).open("rb") as written:
            os.fsync(written.fileno())
        (scratch / FILE).link_to(target)


def _sample_prompt(prompter: Prompter) -> str | None:
    """None unless the model is one for chats."""
    if not (prompter.is_chat and prompter.tokenizer.chat_template):
        return None
    try:
        return prompter.writer.prompt(Chat([QUESTION, ANSWER, QUESTION]), thinks=False)
    except BadChat:
        return prompter.writer.template.sample(QUESTION) or None


def _further_stops(prompter: Prompter, model: Any) -> list[int]:
    """Beside the tokenizer's end token. The one that ends a turn comes first."""
    tokenizer = prompter.tokenizer
    stops = [number for number in prompter.stops(model) if number != tokenizer.eos_token_id]
    stops = [number for number in stops if number is not None and 0 <= number < model.config.vocab_size]
    if left_out := tokenizer.convert_ids_to_tokens(stops[2:]):
        warn(f"A GGUF file names three stop tokens at most. Give llama.cpp {listed(left_out)} as stop words.")
    return stops[:2]


def _type_of(weight: Weight, dtype: str) -> str:
    """llama.cpp takes vectors only in f32, and Q8_0 needs rows of whole blocks."""
    if weight.values.ndim == 1:
        return "f32"
    return "f16" if dtype == "q8_0" and weight.values.shape[1] % _Q8_BLOCK else dtype


def _write(writer: Any, weights: list[Weight], dtype: str) -> None:
    """One tensor at a time, which the model then loses, so that it is never whole in memory."""
    import gguf

    types = [_type_of(weight, dtype) for weight in weights]
    for weight, name in zip(weights, types, strict=True):
        kind = gguf.GGMLQuantizationType[name.upper()]
        shape = gguf.quant_shape_to_byte_shape(weight.values.shape, kind)
        writer.add_tensor_info(weight.name, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for weight, name in zip(weights, types, strict=True):
            writer.write_tensor_data(_converted(weight, name))
            weight.values.data = weight.values.new_empty(0)
            return_freed_memory()
    finally:
        writer.close()
    if dtype == "q8_0" and "f16" in types:
        say(f"Left in f16: {counted(types.count('f16'), 'weight')} whose rows are no multiple of {_Q8_BLOCK} long.")


def _converted(weight: Weight, dtype: str) -> np.ndarray:
    import gguf

    values, kind = read_weight(weight.values), gguf.GGMLQuantizationType[dtype.upper()]
    refuse_overflow(weight.name, values, _LARGEST[dtype], dtype)
    if weight.paired_within:
        values = in_rotary_pairs(values, weight.paired_within)
    rows = values.reshape(-1, values.shape[-1])
    converted = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, kind), np.uint8)
    step = max(_VALUES_AT_ONCE // rows.shape[1], 1)
    for start in range(0, len(rows), step):
        part = rows[start : start + step].float().contiguous().numpy()
        converted[start : start + step] = gguf.quantize(part, kind).view(np.uint8)
    return converted
