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
    """On the adapter's input."""
    targets: Names | None = None
    """The names of the layers to adapt. Unset: every linear layer but the head, or for want of those the
    convolutions."""


class Model(Settings):
    name: Annotated[Path | None, Key(used_by="named model", location="path or name")] = None
    """For tables and retrieval, [a model](models.md) or [a trained one](incremental.md) to start from; unset, `deepfm`
    or `two_tower`. Otherwise [a hub id, a folder or a model type](language-models.md#the-model); unset, the task's
    own."""
    revision: Annotated[Annotated[str, Field(min_length=1)] | None, Key(used_by="transformers")] = None
    """The branch, tag or commit of a hub model. Unset: its main branch. A run
    [keeps to the commit](language-models.md#the-model) that it started with."""
    config: dict[str, Any] = Field(default_factory=dict)
    """The settings that `scarabs models NAME` lists, what is laid over a config of transformers, or the arguments of
    your own task's `build`."""
    tokenizer: Annotated[Path | TokenizerSettings | None, Key(used_by="tokenizer", location="path or name")] = None
    """Another tokenizer's folder or hub id, or [the settings of a new one](#modeltokenizer). Unset: the model's own. A
    new model without one gets one of up to 4,096 tokens, except in `sft`."""
    chat_template: Annotated[Path | None, Key(used_by="causal", location="path or name")] = None
    """A Jinja template, or its file, in place of the tokenizer's."""
    add_tokens: Annotated[list[Annotated[str, Field(min_length=1)]], Key(used_by="tokenizer")] = Field(
        default_factory=list
    )
    """Tokens to append. Old rows stay, and a new one starts as their mean."""
    lora: Annotated[Lora | None, Key(used_by="large models")] = None
    """Trains [an adapter](#modellora) on trained weights, and with it any new head and the rows of added tokens. A
    task of your own takes it too. `{}` takes its defaults."""
    two_towers: Annotated[bool | None, Key(used_by="text_matching")] = None
    """[Encodes each text alone](text.md#matching), and compares the two by cosine. Setting `model.pooling` or
    `train.loss` chooses that too."""
    pooling: Annotated[Literal["mean", "first"] | None, Key(used_by="text_matching")] = None
    """A tower's vector: the mean of the tokens' states, or the first token's. Unset: as in the model that it starts
    from, of any kind, or else `mean`."""
    trust_remote_code: Annotated[bool, Key(used_by="transformers", may_change=True)] = False
    """Lets the model's own code run."""

    @field_validator("tokenizer", "lora", mode="before")
    @classmethod
    def _section(cls, given: Any, about: ValidationInfo) -> Any:
        kind = Lora if about.field_name == "lora" else TokenizerSettings
        return parse(kind, given, f"model.{about.field_name}") if isinstance(given, Mapping) else given


class Generation(Settings):
    """How a language model answers, in `generate` and `predict`."""

    max_new_tokens: Count = 256
    """The most tokens in an answer."""
    temperature: NonNegative | None = None
    """Divides the logits before a token is drawn. 0 takes the likeliest. Unset, as for the next four:
    [the model's own setting](language-models.md#generating)."""
    top_p: Annotated[Positive, Field(le=1)] | None = None
    """Draws among the likeliest tokens that together have this probability."""
    top_k: Whole | None = None
    """Draws among this many of the likeliest tokens. 0 sets no limit."""
    min_p: Annotated[NonNegative, Field(le=1)] | None = None
    """Draws among the tokens that have at least this share of the likeliest one's probability."""
    repetition_penalty: Positive | None = None
    """Above 1, makes tokens of the prompt and of the answer so far less likely."""
    seed: Whole | None = None
    """Makes the draws repeatable."""
    chat: bool | None = None
    """Whether text goes through the chat template. Unset: as it was trained; for another's model, if it has a
    template."""
    trust_remote_code: bool = False
    """Lets the model's own code run. In Python, an argument of `scarabs.load`."""
