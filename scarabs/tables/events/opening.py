"""What a job asks of its log, settled from its keys and the first rows, and checked before anything is prepared."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from scarabs.core.errors import InputError, listed, quoted, suggestion
from scarabs.core.job import IN_MEMORY, Job, Join
from scarabs.core.settings import features as settings
from scarabs.core.settings.events import Past
from scarabs.core.zoo import ZOO
from scarabs.data import values
from scarabs.data.event_time import LOG_TASKS
from scarabs.data.formats.file import File
from scarabs.data.inputs import common_columns, cut_into_pieces, open_sources, require_columns
from scarabs.data.known import KnownColumns
from scarabs.data.labels.binary import is_binary
from scarabs.data.source import Additions, Piece, Source, column_of, every_source, in_column
from scarabs.tables.events.log import Clock, Log
from scarabs.tables.events.negatives import Negatives
from scarabs.tables.events.past import HISTORY, past_columns
from scarabs.tables.events.side_table import SideTable
from scarabs.tables.events.store import Events
from scarabs.tables.features.fitting import left_out, row_numbers
from scarabs.tables.features.interactions import id_column

IMPLIED_LABEL = "label"
DEFAULT_WINDOWS = ["1h", "1d", "30d"]
Sources = Mapping[str, Sequence[Source]]


def uses_events(job: Job, history_length: int) -> bool:
    data = job.data
    names_roles = "time" in data.columns if job.task == "retrieval" else bool(data.columns)
    keys = data.join, data.past, data.negatives, data.label_thresholds, data.leave_one_out
    return names_roles or bool(history_length) or any(keys)


def open_events(job: Job, sources: Sources, earlier: Events | None, history_length: int) -> Job:
    """Tells the sources which columns and labels they gain. The job comes back with the columns that were found."""
    job = _with_inherited(job, earlier) if earlier else job
    job = _with_found_columns(job, sources["train"][0])
    _check_keys(job, history_length)
    data, everything = job.data, every_source(sources)
    for source in everything:
        source.additions, source.rewrites = Additions(), {}
    for role, name in data.columns.items():
        require_columns(everything, [name], f"which data.columns.{role} names")
    events = planned_events(job, sources["train"], earlier, history_length)
    events.log.label(everything)

    tables = [_open_table(job, number, join) for number, join in enumerate(data.join, 1)]
    for join, opened in zip(data.join, tables, strict=True):
        _refuse_labels(job, joined_names(job, join, opened), opened[0].name)
    added = _Added(everything)
    for join, opened in zip(data.join, tables, strict=True):
        added.join(list(join.keys), list(joined_names(job, join, opened).values()), opened[0].name, events.log)
    for table in carried_tables(job, tables, earlier):
        added.join(table.key_columns, table.columns, "the earlier model's side table", events.log)
    kinds = _kinds_of_ids(job)
    if events.past:
        for side in events.sides:
            names = past_columns(events.past, side, events.log.labels)
            added.past(side, names)
            kinds |= {name: _kind_of_past(job, name, events.past) for name in names}
    if events.negatives and not earlier:  # which has been checked, and gains no column
        _check_context(job, sources["train"], events.log)
    for source in everything:
        source.additions = Additions(added.sides, kinds)
    sources["train"][0].additions = Additions(added.sides, kinds, tables)

    joins = job.to_dict()["data"]["join"]
    pairs = zip(joins, tables, strict=True)
    joins = [join if isinstance(opened[0], File) else join | {"table": IN_MEMORY} for join, opened in pairs]
    return job.updated(data={"join": joins})


def _with_inherited(job: Job, earlier: Events) -> Job:
    """A daily job may repeat these keys or leave them out."""
    data, log = job.data, earlier.log
    columns = {role: name for role in ("user", "item", "time") if (name := getattr(log, role))}
    for role, name in columns.items():
        if data.columns.get(role, name) != name:
            raise InputError(f"data.columns.{role} was {quoted(name)} for {job.model.name}. Leave it out.")
    thresholds = {name: least for name, least in log.thresholds.items() if name in data.labels}
    inherited = {"columns": data.columns | columns, "label_thresholds": data.label_thresholds or thresholds}
    if earlier.negatives:
        inherited["negatives"] = data.negatives or earlier.negatives.count
    return job.updated(data=inherited | {"past": data.past or earlier.past})


def _with_found_columns(job: Job, first: Source) -> Job:
    data, found = job.data, {}
    if job.task in LOG_TASKS:
        found = {side: name for side in ("user", "item") if (name := id_column(data, first, side))}
    if data.negatives and not data.labels and IMPLIED_LABEL in first.header:
        raise InputError(f"{first.name} has a column {quoted(IMPLIED_LABEL)}. Name it in data.labels, or rename it.")
    labels = data.labels or ([IMPLIED_LABEL] if data.negatives else [])
    return job.updated(data={"columns": found | data.columns, "labels": labels})


def _check_keys(job: Job, history_length: int) -> None:
    data = job.data
    is_ordered = history_length and ZOO[job.zoo_model].group == "next item"
    of_the_model = ["user", "item", "time"] if is_ordered else ["user", "item"]
    needs = {
        "data.past": ["time"] if data.past else [],
        "data.negatives": ["user", "item"] if data.negatives else [],
        "data.leave_one_out": ["user", "time"] if data.leave_one_out else [],
        f"The model {job.zoo_model}": of_the_model if history_length else [],
        "A side table with a time": ["time"] if any(join.time for join in data.join) else [],
    }
    for what, roles in needs.items():
        if absent := [role for role in roles if role not in data.columns]:
            raise InputError(
                f"{what} needs each event's {absent[0]}. Name its column: data.columns.{absent[0]}=COLUMN."
            )
    if len(set(data.columns.values())) < len(data.columns):
        raise InputError("data.columns names one column for two roles. Give each its own.")
    if both := [name for name in data.columns.values() if name in data.labels]:
        raise InputError(f"Column {quoted(both[0])} is in both data.columns and data.labels. Remove it from one.")
    for name in data.label_thresholds:
        if name not in data.labels:
            hint = suggestion(name, data.labels, "labels") if data.labels else "Name it in data.labels too."
            raise InputError(f"data.label_thresholds names {quoted(name)}, which is not a label. {hint}")
        if data.label_kinds.get(name, "binary") != "binary":
            raise InputError(f"A threshold makes {quoted(name)} binary. Remove data.label_kinds.{name}.")
    if data.negatives and (len(data.labels) > 1 or data.keep_negatives < 1):
        raise InputError("data.negatives takes at most one label, and no data.keep_negatives. Remove one of them.")


def planned_events(job: Job, train: Sequence[Source], earlier: Events | None, history_length: int) -> Events:
    """A store without its files."""
    data, first = job.data, train[0]
    pieces = [Piece(source) for source in train]
    time = data.columns.get("time")
    if earlier and earlier.log.time:
        clock = earlier.log.clock
    else:
        clock = Clock.of(pieces, time, data.features.get(time)) if time else Clock()
    has_no_label = data.labels == [IMPLIED_LABEL] and first.own_name(IMPLIED_LABEL) not in first.header
    implied = IMPLIED_LABEL if data.negatives and has_no_label else None
    labels = [] if implied or job.task not in LOG_TASKS else _binary_labels(job, train)
    log = Log(data.columns.get("user"), data.columns.get("item"), time, clock, labels, data.label_thresholds, implied)
    past = data.past and _completed(job, data.past, log)
    negatives = Negatives(data.negatives, job.seed, data.labels[0]) if data.negatives else None
    events = Events(log, past, negatives, max(history_length, past.history if past else 0))
    if job.starts_from_folder:
        _check_like_earlier(job, events, earlier)
    return replace(events, kept_history=earlier.kept_history) if earlier else events


def _binary_labels(job: Job, train: Sequence[Source]) -> list[str]:
    data = job.data
    if len(data.labels) < 2:
        return data.labels
    require_columns(train, data.labels, "which data.labels names")
    chunks = (chunk for piece in cut_into_pieces(train) for chunk in piece.chunks(data.labels, skip_blank_rows=True))
    chunk, found = next(chunks), []
    for name in data.labels:
        with chunk.blame(), in_column(name):
            texts = values.keys(column_of(chunk.table, name)).texts
        looks_binary = name in data.label_thresholds or is_binary(texts.filter(~values.gap_words(texts)).to_pylist())
        if data.label_kinds.get(name, "binary" if looks_binary else "number") == "binary":
            found.append(name)
    return found


def _completed(job: Job, past: Past, log: Log) -> Past:
    possible = ["count", "rate", "since_last"] if log.labels else ["count", "since_last"]
    filled: dict[str, object] = {}
    for side in ("user", "item"):
        stated, is_offered = getattr(past, side), getattr(log, side) and (side, job.task) != ("item", "retrieval")
        if stated and not getattr(log, side):
            raise InputError(
                f"data.past.{side} needs each event's {side}. Name its column: data.columns.{side}=COLUMN."
            )
        if stated and not is_offered:
            raise InputError("data.past.item changes with time, and retrieval keeps one vector an item. Remove it.")
        if stated and "rate" in stated and not log.labels:
            raise InputError(f"data.past.{side} has rate, which needs a binary label in the log. Remove it.")
        filled[side] = [name for name in possible if name in (possible if stated is None else stated) and is_offered]
    filled["history"] = past.history if log.user and log.item else 0
    if past.history != Past().history and past.history != filled["history"]:
        raise InputError("data.past.history needs each event's user and item. Name their columns in data.columns.")
    if not any(filled.values()):
        raise InputError(
            "data.past gives no feature. Name the user's or the item's column in data.columns, or remove it."
        )
    if not log.clock.is_calendar and (timed := [window for window in past.windows or () if window[-1].isalpha()]):
        raise InputError(
            f"data.past.windows has {timed[0]}, but {quoted(log.time)} holds plain numbers. Give the windows in those, "
            f"or the column's format, as in data.features.{log.time}={{kind: timestamp, format: '%y%m%d%H'}}."
        )
    if past.windows is None:
        filled["windows"] = DEFAULT_WINDOWS if log.clock.is_calendar else []
    return past.model_copy(update=filled)


def _check_like_earlier(job: Job, events: Events, earlier: Events | None) -> None:
    """Its timelines are carried on, so they must count the same things."""
    model, before = job.model.name, earlier or Events(Log())
    if events.past and not before.past:
        raise InputError(f"{model} was trained without data.past, and a trained model cannot gain a column. Remove it.")
    if events.past and before.past:
        for key, value in before.past.model_dump().items():
            if getattr(events.past, key) != value:
                raise InputError(f"data.past.{key} was {quoted(value)} for {model}. Leave data.past out.")
    if events.negatives and not before.negatives:
        raise InputError(f"{model} was trained without data.negatives. Remove it, or train a new model.")
    if before.keeps_events and len(events.log.labels) != len(before.log.labels):
        raise InputError(f"{model} counts the past of the labels {listed(before.log.labels) or '[]'}. Name as many.")


def _open_table(job: Job, number: int, join: Join) -> list[Source]:
    key, data = f"data.join, entry {number}", job.data
    own = [*join.keys.values(), *filter(None, [join.time]), *join.columns]
    named = [name.removeprefix(join.prefix) for name in (*data.features, *data.ignore)]
    words = [name for name, feature in data.features.items() if not isinstance(feature, settings.QUANTITIES)]
    known = KnownColumns([*own, *named], not_numeric=[name.removeprefix(join.prefix) for name in words])
    reading = join.model_copy(update={"day_first": data.day_first if join.day_first is None else join.day_first})
    sources = open_sources(join.table, key, reading, "tables", known)
    require_columns(sources, own, "which data.join names")
    return sources


def joined_names(job: Job, join: Join, sources: Sequence[Source]) -> dict[str, str]:
    """For each column that a side table gives, its name among the events' columns."""
    passed_over = [*join.keys.values(), *filter(None, [join.time]), *row_numbers(sources)]
    if not (names := join.columns or common_columns(sources, passed_over)):
        raise InputError(f"{sources[0].name} has no column beside its key. Check its delimiter, or do not join it.")
    return {name: join.prefix + name for name in names}


