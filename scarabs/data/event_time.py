"""Which column of a log tells when each event happened, as against when a user signed up or a film came out."""

import re
from collections.abc import Sequence
from itertools import islice

import numpy as np
import pyarrow as pa

from scarabs.core.job import Job
from scarabs.core.task_registry import TABULAR_TASKS
from scarabs.data import values
from scarabs.data.rereading import without_copy
from scarabs.data.source import BadValue, Piece, column_of

LOG_TASKS = ("ctr", "retrieval")
_TABLE_TASKS = tuple(task for task in TABULAR_TASKS if task not in LOG_TASKS)  # a log only if its users come back
_ROWS_LOOKED_AT, _MOST_CHUNKS, _MOST_CANDIDATES = 20_000, 200, 3

_STAMP_WORDS = {"timestamp", "ts", "tstamp", "epoch", "unixtime"}
_CLOCK_WORDS = _STAMP_WORDS | {"time", "date", "datetime", "dt", "ds", "t", "when", "day", "hour", "week"}
_UNIT_WORDS = {"utc", "unix", "local", "s", "sec", "ms", "millis", "us", "ns", "stamp", "id", "str"}
_TIMELIKE = re.compile(r"time|date|stamp|(^| )(at|on|ts|dt|ds|day|hour|created)( |$)")
_EVENT = re.compile(
    r"(event|click|impression|view|seen|serv|shown|request|log+|action|interaction|behaviou?r|purchas|order"
    r"|transaction|visit|session|rat|review|watch|play|listen|sent|occurr?)(e|s|ed|ing)?(time|date)?"
)
_ATTRIBUTE = re.compile(
    r"sign(up|ed|$)|birth|born|dob|regist|join|releas|publish|premier|launch|expir|since|first|last|latest|prev|next"
    r"|due|hire|found|account|member|subscri|install|campaign|conver|deliver|ship"
)
_USER_WORDS = {"user", "userid", "uid", "customer", "client", "member", "visitor", "account", "player", "reviewer"}
_USER_WORDS |= {"card", "patient", "student"}
_ITEM_WORDS = {"item", "itemid", "iid", "product", "movie", "article", "ad", "sku", "video", "song"}
_YEAR = 365.25 * 86_400
_EARLIEST, _LATEST = 20 * _YEAR, 80 * _YEAR  # 1990 and 2050, in seconds since 1970


def event_time_columns(job: Job, pieces: Sequence[Piece]) -> list[str]:
    """The likeliest first. An ignored column counts too: it still orders the rows."""
    if job.task not in (*LOG_TASKS, *_TABLE_TASKS):
        return []
    data, sources = job.data, [piece.source for piece in pieces]
    names = [name for name in sources[0].columns if name not in (*data.labels, data.weight)]
    names = [name for name in names if not _names_an_attribute(name)]
    if not names or (table := _first_rows(pieces, names)) is None:
        return []
    present = set(table.column_names)
    names = [name for name in names if name in present]
    users = _repeating(table, [data.columns.get("user"), *_ids_among(names, _USER_WORDS)])
    if job.task in _TABLE_TASKS and not users:
        return []
    items = _repeating(table, [data.columns.get("item"), *_ids_among(names, _ITEM_WORDS)])
    ranks = {}
    for name in names:
        times = _times(job, table, name, users)
        rank = 0 if times is None else _rank(name, times, users, items)
        if times is not None and rank and not any(source.lacks([name]) for source in sources):
            ranks[name] = rank, len(np.unique(times))
    return sorted(ranks, key=ranks.__getitem__, reverse=True)[:_MOST_CANDIDATES]


def _first_rows(pieces: Sequence[Piece], names: Sequence[str]) -> pa.Table | None:
    """Across files, since the first may be too short to show that users come back or that days follow each other."""
    pieces = list(map(without_copy, pieces))
    chunks = (chunk for piece in pieces for chunk in piece.chunks(names, skip_blank_rows=True) if len(chunk))
    table = None
    for chunk in islice(chunks, _MOST_CHUNKS):
        try:
            table = (
                chunk.table if table is None else pa.concat_tables([table, chunk.table], promote_options="permissive")
            )
        except pa.ArrowException:  # the files store a column as different types
            break
        if len(table) >= _ROWS_LOOKED_AT:
            break
    return None if table is None else table.slice(0, _ROWS_LOOKED_AT)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def _names_an_attribute(name: str) -> bool:
    words = _words(name)
    return any(map(_ATTRIBUTE.match, words)) and "event" not in words and not _ids_among([name], _USER_WORDS)


def _plain_words(name: str) -> set[str]:
    """The words of a name that says only that it is a time, such as `timestamp_ms`. Of any other, none."""
    words = set(_words(name)) - _UNIT_WORDS
    return words if words <= _CLOCK_WORDS else set()


def _ids_among(names: Sequence[str], kinds: set[str]) -> list[str]:
    return [name for name in names if (words := _words(name)) and words[0] in kinds and words[1:] in ([], ["id"])]


def _repeating(table: pa.Table, names: Sequence[str | None]) -> list[np.ndarray]:
    """For each of these columns whose ids come back, a number for each row's id."""
    found = []
    for name in dict.fromkeys(names):
        if name in table.column_names and not pa.types.is_nested(table[name].type):
            codes = values.keys(column_of(table, str(name))).codes
            if len(np.unique(codes)) < 0.9 * len(codes):
                found.append(codes)
    return found


