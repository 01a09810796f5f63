"""What every kind of input has in common: it is cut into pieces, and a piece is read as chunks of rows."""

import json
import math
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.errors import InputError, quoted
from scarabs.core.settings.features import Feature
from scarabs.data.class_columns import ClassColumn, class_names_of, is_unlabelled
from scarabs.data.sizes import CHUNK_ROWS, in_chunks

MOST_COLUMNS = 50_000
_SPACING = re.compile(r"^#+ |[\s_-]")
# In a table's metadata: how its file writes numbers and dates. Only a column's kind tells whether `1,2` is a number.
DECIMAL_MARK, DAY_FIRST = b"scarabs.decimal", b"scarabs.day_first"
OWN_NOTES = b"scarabs.own_notes"  # in the metadata of a column from another file, which has those two for itself
# A column of JSON text, with a row's cells as they were written. Arrow gives all cells of a column one type, and all of
# its objects the same keys.
AS_WRITTEN = "\0as written"

# A start and an end, in the source's own unit: bytes, row groups or rows. `None` is the end of the source.
Span = tuple[int, int | None]


class Additions(NamedTuple):
    """The columns that a job looks up for a source's rows. Its shares have them, and its own chunks do not."""

    columns: Mapping[str, str | None] = {}  # each with the side that it describes, if that is the user or the item
    kinds: Mapping[str, Feature] = {}  # of these and of the ids, unless the job states others
    tables: Sequence[Sequence["Source"]] = ()  # the side tables, which only the first training source holds


