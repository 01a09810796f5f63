"""A sheet of an Excel or OpenDocument workbook. It is read as the CSV file that it would be saved as."""

import csv
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from itertools import islice
from typing import Any

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from scarabs.core.console import warn_once
from scarabs.core.errors import InputError, counted, listed, quoted, suggestion
from scarabs.core.job import Reading
from scarabs.core.storage import Place
from scarabs.data.formats import heading
from scarabs.data.formats.delimited import DelimitedFile
from scarabs.data.formats.file import reading
from scarabs.data.formats.sniffing import ROWS_EXAMINED
from scarabs.data.formats.text import Text
from scarabs.data.known import KnownColumns

MOST_BYTES = 1 << 30  # unpacked; a workbook can only be read whole
MOST_CELLS = 50_000_000
_HIGHEST_RATIO = 200  # real sheets unpack to about ten times their size
_SAVE_AS = "Save its rows as Parquet or CSV."
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^<>]*?\br="([A-Z]{1,3})(\d{1,9})"[^<>/]*+>')
_SHARED_TEXT = re.compile(rb't="s"[^<>]*+>\s*<(?:\w+:)?v>(\d{1,9})<')
_UNCOMPUTED = re.compile(rb'<c r="([A-Z]+)\d+"(?![^<>]*t="str")[^<>]*+><f[^<>]*+>[^<>]*+</f>(?:<v ?/>|<v></v>)?</c>')


class _SheetText(Text):
    def __init__(self, place: Place, content: pa.Buffer) -> None:
        self.content = content
        super().__init__(place, "utf-8")

    def open(self) -> pa.NativeFile:
        return pa.BufferReader(self.content)


class Sheet(DelimitedFile):
    def __init__(self, place: Place, options: Reading, known: KnownColumns) -> None:
        with reading(place):
            content = place.read_bytes()
        try:
            uncomputed = _inspect_archive(place, content) if content.startswith(b"PK") else {}
            book = CalamineWorkbook.from_filelike(io.BytesIO(content))
            sheet = _chosen_sheet(place, book, options.sheet, known)
        except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
            raise InputError(
                f"Cannot read {place} as an Excel workbook: {error}. Check that it is whole and has no password."
            ) from None
        formulas = uncomputed.get(f"xl/worksheets/sheet{book.sheet_names.index(sheet.name) + 1}.xml")
        if formulas:
            _report_uncomputed(place, formulas)
        self._mark = options.decimal or _mark_in_texts(sheet)
        as_csv = options.model_copy(update={"delimiter": ",", "quotes": True})
        super().__init__(_SheetText(place, _as_csv(place, sheet, self._mark)), as_csv, known)

    def settle_decimal(self, others: set[str], remembered: str | None) -> None:
        """Its numbers were written with the mark of those that it holds as text."""
        self.decimal = self._mark if self._mark == "," or self.numbers.has_groups else None


def _chosen_sheet(place: Place, book: CalamineWorkbook, wanted: str | int | None, known: KnownColumns) -> CalamineSheet:
    names = book.sheet_names
    if wanted is not None:
        by_name = {str(number): name for number, name in enumerate(names, 1)} | {name: name for name in names}
        if str(wanted) not in by_name:
            raise InputError(f"{place} has no sheet {quoted(wanted)}. {suggestion(str(wanted), names, 'sheets')}")
        return book.get_sheet_by_name(by_name[str(wanted)])
    filled = [sheet for sheet in map(book.get_sheet_by_name, names) if sheet.height]
    hidden = [about.name for about in book.sheets_metadata if about.visible != SheetVisibleEnum.Visible]
    visible = [sheet for sheet in filled if sheet.name not in hidden] or filled
    visible = _with_columns(visible, known)
    if len(visible) > 1:
        raise InputError(
            f"{place} has data on several sheets: {listed(sheet.name for sheet in visible)}. Name one in data.sheet."
        )
    if unread := [sheet.name for sheet in filled if sheet not in visible]:
        warn_once(f"Passing over other sheets in {place}: {listed(unread, 3)}. To read one, name it in data.sheet.")
    return visible[0] if visible else book.get_sheet_by_index(0)


def _with_columns(sheets: list[CalamineSheet], known: KnownColumns) -> list[CalamineSheet]:
    """Those whose header has columns of the job or the model. A sheet of notes may mention one in a row."""
    counts = []
    for sheet in sheets:
        rows = islice(_rows(sheet), heading.MOST_TITLE_ROWS)
        counts.append(max(heading.count_names(list(map(str, row)), known) for row in rows))
    least = min(max(counts, default=0), 2)
    return [sheet for sheet, count in zip(sheets, counts, strict=True) if count >= least]


