"""The settings of a new tokenizer."""

from typing import Self

from pydantic import Field, field_validator, model_validator

from scarabs.core.errors import InputError, counted, quoted
from scarabs.core.settings.base import Count, Names, Positive, Settings

UNKNOWN, BEGIN, END = "<unk>", "<s>", "</s>"
# The first ids of every vocabulary. llama2.c has these positions built in.
FIXED_PIECES = (UNKNOWN, BEGIN, END, *(f"<0x{byte:02X}>" for byte in range(256)))
SPACE = "\u2581"  # how SentencePiece writes a space


class TokenizerSettings(Settings):
    vocab_size: Count = Field(le=1 << 24)
    """The size of the vocabulary, including the 256 bytes and the special tokens. It must be at least 260, and small
    enough for the text to fill."""
    special_tokens: Names = Field(default_factory=list)
    """Tokens that are never split, beside `<unk>`, `<s>` and `</s>`."""
    sample_mb: Positive = 50.0
    """The maximum amount of text to learn from, in MB."""

    @field_validator("special_tokens")
    @classmethod
    def _new_words(cls, tokens: list[str]) -> list[str]:
        for token in tokens:
            if len(token) < 2 or not token.isprintable() or " " in token or SPACE in token or token in FIXED_PIECES[3:]:
                raise InputError(
                    f"{quoted(token)} cannot be a special token. Use two or more visible characters without a space, "
                    "such as '<|pad|>', that are not the name of a byte."
                )
        return [token for token in dict.fromkeys(tokens) if token not in FIXED_PIECES]

    @model_validator(mode="after")
    def _holds_the_bytes(self) -> Self:
        if self.learned_pieces < 1:
            raise InputError(
                f"A vocabulary size of {self.vocab_size} cannot hold the 256 bytes, the space and "
                f"{counted(3 + len(self.special_tokens), 'special token')}. "
                f"Use at least {self.vocab_size - self.learned_pieces + 1}."
            )
        return self

    @property
    def learned_pieces(self) -> int:
        """How many ids are left for characters and their merges."""
        return self.vocab_size - len(FIXED_PIECES) - len(self.special_tokens)
