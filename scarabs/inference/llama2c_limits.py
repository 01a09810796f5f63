"""Reading a model's config and tokenizer for llama2.c, and refusing what `run.c` would compute differently."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scarabs.core.errors import InputError, quoted
from scarabs.core.settings.tokenizer import FIXED_PIECES, SPACE
from scarabs.pretrained.tokenizer.pieces import MODEL_FILE, model_format

_ARCHITECTURES = {"llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM"}
_NEVER_MERGED = -1e30  # run.c joins two tokens only into one whose score is above -1e10
_NEW_MODEL = "Train a llama whose model.config leaves such settings at their defaults."
_NEW_TOKENIZER = "Train the model with a tokenizer from `scarabs tokenizer`."


def _refuse(folder: Path, reasons: list[str], fix: str) -> None:
    if reasons:
        raise InputError(f"llama2.c cannot run the model in {folder}: {'; '.join(reasons)}. {fix}")


def _damaged(path: Path, error: Exception) -> InputError:
    cause = " ".join(str(error).split()).rstrip(".")
    return InputError(f"Cannot read {path}: {cause}. Copy the whole folder again.")


def read_config(folder: Path) -> Any:
    path = folder / "config.json"
    try:
        kind = str(json.loads(path.read_bytes()).get("model_type"))
    except (OSError, ValueError, AttributeError) as error:
        raise _damaged(path, error) from None
    if kind not in _ARCHITECTURES:
        _refuse(folder, [f"its model_type is {quoted(kind)}, not llama"], "Train one with model.name=llama.")

    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # its validators raise classes of their own
        raise _damaged(path, error) from None
    _refuse(folder, list(_config_faults(config)), _NEW_MODEL)
    return config


def _config_faults(config: Any) -> Iterator[str]:
    if config.architectures and _ARCHITECTURES[config.model_type] not in config.architectures:
        yield f"it is a {config.architectures[0]}, not a {_ARCHITECTURES[config.model_type]}"
    if getattr(config, "auto_map", None):
        yield "it has code of its own (auto_map)"
    if getattr(config, "quantization_config", None):
        yield "its weights are quantized"
    for key in ("attention_bias", "mlp_bias"):
        if getattr(config, key, False):
            yield f"{key} is true, and the format has no biases"
    if config.hidden_act not in ("silu", "swish"):
        yield f"hidden_act is {quoted(config.hidden_act)}, not silu"
    if config.rms_norm_eps <= 0:
        yield f"rms_norm_eps is {config.rms_norm_eps}, not above 0"
    for key, fixed in {"rope_type": "default", "rope_theta": 10000, "partial_rotary_factor": 1}.items():
        if (given := config.rope_parameters.get(key, fixed)) != fixed:
            yield f"{key} is {quoted(given)}, not {fixed}"
    if config.head_dim * config.num_attention_heads != config.hidden_size or config.head_dim % 2:
        yield f"head_dim is {config.head_dim}, not an even hidden_size / num_attention_heads"
    if config.num_attention_heads % config.num_key_value_heads:
        yield "num_key_value_heads does not divide num_attention_heads"
    length = config.max_position_embeddings
    if (getattr(config, "sliding_window", None) or length) < length:
        yield f"sliding_window is {config.sliding_window}, and run.c attends to all {length} positions"
    if config.num_hidden_layers * length * config.num_key_value_heads * config.head_dim >= 2**31:
        yield f"max_position_embeddings is {length}, which overflows run.c's 32-bit index of keys and values"
    if config.vocab_size * config.hidden_size >= 2**31:
        yield "vocab_size * hidden_size overflows run.c's 32-bit index of embeddings"
    if config.bos_token_id not in (None, 1):
        yield f"bos_token_id is {config.bos_token_id}, not 1"
    if not {None, 2} & set(ends if isinstance(ends := config.eos_token_id, list) else [ends]):
        yield f"eos_token_id is {ends}, not 2"


def read_pieces(folder: Path, config: Any) -> list[tuple[bytes, float]]:
    """The text and the merge score of each of the model's ids."""
    path, model = folder / MODEL_FILE, model_format()()
    if not path.is_file():
        _refuse(folder, [f"it has no {MODEL_FILE}, and run.c has only SentencePiece's BPE"], _NEW_TOKENIZER)

    from google.protobuf.message import DecodeError

    try:
        model.ParseFromString(path.read_bytes())
    except (OSError, DecodeError) as error:
        raise _damaged(path, error) from None
    _refuse(folder, [f"its {MODEL_FILE} {fault}" for fault in _tokenizer_faults(model)], _NEW_TOKENIZER)
    names = dict(enumerate(piece.piece for piece in model.pieces))
    for name, number in _fast_ids(folder / "tokenizer.json").items():  # it alone has the tokens added later
        if names.setdefault(number, name) != name:
            reason = f"id {number} is {quoted(names[number])} in {MODEL_FILE}, but {quoted(name)} in tokenizer.json"
            _refuse(folder, [reason], f"Put the model's own {MODEL_FILE} there.")
    if max(names) >= config.vocab_size:
        reason = f"its tokenizer has {max(names) + 1} tokens, but vocab_size is {config.vocab_size}"
        _refuse(folder, [reason], "Put the model's own tokenizer there.")
    names |= {number: f"\n{names[number]}\n" for number in (1, 2)}  # run.c prints them, so they get a line
    scores = {number: piece.score for number, piece in enumerate(model.pieces) if piece.type == piece.NORMAL}
    return [
        (names.get(number, f"<unused {number}>").replace(SPACE, " ").encode(), scores.get(number, _NEVER_MERGED))
        for number in range(config.vocab_size)
    ]


def _tokenizer_faults(model: Any) -> Iterator[str]:
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    names = tuple(piece.piece for piece in model.pieces)
    if trainer.model_type != trainer.BPE:
        yield "is not a BPE model"
    if (trainer.unk_id, trainer.bos_id, trainer.eos_id) != (0, 1, 2):
        yield "does not have the unknown, begin and end tokens at ids 0, 1 and 2"
    if not trainer.byte_fallback or names[3 : len(FIXED_PIECES)] != FIXED_PIECES[3:]:
        yield "does not have the 256 bytes at ids 3 to 258"
    if not normalizer.add_dummy_prefix or trainer.treat_whitespace_as_suffix or SPACE not in names:
        yield "does not put a space before the text"
    if normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces:
        yield "normalizes the text"


def _fast_ids(path: Path) -> dict[str, int]:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_file(str(path)).get_vocab() if path.exists() else {}
    except Exception as error:  # tokenizers raises nothing narrower
        raise _damaged(path, error) from None
