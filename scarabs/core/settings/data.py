"""The section `data`: where the rows are, how they are read, and what their columns mean."""

import codecs
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from scarabs.core.errors import InputError
from scarabs.core.settings.base import Count, Names, Path, Positive, Settings, Whole, as_list, path_as_text
from scarabs.core.settings.features import Feature, parse_feature
from scarabs.core.settings.keys import MAY_CHANGE, Key

SPLITS = ("train", "valid", "test")


class Reading(Settings):
    """How files are read. `predict` and `evaluate` take these too."""

    format: Annotated[Literal["auto", "text", "csv", "tsv", "json", "jsonl", "parquet"], MAY_CHANGE] = "auto"
    """`auto` goes [by the content](data.md#formats). `text` is [plain text](data.md#plain-text)."""
    delimiter: Annotated[str | None, MAY_CHANGE] = None
    """Up to four ASCII characters, `tab`, or `whitespace` for any run of spaces and tabs. Unset:
    [detected](data.md#formats)."""
    encoding: Annotated[str | None, MAY_CHANGE] = None
    """Unset: UTF-8, or else [detected](data.md#encodings)."""
    decimal: Annotated[Literal[".", ","] | None, MAY_CHANGE] = None
    """The decimal mark of a CSV or TSV file, where the first 200 rows leave `1,234` open. Unset: from a column that
    fits only one mark, with a warning if that is doubtful. Thousands may be set apart."""
    quotes: Annotated[bool | None, MAY_CHANGE] = None
    """`false` if every quote is ordinary text; `true` if every quote that starts a cell encloses it. Unset: [by the
    rows around it](data.md#quotes)."""
    column_names: Names | None = None
    """For a file without a header. Or name its columns by their place, as in `data.labels=[column_1]`."""
    header_line: Whole | None = None
    """The header's line, or 0 for none. Unset: short rows above the header are passed over, with a warning."""
    sheet: str | Count | None = None
    """A workbook's sheet, by its name or its place from 1. Unset: the only visible one with the job's columns."""
    day_first: bool | None = None
    """Whether `3/4/2025` is in April, where no date settles it. Unset: from a day above 12."""
    partitions: bool | None = None
    """`false` takes no column from [a folder such as `site=3/`](data.md#files-and-folders)."""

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
    """How many items a user is given, and the *k* of the metrics. Unset: 10."""
    exclude_history: Annotated[bool | None, Key(used_by="retrieval")] = None
    """[Passes over the user's earlier items](retrieval.md#earlier-choices). Unset: on if under 2% of the
    training rows repeat a choice, and there are at most 20 million."""


