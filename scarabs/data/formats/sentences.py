"""A table with a row for each word, as one with a row for each sentence.

Everything after it sees only whole sentences, so neither the held-out rows nor the pieces of a file can cut one.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

import pyarrow as pa

from scarabs.core.errors import InputError, quoted
from scarabs.data.cells import parsed, written
from scarabs.data.formats.conll import ConllFile
from scarabs.data.formats.delimited import DelimitedFile
from scarabs.data.formats.file import File
from scarabs.data.formats.memory import table_from_rows
from scarabs.data.formats.usual_names import TAG_COLUMNS, WORD_COLUMNS, adopt_usual_name
from scarabs.data.formats.word_lines import DOCUMENT_START, WordLines
from scarabs.data.source import Source, Span, folded

_NUMBERED = r"(id|idx|index|no|nr|num|number|#)"
_SENTENCE_ID = re.compile(rf"(sentence|sent|sen)s?{_NUMBERED}?")
_OTHER_ID = re.compile(
    rf"(s|seq|sequence|utterance|doc|document|article|text|tweet|post|example|review|message|paragraph|line)"
    rf"{_NUMBERED}|id|doc|document"
)
_ROWS_EXAMINED = 2000
_SENTENCES_AT_ONCE = 4096

Word = dict[str, Any]


class Sentences(Source):
    """An id keeps its one value, and every other column becomes a list."""

    has_fixed_types = False

    def __init__(self, words: Source, word_column: str, ids: Sequence[str]) -> None:
        self.words, self.word_column, self.ids = words, word_column, ids
        self.name, self.folder, self.entry, self.header = words.name, words.folder, words.entry, words.columns
        self.missing_column_hint = words.missing_column_hint
        self._of_a_sentence = [*ids, *words.partitions]

    def stamp(self) -> Any:
        return ["sentences", self.words.stamp()]

    def size(self) -> int:
        return self.words.size()

    def most_rows(self) -> float:
        return self.words.most_rows()

    def stored_classes(self, own_name: str) -> list[str]:
        return self.words.own_classes(own_name)

    def name_row(self, row: int) -> str:
        return f"{self.name}, sentence {row + 1}"

    @cached_property
    def _word_spans(self) -> list[Span]:
        return self.words.spans()

    def spans(self) -> list[Span]:
        return [(number, number + 1) for number in range(len(self._word_spans))]

    def read(self, span: Span, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        sentences = map(self._joined, self._sentences(span))
        while rows := list(islice(sentences, _SENTENCES_AT_ONCE)):
            yield table_from_rows(rows, self.name)

    def _sentences(self, span: Span) -> Iterator[list[Word]]:
        """A piece starts at the first boundary that it can see by itself. The one before it reads on up to there."""
        start, end = span
        parts = [(0, None)] if span == (0, None) else self._word_spans
        sentence, previous, was_blank, has_begun = list[Word](), None, False, start == 0
        for number in range(start, len(parts)):
            is_beyond = end is not None and number >= end
            for place, word in enumerate(self._rows(parts[number])):
                is_blank = _is_blank(word, self.word_column, self._of_a_sentence)
                if previous and (was_blank or any(_is_new(previous, word, name) for name in self.ids)):
                    if sentence:
                        yield sentence
                    sentence = []
                    if place > 0 and is_beyond:
                        return
                    has_begun = has_begun or place > 0
                if has_begun and not is_blank:
                    sentence.append(word)
                previous, was_blank = word, is_blank
        if sentence:
            yield sentence

    def _rows(self, span: Span) -> Iterator[Word]:
        """Where sentences have ids of their own, a blank row means nothing."""
        has_sentence_ids = any(_SENTENCE_ID.fullmatch(folded(name)) for name in self.ids)
        for word in _rows_of(self.words, span):
            if not (has_sentence_ids and _is_blank(word, self.word_column, self._of_a_sentence)):
                yield word

    def _joined(self, sentence: list[Word]) -> dict[str, Any]:
        row: dict[str, Any] = {name: [word.get(name) for word in sentence] for name in self.header}
        if isinstance(self.words, WordLines):  # there an empty cell is an empty word, and no missing value
            row[self.word_column] = [word or "" for word in row[self.word_column]]
        return row | {name: sentence[0].get(name) for name in self._of_a_sentence}


class SentenceFile(Sentences, File):
    def __init__(self, words: File, word_column: str, ids: Sequence[str]) -> None:
        Sentences.__init__(self, words, word_column, ids)
        self.place = words.place


def _rows_of(source: Source, span: Span) -> Iterator[Word]:
    for table in source.tables(span, None):
        for batch in table.to_batches(_ROWS_EXAMINED):
            yield from batch.to_pylist()


def _is_missing(cell: Any) -> bool:
    return cell is None or cell == "" or cell != cell


def _is_blank(word: Word, word_column: str, ids: Sequence[str]) -> bool:
    if not _is_missing(word.get(word_column)):
        return word[word_column] == DOCUMENT_START
    return all(_is_missing(cell) for name, cell in word.items() if name not in ids and not name.startswith("Unnamed: "))


def _is_new(previous: Word, word: Word, id_column: str) -> bool:
    """An id may be written only beside a sentence's first word."""
    return not _is_missing(cell := word.get(id_column)) and cell != previous.get(id_column)


