"""CoNLL and its relatives: a word on each line, a blank line after each sentence, and mostly no names for columns."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from scarabs.core.job import Reading
from scarabs.data.formats.dialect import WHITESPACE
from scarabs.data.formats.heading import by_place
from scarabs.data.formats.sniffing import usual_width
from scarabs.data.formats.text import Text
from scarabs.data.formats.usual_names import TAG_COLUMNS, WORD_COLUMNS
from scarabs.data.formats.word_lines import COMMENT_LINE, DOCUMENT_START, Row, WordLines, cells_in, head_lines
from scarabs.data.known import KnownColumns
from scarabs.data.source import folded

_NAMED = re.compile(r"\.(conll\w*|iob\w*|bio|bioes|bilou|bmes)(\.\w+)?$", re.IGNORECASE)
_SPAN_TAG = re.compile(r"O|[BIESLUM]([-_]\S+)?")
_CHUNK_TAG = re.compile(r"[BIES]-(NP|VP|NC|VC|N)")
_INDEX = re.compile(r"\d+([-.]\d+)?")
_CONLL_U = ["id", "tokens", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_LISTED_COLUMNS = "# global.columns ="  # of CoNLL-U Plus
_LINES_EXAMINED = 5000

Column = Sequence[str]


class ConllFile(WordLines):
    has_header = False
    is_indexed = False  # whether a line starts with a number
    id_columns: Sequence[str] = ()  # those that may tell sentences apart
    stand_ins: Mapping[str, str] = {}  # the columns of the words and the tags, where they have no such names
    span_tags: int | None = None  # the place of a column with tags such as B-PER

    def is_no_word(self, row: Row) -> bool:
        """A comment may have as many parts as a word's line, and a word may be `#`."""
        first = row[0] or ""
        if self.is_indexed:
            # CoNLL-U gives "vámonos" as 1-2 above its two words, and a word that is only implied as 8.1.
            return first.startswith("#") or (bool(_INDEX.fullmatch(first)) and not first.isdecimal())
        if not first.startswith("#") or not COMMENT_LINE.match(line := " ".join(filter(None, row))):
            return super().is_no_word(row)
        if self.span_tags is not None:
            return not _SPAN_TAG.fullmatch((row[self.span_tags] or "").strip())
        return self.delimiter != "\t" and (len(row) == 1 or bool(re.match(r"#+ +[a-z]{3,}\b", line)))


def open_conll(text: Text, options: Reading, known: KnownColumns) -> ConllFile | None:
    """`None` if it is an ordinary table, or no table."""
    all_lines = head_lines(text)[:_LINES_EXAMINED]
    lines = [line for line in all_lines if line.strip() and not line.startswith(("#", DOCUMENT_START))]
    if not lines or options.header_line:
        return None
    delimiter = options.delimiter or _delimiter(lines)
    rows = [cells_in(line.rstrip(" \t") if delimiter == "\t" else line, delimiter) for line in lines]
    width = usual_width(list(map(len, rows)))
    has_header = not all_lines[0].startswith(DOCUMENT_START) and _is_header(rows, known)
    header, rows = rows[0], [row for row in rows[has_header:] if len(row) == width]
    columns = [[cell.strip() for cell in column] for column in zip(*rows, strict=True)]
    is_csv = delimiter == WHITESPACE and any(all(mark in line for line in lines) for mark in ",;|")
    if not rows or is_csv or (has_header and (delimiter != WHITESPACE or len(header) != width)):
        return None
    has_gaps = any(not above.strip() and below.strip() for above, below in pairwise(all_lines[1:]))
    is_regular = len(header) == width and len(rows) >= 0.9 * len(lines) - 1
    if not _NAMED.search(text.place.name) and not (is_regular and (has_gaps or any(map(_has_span_tags, columns)))):
        return None
    stated = header if has_header else options.column_names or _listed_columns(all_lines)
    file = ConllFile(text, stated or by_place(width), delimiter, options.quotes)
    file.has_header, file.is_indexed = has_header, _is_index(columns[0]) and width > 1 and not has_header
    if not stated:
        _name_columns(file, columns)
    elif "upos" in stated and not TAG_COLUMNS.intersection(map(folded, stated)):
        file.stand_ins = {"tags": "upos"}
    file.renamed = {own: role for role, own in file.stand_ins.items()}
    return file


def _delimiter(lines: Sequence[str]) -> str:
    if 2 * sum("\t" in line.strip() for line in lines) > len(lines):
        return "\t"
    for mark in ",;|":
        if 2 * sum(mark in line and bool(_SPAN_TAG.fullmatch(line.split(mark)[-1])) for line in lines) > len(lines):
            return mark
    return WHITESPACE


def _is_header(rows: Sequence[Sequence[str]], known: KnownColumns) -> bool:
    """A file may also start with the word "text" or "label", but then its tag is one of the file's tags."""
    first = [cell.strip('" ') for cell in rows[0]]
    if any(map(_SPAN_TAG.fullmatch, first)):
        return False
    below = [row for row in rows[1:] if len(row) == len(first)]
    if len(first) > 1 and any(map(_has_span_tags, zip(*below, strict=True))):
        return True
    names = WORD_COLUMNS | TAG_COLUMNS | set(map(folded, known.names))
    is_tag = len(first) > 1 and any(row[-1] == first[-1] and row != rows[0] for row in below)
    return not is_tag and bool(names.intersection(map(folded, first)))


def _listed_columns(lines: Sequence[str]) -> list[str] | None:
    if not lines[0].startswith(_LISTED_COLUMNS):
        return None
    return lines[0].removeprefix(_LISTED_COLUMNS).lower().split()


def _is_index(column: Column) -> bool:
    return all(map(_INDEX.fullmatch, column))


def _has_span_tags(column: Column) -> bool:
    return sum(bool(_SPAN_TAG.fullmatch(cell)) for cell in column) >= 0.9 * len(column)


def _name_columns(file: ConllFile, columns: Sequence[Column]) -> None:
    """Each keeps the name of its place, and the words and the tags get a second one."""
    tagged = [place for place, column in enumerate(columns) if _has_span_tags(column) and len(columns) > 1]
    is_conll_u = file.is_indexed and len(columns) >= len(_CONLL_U)
    if is_conll_u:
        file.header = [*_CONLL_U, *file.header[len(_CONLL_U) :]]
        word, tagged = 1, [place for place in tagged if place >= len(_CONLL_U)]
    else:
        # Before the word may stand its number, its tag, or the id of its sentence or document.
        ids = [place for place, column in enumerate(columns[:-1]) if _is_index(column) or _has_long_runs(column)]
        word = next((place for place in range(len(columns)) if place not in (*ids, *tagged)), 0)
        file.id_columns = [file.header[place] for place in ids if place < word and place not in tagged]
    file.stand_ins = stand_ins = {"tokens": file.header[word]}
    # CoNLL-2003 has chunks beside its entities, and some files have an inner level that is rarely used.
    tagged = [place for place in tagged if not any(map(_CHUNK_TAG.fullmatch, columns[place]))] or tagged
    tagged = [place for place in tagged if set(columns[place]) != {"O"}] or tagged[-1:]
    if len(tagged) == 1:
        stand_ins["tags"], file.span_tags = file.header[tagged[0]], tagged[0]
    elif tagged:  # the job must name one
        file.span_tags = tagged[0]
    elif word < len(columns) - 1:
        stand_ins["tags"] = "upos" if is_conll_u else file.header[-1]


def _has_long_runs(column: Column) -> bool:
    return len(column) > 4 and 2 * sum(above == below for above, below in pairwise(column)) > len(column)