class Data(Ranking, Reading):
    train: Annotated[Any, Key(may_change=True, location="path")]
    """The training rows: [a file, folder, glob, URI or id on the hub, or a list of them](data.md#files-and-folders)."""
    valid: Annotated[Any, Key(may_change=True, location="path")] = None
    """The rows that choose the best model. Unset: [the validation split](data.md#splits) of `data.train`, or else
    [some of its rows](data.md#validation-rows)."""
    test: Annotated[Any, Key(may_change=True, location="path")] = None
    """Rows that are scored once, with the best model. Unset: any [test split](data.md#splits) of `data.train`."""
    labels: Annotated[Names, Key(used_by="labels")] = Field(default_factory=list)
    """The columns to predict. The tasks on tables require them. In `retrieval`, at most one, whose positive rows are
    the choices."""
    label_kinds: Annotated[dict[str, Literal["binary", "number", "class", "set"]], Key(used_by="label kinds")] = Field(
        default_factory=dict
    )
    """Each label's kind, where the inferred one is wrong: [in a table](labels.md#several-labels), or [of a text or
    image](text.md#classification). `set` is not for tables."""
    weight: Annotated[str | None, Key(used_by="features")] = None
    """[A column that weighs the rows](labels.md#weights)."""
    group_by: Annotated[str | None, Key(used_by="table labels")] = None
    """The column whose values are the groups of [`group_auc`](labels.md#metrics)."""
    keep_negatives: Annotated[Positive, Field(le=1), Key(used_by="table labels")] = 1.0
    """[The share of negative rows to train on](labels.md#fewer-negatives). Needs `ctr` with one label."""
    columns: Annotated[dict[str, str], Key(used_by="roles")] = Field(default_factory=dict)
    """From a task's names for its columns to yours, as in `{text: review}`. For `retrieval`, the ids of `user` and
    `item`."""
    user_features: Annotated[Names, Key(used_by="retrieval")] = Field(default_factory=list)
    """[The columns that describe a user](retrieval.md#columns), beside the id."""
    item_features: Annotated[Names, Key(used_by="retrieval")] = Field(default_factory=list)
    """The columns that describe an item, beside the id."""
    max_length: Annotated[Annotated[Count, Field(ge=2)] | None, Key(used_by="tokenizer")] = None
    """The most tokens in an example. Unset: 1,024 in `pretrain`, enough for every example in `sft` and `dpo`, and [by
    the task](text.md#the-model-and-its-defaults) for text; or the model's limit if that is lower."""
    chat: Annotated[bool | None, Key(used_by="chats")] = None
    """Whether a prompt and an answer in plain text go through the chat template. Unset: [by the
    format](chats.md#formats)."""
    mix: Annotated[list[Positive] | None, Key(used_by="pretrain")] = None
    """[Each entry's share of the blocks](language-models.md#the-data), where `data.train` is a list."""
    prefix: Annotated[str, Key(used_by="seq2seq")] = ""
    """Put before every source, such as T5's `summarize: `."""
    max_target_length: Annotated[Annotated[Count, Field(ge=2)] | None, Key(used_by="seq2seq")] = None
    """The most tokens in a target. Unset: 256, or the model's limit if that is lower."""
    beams: Annotated[Count | None, Key(used_by="seq2seq")] = None
    """The width of the beam search, in validation and `predict`. Unset: 4."""
    image_size: Annotated[Annotated[Count, Field(ge=8, le=4096)] | None, Key(used_by="images")] = None
    """The side of the square that images are resized to. Unset: the model's own. For small images, a trained
    convolutional model gets twice their size and a new model their own, rounded up to a multiple of 32."""
    augment: Annotated[
        Annotated[list[Literal["crop", "flip", "colour"]], BeforeValidator(as_list)] | None, Key(used_by="images")
    ] = None
    """Random changes to the training images; `crop` zooms and shifts, and `[]` turns them off. Unset: `[crop]`."""
    skip_bad_rows: Annotated[bool, Key(used_by="bad rows")] = False
    """Leaves out [rows that cannot be used](text.md#bad-rows), instead of stopping."""
    ignore: Annotated[Names, Key(used_by="ignore")] = Field(default_factory=list)
    """Columns that are not features. In `sft` and `dpo`, columns and keys of messages to leave out."""
    features: Annotated[dict[str, SerializeAsAny[Feature]], Key(used_by="features")] = Field(default_factory=dict)
    """For each column, its kind or [its settings](#datafeatures). The others are [inferred](features.md#inference)."""
    min_count: Annotated[Count | None, Key(used_by="features")] = None
    """`min_count` for the features that do not set their own. It never lowers an `integer`'s."""
    valid_fraction: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """The share of `data.train` that is [held out](data.md#validation-rows) when there is no `data.valid`."""
    split_by: Literal[False] | str | None = None
    """Holds out the latest rows by this column of times or numbers; `false` holds out seeded ones. Unset: [the time of
    each event](validation.md), where a log has one."""
    grow_vocabulary: Annotated[bool, Key(used_by="features")] = False
    """[Appends new values](incremental.md#growing) to the vocabularies of the trained model in `model.name`."""
    retire_after: Count | None = None
    """[Removes a value](incremental.md#retiring) that so many runs in a row have lacked. Needs
    `data.grow_vocabulary`."""
    cache_dir: Annotated[Path | None, Key(may_change=True, location="path")] = None
    """Where [encoded rows](data.md#preparation-and-the-cache) are kept. Jobs can share one. Unset:
    `OUTPUT_DIR/cache`."""

    @field_validator(*SPLITS)
    @classmethod
    def _paths_or_rows(cls, source: Any) -> Any:
        if isinstance(source, list | tuple):
            return [path_as_text(item) for item in source]
        is_dataset_dict = any(kind.__module__.startswith("datasets.") for kind in type(source).__mro__)
        if isinstance(source, int | float | bytes | Mapping) and not is_dataset_dict:
            raise ValueError("expected a path, a list of paths, a DataFrame, an Arrow table or a Dataset")
        return path_as_text(source)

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
        return self

    @property
    def holds_out(self) -> bool:
        """Whether the validation rows are taken from `train`."""
        return self.valid is None and self.valid_fraction > 0
