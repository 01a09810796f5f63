"""The tokens of whole documents. Where that gives the same tokens, each distinct word is tokenized only once.

A word starts at a space that follows anything but white space. The splitters of GPT-2, Llama 3 and Qwen always cut
there. SentencePiece cuts nowhere, but its vocabulary shows that hardly any token reaches across such a place. The same
holds before the comma and the full stop of Chinese and Japanese, where a long document is cut into passages too.
"""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from scarabs.core.settings.tokenizer import SPACE

# An encoding takes about a hundred bytes a token.
_CHARACTERS_AT_ONCE, _WORDS_AT_ONCE, _PASSAGE_CHARACTERS = 1 << 22, 1 << 14, 1 << 16
_WORDS_IN_A_TEXT = 256
_INNER, _AT_AN_EDGE, _FIRST = range(3)  # a word's place: in its passage, or in its document
_STOPS = "\uff0c\u3002"
_BEFORE_A_CUT = re.compile(f"(.)(?=[ {SPACE}{_STOPS}])")
_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_NFC = {"type": "NFC"}
_SPLITTERS = [
    {"type": "Split", "pattern": {"Regex": _PATTERN % digits}, "behavior": "Isolated", "invert": False}
    for digits in (r"\p{N}", r"\p{N}{1,3}")
]
_PREPEND = {"type": "Prepend", "prepend": SPACE}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_SPLIT_OF_GEMMA = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}


