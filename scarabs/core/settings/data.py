"""The section `data`: where the rows are, how they are read, and what their columns mean."""

import codecs
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from scarabs.core.errors import InputError
from scarabs.core.settings.base import Count, Names, Path, Positive, Settings, Whole, as_list, parse, path_as_text
from scarabs.core.settings.events import Past
from scarabs.core.settings.features import Feature, parse_feature
from scarabs.core.settings.keys import MAY_CHANGE, Key

SPLITS = ("train", "valid", "test")
IN_MEMORY = "(given in memory)"  # stands for such rows in the job that a run stores
# Every worker keeps and sorts a score for each validation row, and more rows would hardly make a metric more precise.
DEFAULT_MAX_VALID_ROWS = 1_000_000


class Reading(Settings):
    """How files are read. `predict` and `evaluate` take these too."""

    format: Annotated[Literal["auto", "text", "csv", "tsv", "json", "jsonl", "parquet"], MAY_CHANGE] = "auto"
    """`auto` [detects the format](formats.md#supported-formats). `text` reads each file as [one
    document](formats.md#plain-text)."""
    delimiter: Annotated[str | None, MAY_CHANGE] = None
    """Up to four ASCII characters, `tab`, or `whitespace` for any run of spaces and tabs. Unset: detected."""
    encoding: Annotated[str | None, MAY_CHANGE] = None
    """The text encoding. Unset: UTF-8, or else [detected](formats.md#encodings)."""
    decimal: Annotated[Literal[".", ","] | None, MAY_CHANGE] = None
    """The decimal mark of a CSV or TSV file. Unset: detected, with a warning if it is doubtful."""
    quotes: Annotated[bool | None, MAY_CHANGE] = None
    """`false` reads every quote as ordinary text. With `true`, a quote at the start of a cell always opens a quoted
    cell. Unset: detected."""
    column_names: Names | None = None
    """The column names of a file without a header."""
    header_line: Whole | None = None
    """The header's line number, or 0 if there is none. Unset: detected."""
    sheet: str | Count | None = None
    """A spreadsheet's sheet, by name or by position from 1. Unset: the visible sheet that has the job's columns."""
    day_first: bool | None = None
    """`true` reads `3/4/2025` as 3 April. Unset: detected from a day above 12."""
    partitions: bool | None = None
    """`false` makes no column from [a folder such as `site=3/`](data.md#files-and-folders)."""

    @field_validator("delimiter")
    @classmethod
    def _usable_delimiter(cls, delimiter: str | None) -> str | None:
        delimiter = "\t" if delimiter in ("\\t", "tab") else delimiter
        if delimiter not in (None, "whitespace") and not re.fullmatch(r'[^"\r\n\x80-\U0010ffff]{1,4}', str(delimiter)):
            raise ValueError("expected up to four ASCII characters, 'tab' or 'whitespace'")
        return delimiter

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError("expected an encoding such as utf-8, cp1252 or gbk") from None
        return encoding and codecs.lookup(encoding).name


class Ranking(Settings):
    """Which items retrieval gives a user. `predict` and `evaluate` take these too."""

    top_k: Annotated[Count | None, Key(used_by="retrieval")] = None
    """How many items to recommend, and the *k* of the metrics. Unset: 10."""
    exclude_history: Annotated[bool | None, Key(used_by="retrieval")] = None
    """[Excludes the user's earlier items](retrieval.md#earlier-choices). Unset: on if there are at most 20 million
    training rows, and under 2% of them repeat a choice."""
    index_recall: Annotated[Annotated[Positive, Field(le=1)] | None, Key(used_by="retrieval")] = None
    """The share of the exact search's items that [the index of a large catalogue](retrieval.md#large-catalogues) is
    tuned to find. 1 searches exactly. Unset: 0.98."""


def _paths_or_rows(source: Any) -> Any:
    if isinstance(source, list | tuple):
        return [path_as_text(item) for item in source]
    is_dataset_dict = any(kind.__module__.startswith("datasets.") for kind in type(source).__mro__)
    if isinstance(source, int | float | bytes | Mapping) and not is_dataset_dict:
        raise ValueError("expected a path, a list of paths, a DataFrame, an Arrow table or a Dataset")
    return path_as_text(source)


def _a_path(path: Any) -> Any:
    """It stays a `Location`, if it is one."""
    if not isinstance(path := path_as_text(path), str) or not path:
        raise ValueError("expected a file's path")
    return path


class Join(Reading):
    """A side table. Its files are read by keys of their own."""

    table: Any = Field(exclude=True)  # it is compared by its content, and may be in memory
    """Its files, as for `data.train`."""
    key: Annotated[Names, Field(min_length=1)] | Annotated[dict[str, str], Field(min_length=1)]
    """The column, or the columns, that it shares with the events. A mapping leads from the events' names to its own, as
    in `{movie: id}`."""
    time: str | None = None
    """Its column that tells from when a row holds. Each event then gets its key's latest row up to its own time."""
    columns: Names = Field(default_factory=list)
    """The columns to join. Unset: all others."""
    prefix: str = ""
    """Text to put before their names."""

    @field_validator("table")
    @classmethod
    def _a_table(cls, table: Any) -> Any:
        return _paths_or_rows(0 if table is None else table)

    @property
    def keys(self) -> dict[str, str]:
        """For each key column of the events, its own."""
        return self.key if isinstance(self.key, dict) else {name: name for name in self.key}


