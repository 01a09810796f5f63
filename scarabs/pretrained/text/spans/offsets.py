"""Offsets as annotation tools count them. A browser counts UTF-16 units, other tools bytes, and some include the end.

The way of counting is found for a whole file, since a single span often fits several.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from scarabs.core.console import warn_once
from scarabs.core.errors import quoted
from scarabs.data.cells import Cells, cells_of
from scarabs.data.source import BadValue, Piece, Source
from scarabs.pretrained.text.spans.words import Span, cuts_word

_NOTE = b"scarabs.countings"  # in a table's metadata: the numbers of those that fit its file best
_ROWS_EXAMINED, _ROWS_OF_A_FILE = 20_000, 500  # of a split, and at least
_CHARACTERS, _UTF_16, _UTF_8 = "characters", "UTF-16 units", "UTF-8 bytes"
_AS_WRITTEN, _CRLF, _LF = "", "two for a line end", "one for a CRLF"
_PADDED, _WRONG = 1, 3  # how badly a span fits that has a space at an edge, and one that cannot be meant


class Mark(NamedTuple):
    """A span as a file gives it. It has its end, its text or both."""

    role: str
    start: int
    end: int | None
    text: str | None


class Counting(NamedTuple):
    includes_end: bool
    line_ends: str
    unit: str

    def __str__(self) -> str:
        end = "the end included" if self.includes_end else ""
        return ", with ".join(filter(None, [self.unit, self.line_ends, end]))


# Where several fit equally well, the earlier is taken.
_COUNTINGS = [
    Counting(*parts) for parts in product((False, True), (_AS_WRITTEN, _CRLF, _LF), (_CHARACTERS, _UTF_16, _UTF_8))
]


class _Text:
    def __init__(self, text: str) -> None:
        self.text = text
        self._offsets: dict[tuple[str, str], np.ndarray] = {}
        self._is_ascii, self._has_lines = text.isascii(), "\n" in text

    def effective(self, counting: Counting) -> Counting:
        """Without what makes no difference in this text."""
        unit = _CHARACTERS if self._is_ascii else counting.unit
        return Counting(counting.includes_end, counting.line_ends if self._has_lines else _AS_WRITTEN, unit)

    def place(self, offset: int, counting: Counting) -> int | None:
        """`None` beyond the text, or within a character."""
        if (key := (counting.unit, counting.line_ends)) == (_CHARACTERS, _AS_WRITTEN):
            return offset if offset <= len(self.text) else None
        if key not in self._offsets:
            self._offsets[key] = np.concatenate([[0], np.cumsum(self._widths(*key))])
        place = int(np.searchsorted(offsets := self._offsets[key], offset))
        return place if place < len(offsets) and offsets[place] == offset else None

    def _widths(self, unit: str, line_ends: str) -> np.ndarray:
        codes = np.frombuffer(self.text.encode("utf-32-le", "replace"), "<u4")
        longer_from = {_CHARACTERS: [], _UTF_16: [0x10000], _UTF_8: [0x80, 0x800, 0x10000]}[unit]
        widths = 1 + np.searchsorted(longer_from, codes, side="right")
        if line_ends == _CRLF:
            widths[[found.start() for found in re.finditer(r"(?<!\r)\n", self.text)]] = 2
        elif line_ends == _LF:
            widths[[found.start() for found in re.finditer(r"\r\n", self.text)]] = 0
        return widths

    def span(self, mark: Mark, counting: Counting) -> Span | None:
        if (start := self.place(mark.start, counting)) is None:
            return None
        end = None if mark.end is None else self.place(mark.end + counting.includes_end, counting)
        if mark.text is None:
            return (start, end) if end is not None and self.text[start:end].strip() else None
        has_end = mark.end is None or end == start + len(mark.text)
        return (start, start + len(mark.text)) if has_end and self.text.startswith(mark.text, start) else None

    def misfit(self, mark: Mark, counting: Counting) -> int:
        """A mark's own text settles it. Without one, a span should hold whole words."""
        if (span := self.span(mark, counting)) is None:
            return _WRONG
        if mark.text is not None:
            return 0
        if any(cuts_word(self.text, edge) for edge in span):
            return _WRONG
        part = self.text[slice(*span)]
        return 0 if part == part.strip() else _PADDED

    def misfits(self, marks: Sequence[Mark], countings: Sequence[Counting]) -> dict[Counting, int]:
        effective = {counting: self.effective(counting) for counting in countings}
        sums = {own: sum(self.misfit(mark, own) for mark in marks) for own in set(effective.values())}
        return {counting: sums[own] for counting, own in effective.items()}


