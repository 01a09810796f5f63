"""The tokens of whole documents. Where that gives the same tokens, each distinct word is tokenized only once.

A word starts at a space that follows anything but white space. The splitters of GPT-2, Llama 3 and Qwen always cut
there, and what they do on one side does not depend on the other.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

# An encoding takes about a hundred bytes a token.
_CHARACTERS_AT_ONCE, _WORDS_AT_ONCE = 1 << 22, 1 << 14
_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_NFC = {"type": "NFC"}
_SPLITTERS = [
    {"type": "Split", "pattern": {"Regex": _PATTERN % digits}, "behavior": "Isolated", "invert": False}
    for digits in (r"\p{N}", r"\p{N}{1,3}")
]


def document_tokens(tokenizer: Any, texts: Sequence[str]) -> Iterator[np.ndarray]:
    """What a `tokenizers.Tokenizer` gives for each text, none of which is empty."""
    frame = _frame(tokenizer) if keeps_words_apart(tokenizer) else None
    batches = np.cumsum([len(text) for text in texts]) // _CHARACTERS_AT_ONCE
    for numbers in np.split(np.arange(len(texts)), np.flatnonzero(np.diff(batches)) + 1) if texts else ():
        batch = [texts[number] for number in numbers]
        if frame:
            yield from _by_word(tokenizer, batch, *frame)
        else:
            yield from (np.array(encoded.ids, np.int32) for encoded in tokenizer.encode_batch_fast(batch))


def _steps(part: Any, key: str) -> list[dict[str, Any]]:
    described = json.loads(part.__getstate__()) if part else {key: []}
    return described.get(key, [described])


def keeps_words_apart(tokenizer: Any) -> bool:
    added = tokenizer.get_added_tokens_decoder().values()
    if any(" " in token.content or token.rstrip for token in added) or getattr(tokenizer.model, "dropout", None):
        return False
    if tokenizer.truncation or tokenizer.padding or _steps(tokenizer.normalizer, "normalizers") not in ([], [_NFC]):
        return False
    if not tokenizer.encode("a", add_special_tokens=False).ids:  # `_frame` needs it
        return False
    *first, last = _steps(tokenizer.pre_tokenizer, "pretokenizers") or [{"type": None}]
    if last["type"] != "ByteLevel" or not all(step["type"] == "Digits" or step in _SPLITTERS for step in first):
        return False
    return last["use_regex"] or any(step in _SPLITTERS for step in first)


def _by_word(tokenizer: Any, texts: list[str], before: np.ndarray, after: np.ndarray) -> Iterator[np.ndarray]:
    _, offsets, content = pa.array(texts, pa.large_string()).buffers()
    edges = np.frombuffer(offsets, np.int64, len(texts) + 1)
    starts = _word_starts(np.frombuffer(content, np.uint8, edges[-1]), edges)
    words = pa.LargeStringArray.from_buffers(len(starts) - 1, pa.py_buffer(starts), content).dictionary_encode()
    distinct = words.dictionary.to_pylist()
    batches = (distinct[start : start + _WORDS_AT_ONCE] for start in range(0, len(distinct), _WORDS_AT_ONCE))
    encodings = chain.from_iterable(tokenizer.encode_batch_fast(batch, add_special_tokens=False) for batch in batches)
    found = pa.array([encoded.ids for encoded in encodings], pa.large_list(pa.int32())).take(words.indices)
    for tokens in np.split(found.values.to_numpy(), found.offsets.to_numpy()[np.searchsorted(starts, edges[1:-1])]):
        yield np.concatenate([before, tokens, after])


def _word_starts(content: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """With the documents' `edges`. No word starts after a letter of three bytes or more, since some are white space."""
    spaces = np.flatnonzero(content[2:] == ord(" ")) + 2
    last, lead = content[spaces - 1], content[spaces - 2]
    is_start = np.zeros(len(content) + 1, bool)
    is_start[spaces[((last > 0x20) & (last < 0x7F)) | ((lead > 0xC2) & (lead < 0xE0))]] = is_start[edges] = True
    return np.flatnonzero(is_start)


def _frame(tokenizer: Any) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that go before a text, and after it."""
    encoded = tokenizer.encode("a")
    own, ids = np.flatnonzero(np.array(encoded.special_tokens_mask) == 0), np.array(encoded.ids, np.int32)
    return ids[: own[0]], ids[own[-1] + 1 :]
