"""The names that users' own configs have for what scarabs fills in from the tokenizer and the labels."""

import re
from typing import Any

from transformers import PreTrainedConfig

_SIDE = r"((src|source|input|enc|encoder|tgt|trg|target|output|dec|decoder)_)?"
_ID = r"_(token_)?(id|idx|index)"
# By transformers' name for each.
_PATTERNS = {
    "vocab_size": rf"{_SIDE}(vocab|vocab(ulary)?_(size|len)|n_?vocab|(n|num)_?(tokens?|words))|(n|num)_{_SIDE}vocab",
    "pad_token_id": rf"{_SIDE}(pad|padding){_ID}",
    "bos_token_id": rf"{_SIDE}(bos|sos|start){_ID}",
    "eos_token_id": rf"{_SIDE}(eos|end){_ID}",
    "max_position_embeddings": r"max_(seq_|sequence_)?(len|length)|max_pos(itions?)?|n_positions|block_size",
    "num_labels": r"(n|num)_?(class|classes|labels|tags)",
    "num_channels": r"(in|input|n)_(channels|chans)",
    "hidden_size": r"d_model|(hidden|model)_dim|n_embd|width",
    "image_size": r"img_size",
}


def means(name: str, key: str) -> bool:
    return re.fullmatch(_PATTERNS[key], name) is not None


def own_names(config: Any, key: str) -> list[str]:
    """The config's entries that mean what transformers calls `key`."""
    return [name for name in vars(config) if means(name, key) and name != "num_labels"]


def accept_fixed_entries(config_class: Any) -> None:
    """Let a config be read back whose `__init__` passes on, say, `is_encoder_decoder=True` beside its `**kwargs`."""
    fixed = []
    for key, value in config_class().to_dict().items():
        try:
            config_class(**{key: value})
        except TypeError as error:
            if "multiple values" in str(error):
                fixed.append(key)
    if fixed:
        config_class._fixed_entries, config_class.from_dict = fixed, classmethod(_from_dict)


def _from_dict(cls: Any, config_dict: dict[str, Any], **keys: Any) -> Any:
    fixed = {key: value for key, value in config_dict.items() if key in cls._fixed_entries}
    others = {key: value for key, value in config_dict.items() if key not in fixed}
    # transformers sets its further arguments on the config once that is made.
    return vars(PreTrainedConfig)["from_dict"].__func__(cls, others, **fixed | keys)


def complete_config_class(config: Any) -> None:
    """Make the class of this default config answer to transformers' names too."""
    config_class = type(config)
    keys = ["vocab_size", "pad_token_id", "hidden_size", "num_channels", "image_size", "max_position_embeddings"]
    aliases = {key: names[0] for key in keys if not hasattr(config, key) and (names := own_names(config, key))}
    config_class.attribute_map = {**config_class.attribute_map, **aliases}
    if not hasattr(config, "vocab_size"):  # its tables have a fixed size, and a trial pass shows if that is enough
        config_class.vocab_size = None
    # transformers refuses to save an entry such as max_length, which it takes for a setting of `generate`.
    config_class._get_generation_parameters = _no_generation_parameters


def _no_generation_parameters(config: Any) -> dict[str, Any]:
    return {}
