"""A bounded sample of a corpus: the distinct passages with the lowest seeded hashes.

A passage's hash depends only on its text, so the order and the division of the rows do not matter.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.errors import quoted
from scarabs.core.hashing import hash_text, seeded
from scarabs.data.source import BadValue, column_of, in_column
from scarabs.data.splits import Mapper, Share

PASSAGE_LETTERS = 1000
MOST_TASKS = 512
FIRST_WAVE = 16
# Cut at a space and drop it: the tokenizer puts one before every text.
_PASSAGE = re.compile(rf" ?(.{{1,{PASSAGE_LETTERS}}}(?= |\Z)|.{{{PASSAGE_LETTERS}}})", re.DOTALL)


@dataclass(frozen=True)
class Sample:
    limit: int  # in bytes. The last passage may cross it
    ceiling: int = 2**64 - 1  # no passage with a higher key can get in
    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    passages: pa.Array = field(default_factory=lambda: pa.array([], pa.large_string()))
    bytes_read: int = 0

    def extended(self, keys: np.ndarray, passages: pa.Array, bytes_read: int) -> "Sample":
        low = keys <= self.ceiling
        passages = pa.concat_arrays([self.passages, passages.filter(low)])
        keys, order = np.unique(np.concatenate([self.keys, keys[low]]), return_index=True)
        last = int(np.searchsorted(np.cumsum(pc.binary_length(passages).to_numpy()[order]), self.limit))
        ceiling = int(keys[last]) if last < len(keys) else self.ceiling
        kept = slice(last + 1)
        return Sample(self.limit, ceiling, keys[kept], passages.take(order[kept]), self.bytes_read + bytes_read)


def draw_sample(shares: Sequence[Share], columns: Sequence[str], limit: int, seed: int, mapper: Mapper) -> Sample:
    shares = [share for share in shares if share.split == "train"]
    tasks = [shares[first::MOST_TASKS] for first in range(min(len(shares), MOST_TASKS))]
    sample, done = Sample(limit), 0
    # Each wave starts from the ceiling of those before it, so that little of a large corpus comes back here.
    while wave := tasks[done : max(8 * done, FIRST_WAVE)]:
        for part in mapper(partial(_sample_of, columns, seed, Sample(limit, sample.ceiling)), wave):
            sample = sample.extended(part.keys, part.passages, part.bytes_read)
        done += len(wave)
    return sample


def _sample_of(columns: Sequence[str], seed: int, sample: Sample, shares: Sequence[Share]) -> Sample:
    for texts in _training_texts(shares, columns):
        is_long = pc.greater(pc.utf8_length(texts), PASSAGE_LETTERS)
        cut = [passage for text in texts.filter(is_long).to_pylist() for passage in _PASSAGE.findall(text)]
        passages = pa.concat_arrays([texts.filter(pc.invert(is_long)), pa.array(cut, pa.large_string())])
        size = pc.sum(pc.binary_length(texts), min_count=0).as_py()
        sample = sample.extended(seeded(hash_text(passages), seed), passages, size)
    return sample


def _training_texts(shares: Sequence[Share], columns: Sequence[str]) -> Iterator[pa.Array]:
    for share in shares:
        for split, chunk in share.chunks(columns):
            if split != "train":
                continue
            for column in columns:
                with chunk.blame(), in_column(column):
                    texts = _as_texts(column_of(chunk.table, column))
                yield texts.filter(pc.not_equal(texts, ""))


def _as_texts(array: pa.Array) -> pa.Array:
    if array.null_count == len(array):
        return pa.array([], pa.large_string())
    if not (pa.types.is_string(array.type) or pa.types.is_large_string(array.type)):
        row = pc.index(array.is_valid(), True).as_py()
        raise BadValue(row, f"{quoted(array[row].as_py())} is not text. Name the column that holds the text.")
    try:
        array.validate(full=True)  # Parquet's reader does not
    except pa.ArrowInvalid:
        raw = array.cast(pa.large_binary()).to_pylist()
        row = next(row for row, text in enumerate(raw) if text and text.decode(errors="replace").encode() != text)
        raise BadValue(row, "the text is not UTF-8. Save the file again with its text decoded.") from None
    return array.cast(pa.large_string())
