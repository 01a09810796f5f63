"""The section `data`: where the rows are, how they are read, and what their columns mean."""

import codecs
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from scarabs.errors import InputError
from scarabs.settings.base import (
    Count,
    Names,
    Path,
    Positive,
    Settings,
    Whole,
    as_list,
    path_as_text,
)
from scarabs.settings.features import Feature, parse_feature

SPLITS = ("train", "valid", "test")


class Reading(Settings):
    """How files are read. `predict` and `evaluate` take these too."""

    format: Literal["auto", "text", "csv", "tsv", "json", "jsonl", "parquet"] = "auto"
    delimiter: str | None = None
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    quotes: bool | None = None
    column_names: Names | None = None
    header_line: Whole | None = None
    day_first: bool | None = None
    partitions: bool | None = None

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, delimiter: str | None) -> str | None:
        delimiter = "\t" if delimiter in ("\\t", "tab") else delimiter
        if delimiter is not None and (len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n'):
            raise ValueError("expected one ASCII character, or 'tab'")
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

    top_k: Count | None = None
    exclude_history: bool | None = None


class Data(Ranking, Reading):
    train: Any
    valid: Any = None
    test: Any = None
    labels: Names = Field(default_factory=list)
    label_kinds: dict[str, Literal["binary", "number", "class", "set"]] = Field(default_factory=dict)
    weight: str | None = None
    group_by: str | None = None
    keep_negatives: Annotated[Positive, Field(le=1)] = 1.0
    columns: dict[str, str] = Field(default_factory=dict)
    user_features: Names = Field(default_factory=list)
    item_features: Names = Field(default_factory=list)
    max_length: Annotated[Count, Field(ge=2)] | None = None
    mix: list[Positive] | None = None
    prefix: str = ""
    max_target_length: Annotated[Count, Field(ge=2)] | None = None
    beams: Count | None = None
    image_size: Annotated[Count, Field(ge=8, le=4096)] | None = None
    augment: Annotated[list[Literal["crop", "flip", "colour"]], BeforeValidator(as_list)] | None = None
    skip_bad_rows: bool = False
    ignore: Names = Field(default_factory=list)
    features: dict[str, SerializeAsAny[Feature]] = Field(default_factory=dict)
    min_count: Count | None = None
    valid_fraction: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    split_by: str | None = None
    grow_vocabulary: bool = False
    retire_after: Count | None = None
    cache_dir: Path | None = None

    @field_validator(*SPLITS)
    @classmethod
    def _paths_or_rows(cls, source: Any) -> Any:
        if isinstance(source, list | tuple):
            return [path_as_text(item) for item in source]
        if isinstance(source, int | float | bytes | Mapping):
            raise ValueError("expected a path, a list of paths, a DataFrame, an Arrow table or a Ray Dataset")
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
