"""Reading the files that `data.vectors` names: a table with ids and vectors, or the text of word2vec and GloVe."""

import io
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.errors import InputError, listed, quoted
from scarabs.core.job import Reading
from scarabs.core.machine import memory_at_hand, require_memory
from scarabs.core.settings import features as settings
from scarabs.core.storage import Place
from scarabs.data import values
from scarabs.data.formats.file import File
from scarabs.data.inputs import open_sources
from scarabs.data.known import KnownColumns
from scarabs.data.source import BadValue, Chunk, Piece, Source, column_of, in_column
from scarabs.tables.features.lists import detect_form
from scarabs.tables.features.pretrained import Pretrained
from scarabs.tables.features.reading import read_items, read_vectors

Block = tuple[pa.Array, np.ndarray]  # ids as keys, and their vectors
MOST_SIZE = 4096
_MAY_BE_WORD2VEC = re.compile(r"\.(txt|vec|w2v|emb)(\.gz)?$", re.IGNORECASE)
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_WORD2VEC_LINE = re.compile(rf"[^ \t]+( +{_NUMBER})+ *", re.ASCII)
_NUMBERS = re.compile(r"\W*\d[\d\WeE]*")
_VECTOR_NAMES = ("vector", "embedding", "vectors", "embeddings")
_LINES_AT_ONCE = 1 << 22  # bytes
_SAME_SPACE = 0.9  # the least mean cosine between an id's old vector and its new one


def stamps(name: str, path: str) -> Any:
    if _is_word2vec(path):
        return File.stamp_of(Place.of(path))
    return [source.stamp() for source in _sources(name, path)]


def read_pretrained(name: str, path: str, normalize: bool | None) -> Pretrained:
    is_text, blocks, held = _is_word2vec(path), list[Block](), 0
    for ids, matrix in _word2vec_blocks(path) if is_text else _table_blocks(name, path):
        size = blocks[0][1].shape[1] if blocks else matrix.shape[1]
        if matrix.shape[1] != size or size > MOST_SIZE:
            wanted = f"at most {MOST_SIZE:,}" if size > MOST_SIZE else f"{size}, like the first"
            raise InputError(f"{path} has vectors of {matrix.shape[1]:,} numbers. data.vectors needs {wanted}.")
        blocks.append((ids, matrix))
        held += matrix.nbytes
        require_memory(2 * held, memory_at_hand(), f"Reading the vectors in {path}", "Keep only the ids that you need.")
    if not blocks:
        raise InputError(f"{path} has no vectors, and data.vectors.{name} names it.")
    ids, matrix = pa.concat_arrays([ids for ids, _ in blocks]), np.concatenate([matrix for _, matrix in blocks])
    blocks.clear()
    firsts = pc.index_in(ids, ids).to_numpy()
    for row in np.flatnonzero(firsts != np.arange(len(ids))):
        if not np.array_equal(matrix[row], matrix[firsts[row]]):
            raise InputError(f"{path} has two different vectors for the id {quoted(ids[row].as_py())}. Keep one.")
    ids = values.normalized(ids) if normalize else ids  # of spellings that then meet, the first stays
    kept = (pc.index_in(ids, ids).to_numpy() == np.arange(len(ids))) & ~values.gaps(ids)
    return Pretrained.of(ids.filter(kept), matrix if kept.all() else matrix[kept])


def updated(old: Pretrained, new: Pretrained, path: str) -> Pretrained:
    """With the new file's vectors, and the old ones that it lacks. The model's map of them must still hold."""
    fix = "Name a file with the same vectors and more ids, leave it out, or train a new model."
    if new.size != old.size:
        raise InputError(f"{path} has vectors of {new.size} numbers, and the trained model's have {old.size}. {fix}")
    places = new.places(old.values)
    common = np.flatnonzero(places >= 0)[:10_000]
    before, now = old.standardised(old.matrix[common]), old.standardised(new.matrix[places[common]])
    lengths = np.linalg.norm(before) * np.linalg.norm(now)
    if lengths and (cosine := float((before * now).sum() / lengths)) < _SAME_SPACE:
        raise InputError(f"The vectors in {path} are unlike the trained model's: their cosine is {cosine:.2f}. {fix}")
    ids = pa.concat_arrays([new.values, old.values.filter(places < 0)])
    return replace(old, values=ids, matrix=np.concatenate([new.matrix, old.matrix[places < 0]]))


# Tables


def _sources(name: str, path: str) -> list[Source]:
    key, known = f"data.vectors.{name}", KnownColumns([name])
    sources = open_sources(path, key, Reading(), "tables", known)
    # A first line of numbers is a vector, unless they count the places, as pandas and spreadsheets head them.
    cells = [cell for cell in sources[0].header[1:] if not cell.startswith("Unnamed: ")]
    counts_places = any(cells == [str(first + at) for at in range(len(cells))] for first in (0, 1))
    if sources[0].is_delimited and all(map(_NUMBERS.fullmatch, cells)) and not counts_places:
        return open_sources(path, key, Reading(header_line=0), "tables", known)
    return sources


