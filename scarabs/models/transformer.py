"""A compact encoder-decoder (Vaswani et al. 2017), with each norm before its sublayer (Xiong et al. 2020)."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
    initialization,
)
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

from scarabs.core.errors import check_version

FORMAT_VERSION = 1
IGNORED = -100


class Seq2SeqTransformerConfig(PreTrainedConfig):
    model_type = "scarabs_transformer"
    attribute_map: ClassVar[dict[str, str]] = {"num_hidden_layers": "decoder_layers"}
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache"]
    vocab_size: int = 4096
    hidden_size: int = 256
    intermediate_size: int = 512
    encoder_layers: int = 3
    decoder_layers: int = 3
    num_attention_heads: int = 4
    dropout: float = 0.1
    pad_token_id: int | None = 0
    eos_token_id: int | None = 2
    decoder_start_token_id: int | None = None  # the padding's, unless it is set
    is_encoder_decoder: bool = True
    tie_word_embeddings: bool = True
    use_cache: bool = True

    def __post_init__(self, **keys: Any) -> None:
        check_version(keys.setdefault("format_version", FORMAT_VERSION), FORMAT_VERSION, "The model's config.json")
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError("hidden_size must be an even multiple of num_attention_heads")
        if self.decoder_start_token_id is None:
            self.decoder_start_token_id = self.pad_token_id
        super().__post_init__(**keys)

    @classmethod
    def for_tokenizer(cls, tokenizer: Any, **keys: Any) -> "Seq2SeqTransformerConfig":
        """With the tokenizer's size and special tokens."""
        pad = next(
            id for id in (tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.eos_token_id) if id is not None
        )
        return cls(**{"vocab_size": len(tokenizer), "pad_token_id": pad, "eos_token_id": tokenizer.eos_token_id} | keys)


def _positions(first: int, count: int, size: int, device: torch.device) -> Tensor:
    """Sinusoids, so that no length is too long."""
    rates = 10_000 ** (-torch.arange(0, size, 2, device=device) / size)
    angles = torch.arange(first, first + count, device=device)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], 1)


class Attention(nn.Module):
    def __init__(self, config: Seq2SeqTransformerConfig) -> None:
        super().__init__()
        size, self.heads = config.hidden_size, config.num_attention_heads
        self.query = nn.Linear(size, size)
        self.key_value = nn.Linear(size, 2 * size)
        self.output = nn.Linear(size, size)

    def _split(self, states: Tensor) -> Tensor:
        return states.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def keys_and_values(self, states: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.key_value(states).chunk(2, -1)
        return self._split(keys), self._split(values)

    def forward(self, states: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        queries = self._split(self.query(states))
        if queries.is_cpu and keys.shape[2] <= 128:  # where the fused kernel is several times slower in bf16
            scores = (queries * queries.shape[-1] ** -0.5) @ keys.mT
            mixed = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) @ values
        else:
            mixed = functional.scaled_dot_product_attention(queries, keys, values, visible)
        return self.output(mixed.transpose(1, 2).flatten(2))


class Block(GradientCheckpointingLayer):
    def __init__(self, config: Seq2SeqTransformerConfig, number: int, is_decoder: bool) -> None:
        super().__init__()
        size, self.number = config.hidden_size, number
        self.norms = nn.ModuleList(nn.LayerNorm(size) for _ in range(2 + is_decoder))
        self.attention = Attention(config)
        self.cross_attention = Attention(config) if is_decoder else None
        self.widen, self.narrow = nn.Linear(size, config.intermediate_size), nn.Linear(config.intermediate_size, size)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self,
        states: Tensor,
        visible: Tensor,
        source: Tensor | None = None,
        in_source: Tensor | None = None,
        cache: Any = None,
    ) -> Tensor:
        normed = self.norms[0](states)
        own = self.attention.keys_and_values(normed)
        own = own if cache is None else cache.self_attention_cache.update(*own, self.number)
        states = states + self.dropout(self.attention(normed, *own, visible))
        if self.cross_attention is not None:
            keys, values = self._source_keys_and_values(source, cache)
            states = states + self.dropout(self.cross_attention(self.norms[1](states), keys, values, in_source))
        return states + self.dropout(self.narrow(functional.gelu(self.widen(self.norms[-1](states)))))

    def _source_keys_and_values(self, source: Any, cache: Any) -> tuple[Tensor, Tensor]:
        """Generation computes them once."""
        if cache is not None and cache.is_updated.get(self.number):
            layer = cache.cross_attention_cache.layers[self.number]
            return layer.keys, layer.values
        found = self.cross_attention.keys_and_values(source)  # type: ignore[union-attr]
        if cache is not None:
            cache.is_updated[self.number] = True
            cache.cross_attention_cache.update(*found, self.number)
        return found