class Source(ABC):
    """One file, or one table in memory."""

    name: str
    header: list[str]  # its own names for its columns
    schema: pa.Schema = pa.schema([])  # empty unless its format stores one
    renamed: Mapping[str, str] = {}  # those that the job or the model spells otherwise
    partitions: Mapping[str, str | None] = {}  # the columns that its folders give, as in `day=3/`
    outer_partitions: Mapping[str, str | None] = {}  # from above the path that was named: columns only if asked for
    decimal: str | None = None  # set where its numbers need rewriting
    day_first: bool | None = None
    task_notes: Mapping[bytes, str] = {}  # what a task has found out about it as a whole
    missing_column_hint = ""
    is_delimited = False  # every cell is text, and a row may be blank
    has_fixed_types = True
    has_header = True
    folder: str | None = ""  # where relative paths in its cells start; `None` where they may name no file
    entry = 0  # the place of its path in the list that the job gives
    noted_classes: Mapping[str, list[str]] = {}  # the names of each column's classes, from a file beside it
    class_columns: Mapping[str, ClassColumn] = {}  # the label columns whose numbers stand for names
    required_labels: Sequence[str] = ()  # a row with -1 in one of these is neither learnt nor scored
    unlabelled_rows = 0
    adds_written_rows = False  # whether its tables get the column `AS_WRITTEN`, unless they are exact without it
    additions = Additions()
    rewrites: Mapping[str, Callable[[pa.Table, str], pa.Array]] = {}  # what a column's cells become

    @abstractmethod
    def stamp(self) -> Any:
        """A JSON value that changes whenever the rows do."""

    def size(self) -> int:
        """Roughly its bytes, to judge whether workers repay their start. 0 if that is not known."""
        return 0

    def row_count(self, span: Span) -> int | None:
        """Where it is known without reading the rows."""
        return None

    def most_rows(self) -> float:
        """As far as that is known without reading them. Real rows take over a bit each, even when compressed."""
        known = self.row_count((0, None))
        return (8 * self.size() or math.inf) if known is None else known

    def spans(self) -> list[Span]:
        """Parts that can be read side by side."""
        return [(0, None)]

    @abstractmethod
    def read(self, span: Span, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        """Tables with at least `columns`, or with all of them for `None`."""

    @property
    def columns(self) -> list[str]:
        return [*(self.renamed.get(name, name) for name in (*self.header, *self.partitions)), *self.additions.columns]

    def own_name(self, column: str) -> str:
        return next((own for own, name in self.renamed.items() if name == column), column)

    def adopt(self, names: Sequence[str]) -> None:
        """Take the spelling of these names for columns that differ from them only in case and spacing."""
        present, wanted = set(self.columns), set(names)
        if not (absent := [name for name in dict.fromkeys(names) if name not in present]):
            return
        spare: dict[str, list[str]] = {}
        for own in (*self.header, *self.partitions):
            if own not in wanted and own not in self.renamed:
                spare.setdefault(folded(own), []).append(own)
        for name in absent:
            if len(found := spare.pop(folded(name), [])) == 1:
                self.renamed = {**self.renamed, found[0]: name}
            elif name in self.outer_partitions:
                self.partitions = {**self.partitions, name: self.outer_partitions[name]}

    def keep_nested_cells(self) -> None:
        """Add `AS_WRITTEN` to its tables if they may change a list or an object, for `rows_as_written`."""
        return

    def notes(self) -> dict[bytes, str]:
        notes = {DECIMAL_MARK: self.decimal, DAY_FIRST: self.day_first}
        return {key: str(note) for key, note in notes.items() if note is not None} | dict(self.task_notes)

    def tables(self, span: Span, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        """What `read` gives, under the adopted names, and with what is known of the source as a whole."""
        unread = {*self.partitions, *self.additions.columns}
        own_names = {name: own for own, name in self.renamed.items()}
        own = columns and [name for column in columns if (name := own_names.get(column, column)) not in unread]
        notes = self.notes()
        for table in self.read(span, own or (self.header[:1] if columns else None)):
            for name, value in self.partitions.items():
                if name not in table.column_names:
                    table = table.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(table)))
            present = set(table.column_names)
            for name, adopted in self.renamed.items():
                if name in present and adopted in present:  # in later JSON rows
                    raise InputError(f"{self.name} has both {quoted(name)} and {quoted(adopted)}. Use one spelling.")
            if self.renamed:
                table = table.rename_columns([self.renamed.get(name, name) for name in table.column_names])
            yield from map(_with_common_types, in_chunks(table.replace_schema_metadata(notes) if notes else table))

    def lacks(self, columns: Sequence[str]) -> list[str]:
        present = set(self.columns)
        return [column for column in columns if column not in present]

    def stored_classes(self, own_name: str) -> list[str]:
        """The names of a column's classes, as Hugging Face's `datasets` notes them in a schema."""
        with suppress(ValueError, KeyError, TypeError, IndexError):
            return class_names_of(_features_in(self.schema.metadata[b"huggingface"])[own_name])
        return []

    def own_classes(self, column: str) -> list[str]:
        """What the numbers that it stores in a column stand for, if it says."""
        return self.stored_classes(self.own_name(column)) or self.noted_classes.get(self.own_name(column), [])

    def class_names(self, column: str) -> list[str]:
        """The same for the numbers in its chunks, which may be those of another file."""
        return list(self.class_columns[column].names) if column in self.class_columns else self.own_classes(column)

    def skip_unlabelled(self, columns: Sequence[str]) -> None:
        self.required_labels = columns
        tables = self.tables((0, None), columns) if columns else ()
        self.unlabelled_rows = sum(int(_unlabelled_in(table, columns).sum()) for table in tables)

    def name_row(self, row: int) -> str:
        return f"{self.name}, row {row + 1}"

    def is_empty(self) -> bool:
        return not any(len(table) for table in self.read((0, None), None))

    def check_names(self) -> None:
        if len(self.header) > MOST_COLUMNS:
            raise too_many_columns(self.name)
        for name, count in Counter(self.header).items():
            if not name:
                raise InputError(f"{self.name} has a column without a name. Name or remove it.")
            if count > 1:
                raise InputError(f"{self.name} has {count} columns named {quoted(name)}. Rename or remove the extras.")


def every_source(splits: Mapping[str, Sequence[Source]]) -> list[Source]:
    return [source for opened in splits.values() for source in opened]


def every_input(splits: Mapping[str, Sequence[Source]]) -> list[Source]:
    """The side tables too."""
    sources = every_source(splits)
    return [*sources, *(one for source in sources for table in source.additions.tables for one in table)]