def as_sentences(source: Source, tokens: str, tags: str, labelled: bool) -> Source:
    """The source itself, if a row is a sentence already. Its words and tags get these names."""
    if isinstance(source, Sentences):
        return source
    if isinstance(source, ConllFile):
        source.renamed = {}  # the job may name other columns than those that were guessed
    for role, name, usual in ("tokens", tokens, WORD_COLUMNS), ("tags", tags, TAG_COLUMNS):
        adopt_usual_name(source, name, usual, source.stand_ins.get(role) if isinstance(source, ConllFile) else None)
    if tokens not in source.columns or (labelled and tags not in source.columns):
        return source
    words = WordLines.of_table(source) if isinstance(source, DelimitedFile) else source
    if isinstance(words, WordLines):
        rows = [dict(zip(words.columns, row, strict=False)) for row in words.first_rows(_ROWS_EXAMINED)]
    else:
        rows = list(islice(_rows_of(words, (0, None)), _ROWS_EXAMINED))
    if not _has_a_word_a_row(rows, tokens, tags):
        return source
    ids = _id_columns(words, rows, others=(tokens, tags))
    are_blank = [_is_blank(row, tokens, ids) for row in rows]
    has_gaps = any(above and not below for above, below in pairwise(are_blank))
    has_gaps = has_gaps and (labelled or isinstance(words, WordLines))  # or else it is an empty text to predict
    is_one_sentence = isinstance(words, ConllFile) and len(rows) < _ROWS_EXAMINED
    if ids or has_gaps or is_one_sentence:
        return SentenceFile(words, tokens, ids) if isinstance(words, File) else Sentences(words, tokens, ids)
    if labelled and len(_filled(rows, tags)) > 1:
        raise InputError(
            f"{source.name} has a word in each row, and nothing shows where a sentence ends. Add a column sentence_id, "
            "or a blank row after each sentence. If each word stands alone, write it and its tag as lists."
        )
    return source


def _filled(rows: Sequence[Word], column: str) -> list[Any]:
    return [row[column] for row in rows if not _is_missing(row.get(column))]


def _has_a_word_a_row(rows: Sequence[Word], tokens: str, tags: str) -> bool:
    """Some words may hold a space, as in Vietnamese, and so may some tags."""
    single_words = _share_of_single_items(_filled(rows, tokens))
    if not (cells := _filled(rows, tags)):
        return single_words > 0.9
    shares = single_words, _share_of_single_items(cells)
    return min(shares) > 0.5 and max(shares) > 0.98


def _share_of_single_items(cells: Sequence[Any]) -> float:
    """Those that are no list in any form."""
    values = [parsed(cell) if isinstance(cell, str) else cell for cell in cells]
    singles = [one for one in values if isinstance(one, str | int | float) and len(written(one).split()) <= 1]
    return len(singles) / max(len(cells), 1)


def _id_columns(words: Source, rows: Sequence[Word], others: Sequence[str]) -> list[str]:
    """Those that tell sentences apart. Sentences may be numbered anew in each document, so all of them count."""
    found = []
    for name in words.columns[: len(words.header)]:
        is_sentence_id = bool(_SENTENCE_ID.fullmatch(folded(name)))
        is_candidate = _OTHER_ID.fullmatch(folded(name)) or (isinstance(words, ConllFile) and name in words.id_columns)
        if name in others or not (is_sentence_id or is_candidate) or not (cells := _filled(rows, name)):
            continue
        filled = [row for row in rows if not all(map(_is_missing, row.values()))]
        changes = sum(_is_new(above, below, name) for above, below in pairwise(filled))
        has_runs = changes <= 0.6 * (len(filled) - 1)
        if is_sentence_id and not has_runs and len(set(map(str, cells))) < 0.5 * changes:
            raise InputError(
                f"{words.name} has a word in each row, but the rows with one {quoted(name)} are not together. Sort "
                "them by sentence, with the words in their order."
            )
        if is_sentence_id or (has_runs and changes):
            found.append(name)
    return found