def _best(misfits: Mapping[Counting, int]) -> list[Counting]:
    least = min(misfits.values())
    return [counting for counting, misfit in misfits.items() if misfit == least]


def settle_countings(
    sources: Sequence[Source], names: Mapping[str, str], read: Callable[[Cells], tuple[str, Sequence[Mark]]]
) -> None:
    """Note with each source how its first rows count. `read` gives a row's text and its marks."""
    most = max(_ROWS_EXAMINED // len(sources), _ROWS_OF_A_FILE)
    for source in sources:
        if _NOTE in source.notes():
            continue
        misfits = Counter(dict.fromkeys(_COUNTINGS, 0))
        chunks = (part for whole in Piece(source).chunks(list(names.values())) for part in whole.cut(_ROWS_OF_A_FILE))
        for cells in islice((cells for chunk in chunks for cells in cells_of(chunk, names)), most):
            with suppress(BadValue):  # the encoding will name it
                text, marks = read(cells)
                misfits.update(_Text(text).misfits(marks, _COUNTINGS) if marks else {})
        best = _best(misfits)
        if best[0] != _COUNTINGS[0]:
            warn_once(f"Reading the offsets in {source.name} as {best[0]}. Those of predictions count characters.")
        # As a note it reaches every chunk of the source, and also the rows that prove the saved model.
        note = " ".join(str(_COUNTINGS.index(counting)) for counting in best)
        source.task_notes = {**source.task_notes, _NOTE: note}


def spans_of(cells: Cells, text: str, marks: Sequence[Mark]) -> dict[Mark, Span]:
    """In characters."""
    if not marks:
        return {}
    note = (cells.chunk.table.schema.metadata or {}).get(_NOTE)
    of_file = [_COUNTINGS[int(number)] for number in note.split()] if note else _COUNTINGS
    whole = _Text(text)
    misfits = whole.misfits(marks, of_file)
    if min(misfits.values()) and all(mark.text is not None for mark in marks):
        of_row = whole.misfits(marks, _COUNTINGS)  # texts are proof enough that this row was counted otherwise
        misfits = misfits if min(of_row.values()) else of_row
    chosen, *equals = _best(misfits)
    spans = {}
    for mark in marks:
        if (span := whole.span(mark, chosen)) is None or whole.misfit(mark, chosen) == _WRONG:
            raise cells.bad(mark.role, _problem(whole, mark, chosen))
        spans[mark] = span
        for other in equals:
            differs_in_unit = other._replace(unit=chosen.unit) == chosen
            if differs_in_unit and mark.text is None and (rival := whole.span(mark, other)):
                _refuse_rivals(cells, mark, {chosen: text[slice(*span)].strip(), other: text[slice(*rival)].strip()})
    return spans


def _refuse_rivals(cells: Cells, mark: Mark, readings: dict[Counting, str]) -> None:
    if len(set(readings.values())) > 1:
        both = " and ".join(f"{quoted(part)} in {counting.unit}" for counting, part in readings.items())
        raise cells.bad(mark.role, f"{mark.start} to {mark.end} is {both}, and no row shows which. Give each its text.")


def _problem(whole: _Text, mark: Mark, counting: Counting) -> str:
    text, start = whole.text, whole.place(mark.start, counting)
    counted = "" if counting == _COUNTINGS[0] else f" (in {counting}, as the file's other offsets)"
    if mark.text is None:
        if span := whole.span(mark, counting):
            return (
                f"{mark.start} to {mark.end}{counted} is {quoted(text[slice(*span)])}, which cuts a word. Correct the "
                "offsets or, if that part is meant, give it as 'text' too."
            )
        return f"{mark.start} to {mark.end}{counted} is no part of the text. Correct the offsets."
    if start is not None and text.startswith(mark.text, start):
        return f"{quoted(mark.text)} from {mark.start} cannot end at {mark.end}. The end is after its last letter."
    there = "nothing" if start is None else quoted(text[start : start + len(mark.text)])
    places = [found.start() for found in re.finditer(re.escape(mark.text), text)]
    nearest = min(places, key=lambda place: abs(place - mark.start), default=None)
    fix = "It is nowhere in the text" if nearest is None else f"It is at {nearest}"
    return f"the text has {there} at {mark.start}{counted}, not {quoted(mark.text)}. {fix}."