def _times(job: Job, table: pa.Table, name: str, users: Sequence[np.ndarray]) -> np.ndarray | None:
    """Numbers that order the rows, if the column holds times."""
    feature = job.data.features.get(name)
    is_stated = getattr(feature, "kind", None) == "timestamp"
    is_named = bool(_plain_words(name) or _TIMELIKE.search(" ".join(_words(name))))
    if pa.types.is_nested(table[name].type) or not (is_stated or is_named or _starts_like_a_time(table, name)):
        return None
    try:
        array = values.time_column(table, name, pattern := getattr(feature, "format", None))
        times = _in_either_order(array, pattern)
    except BadValue:
        return None
    if not len(present := times[~np.isnan(times)]):
        return None
    if is_stated or values.is_time(array.type) or _has_words(array):
        return times
    if is_named:
        return times if _are_dates(name, present) or _counts_time(name, times, users) else None
    # Long ids are spread over all their range, or are called ids.
    is_an_id = bool({"id", "key", "code", "number", "no"}.intersection(_words(name)[-1:]))
    seconds = values.epoch_seconds(present)
    return times if _are_epochs(present) and np.ptp(seconds) < 10 * _YEAR and not is_an_id else None


def _starts_like_a_time(table: pa.Table, name: str) -> bool:
    """A look at one cell spares most columns the rest."""
    cell = next((str(cell) for cell in table[name].slice(0, 8).to_pylist() if cell), "")
    return bool(re.search(r"\d[-/.年]\d\d?[-/.月]\d|\d{4}.* \d|\d[ ,-].*\d{4}|^1\d{9}(\d{3}){0,3}(\.\d+)?$", cell))


def _has_words(array: pa.Array) -> bool:
    return not values.is_numeric(array.type) and bool(values.parse_numbers(values.keys(array).texts)[1].any())


def _in_either_order(array: pa.Array, pattern: str | None) -> np.ndarray:
    """Which of day and month comes first is settled on all rows. Either order shows that these are dates."""
    try:
        return values.instants(array, pattern, np.asarray, day_first=True)
    except BadValue:
        return values.instants(array, pattern, np.asarray, day_first=False)


def are_of_our_time(seconds: np.ndarray) -> np.ndarray:
    return (seconds > _EARLIEST) & (seconds < _LATEST)


def _are_epochs(numbers: np.ndarray) -> bool:
    return bool(np.mean(are_of_our_time(values.epoch_seconds(numbers))) >= 0.95)


def _are_dates(name: str, numbers: np.ndarray) -> bool:
    """Counts since 1970, a spreadsheet's days, or digits such as 20250131 and 25013114."""
    words = _words(name)
    may_be_serial = bool({"date", "at", "on", "datetime"}.intersection(words[-1:] + words[:1]) or _plain_words(name))
    if _are_epochs(numbers) or (may_be_serial and 25_000 < numbers.min() <= numbers.max() < 60_000):
        return True
    digits = {f"{number:.0f}" for number in np.unique(numbers)[:200]}
    return all(re.fullmatch(r"(19|20)?\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d\d){0,3}", text) for text in digits)


def _counts_time(name: str, numbers: np.ndarray, users: Sequence[np.ndarray]) -> bool:
    """A bare `day` may be that of the month, and a bare `time` a duration, unless the rows follow it."""
    words = _plain_words(name)
    if words & {*_STAMP_WORDS, "date", "dt", "ds"}:
        return True
    if not words or "hour" in words:
        return False
    return _is_sorted(numbers) or any(_rises_within(numbers, ids) for ids in users)


def _is_sorted(times: np.ndarray) -> bool:
    steps = np.diff(times[~np.isnan(times)])
    return bool(steps.any() and ((steps >= 0).all() or (steps <= 0).all()))


def _rises_within(times: np.ndarray, ids: np.ndarray) -> bool:
    order = np.argsort(ids, kind="stable")
    steps = np.diff(times[order])[np.diff(ids[order]) == 0]
    return bool((steps > 0).any() and not (steps < 0).any())


def _rank(name: str, times: np.ndarray, users: Sequence[np.ndarray], items: Sequence[np.ndarray]) -> int:
    """Higher for a likelier event time, and 0 for an attribute of the user or the item."""
    # The start of a log that is in order may hold only a day or two, and so one for each id.
    is_in_order = _is_sorted(times) or np.nanmin(times) == np.nanmax(times)
    if not is_in_order and any(_is_the_same_for_each(times, ids) for ids in items):
        return 0
    if _plain_words(name) & _STAMP_WORDS:
        return 5
    if any(map(_EVENT.fullmatch, _words(name))):
        return 4
    if _plain_words(name):
        return 3
    if _is_sorted(times):
        return 2
    if any(_is_the_same_for_each(times, ids) for ids in users):
        return 0
    return 1 if users or items or _words(name)[:1] == ["created"] else 0


def _is_the_same_for_each(times: np.ndarray, ids: np.ndarray) -> bool:
    pairs = np.unique(np.stack([ids, np.nan_to_num(times)]), axis=1).shape[1]
    return pairs <= 1.05 * len(np.unique(ids))