class Stack(nn.Module):
    def __init__(self, config: Seq2SeqTransformerConfig, layers: int, is_decoder: bool) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(config, number, is_decoder) for number in range(layers))
        self.norm, self.dropout = nn.LayerNorm(config.hidden_size), nn.Dropout(config.dropout)

    def forward(self, embedded: Tensor, first: int, *context: Any, **keys: Any) -> Tensor:
        _, count, size = embedded.shape
        states = self.dropout(embedded * size**0.5 + _positions(first, count, size, embedded.device).to(embedded.dtype))
        for block in self.blocks:
            states = block(states, *context, **keys)
        return self.norm(states)


class Encoder(nn.Module):
    """It holds the one table of embeddings, since `generate` calls it on its own."""

    main_input_name = "input_ids"

    def __init__(self, config: Seq2SeqTransformerConfig) -> None:
        super().__init__()
        self.embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.stack = Stack(config, config.encoder_layers, is_decoder=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> BaseModelOutput:
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        return BaseModelOutput(self.stack(self.embeddings(input_ids), 0, mask[:, None, None].bool()))


class Seq2SeqTransformer(PreTrainedModel, GenerationMixin):
    config_class = Seq2SeqTransformerConfig
    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "encoder.embeddings.weight"}
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False  # `loss` is a mean already
    config: Any

    def __init__(self, config: Seq2SeqTransformerConfig) -> None:
        super().__init__(config)
        self.encoder, self.decoder = Encoder(config), Stack(config, config.decoder_layers, is_decoder=True)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.encoder.embeddings

    def set_input_embeddings(self, embeddings: nn.Embedding) -> None:
        self.encoder.embeddings = embeddings

    def prepare_decoder_input_ids_from_labels(self, labels: Tensor) -> Tensor:
        shifted = functional.pad(labels[:, :-1], (1, 0), value=self.config.decoder_start_token_id)
        return shifted.masked_fill(shifted == IGNORED, self.config.pad_token_id)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        encoder_outputs: Any = None,
        cache: Any = None,
        use_cache: bool | None = None,
        **_: Any,
    ) -> Seq2SeqLMOutput:
        """`labels` are the target's tokens, with -100 for padding. `loss` is their mean cross-entropy."""
        if decoder_input_ids is None:
            if labels is None:
                raise ValueError("Give labels or decoder_input_ids.")
            decoder_input_ids = self.prepare_decoder_input_ids_from_labels(labels)
        source = (self.encoder(input_ids, attention_mask) if encoder_outputs is None else encoder_outputs)[0]
        in_source = source.new_ones(source.shape[:2]) if attention_mask is None else attention_mask
        if cache is None and use_cache and labels is None:
            cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        first = 0 if cache is None else cache.get_seq_length()
        places = torch.arange(first + decoder_input_ids.shape[1], device=source.device)
        visible = places <= places[first:, None]
        if decoder_attention_mask is not None:
            visible = visible & decoder_attention_mask[:, None, None].bool() | (places == places[first:, None])
        context = visible, source, in_source[:, None, None].bool()
        cached = {} if cache is None else {"cache": cache}
        logits = self.lm_head(self.decoder(self.encoder.embeddings(decoder_input_ids), first, *context, **cached))
        loss = None if labels is None else functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
        return Seq2SeqLMOutput(loss=loss, logits=logits, cache=cache)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Embedding) or module is self.lm_head:
            initialization.normal_(module.weight, std=self.config.hidden_size**-0.5 / 2)
        else:
            super()._init_weights(module)
