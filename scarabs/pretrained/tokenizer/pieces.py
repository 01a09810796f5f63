"""Learning a SentencePiece BPE model that changes no character of a text."""

import io
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from scarabs.core.errors import InputError
from scarabs.core.machine import cores
from scarabs.core.settings.tokenizer import FIXED_PIECES, SPACE, TokenizerSettings

MODEL_FILE = "tokenizer.model"
COVERAGE = 0.9995  # of the sample's characters get a piece; the rest are spelt in bytes
ALPHABET_SHARE = 0.75  # of the learned pieces at most, which leaves room for merges in Chinese too
# Control characters but the tab stay bytes, so no token spans a line end. SentencePiece reserves U+2585.
_NEVER_MERGED = re.compile("[\x00-\x08\x0a-\x1f\u2585]")


class TooLittleText(InputError):
    def __init__(self, wanted: int, most: int) -> None:
        super().__init__(wanted, most)
        self.wanted, self.most = wanted, most

    def __str__(self) -> str:
        return (
            f"The sampled text cannot fill a vocabulary size of {self.wanted}. Use at most {self.most}, or more text."
        )


def model_format() -> Any:
    """The protocol buffer of a `tokenizer.model`."""
    try:
        from sentencepiece import sentencepiece_model_pb2
    except ImportError:
        raise InputError("This needs sentencepiece, from the extra 'llm'. Run: pip install sentencepiece") from None
    return sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]


def learn_pieces(passages: Sequence[str], settings: TokenizerSettings) -> Any:
    """A model with the fixed pieces, the special tokens and the learned pieces, in that order."""
    # What a special token spells must not become an ordinary piece too.
    reserved = sorted([*FIXED_PIECES[:3], *settings.special_tokens], key=len, reverse=True)
    boundary = re.compile("|".join([*map(re.escape, reserved), _NEVER_MERGED.pattern]))
    passages = [" " + boundary.sub("\n", passage).replace(SPACE, " ") for passage in passages]
    letters, common = _letters_by_frequency(passages)
    room = settings.learned_pieces - 1  # the space has one
    alphabet = letters[: min(common, int(ALPHABET_SHARE * room))]
    model = _train(passages, letters[len(alphabet) :], settings)
    wanted = settings.vocab_size - len(settings.special_tokens)
    if len(model.pieces) < wanted and len(alphabet) < len(letters):
        model = _train(passages, letters[room:], settings)
    if missing := wanted - len(model.pieces):
        raise TooLittleText(settings.vocab_size, settings.vocab_size - missing)
    # SentencePiece's own place for them is before the bytes, which would move those.
    for offset, token in enumerate(settings.special_tokens):
        piece = model.SentencePiece(piece=token, score=0, type=model.SentencePiece.USER_DEFINED)
        model.pieces.insert(len(FIXED_PIECES) + offset, piece)
    model.normalizer_spec.add_dummy_prefix = True
    model.trainer_spec.vocab_size = settings.vocab_size
    model.trainer_spec.ClearField("num_threads")  # so that the file is the same on every machine
    return model


def _letters_by_frequency(passages: Sequence[str]) -> tuple[list[str], int]:
    """The characters other than spaces and line ends, and how many of the first make up `COVERAGE` of the text."""
    counts = Counter[str]()
    for passage in passages:
        counts.update(passage)
    del counts[" "], counts["\n"]
    letters = sorted(counts, key=lambda letter: (-counts[letter], letter))
    common, left = 0, COVERAGE * counts.total()
    while left > 0:
        common, left = common + 1, left - counts[letters[common]]
    return letters, common


def _train(passages: Sequence[str], left_out: Sequence[str], settings: TokenizerSettings) -> Any:
    from sentencepiece import SentencePieceTrainer

    # Its own `character_coverage` stops at 98%, which is too many characters for a small vocabulary.
    # So it is shown only the stretches between the characters that are left out.
    as_breaks = dict.fromkeys(map(ord, left_out), "\n")
    written = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=(part for passage in passages for part in passage.translate(as_breaks).split("\n") if part),
        model_writer=written,
        model_type="bpe",
        vocab_size=settings.vocab_size - len(settings.special_tokens),
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,  # a passage has its own, and a stretch within one must get none
        max_sentence_length=1 << 16,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        num_threads=min(cores(), 16),
        minloglevel=2,
    )
    return model_format().FromString(written.getvalue())
