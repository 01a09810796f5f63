"""The column that parts the rows into slices, and the one whose values are resampled whole."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError, counted, quoted, suggestion
from scarabs.data import values
from scarabs.data.source import Piece, Source, folded, in_column, with_columns

MISSING, OTHER = "(missing)", "(other)"
_RANGES = 5


def column_in(source: Source, name: str, option: str) -> str:
    """As the source has it, which is how the model spells it."""
    found = [own for own in source.columns if own == name] or [o for o in source.columns if folded(o) == folded(name)]
    if len(found) == 1:
        return found[0]
    source.adopt([name])  # a folder such as `day=3` above the input
    if source.lacks([name]):
        hint = suggestion(name, source.columns, "columns")
        raise InputError(f"{source.name} has no column {quoted(name)}, which {option} names. {hint}")
    return name


def read_keys(sources: Sequence[Source], name: str, option: str) -> pa.Array:
    """The value of each labelled row, as text."""
    texts = []
    for source in sources:
        own = column_in(source, name, option)
        for chunk in Piece(source).chunks([own], skip_blank_rows=True):
            table = with_columns(chunk.table, [own])  # JSON rows may leave it out
            if pa.types.is_nested(table[own].type):
                raise InputError(f"{option} names {quoted(name)}, which holds lists or objects. Name another column.")
            with chunk.blame(), in_column(own):
                found = values.keys(values.number_column(table, own), normalize=True)
            names = source.class_names(own)
            by_number = {str(at): text for at, text in enumerate(names)}
            shown = [by_number.get(text, text) for text in found.texts.to_pylist()] if names else found.texts
            texts.append(pa.array(shown).cast(pa.large_string()).take(found.codes))
    return pa.chunked_array(texts, pa.large_string()).combine_chunks()


def units_of(keys: pa.Array) -> np.ndarray:
    """A number for each row. One without a value is a unit of its own."""
    codes = keys.dictionary_encode().indices.to_numpy().astype(np.int64)
    return np.where(values.gaps(keys), len(keys) + np.arange(len(keys)), codes)


def slices_of(keys: pa.Array, most: int, name: str, notes: list[str]) -> dict[str, np.ndarray]:
    """Each slice's name, and the places of its rows."""
    encoded = keys.dictionary_encode()
    codes, texts = encoded.indices.to_numpy(), encoded.dictionary
    numbers, is_word = values.parse_numbers(texts)
    are_numbers = not is_word.any()
    is_gap = np.isnan(numbers) if are_numbers else values.gaps(texts)
    present = np.flatnonzero(~is_gap)
    if are_numbers and len(present) > most:
        slices = _ranges(numbers[codes], min(_RANGES, most))
    else:
        commonest = present[np.argsort(-np.bincount(codes)[present], kind="stable")]
        shown = sorted(commonest[:most], key=lambda code: numbers[code] if are_numbers else texts[code].as_py())
        slices = {texts[code].as_py(): np.flatnonzero(codes == code) for code in shown}
        if len(rest := commonest[most:]):
            slices[_unused(OTHER, slices)] = np.flatnonzero(np.isin(codes, rest))
            notes.append(f"{OTHER} joins the {counted(len(rest), 'value')} of {quoted(name)} with the fewest rows.")
    if is_gap.any():
        slices[_unused(MISSING, slices)] = np.flatnonzero(is_gap[codes])
    return slices


def _unused(name: str, taken: dict[str, np.ndarray]) -> str:
    return _unused(f"({name})", taken) if name in taken else name


def _ranges(numbers: np.ndarray, count: int) -> dict[str, np.ndarray]:
    """With about equally many rows. A value that fills several has one to itself."""
    tops = np.unique(np.nanquantile(numbers, np.linspace(0, 1, count + 1)[1:], method="inverted_cdf"))
    slices = {}
    for below, top in pairwise([-np.inf, *tops]):
        rows = np.flatnonzero((numbers > below) & (numbers <= top))
        ends = dict.fromkeys(repr(float(end)).removesuffix(".0") for end in (numbers[rows].min(), top))
        slices[" to ".join(ends)] = rows
    return slices