def folded(name: str) -> str:
    """The same for `user_id`, `User ID` and `userId`, and for `# user_id` as NumPy starts a header."""
    return _SPACING.sub("", unicodedata.normalize("NFKC", name).casefold())


def too_many_columns(name: str) -> InputError:
    return InputError(f"{name} has more than {MOST_COLUMNS:,} columns. Put such values into one column of lists.")


class BadValue(Exception):
    """A value that cannot be used, at position `row` of the array in hand. `Chunk.blame` names its file and row."""

    def __init__(self, row: int, problem: str, column: str | None = None) -> None:
        super().__init__(row, problem, column)
        self.row, self.problem, self.column = int(row), problem, column


@contextmanager
def in_column(name: str) -> Iterator[None]:
    try:
        yield
    except BadValue as bad:
        raise BadValue(bad.row, bad.problem.replace("COLUMN", name), name) from None


@dataclass(frozen=True)
class Piece:
    """The unit of parallel work."""

    source: Source
    span: Span = (0, None)

    def chunks(self, columns: Sequence[str] | None = None, skip_blank_rows: bool = False) -> Iterator["Chunk"]:
        """Rows that are learnt or scored `skip_blank_rows`, which also leaves out the unlabelled ones."""
        required = self.source.required_labels if skip_blank_rows and self.source.unlabelled_rows else ()
        columns = columns and list(dict.fromkeys([*columns, *required]))
        for chunk in self.rows_to_learn(columns) if skip_blank_rows else self._all_rows(columns):
            if not required or len(chunk := chunk.select(~_unlabelled_in(chunk.table, required))):
                yield chunk.with_classes_translated().rewritten()

    def rows_to_learn(self, columns: Sequence[str] | None) -> Iterator["Chunk"]:
        """Only all of its cells show that a row is blank. So a chunk may hold more columns than were asked for."""
        if self.source.is_delimited:
            return map(Chunk.without_blank_rows, self._all_rows(None))
        return self._all_rows(columns)

    def _all_rows(self, columns: Sequence[str] | None) -> Iterator["Chunk"]:
        done = 0
        for table in self.source.tables(self.span, columns):
            for start in range(0, len(table), 2 * CHUNK_ROWS):
                part = table.slice(start, 2 * CHUNK_ROWS)
                yield Chunk(part, self, np.arange(done, done + len(part)))
                done += len(part)

    def count_rows(self) -> int:
        known = None if self.source.unlabelled_rows else self.source.row_count(self.span)
        return sum(map(len, self.chunks(self.source.columns[:1], skip_blank_rows=True))) if known is None else known

    def locate(self, row: int) -> str:
        return self.source.name_row(self.rows_before + row)

    @cached_property
    def rows_before(self) -> int:
        """This may read the file up to here."""
        start = self.span[0]
        return sum(map(len, self.source.read((0, start), self.source.header[:1]))) if start else 0


@dataclass(frozen=True)
class Chunk:
    table: pa.Table
    piece: Piece
    rows: np.ndarray  # where each row stands in the piece

    def __len__(self) -> int:
        return len(self.rows)

    def is_text(self, array: pa.Array) -> bool:
        """Whether its writer meant a column as text. In a CSV file, every column is."""
        return not self.piece.source.is_delimited and array.type in (pa.string(), pa.large_string())

    def select(self, keep: np.ndarray) -> "Chunk":
        return self if keep.all() else replace(self, table=self.table.filter(keep), rows=self.rows[keep])

    def cut(self, size: int | None) -> Iterator["Chunk"]:
        size = size or max(len(self), 1)
        for start in range(0, len(self), size):
            yield replace(self, table=self.table.slice(start, size), rows=self.rows[start : start + size])

    def without_blank_rows(self) -> "Chunk":
        """Drop the rows of bare delimiters that spreadsheets leave in a CSV file."""
        blank = np.ones(len(self), bool)
        for column in self.table.columns[: len(self.piece.source.header)]:
            is_padding = pc.ascii_is_space(column) if column.type == pa.string() else pa.repeat(False, len(column))
            blank &= np.asarray(pc.or_kleene(pc.is_null(column), is_padding))
            if not blank.any():
                break
        return self.select(~blank)

    def with_classes_translated(self) -> "Chunk":
        table = self.table
        for name, classes in self.piece.source.class_columns.items():
            if name in table.column_names:
                translated = classes.translated(column_of(table, name))
                table = replace_column(table, name, translated)
        return self if table is self.table else replace(self, table=table)

    def rewritten(self) -> "Chunk":
        table = self.table
        for name, rewrite in self.piece.source.rewrites.items():
            if name in table.column_names:
                with self.blame(), in_column(name):
                    table = replace_column(table, name, rewrite(table, name))
        return self if table is self.table else replace(self, table=table)

    @contextmanager
    def blame(self) -> Iterator[None]:
        try:
            yield
        except BadValue as bad:
            raise InputError(self.explain(bad)) from None

    def explain(self, bad: BadValue) -> str:
        column = "" if bad.column is None else f", column {quoted(bad.column)}"
        return f"{self.piece.locate(int(self.rows[bad.row]))}{column}: {bad.problem}"