class Cuts(NamedTuple):
    """Where a tokenizer's texts may be cut."""

    never_after: str  # characters
    # A text may get a space before it. So what follows a cut is tokenized after this, whose tokens are dropped.
    lead: str

    def passages(self, text: str) -> Iterator[str]:
        start = 0
        if len(text) > _PASSAGE_CHARACTERS:
            allowed = rf"(?<=[^\s\u180e{re.escape(self.never_after)}])"
            cut = re.compile(rf"[ {_STOPS}](?<={allowed}.)(?<= |(?<=[\u3041-\u3096\u4e00-\u9fa5]).)")
            while found := cut.search(text, start + _PASSAGE_CHARACTERS):
                yield text[start : found.start()]
                start = found.start()
        yield text[start:]

    def word_starts(self, content: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """In UTF-8, with the passages' `edges`. White space beyond ASCII starts with C2, or with E1 to E3."""
        spaces = np.flatnonzero(content[3:] == ord(" ")) + 3
        last, second, third = (content[spaces - back] for back in (1, 2, 3))
        follows_letter = (last > 0x20) & (last < 0x7F)
        follows_letter |= ((second > 0xC2) & (second < 0xE0)) | (third == 0xE0) | ((third > 0xE3) & (third < 0xF0))
        is_allowed = ~np.isin(np.arange(256), [character.encode()[-1] for character in self.never_after])
        is_start = np.zeros(len(content) + 1, bool)
        is_start[spaces[follows_letter & is_allowed[last]]] = is_start[edges] = True
        return np.flatnonzero(is_start)


def document_tokens(tokenizer: Any, texts: Sequence[str]) -> Iterator[np.ndarray]:
    """What a `tokenizers.Tokenizer` gives for each text, none of which is empty."""
    if not (cuts := cuts_of(tokenizer)):
        for batch in _batches(texts):
            yield from (np.array(encoded.ids, np.int32) for encoded in tokenizer.encode_batch_fast(texts[batch]))
        return
    documents = [list(cuts.passages(text)) for text in texts]
    passages = list(chain.from_iterable(documents))
    are_first = np.array([number == 0 for document in documents for number in range(len(document))])
    tokens = chain.from_iterable(
        _by_word(tokenizer, cuts, passages[batch], are_first[batch]) for batch in _batches(passages)
    )
    before, after = _frame(tokenizer, cuts.lead)
    for document in documents:
        yield np.concatenate([before, *islice(tokens, len(document)), after])


def _batches(texts: Sequence[str]) -> Iterator[slice]:
    numbers = np.cumsum([len(text) for text in texts]) // _CHARACTERS_AT_ONCE
    starts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
    return map(slice, starts, [*starts[1:], len(texts)])


def _by_word(tokenizer: Any, cuts: Cuts, passages: list[str], are_first: np.ndarray) -> list[np.ndarray]:
    """The tokens of each passage. `are_first` marks those that start a document."""
    _, offsets, content = pa.array(passages, pa.large_string()).buffers()
    edges = np.frombuffer(offsets, np.int64, len(passages) + 1)
    starts = cuts.word_starts(np.frombuffer(content, np.uint8, edges[-1]), edges)
    words = pa.LargeStringArray.from_buffers(len(starts) - 1, pa.py_buffer(starts), content).dictionary_encode()
    word_edges = np.searchsorted(starts, edges)
    places = np.full(len(words), _INNER)
    places[word_edges[:-1]] = places[word_edges[1:] - 1] = _AT_AN_EDGE
    places[word_edges[:-1][are_first]] = _FIRST
    codes = places * len(words.dictionary) + words.indices.to_numpy()
    is_used = np.bincount(codes, minlength=3 * len(words.dictionary)) > 0
    inner, at_edges, first = (words.dictionary.filter(part).to_pylist() for part in np.split(is_used, 3))
    tokens = [
        *_tokenized_together(tokenizer, cuts.lead, inner),
        *_tokenized_singly(tokenizer, cuts.lead, at_edges),
        *_tokenized_singly(tokenizer, "", first),
    ]
    found = pa.concat_arrays(tokens).take((np.cumsum(is_used) - 1)[codes])
    return np.split(found.values.to_numpy(), found.offsets.to_numpy()[word_edges[1:-1]])


def _tokenized_singly(tokenizer: Any, lead: str, words: list[str]) -> Iterator[pa.Array]:
    dropped = len(tokenizer.encode(lead, add_special_tokens=False))
    for batch in _in_lists_of(_WORDS_AT_ONCE, words):
        encodings = tokenizer.encode_batch_fast([lead + word for word in batch], add_special_tokens=False)
        yield pa.array([encoded.ids[dropped:] for encoded in encodings], pa.large_list(pa.int32()))


def _tokenized_together(tokenizer: Any, lead: str, words: list[str]) -> Iterator[pa.Array]:
    """For words with a cut on both sides. A text has a fixed cost that is several times that of a word."""
    for batch in _in_lists_of(_WORDS_AT_ONCE, words):
        texts = [[lead, *some] for some in _in_lists_of(_WORDS_IN_A_TEXT, batch)]
        encodings = tokenizer.encode_batch(list(map("".join, texts)), add_special_tokens=False)
        for text, encoded in zip(texts, encodings, strict=True):
            token_ends = np.array([end for _, end in encoded.offsets])  # a trimmed start may lie in the next word
            ends = np.searchsorted(token_ends, np.cumsum(list(map(len, text))), side="right")
            yield pa.LargeListArray.from_arrays(ends, np.array(encoded.ids, np.int32))


def _in_lists_of(size: int, words: list[str]) -> Iterator[list[str]]:
    return (words[start : start + size] for start in range(0, len(words), size))


def _frame(tokenizer: Any, text: str) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that go before a text, and after it."""
    encoded = tokenizer.encode(text)
    own, ids = np.flatnonzero(np.array(encoded.special_tokens_mask) == 0), np.array(encoded.ids, np.int32)
    return ids[: own[0]], ids[own[-1] + 1 :]


def cuts_of(tokenizer: Any) -> Cuts | None:
    """`None` unless it is known that both sides of a cut get the tokens that they have in the whole text."""
    if tokenizer.truncation or tokenizer.padding or getattr(tokenizer.model, "dropout", None):
        return None
    added = tokenizer.get_added_tokens_decoder().values()
    normalizers = _steps(tokenizer.normalizer, "normalizers")
    splitters = _steps(tokenizer.pre_tokenizer, "pretokenizers")
    if _splits_words(normalizers, splitters) and not any(" " in token.content or token.rstrip for token in added):
        in_pieces: frozenset[str] | None = frozenset()
    elif _only_marks_spaces(normalizers, splitters) and not any(token.single_word for token in added):
        in_pieces = _joined_in_pieces(tokenizer)
    else:
        return None
    if in_pieces is None:
        return None
    # Nor is there a cut right after an added token, since what follows one may be read as a new text.
    never_after = in_pieces.union(*(_BEFORE_A_CUT.findall(f"{token.content} ") for token in added))
    leads = (lead for lead in "aeiou" if lead not in never_after and tokenizer.encode(lead, add_special_tokens=False))
    return next((Cuts("".join(sorted(never_after)), lead) for lead in leads), None)


def _steps(part: Any, key: str) -> list[dict[str, Any]]:
    described = json.loads(part.__getstate__()) if part else {key: []}
    return described.get(key, [described])


def _splits_words(normalizers: list[dict[str, Any]], splitters: list[dict[str, Any]]) -> bool:
    if normalizers not in ([], [_NFC]) or not splitters:
        return False
    *first, last = splitters
    if last["type"] != "ByteLevel" or not all(step["type"] == "Digits" or step in _SPLITTERS for step in first):
        return False
    return last["use_regex"] or any(step in _SPLITTERS for step in first)


def _only_marks_spaces(normalizers: list[dict[str, Any]], splitters: list[dict[str, Any]]) -> bool:
    """As SentencePiece does, in the forms that transformers and `scarabs tokenizer` give it."""
    marks = [step["replacement"] if step["type"] == "Metaspace" else None for step in splitters]
    if not normalizers:
        return marks == [SPACE]
    has_only_marks = splitters == [_SPLIT_OF_GEMMA] or set(marks) <= {" ", SPACE}
    return normalizers in ([_REPLACE], [_PREPEND, _REPLACE]) and has_only_marks


@lru_cache(maxsize=2)
def _joined_in_pieces(tokenizer: Any) -> frozenset[str] | None:
    """The characters that some piece joins to a space or a stop. `None` unless each token is merged from characters."""
    model = tokenizer.model
    if type(model).__name__ != "BPE" or model.ignore_merges or not model.byte_fallback:
        return None
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        return None
    pieces = tokenizer.get_vocab(with_added_tokens=False)
    if not all(f"<0x{byte:02X}>" in pieces or (byte < 128 and chr(byte) in pieces) for byte in range(256)):
        return None  # unknown characters would be dropped or fused
    listed = "\n".join(pieces)
    has_merged_bytes = re.search(r"<0x[\dA-F]{2}>(?:.|(?<=..{6}))", listed)
    return None if has_merged_bytes else frozenset(_BEFORE_A_CUT.findall(listed))