def _rows(sheet: CalamineSheet) -> Iterator[list[Any]]:
    return sheet.iter_rows() if sheet.height else iter(())


def _mark_in_texts(sheet: CalamineSheet) -> str:
    columns = zip(*islice(_rows(sheet), ROWS_EXAMINED), strict=True)
    texts = {str(place): [cell for cell in cells[1:] if isinstance(cell, str)] for place, cells in enumerate(columns)}
    return "," if heading.numbers_in(texts).marks == {","} else "."


def _as_csv(place: Place, sheet: CalamineSheet, mark: str) -> pa.Buffer:
    """Compressed, since a source travels to the workers."""
    packed = pa.BufferOutputStream()
    with io.TextIOWrapper(pa.CompressedOutputStream(packed, "zstd"), "utf-8", "replace", newline="") as text:
        try:
            csv.writer(text).writerows([_cell_text(cell, mark) for cell in row] for row in _rows(sheet))
        except (ValueError, OverflowError) as error:
            raise InputError(f"Cannot read a cell of {place}: {error}. {_SAVE_AS}") from None
    return packed.getvalue()


def _cell_text(cell: Any, mark: str) -> str:
    if isinstance(cell, float):  # as every number is, even an id
        return str(int(cell)) if cell.is_integer() and abs(cell) < 2**63 else repr(cell).replace(".", mark)
    if isinstance(cell, timedelta):
        return _cell_text(cell.total_seconds(), mark)
    return str(cell)


def _inspect_archive(place: Place, content: bytes) -> dict[str, Counter[bytes]]:
    """Refuse what would not fit in memory. Gives each sheet's formulas without a stored result, by their column."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    parts = [part for part in archive.infolist() if part.filename.endswith((".xml", ".bin", ".rels"))]
    unpacked = sum(part.file_size for part in parts)
    if unpacked > min(MOST_BYTES, max(_HIGHEST_RATIO * len(content), MOST_BYTES // 32)):
        raise InputError(f"{place} unpacks to {unpacked >> 20:,} MB, which is too much for a workbook. {_SAVE_AS}")
    shared = next((archive.read(part) for part in parts if part.filename.endswith("sharedStrings.xml")), b"")
    lengths = [len(text) for text in re.split(rb"<(?:\w+:)?si\b", shared)[1:]]
    uncomputed = {}
    for part in parts:
        xml = archive.read(part)  # also proves the size that the archive states
        if "worksheets/" in part.filename:
            _refuse_large_sheet(place, xml, lengths)
            uncomputed[part.filename] = Counter(_UNCOMPUTED.findall(xml) if b"<f" in xml else ())
    return uncomputed


def _refuse_large_sheet(place: Place, xml: bytes, text_lengths: list[int]) -> None:
    """The library holds every cell of the rectangle in use, and a copy of a shared text in each of its cells."""
    letters, last_row, filled = set(), 0, 0
    for cell in _FILLED_CELL.finditer(xml):
        letters.add(cell[1])
        last_row, filled = max(last_row, int(cell[2])), filled + 1
    last = max(letters, key=lambda name: (len(name), name), default=b"")
    width = sum(26**power * (letter - ord("A") + 1) for power, letter in enumerate(reversed(last)))
    if width * last_row > min(MOST_CELLS, max(MOST_CELLS // 10, 20 * filled)):
        raise InputError(
            f"A sheet of {place} reaches to {last.decode()}{last_row}, which makes too many cells for a workbook. "
            "Delete any cell far from the table, or save its rows as Parquet or CSV."
        )
    if max(text_lengths, default=0) * filled > MOST_BYTES:
        used = (int(found[1]) for found in _SHARED_TEXT.finditer(xml))
        if sum(text_lengths[number] for number in used if number < len(text_lengths)) > MOST_BYTES:
            raise InputError(f"A sheet of {place} holds over {MOST_BYTES >> 20:,} MB of text. {_SAVE_AS}")


def _report_uncomputed(place: Place, formulas: Counter[bytes]) -> None:
    """A program that writes a formula stores no result; only a spreadsheet does."""
    ((column, count),) = formulas.most_common(1)
    problem = f"{place} has {counted(count, 'formula')} without a result in column {column.decode()}"
    if count > 2:  # more than a row or two of totals
        raise InputError(f"{problem}. Open it in a spreadsheet and save it, or write the values themselves.")
    warn_once(f"{problem}, which is read as an empty cell.")
