"""A Llama, Mistral or Qwen as llama.cpp describes and names it, and the settings that it would compute differently."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from scarabs.core.errors import InputError, listed, quoted

# llama.cpp's architecture for each model_type
ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
# llama.cpp takes no other values for these.
_YARN_DEFAULTS = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
}


@dataclass(frozen=True)
class Weight:
    name: str
    values: Any  # a parameter, for `read_weight`
    # transformers rotates a head's row i with row i + head_size / 2, and llama.cpp's `llama` rotates neighbours.
    # This is the head's size where the rows must be reordered for that.
    paired_within: int | None = None


def check_config(location: str, config: Any) -> None:
    if config.model_type not in ARCHITECTURES:
        raise InputError(
            f"{location} is a {quoted(config.model_type)} model, and the export to GGUF takes {listed(ARCHITECTURES)}. "
            "For others, use llama.cpp's convert_hf_to_gguf.py, after --format merged for an adapter."
        )
    if faults := list(_faults(config)):
        raise InputError(
            f"llama.cpp would compute {location} differently: {'; '.join(faults)}. Run it with transformers, or train "
            "a model without such settings."
        )


def _faults(config: Any) -> Iterator[str]:
    if getattr(config, "auto_map", None):
        yield "it has code of its own (auto_map)"
    if getattr(config, "quantization_config", None):
        yield "its weights are quantized already"
    if config.hidden_act not in ("silu", "swish"):
        yield f"hidden_act is {quoted(config.hidden_act)}, not silu"
    if config.model_type == "qwen3" and config.attention_bias:
        yield "attention_bias is true, and its qwen3 has no biases"
    if config.model_type == "qwen2" and _head_size(config) * config.num_attention_heads != config.hidden_size:
        yield f"head_dim is {config.head_dim}, not hidden_size / num_attention_heads"
    rope = config.rope_parameters
    if rope.get("partial_rotary_factor", 1) != 1:
        yield f"partial_rotary_factor is {rope['partial_rotary_factor']}, not 1"
    # `dynamic` changes nothing up to max_position_embeddings.
    known = ["default", "dynamic", "linear", "yarn"]
    if ARCHITECTURES[config.model_type] == "llama":
        known.append("llama3")
    if rope["rope_type"] not in known:
        yield f"rope_type is {quoted(rope['rope_type'])}, not one of {listed(known)}"
    if rope["rope_type"] == "yarn":
        for key, default in _YARN_DEFAULTS.items():
            if rope.get(key) not in (None, default):
                yield f"it sets YaRN's {key}"


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def context_length(config: Any) -> int:
    """llama.cpp gives these architectures no sliding window, so the context ends where one would begin to slide."""
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None) if slides and config.model_type != "llama" else None
    return min(window or config.max_position_embeddings, config.max_position_embeddings)


def describe_model(writer: Any, config: Any) -> None:
    from gguf import RopeScalingType

    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(context_length(config))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "yarn":
        original = rope["original_max_position_embeddings"]
        writer.add_rope_scaling_type(RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"] or config.max_position_embeddings / original)
        writer.add_rope_scaling_orig_ctx_len(original)


def describe_sampling(writer: Any, model: Any) -> None:
    """Those of the model's generation settings that llama.cpp takes as its defaults."""
    settings = model.generation_config
    of_sampling = [
        (writer.add_sampling_temp, settings.temperature),
        (writer.add_sampling_top_k, settings.top_k),
        (writer.add_sampling_top_p, settings.top_p),
        (writer.add_sampling_min_p, settings.min_p),
    ]
    for add, value in of_sampling:
        if settings.do_sample and value is not None:
            add(value)
    if settings.repetition_penalty not in (None, 1):
        writer.add_sampling_penalty_repeat(settings.repetition_penalty)
        writer.add_sampling_penalty_last_n(context_length(model.config))


def weights_of(model: Any) -> Iterator[Weight]:
    import gguf

    config, architecture = model.config, ARCHITECTURES[model.config.model_type]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    # This lists a tied head only as the embeddings, which llama.cpp then takes for both.
    for name, parameter in model.named_parameters():
        is_rotated = architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj")
        own_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        assert own_name, name
        yield Weight(own_name, parameter, _head_size(config) if is_rotated else None)
    if config.rope_parameters["rope_type"] == "llama3":
        yield Weight("rope_freqs.weight", _frequency_divisors(config))


def _frequency_divisors(config: Any) -> Any:
    """Llama 3's scaling, as the number by which each rotary frequency is divided."""
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    size = _head_size(config)
    unscaled = config.rope_parameters["rope_theta"] ** -(torch.arange(0, size, 2, dtype=torch.float64) / size)
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    return torch.nn.Parameter((unscaled / scaled).float())