def _table_blocks(name: str, path: str) -> Iterator[Block]:
    for source in _sources(name, path):
        is_numbered = source.columns[0] == "Unnamed: 0" and (name in source.columns or "id" in source.columns)
        names = [column for column in source.columns[is_numbered:] if not re.fullmatch(r"Unnamed: [1-9]\d*", column)]
        # pandas writes an index without a name last in Parquet, and first in CSV.
        own = next(column for column in (name, "id", "__index_level_0__", names[0]) if column in names)
        others = [column for column in names if column not in (own, "__index_level_0__")]
        others = [column for column in others if column.lower() in _VECTOR_NAMES][:1] or others
        if not others:
            raise InputError(f"{source.name} has only {listed(names)}. data.vectors needs ids, and their vectors.")
        for chunk in Piece(source).chunks([own, *others], skip_blank_rows=True):
            with chunk.blame():
                yield _ids(chunk, own), _matrix(chunk, others)


def _ids(chunk: Chunk, name: str) -> pa.Array:
    with in_column(name):
        found = values.keys(column_of(chunk.table, name))
        if (is_gap := values.gaps(found.texts)[found.codes]).any():
            raise BadValue(int(np.argmax(is_gap)), "the id is missing. Fill it in, or remove such rows.")
        if values.matches(found.texts, r"^-?\d+\.\d+$").all():
            raise BadValue(0, "these are fractions, and not ids. Put the ids first, or name their column 'id'.")
    return found.by_row()


def _matrix(chunk: Chunk, names: list[str]) -> np.ndarray:
    parts = []
    for name in names:
        with in_column(name):
            part = _lists(column_of(chunk.table, name)) if len(names) == 1 else _numbers(chunk.table, name)
            if (is_odd := ~(np.abs(part) < 1e30).all(1)).any():
                raise BadValue(int(np.argmax(is_odd)), "the vector lacks a number. Correct or remove such rows.")
        parts.append(part.astype(np.float32))
    return np.hstack(parts)


def _numbers(table: pa.Table, name: str) -> np.ndarray:
    try:
        return values.numbers(values.number_column(table, name))[:, None]
    except BadValue as bad:
        fix = "Beside the id, a file of vectors has one column of lists, a column named 'vector', or only numbers."
        raise BadValue(bad.row, f"{quoted(table[name][bad.row].as_py())} is not a number. {fix}") from None


def _lists(array: pa.Array) -> np.ndarray:
    """A row without a vector is NaN."""
    texts = array[:100].drop_null().to_pylist() if values.is_text(array.type) else []
    form = detect_form(texts, is_list=True, is_named=True) if texts else None
    feature = settings.Vector(separator=form.separator, wrapped=form.wrapped) if form else settings.Vector()
    feature.size = max(int(np.median(read_items(array[:100], feature).lengths)), 1)
    present, found = read_vectors(array, feature)
    matrix = np.full((len(array), feature.size), np.nan)
    matrix[present] = found
    return matrix


# The text of word2vec: perhaps a line with the counts, and then an id and its numbers on each line


def _lines(path: str) -> io.TextIOWrapper:
    stream = Place.of(path).open()
    stream = pa.CompressedInputStream(stream, "gzip") if path.lower().endswith(".gz") else stream
    return io.TextIOWrapper(io.BufferedReader(stream), "utf-8-sig", errors="replace", newline="\n")


def _is_word2vec(path: str) -> bool:
    place = Place.of(path)
    if not _MAY_BE_WORD2VEC.search(place.name) or not place.exists() or place.is_folder():
        return False
    try:
        with _lines(path) as lines:
            return bool(_WORD2VEC_LINE.fullmatch(lines.readline(1 << 20).rstrip()))
    except OSError:  # the readers of tables say what is wrong with it
        return False


def _word2vec_blocks(path: str) -> Iterator[Block]:
    size, number, promised, found = 0, 0, None, 0
    with _lines(path) as file:
        while lines := file.readlines(_LINES_AT_ONCE):
            ids, vectors = [], []
            for number, line in enumerate(lines, number + 1):  # noqa: B020
                cells = re.split(" +", line.rstrip(" \r\n")) if "  " in line else line.rstrip(" \r\n").split(" ")
                if number == 1 and len(cells) == 2 and all(map(str.isdecimal, cells)):
                    promised, size = map(int, cells)
                elif cells != [""]:
                    size = size or len(cells) - 1
                    ids.append(" ".join(cells[:-size]))
                    vectors.append(_vector(cells, size, f"{path}, line {number:,}"))
            if ids:
                keys, found = values.keys(pa.array(ids, pa.large_string())), found + len(ids)
                yield keys.by_row(), np.stack(vectors)
    if promised not in (None, found):
        raise InputError(f"{path} has {found:,} vectors, but its first line says {promised:,}. Copy it again.")


def _vector(cells: list[str], size: int, where: str) -> np.ndarray:
    """An id may hold spaces, but a number where it would end is one too many."""
    try:
        vector = np.array(cells[-size:], np.float32)
        is_too_long = len(cells) > size + 1 and re.fullmatch(r"-?\d+\.\d+", cells[-size - 1])
        if len(cells) > size and np.isfinite(vector).all() and not is_too_long:
            return vector
    except ValueError:
        pass
    raise InputError(f"{where} is not an id and {size} numbers, as the first is. Correct or remove it.")