class Data(Ranking, Reading):
    train: Annotated[Any, Key(may_change=True, location="path")]
    """The training set: [a file, folder, glob, URI or Hub id, or a list of them](data.md#files-and-folders)."""
    valid: Annotated[Any, Key(may_change=True, location="path")] = None
    """The validation set. Unset: [the validation split](data.md#splits) of `data.train`, or else [held-out
    rows](validation.md)."""
    test: Annotated[Any, Key(may_change=True, location="path")] = None
    """The test set, which is scored once at the end. Unset: any [test split](data.md#splits) of `data.train`."""
    labels: Annotated[Names, Key(used_by="labels")] = Field(default_factory=list)
    """The columns to predict, which tasks on tables require. In `retrieval`, an optional column that marks the positive
    rows."""
    label_kinds: Annotated[dict[str, Literal["binary", "number", "class", "set"]], Key(used_by="label kinds")] = Field(
        default_factory=dict
    )
    """Overrides the inferred kind of a label, [in a table](labels.md#several-labels) or [for text and
    images](text.md#classification). `set` is not for tables."""
    weight: Annotated[str | None, Key(used_by="features")] = None
    """A column of [sample weights](labels.md#sample-weights)."""
    group_by: Annotated[str | None, Key(used_by="table labels")] = None
    """The column that defines the groups of [`group_auc`](labels.md#metrics)."""
    keep_negatives: Annotated[Positive, Field(le=1), Key(used_by="table labels")] = 1.0
    """[The share of negative rows to train on](labels.md#negative-sampling). Needs `ctr` with one label."""
    columns: Annotated[dict[str, str], Key(used_by="roles")] = Field(default_factory=dict)
    """Maps the column names that a task expects to yours, as in `{text: review}`. A log of events has [`user`, `item`
    and `time`](events.md#the-log)."""
    vectors: Annotated[dict[str, Annotated[Any, AfterValidator(_a_path)]], Key(used_by="table labels")] = Field(
        default_factory=dict
    )
    """Files of [pretrained vectors](features.md#pretrained-vectors) for columns of ids, as in `{item: items.vec}`."""
    add_columns: Annotated[Names, Key(used_by="table labels")] = Field(default_factory=list)
    """[Columns that a trained model is to gain](incremental.md#adding-a-column)."""
    join: Annotated[list[Join], Key(used_by="features")] = Field(default_factory=list)
    """[Side tables](events.md#side-tables), as in `[{table: users.csv, key: user_id}]`."""
    past: Annotated[Past | None, Key(used_by="events")] = None
    """`true` adds [histories, counts, label rates and recency](events.md#features-from-the-past) from earlier events.
    [A mapping](#datapast) chooses among them."""
    label_thresholds: Annotated[dict[str, float], Key(used_by="events")] = Field(default_factory=dict)
    """[Makes a label of a number](events.md#labels), which is positive from this value up, as in `{rating: 4}`."""
    negatives: Annotated[Whole, Field(le=1000), Key(used_by="ctr")] = 0
    """How many [negative rows to sample](events.md#sampled-negatives) for each positive one."""
    user_features: Annotated[Names, Key(used_by="events")] = Field(default_factory=list)
    """[The columns that describe a user](retrieval.md#columns), beside the id. In `ctr`, those that [a sampled
    negative](events.md#sampled-negatives) shares with its positive row."""
    item_features: Annotated[Names, Key(used_by="retrieval")] = Field(default_factory=list)
    """The columns that describe an item, beside the id."""
    max_length: Annotated[Annotated[Count, Field(ge=2)] | None, Key(used_by="tokenizer")] = None
    """The maximum length of an example in tokens, within the model's limit. Unset: 1,024 in `pretrain`, enough for
    every example in the tasks on chats, and [set by the task](text.md#defaults) for text."""
    chat: Annotated[bool | None, Key(used_by="chats")] = None
    """Whether plain-text prompts and answers go through the chat template. Unset: [depends on the
    format](chats.md#formats)."""
    mix: Annotated[list[Positive] | None, Key(used_by="pretrain")] = None
    """[The mixing weight of each source](language-models.md#the-data), if `data.train` is a list."""
    mask_rate: Annotated[Positive, Field(lt=1), Key(used_by="masked_lm")] = 0.15
    """The share of a text's tokens that the model [must guess](text.md#adapting-an-encoder-to-your-text)."""
    prefix: Annotated[str, Key(used_by="seq2seq")] = ""
    """Text to put before every source, such as T5's `summarize: `."""
    max_target_length: Annotated[Annotated[Count, Field(ge=2)] | None, Key(used_by="seq2seq")] = None
    """The maximum length of a target in tokens. Unset: 256, or the model's limit if that is lower."""
    beams: Annotated[Count | None, Key(used_by="seq2seq")] = None
    """The width of the beam search, in validation and `predict`. Unset: 4."""
    image_size: Annotated[Annotated[Count, Field(ge=8, le=4096)] | None, Key(used_by="images")] = None
    """Images are resized to a square of this size. Unset: the model's size. For small images, a new model uses their
    size and a pretrained convolutional one twice that, rounded up to a multiple of 32."""
    augment: Annotated[
        Annotated[list[Literal["crop", "flip", "colour"]], BeforeValidator(as_list)] | None, Key(used_by="images")
    ] = None
    """Augmentations of the training images. `crop` zooms and shifts, and `[]` turns them off. Unset: `[crop]`."""
    skip_bad_rows: Annotated[bool, Key(used_by="bad rows")] = False
    """Skips [rows that cannot be used](text.md#bad-rows), instead of stopping."""
    ignore: Annotated[Names, Key(used_by="ignore")] = Field(default_factory=list)
    """Columns to leave out. In the tasks on chats, also keys of messages."""
    features: Annotated[dict[str, SerializeAsAny[Feature]], Key(used_by="features")] = Field(default_factory=dict)
    """Maps a column to its kind or [its settings](#datafeatures). The other columns are
    [inferred](features.md#how-kinds-are-inferred)."""
    min_count: Annotated[Count | None, Key(used_by="features")] = None
    """`min_count` for the features that do not set their own. It never lowers an `integer`'s."""
    valid_fraction: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """The share of `data.train` to [hold out](validation.md) if there is no `data.valid`."""
    max_valid_rows: Literal[False] | Count | None = None
    """The most rows to hold out, or `false` for no limit. Unset: a million, unless `data.valid_fraction` is changed."""
    split_by: Literal[False] | str | None = None
    """Holds out the latest rows by this column. `false` holds out random rows. Unset: [the event
    time](validation.md#which-rows-are-held-out), if there is one."""
    leave_one_out: Annotated[bool, Key(used_by="events")] = False
    """[Holds out each user's last event](events.md#validation), instead of the latest rows of all."""
    grow_vocabulary: Annotated[bool, Key(used_by="features")] = False
    """[Adds new values](incremental.md#adding-ids) to the vocabularies of the trained model in `model.name`."""
    retire_after: Count | None = None
    """[Removes a value](incremental.md#removing-ids) that has been absent from this many consecutive runs. Needs
    `data.grow_vocabulary`."""
    cache_dir: Annotated[Path | None, Key(may_change=True, location="path")] = None
    """The folder for [encoded rows](data.md#preprocessing-and-the-cache), which jobs can share. Unset:
    `OUTPUT_DIR/cache`."""

    @field_validator(*SPLITS)
    @classmethod
    def _rows(cls, source: Any) -> Any:
        return _paths_or_rows(source)

    @field_validator("join", mode="before")
    @classmethod
    def _each_table(cls, given: Any) -> Any:
        given = [] if given is None else [given] if isinstance(given, Mapping) else given
        if not isinstance(given, list | tuple) or not all(isinstance(entry, Mapping | Join) for entry in given):
            raise InputError("data.join must be a list such as [{table: users.csv, key: user_id}].")
        for entry in given:
            if isinstance(entry, Mapping) and entry.keys() < {"table", "key"}:
                raise InputError("Each entry of data.join needs a table and a key, as in {table: users.csv, key: id}.")
        return [entry if isinstance(entry, Join) else parse(Join, dict(entry), "data.join") for entry in given]

    @field_validator("past", mode="before")
    @classmethod
    def _all_or_some(cls, given: Any) -> Any:
        if isinstance(given, bool):
            return Past() if given else None
        return parse(Past, given, "data.past") if isinstance(given, Mapping) else given

    @field_validator("features", mode="before")
    @classmethod
    def _by_kind(cls, features: Any) -> Any:
        if not isinstance(features, Mapping):
            return {} if features is None else features
        return {str(column): parse_feature(str(column), given) for column, given in features.items()}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.train is None:
            raise InputError("The job needs 'data.train'. Add it to the job file, or pass data.train=...")
        if self.retire_after and not self.grow_vocabulary:
            raise InputError("data.retire_after changes the vocabularies, so it needs data.grow_vocabulary=true.")
        if self.split_by and (self.valid is not None or not self.valid_fraction):
            raise InputError(
                "data.split_by holds out part of data.train, but data.valid or data.valid_fraction=0 says not to. "
                "Remove one of them."
            )
        if self.leave_one_out and (self.split_by or not self.holds_out):
            raise InputError(
                "data.leave_one_out holds out each user's last event, but data.valid, data.split_by or "
                "data.valid_fraction=0 says otherwise. Remove one of them."
            )
        return self

    @property
    def holds_out(self) -> bool:
        """Whether the validation rows are taken from `train`."""
        return self.valid is None and self.valid_fraction > 0

    @property
    def held_out_limit(self) -> int | None:
        if self.max_valid_rows is None and self.valid_fraction == Data.model_fields["valid_fraction"].default:
            return DEFAULT_MAX_VALID_ROWS
        return self.max_valid_rows or None
