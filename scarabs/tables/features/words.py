"""Free text as a list of words."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.data import values
from scarabs.data.cache import list_column

# Scripts that put no spaces between words. Their characters stand in for words, alone and in pairs.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_LETTER = rf"(?:[^\PL{_UNSPACED}]|[\pN\pM])"
_WORD = rf"([{_UNSPACED}]\pM*|{_LETTER}+(?:'{_LETTER}+)*|[\p{{So}}\p{{Sc}}!?])|."


def split_words(texts: pa.Array) -> pa.Array:
    """Lists of words in lower case. Emoji, currency signs, `!` and `?` count as words."""
    marked = pc.replace_substring_regex(pc.utf8_lower(texts), f"(?s){_WORD}", r" \1")
    marked = pc.utf8_trim_whitespace(marked)
    words = pc.ascii_split_whitespace(pc.if_else(pc.equal(marked, values.GAP), None, marked))
    return words if values.flags(pc.string_is_ascii(texts)).all() else _with_pairs(words)


def _with_pairs(lists: pa.Array) -> pa.Array:
    words, rows = lists.flatten(), pc.list_parent_indices(lists).to_numpy()
    is_unspaced = values.matches(words, f"^[{_UNSPACED}]")
    firsts = np.flatnonzero(is_unspaced[:-1] & is_unspaced[1:] & (rows[:-1] == rows[1:]))
    pairs = pc.binary_join_element_wise(words.take(firsts), words.take(firsts + 1), pa.scalar("", words.type))
    order = np.argsort(np.concatenate([np.arange(len(words)), firsts]), kind="stable")
    lengths = np.bincount(np.concatenate([rows, rows[firsts]]), minlength=len(lists))
    return list_column(lengths, pa.concat_arrays([words, pairs]).take(order))


def read_words(array: pa.Array) -> values.Lists:
    found = values.keys(array, normalize=True)
    return values.lists(split_words(found.texts).take(found.codes))
