"""Tokenizing each distinct word once gives what the `tokenizers` library gives for whole documents."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from scarabs.pretrained.causal import documents
from scarabs.pretrained.causal.documents import document_tokens, keeps_words_apart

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
BITS += ["\x85", "\xa0", "\u1680", "\u2003", "\u2028", "\u3000", "\x1f", "\x7f", "\x00"]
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
    tokenizer.post_processor = processors.TemplateProcessing("<s> <s> $A <s>", special_tokens=[("<s>", 0)])
    return tokenizer


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=300, derandomize=True, deadline=None)
@given(texts=TEXTS)
def test_documents_get_the_librarys_tokens(kind, texts):
    tokenizer = trained(kind)
    assert keeps_words_apart(tokenizer) == KINDS[kind][2]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "_CHARACTERS_AT_ONCE", 60)
        patch.setattr(documents, "_WORDS_AT_ONCE", 5)
        found = [tokens.tolist() for tokens in document_tokens(tokenizer, texts)]
    assert found == [tokenizer.encode(text).ids for text in texts]


@pytest.mark.parametrize("token", [AddedToken("a b"), AddedToken("a", rstrip=True)])
def test_an_added_token_may_reach_across_a_space(token):
    tokenizer = Tokenizer.from_str(trained("gpt2").to_str())
    tokenizer.add_tokens([token])
    assert next(document_tokens(tokenizer, ["1 a b"])).tolist() == tokenizer.encode("1 a b").ids
