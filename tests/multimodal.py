"""Tiny checkpoints of models that take images too, with their processor's files."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.language import CHATML, GROUPED, tokenizer

TEXT = GROUPED | {
    "head_dim": 8,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": 0,
    "pad_token_id": None,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = VISION | {"image_size": 8, "patch_size": 4}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "patch_size": 2}
QWEN_VISION |= {"out_hidden_size": 32, "num_position_embeddings": 16}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
LINEAR = {f"linear_{key}_head_dim": 8 for key in ("key", "value")} | {"linear_num_key_heads": 2}
LINEAR |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
EXPERTS = {"num_local_experts": 2, "intermediate_size_mlp": 48, "attention_chunk_size": 64}
CONFIGS = {
    "gemma3": (TEXT | {"sliding_window": 16}, PATCHES, {"mm_tokens_per_image": 4}),
    "llama4": (
        TEXT | EXPERTS,
        PATCHES | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
        {},
    ),
    "mistral3": (TEXT, PATCHES | {"head_dim": 8}, {}),
    "qwen3_5": (TEXT | MROPE | LINEAR, QWEN_VISION, {}),
    "qwen3_vl": (TEXT | MROPE, QWEN_VISION | {"deepstack_visual_indexes": [0]}, {}),
}
PROCESSOR = {
    "preprocessor_config.json": {"image_mean": [0.1, 0.2, 0.3]},
    "video_preprocessor_config.json": {"fps": 3},
    "processor_config.json": {"image_seq_length": 4},
    "chat_template.json": {"chat_template": CHATML},
}


def save_multimodal(folder, kind, configs=CONFIGS):
    """Only its processor has a chat template."""
    torch.manual_seed(0)
    text, vision, rest = configs[kind]
    # Beside a Qwen config, AutoTokenizer adds a token.
    config = AutoConfig.for_model(
        kind, text_config=text | {"vocab_size": len(tokenizer()) + 1}, vision_config=dict(vision), **rest
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    if kind == "qwen3_5":  # as published, with a layer for multi-token prediction that transformers does not load
        weights = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.randn(32, 64)}
        save_file({name: tensor.clone() for name, tensor in weights.items()}, folder / "model.safetensors")
    tokenizer().save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()
    for name, content in PROCESSOR.items():
        (folder / name).write_text(json.dumps(content))
    return folder
