"""A Llama as the `model.bin` and `tokenizer.bin` that llama2.c's `run` reads."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scarabs.core.checksums import verify
from scarabs.core.errors import InputError, disk_errors
from scarabs.core.storage import Place, refuse_other_files
from scarabs.inference.exporting import in_rotary_pairs
from scarabs.inference.llama2c_limits import read_config, read_pieces

if TYPE_CHECKING:
    import torch

FILES = ("model.bin", "tokenizer.bin")
_EPSILON = 1e-5  # of run.c's RMSNorm


def export_llama2c(location: str, output: str) -> None:
    target = Place.of(output)
    refuse_other_files(target, FILES, "--output")
    with _find_model(Place.of(location)).on_disk() as folder:
        config = read_config(folder)
        pieces = read_pieces(folder, config)
        if not any(folder.glob("*.safetensors")):
            raise InputError(
                f"{location} has no model.safetensors, and pickled weights are not read. Load the model in "
                "transformers, and save it with save_pretrained."
            )

        from transformers import AutoModelForCausalLM

        from scarabs.models.loading import load_whole

        model = load_whole(AutoModelForCausalLM, folder).requires_grad_(False)
        with disk_errors(target), target.publishing(last="model.bin") as staging:
            _write_model(model, staging / "model.bin")
            _write_tokenizer(pieces, staging / "tokenizer.bin")


def _find_model(place: Place) -> Place:
    for folder in (place, place / "model"):
        if not folder.is_folder():
            break
        if (folder / "adapter_config.json").exists():
            raise InputError(
                f"{folder} holds a LoRA adapter, and llama2.c reads only whole weights. Fold it in with "
                "--format merged, then export that."
            )
        if (folder / "config.json").exists():
            verify(folder)
            return folder
    problem = "has no config.json" if place.exists() else "does not exist"
    raise InputError(f"{place} {problem}. Name the folder of a transformers model, or of a finished run.")


def _write_model(model: Any, path: Path) -> None:
    config = model.config
    is_tied = model.lm_head.weight.equal(model.model.embed_tokens.weight)
    sizes = (
        config.hidden_size,
        config.intermediate_size,
        config.num_hidden_layers,
        config.num_attention_heads,
        config.num_key_value_heads,
        config.vocab_size if is_tied else -config.vocab_size,
        config.max_position_embeddings,
    )
    with path.open("wb") as file:
        file.write(struct.pack("<7i", *sizes))
        for tensor in _tensors(model, is_tied):
            file.write(tensor.float().contiguous().numpy().astype("<f4", copy=False).data)


def _tensors(model: Any, is_tied: bool) -> Iterator["torch.Tensor"]:
    """In the file's order: each kind of weight for all layers, then the next kind."""
    import torch

    config, body = model.config, model.model
    head_size = config.hidden_size // config.num_attention_heads
    # RMSNorm(c * x) with epsilon c^2 * e equals RMSNorm(x) with e. So scaling all that is added to the residual
    # stream turns the model's epsilon into run.c's.
    scale = math.sqrt(_EPSILON / config.rms_norm_eps)

    def of_layers(name: str) -> Iterator[torch.Tensor]:
        return (layer.get_submodule(name).weight.float() for layer in body.layers)

    yield body.embed_tokens.weight.float() * scale
    yield from of_layers("input_layernorm")
    yield from (in_rotary_pairs(weight, head_size) for weight in of_layers("self_attn.q_proj"))
    yield from (in_rotary_pairs(weight, head_size) for weight in of_layers("self_attn.k_proj"))
    yield from of_layers("self_attn.v_proj")
    yield from (weight * scale for weight in of_layers("self_attn.o_proj"))
    yield from of_layers("post_attention_layernorm")
    yield from of_layers("mlp.gate_proj")
    yield from (weight * scale for weight in of_layers("mlp.down_proj"))
    yield from of_layers("mlp.up_proj")
    yield body.norm.weight.float() / (scale if is_tied else 1)  # a tied head has the embedding's scale
    # run.c skips these two tables, but some of its ports read them.
    angles = torch.outer(torch.arange(config.max_position_embeddings).float(), body.rotary_emb.inv_freq.float())
    yield from (angles.cos(), angles.sin())
    if not is_tied:
        yield model.lm_head.weight


def _write_tokenizer(pieces: list[tuple[bytes, float]], path: Path) -> None:
    entries = (struct.pack("<fi", score, len(text)) + text for text, score in pieces)
    path.write_bytes(struct.pack("<i", max(len(text) for text, _ in pieces)) + b"".join(entries))
