"""The section `model`, and how a language model answers."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from scarabs.core.settings.base import Count, Names, NonNegative, Path, Positive, Rate, Settings, Whole, parse
from scarabs.core.settings.keys import Key
from scarabs.core.settings.tokenizer import TokenizerSettings


class Lora(Settings):
    rank: Count = 8
    """The rank of each layer's update."""
    alpha: Positive | None = None
    """The update is scaled by `alpha / rank`. Unset: twice the rank."""
    dropout: Rate = 0.0
    """Dropout on the adapter's input."""
    targets: Names | None = None
    """The names of the layers to adapt. Unset: every linear layer but the head, or the convolutions if there are
    none."""


class Model(Settings):
    name: Annotated[Path | None, Key(used_by="named model", location="path or name")] = None
    """For tables and retrieval, [an architecture](models.md) or [a trained model](incremental.md). Otherwise [a Hub id,
    a folder or a model type](language-models.md#the-model). Unset: the task's default."""
    revision: Annotated[Annotated[str, Field(min_length=1)] | None, Key(used_by="transformers")] = None
    """The branch, tag or commit of a Hub model. Unset: its main branch."""
    config: dict[str, Any] = Field(default_factory=dict)
    """The architecture's settings: those that `scarabs models NAME` lists, overrides for a transformers config, or the
    arguments of your own task's `build`."""
    tokenizer: Annotated[Path | TokenizerSettings | None, Key(used_by="tokenizer", location="path or name")] = None
    """A tokenizer's folder or Hub id, or [the settings to train one](#modeltokenizer). Unset: the model's tokenizer. A
    new model trains one of up to 4,096 tokens, except in `sft`."""
    chat_template: Annotated[Path | None, Key(used_by="causal", location="path or name")] = None
    """A Jinja template, or its file, in place of the tokenizer's."""
    add_tokens: Annotated[list[Annotated[str, Field(min_length=1)]], Key(used_by="tokenizer")] = Field(
        default_factory=list
    )
    """Tokens to add to the vocabulary. Their embeddings start as the mean of the existing ones."""
    lora: Annotated[Lora | None, Key(used_by="large models")] = None
    """Trains [a LoRA adapter](#modellora), along with any new head and added tokens. `{}` uses the defaults."""
    quantize: Annotated[Literal["nf4"] | None, Key(used_by="transformers")] = None
    """Holds the base of `model.lora` [in 4 bits](language-models.md#large-bases), as QLoRA does."""
    teacher: Annotated[Path | None, Key(used_by="teacher", location="path or name")] = None
    """The folder or Hub id of a model with the same tokenizer, whose probabilities [are
    learnt](post-training.md#distillation)."""
    two_towers: Annotated[bool | None, Key(used_by="text_matching")] = None
    """Trains [a bi-encoder](text.md#matching) instead of a cross-encoder. Setting `model.pooling` or `train.loss`
    implies it."""
    pooling: Annotated[Literal["mean", "first"] | None, Key(used_by="text_matching")] = None
    """Whether a text's embedding is the mean of its tokens' states or the first token's state. Unset: as in the
    starting model, or else `mean`."""
    trust_remote_code: Annotated[bool, Key(used_by="transformers", may_change=True)] = False
    """Allows the model's custom code to run."""

    @field_validator("tokenizer", "lora", mode="before")
    @classmethod
    def _section(cls, given: Any, about: ValidationInfo) -> Any:
        kind = Lora if about.field_name == "lora" else TokenizerSettings
        return parse(kind, given, f"model.{about.field_name}") if isinstance(given, Mapping) else given


class Generation(Settings):
    """How a language model answers, in `generate` and `predict`."""

    max_new_tokens: Count = 256
    """The maximum length of an answer in tokens."""
    temperature: NonNegative | None = None
    """The sampling temperature. 0 decodes greedily. Unset, as for the next four: [the model's
    setting](language-models.md#generating)."""
    top_p: Annotated[Positive, Field(le=1)] | None = None
    """Samples from the likeliest tokens that together have this probability."""
    top_k: Whole | None = None
    """Samples from this many of the likeliest tokens. 0 sets no limit."""
    min_p: Annotated[NonNegative, Field(le=1)] | None = None
    """Samples from the tokens that have at least this share of the likeliest one's probability."""
    repetition_penalty: Positive | None = None
    """Above 1, makes tokens of the prompt and of the answer so far less likely."""
    seed: Whole | None = None
    """Makes sampling repeatable."""
    chat: bool | None = None
    """Whether the prompt goes through the chat template. Unset: as in training; for a model from elsewhere, yes if it
    has a template."""
    trust_remote_code: bool = False
    """Allows the model's custom code to run. In Python, pass it to `scarabs.load`."""
