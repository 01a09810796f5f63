"""Tokenizing each distinct word once gives what the `tokenizers` library gives for whole documents."""

import random
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from scarabs.pretrained.causal import documents
from scarabs.pretrained.causal.documents import cuts_of, document_tokens

BITS = [
    *"ab1 2'.,\n\t\r",
    "  ",
    " ",
    " the",
    "'s",
    "'LL",
    "1234",
    "é",
    "e\u0301",
    "\u0301",
    "ж",
    "北",
    "😀",
    "<s>",
    "<m>",
]
BITS += ["\x85", "\xa0", "\u1680", "\u2003", "\u2028", "\u3000", "\x1f", "\x7f", "\x00", "\uff0c", "\u3002", "क", "▁"]
BITS += [" ", "北\uff0c", "北\u3002", "ж ", "<r>", "<n>"]
TEXTS = st.lists(st.lists(st.sampled_from(BITS), min_size=1, max_size=30).map("".join), max_size=6)


def split(digits):
    pattern = pre_tokenizers.Split(Regex(documents._PATTERN % digits), "isolated")
    return pre_tokenizers.Sequence([pattern, pre_tokenizers.ByteLevel(False, use_regex=False)])


KINDS = {
    "gpt2": (None, pre_tokenizers.ByteLevel(False), True),
    "prefixed": (None, pre_tokenizers.ByteLevel(True), True),
    "smollm": (None, pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)]), True),
    "qwen": (normalizers.NFC(), split(r"\p{N}"), True),
    "llama3": (None, split(r"\p{N}{1,3}"), True),
    "unsplit": (None, pre_tokenizers.ByteLevel(False, use_regex=False), False),
    "stripped": (normalizers.Strip(), pre_tokenizers.ByteLevel(False), False),
    "bare": (None, None, False),
}


@cache
def trained(kind):
    """Its merges cross every edge, so that a wrong cut shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    trainer = trainers.BpeTrainer(special_tokens=["<s>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator([first + second for first in BITS for second in BITS], trainer)
    tokenizer.normalizer, tokenizer.pre_tokenizer = KINDS[kind][:2]
    tokenizer.add_special_tokens([AddedToken("<m>", lstrip=True)])
    frame = processors.TemplateProcessing("<s> <s> $A <s>", special_tokens=[("<s>", 0)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), frame])
    return tokenizer


REPLACE = normalizers.Replace(" ", "▁")
MARKING = {
    "llama2": (normalizers.Sequence([normalizers.Prepend("▁"), REPLACE]), None),
    "mistral": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "split": (None, pre_tokenizers.Metaspace(prepend_scheme="always")),
    "gemma": (REPLACE, pre_tokenizers.Split(" ", "merged_with_previous")),
    "own": (
        REPLACE,
        pre_tokenizers.Sequence(
            [pre_tokenizers.Metaspace(" ", "first", split=False), pre_tokenizers.Metaspace("▁", "never", split=False)]
        ),
    ),
}


def like_sentencepiece(kind, more_merges=(), **keys):
    """Most of its pieces keep to a word, and a few reach across a space or a stop."""
    merges = [("a", "▁"), ("ж", "▁"), ("北", "\u3002"), ("▁", "▁"), ("\n", "▁"), ("b", "1"), *more_merges]
    merges += [("▁", letter) for letter in "abe1'北\n\uff0c"] + [("\uff0c", "北"), ("▁b", "b"), ("▁a", "b")]
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [piece for left, right in merges for piece in (left, right, left + right)]
    vocabulary = {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, **{"byte_fallback": True} | keys))
    tokenizer.normalizer, tokenizer.pre_tokenizer = MARKING[kind]
    tokenizer.add_special_tokens(["<s>", AddedToken("<m>", lstrip=True), AddedToken("<r>", rstrip=True)])
    tokenizer.add_tokens([AddedToken("<n>", normalized=True), AddedToken("2 the", normalized=True)])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def check_tokens(tokenizer, texts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "_CHARACTERS_AT_ONCE", 60)
        patch.setattr(documents, "_WORDS_AT_ONCE", 5)
        patch.setattr(documents, "_WORDS_IN_A_TEXT", 3)
        patch.setattr(documents, "_PASSAGE_CHARACTERS", 8)
        in_small_steps = [tokens.tolist() for tokens in document_tokens(tokenizer, texts)]
    found = [tokens.tolist() for tokens in document_tokens(tokenizer, texts)]
    assert found == in_small_steps == [tokenizer.encode(text).ids for text in texts]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=200, derandomize=True, deadline=None)
@given(texts=TEXTS)
def test_documents_get_the_librarys_tokens(kind, texts):
    assert bool(cuts_of(trained(kind))) == KINDS[kind][2]
    check_tokens(trained(kind), texts)


@pytest.mark.parametrize("kind", [*MARKING, "prefixed", "qwen"])
def test_every_two_neighbours_get_the_librarys_tokens(kind):
    tokenizer, draw = like_sentencepiece(kind) if kind in MARKING else trained(kind), random.Random(0)
    assert cuts_of(tokenizer)
    pairs = [f"bbb{first}{cut}{second}" for first in BITS for cut in (" ", "\uff0c") for second in draw.sample(BITS, 8)]
    check_tokens(tokenizer, pairs + ["".join(draw.choices(BITS, k=draw.randint(1, 60))) for _ in range(300)])


@pytest.mark.parametrize(
    "keys", [{"ignore_merges": True}, {"byte_fallback": False}, {"more_merges": [("<0x2E>", "▁")]}], ids=str
)
def test_other_models_get_whole_documents(keys):
    tokenizer = like_sentencepiece("mistral", **keys)
    assert not cuts_of(tokenizer)
    check_tokens(tokenizer, ["bbb. b ab.a b", "ab"])


@pytest.mark.parametrize("sentence", ["one bird, ", "北京很大\u3002"])
def test_a_long_document_is_tokenized_in_passages(sentence):
    lengths = list(map(len, cuts_of(like_sentencepiece("own")).passages(sentence * 100_000)))
    assert sum(lengths) == len(sentence) * 100_000
    assert max(lengths) < 70_000


@pytest.mark.parametrize("token", [AddedToken("a b"), AddedToken("a", rstrip=True)])
def test_an_added_token_may_reach_across_a_space(token):
    tokenizer = Tokenizer.from_str(trained("gpt2").to_str())
    tokenizer.add_tokens([token])
    assert next(document_tokens(tokenizer, ["1 a b"])).tolist() == tokenizer.encode("1 a b").ids
