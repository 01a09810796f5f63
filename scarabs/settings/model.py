"""The section `model`, and how a language model answers."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from scarabs.settings.base import (
    Count,
    Names,
    NonNegative,
    Path,
    Positive,
    Rate,
    Settings,
    Whole,
    parse,
)
from scarabs.settings.tokenizer import TokenizerSettings


class Lora(Settings):
    rank: Count = 8
    alpha: Positive | None = None
    dropout: Rate = 0.0
    targets: Names | None = None


class Model(Settings):
    name: Path | None = None
    config: dict[str, Any] = Field(default_factory=dict)
    tokenizer: Path | TokenizerSettings | None = None
    chat_template: Path | None = None
    add_tokens: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    lora: Lora | None = None
    two_towers: bool | None = None
    pooling: Literal["mean", "first"] | None = None
    trust_remote_code: bool = False

    @field_validator("tokenizer", "lora", mode="before")
    @classmethod
    def _section(cls, given: Any, about: ValidationInfo) -> Any:
        kind = Lora if about.field_name == "lora" else TokenizerSettings
        return parse(kind, given, f"model.{about.field_name}") if isinstance(given, Mapping) else given


class Generation(Settings):
    """How a language model answers, in `generate` and `predict`."""

    max_new_tokens: Count = 256
    temperature: NonNegative = 0.0
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    seed: Whole | None = None
    chat: bool | None = None
    trust_remote_code: bool = False