def _common_type(kind: pa.DataType) -> pa.DataType:
    """Many of Arrow's functions do not take its newer types."""
    if isinstance(kind, pa.ListType | pa.LargeListType) and _common_type(kind.value_type) != kind.value_type:
        return pa.large_list(_common_type(kind.value_type))
    if pa.types.is_decimal(kind) and kind.bit_width < 128:
        return pa.decimal128(kind.precision, kind.scale)
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _common_type(kind.value_type), kind.ordered)
    if pa.types.is_binary_view(kind):
        return pa.large_binary()
    return pa.large_string() if pa.types.is_string_view(kind) else kind


def _with_common_types(table: pa.Table) -> pa.Table:
    if all(_common_type(kind) == kind for kind in set(table.schema.types)):
        return table
    fields = [field.with_type(_common_type(field.type)) for field in table.schema]
    return table.cast(pa.schema(fields, table.schema.metadata))


@lru_cache(maxsize=16)  # a wide table is asked about each of its columns
def _features_in(notes: bytes) -> Any:
    return json.loads(notes)["info"]["features"]


def _unlabelled_in(table: pa.Table, columns: Sequence[str]) -> np.ndarray:
    found = np.zeros(len(table), bool)
    for name in set(columns).intersection(table.column_names):
        found |= is_unlabelled(column_of(table, name))
    return found


def with_columns(table: pa.Table, names: Iterable[str]) -> pa.Table:
    """Those that it lacks are added, with every value missing."""
    present = set(table.column_names)
    for name in dict.fromkeys(names):
        if name not in present:
            table = table.append_column(name, pa.nulls(len(table)))
    return table


def replace_column(table: pa.Table, name: str, cells: pa.Array) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, cells)


def rows_as_written(table: pa.Table) -> list[dict[str, Any]]:
    """With the cells of `AS_WRITTEN`, if it has that column. Its other columns must have their source's own names."""
    rows = table.to_pylist()
    if AS_WRITTEN in table.column_names:
        for row in rows:
            written = json.loads(row.pop(AS_WRITTEN))
            row.update({name: cell for name, cell in written.items() if name in row and cell is not None})
    return rows


def without_dictionaries(table: pa.Table) -> pa.Table:
    fields = [
        field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field
        for field in table.schema
    ]
    schema = pa.schema(fields, table.schema.metadata)
    return table if schema == table.schema else table.cast(schema)


def column_of(table: pa.Table, name: str) -> pa.Array:
    """One column as a plain array."""
    column = table[name]
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(array, pa.ExtensionArray) and "uuid" not in array.type.extension_name:
        array = array.storage
    if pa.types.is_run_end_encoded(array.type):
        return pc.run_end_decode(array)
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def python_values(array: pa.Array) -> list[Any]:
    """With the objects that `datasets` keeps as JSON text, where those of a field have no type in common."""
    cells = array.to_pylist()
    return [_with_objects(cell, array.type) for cell in cells] if "arrow.json" in str(array.type) else cells


def _with_objects(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {field.name: _with_objects(value[field.name], field.type) for field in kind}
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return [_with_objects(item, kind.value_type) for item in value] if is_list else value