def _refuse_labels(job: Job, names: Mapping[str, str], table: str) -> None:
    for own, name in names.items():
        if name in job.data.labels:
            raise InputError(
                f"{table} has the label {quoted(own)}, which must be a column of the events alone. Move it there or, "
                "if they have it too, list the table's other columns in that entry of data.join, under columns."
            )


def carried_tables(job: Job, tables: Sequence[Sequence[Source]], earlier: Events | None) -> list[SideTable]:
    """Those of the earlier model that the job does not replace."""
    pairs = zip(job.data.join, tables, strict=True)
    new = {name for join, sources in pairs for name in joined_names(job, join, sources).values()}
    return [table for table in earlier.tables if new.isdisjoint(table.columns)] if earlier else []


class _Added:
    """The columns that rows gain, each with the side that it describes."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources, self.sides = sources, dict[str, str | None]()
        self.holders = {name: source.name for source in reversed(sources) for name in source.columns}

    def join(self, keys: Sequence[str], names: Sequence[str], table: str, log: Log) -> None:
        if joined := [key for key in keys if key in self.sides]:
            raise InputError(
                f"The key {quoted(joined[0])} of {table} comes from {self.holders[joined[0]]}, and a key must be a "
                "column of the events. Merge the two side tables."
            )
        require_columns(self.sources, keys, f"by which {table} is joined")
        for name in names:
            if name in self.holders:
                raise InputError(
                    f"Both {self.holders[name]} and {table} have a column {quoted(name)}. In data.join, give the table "
                    "a prefix for its names, as in prefix: item_, or list the ones to join under columns."
                )
            self.holders[name] = table
            self.sides[name] = "user" if list(keys) == [log.user] else "item" if list(keys) == [log.item] else None

    def past(self, side: str, names: Sequence[str]) -> None:
        if taken := [name for name in names if name in self.holders]:
            raise InputError(f"{self.holders[taken[0]]} has a column {quoted(taken[0])}, as data.past does. Rename it.")
        self.sides |= dict.fromkeys(names, side)


def _kinds_of_ids(job: Job) -> dict[str, settings.Feature]:
    return {name: settings.Category() for role, name in job.data.columns.items() if role != "time"}


def _kind_of_past(job: Job, name: str, past: Past) -> settings.Feature:
    if name != HISTORY:
        return settings.Number()
    item = job.data.columns["item"]
    stated = job.data.features.get(item, settings.Category())
    is_an_id = isinstance(stated, settings.Category) and item not in job.data.ignore
    return settings.Sequence(length=past.history, share=(getattr(stated, "share", None) or item) if is_an_id else None)


def _check_context(job: Job, train: Sequence[Source], log: Log) -> None:
    """A negative copies its row. A column that described the row's item would then give the negative away."""
    data = job.data
    require_columns(train, data.user_features, "which data.user_features names")
    keys = [key for join in data.join for key in join.keys]
    copied = [*common_columns(train, left_out(data, train)), *keys]
    if odd := [name for name in dict.fromkeys(copied) if name not in (*log.columns, *data.user_features)]:
        raise InputError(
            f"With data.negatives, {listed(odd)} would be copied to rows of other items. List what describes the user "
            "or the request in data.user_features, move what describes the item to a table in data.join, and put "
            "what describes the outcome in data.ignore."
        )
