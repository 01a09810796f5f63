"""Which column of a log tells when each event happened, as against when a user signed up or a film came out."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from scarabs.data import values
from scarabs.data.source import BadValue, Piece, column_of
from scarabs.job import Job

_LOG_TASKS = ("ctr", "retrieval")
_TABLE_TASKS = ("tabular_classification", "tabular_regression")  # a log only if its users come back
_ROWS_LOOKED_AT, _MOST_CANDIDATES = 20_000, 3

_STAMP_WORDS = {"timestamp", "ts", "epoch", "unixtime", "eventtime"}
_TIME_WORDS = _STAMP_WORDS | {"time", "date", "datetime", "dt", "ds", "at", "on", "when", "day", "hour", "week"}
_UNIT_WORDS = {"utc", "unix", "local", "s", "sec", "ms", "millis", "us", "ns", "stamp", "id", "str"}
_EVENT = re.compile(
    r"event|click|impression|view|seen|served|shown|request|log(ged)?$|action|interaction|behavio|purchase|order"
    r"|transaction|visit|session|rating|rated|review|watch|play|listen|sent|occur"
)
_ATTRIBUTE = re.compile(
    r"sign|birth|born|dob|regist|join|releas|publish|premier|launch|expir|since|first|last|prev|next|due|hire|found"
    r"|account|member|subscri|install|campaign|conver|deliver|ship"
)
_USER_WORDS = {"user", "userid", "uid", "customer", "client", "member", "visitor", "account", "player", "reviewer"}
_ITEM_WORDS = {"item", "itemid", "iid", "product", "movie", "article", "ad", "sku", "video", "song"}


def event_time_columns(job: Job, pieces: Sequence[Piece]) -> list[str]:
    """The likeliest first. An ignored column counts too: it still orders the rows."""
    if job.task not in (*_LOG_TASKS, *_TABLE_TASKS):
        return []
    data, sources = job.data, [piece.source for piece in pieces]
    names = [name for name in sources[0].columns if name not in (*data.labels, data.weight)]
    names = [name for name in names if not _names_an_attribute(name)]
    chunks = (chunk for piece in pieces for chunk in piece.chunks(names, skip_blank_rows=True) if len(chunk))
    if not names or (first := next(chunks, None)) is None:
        return []
    table = first.table.slice(0, _ROWS_LOOKED_AT)
    names = [name for name in names if name in table.column_names]
    users = _repeating(table, [data.columns.get("user"), *_ids_among(names, _USER_WORDS)])
    if job.task in _TABLE_TASKS and not users:
        return []
    owners = users + _repeating(table, [data.columns.get("item"), *_ids_among(names, _ITEM_WORDS)])
    ranks = {}
    for name in names:
        times = _times(job, table, name)
        rank = 0 if times is None else _rank(name, times, owners)
        if times is not None and rank and not any(source.lacks([name]) for source in sources):
            ranks[name] = rank, len(np.unique(times))
    return sorted(ranks, key=ranks.__getitem__, reverse=True)[:_MOST_CANDIDATES]


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def _names_an_attribute(name: str) -> bool:
    return any(map(_ATTRIBUTE.match, _words(name))) and not _ids_among([name], _USER_WORDS)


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


def _times(job: Job, table: pa.Table, name: str) -> np.ndarray | None:
    """Numbers that order the rows, if the column holds times."""
    kind, words, feature = table[name].type, set(_words(name)), job.data.features.get(name)
    is_stated = getattr(feature, "kind", None) == "timestamp"
    is_named = is_stated or bool(words & _TIME_WORDS or words & {"created", "updated"})
    if pa.types.is_nested(kind) or (values.is_numeric(kind) and not is_named):
        return None
    if not (is_named or values.is_time(kind) or _starts_with_a_date(table, name)):
        return None
    try:
        # Which of day and month comes first is settled on all rows. Either order shows that these are dates.
        array = values.time_column(table, name)
        times = _in_either_order(array, getattr(feature, "format", None))
    except BadValue:
        return None
    if not len(present := times[~np.isnan(times)]):
        return None
    is_calendar = is_stated or np.median(present) > 1e7 or (25_000 < present.min() <= present.max() < 60_000)
    is_counter = bool(words & _STAMP_WORDS) or (_is_sorted(present) and "hour" not in words)
    return times if is_calendar or is_counter or values.is_time(kind) else None


def _starts_with_a_date(table: pa.Table, name: str) -> bool:
    texts = [str(cell) for cell in table[name].slice(0, 20).to_pylist() if cell]
    return bool(texts) and bool(re.search(r"\d[-/.年]\d\d?[-/.月]\d|\d{4}.* \d\d?|\d\d?[ ,-].*\d{4}", texts[0]))


def _in_either_order(array: pa.Array, pattern: str | None) -> np.ndarray:
    try:
        return values.instants(array, pattern, np.asarray, day_first=True)
    except BadValue:
        return values.instants(array, pattern, np.asarray, day_first=False)


def _is_sorted(times: np.ndarray) -> bool:
    return bool(times[0] < times[-1] and (np.diff(times) >= 0).all())


def _rank(name: str, times: np.ndarray, owners: Sequence[np.ndarray]) -> int:
    """0 for a column that is not the event's time."""
    words = [word for word in _words(name) if word not in _UNIT_WORDS]
    if any(map(_EVENT.match, words)):
        return 4
    if words and set(words) <= _TIME_WORDS:
        return 3
    if any(_is_the_same_for_each(times, ids) for ids in owners) and not _is_sorted(times):
        return 0
    if _is_sorted(times):
        return 2
    return 1 if owners or words[:1] == ["created"] else 0


def _is_the_same_for_each(times: np.ndarray, ids: np.ndarray) -> bool:
    pairs = np.unique(np.stack([ids, np.nan_to_num(times)]), axis=1).shape[1]
    return pairs <= 1.05 * len(np.unique(ids))
