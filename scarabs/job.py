"""A job's settings. `None` and "auto" stand for a value that the task or the machine settles later."""

import codecs
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from scarabs import plugins
from scarabs.errors import InputError, quoted, suggestion
from scarabs.settings.base import Count, Names, NonNegative, Positive, Rate, Settings, Whole, as_list, explain, parse
from scarabs.settings.features import Feature, parse_feature
from scarabs.settings.tokenizer import TokenizerSettings
from scarabs.task_registry import LANGUAGE_TASKS, PRETRAINED_TASKS, TASKS, task_rules
from scarabs.zoo import ZOO

SPLITS = ("train", "valid", "test")


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Path = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
Interval = Count | Literal["epoch"]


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
            return [_path_as_text(item) for item in source]
        if isinstance(source, int | float | bytes | Mapping):
            raise ValueError("expected a path, a list of paths, a DataFrame, an Arrow table or a Ray Dataset")
        return _path_as_text(source)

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


class Generation(Settings):
    """How a language model answers, in `generate` and `predict`."""

    max_new_tokens: Count = 256
    temperature: NonNegative = 0.0
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    seed: Whole | None = None
    chat: bool | None = None
    trust_remote_code: bool = False


def is_folder_name(name: str | None) -> bool:
    """Whether a tabular job's `model.name` is a path, not the name of an architecture."""
    return name is not None and name not in ZOO and ("/" in name or os.path.isdir(name))


def is_path(name: str) -> bool:
    """Whether a transformers model's name is a path, once the job's paths are absolute. A hub id has a slash too."""
    return name.startswith("/") or "://" in name


class Lora(Settings):
    rank: Count = 8
    alpha: Positive | None = None
    dropout: Rate = 0.0
    targets: Names | None = None


class Model(Settings):
    name: Path | None = None
    config: dict[str, Any] = Field(default_factory=dict)
    tokenizer: Path | TokenizerSettings | None = None
    chat_template: Path | None = None
    add_tokens: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    lora: Lora | None = None
    two_towers: bool | None = None
    pooling: Literal["mean", "first"] | None = None
    trust_remote_code: bool = False

    @field_validator("tokenizer", "lora", mode="before")
    @classmethod
    def _section(cls, given: Any, about: ValidationInfo) -> Any:
        kind = Lora if about.field_name == "lora" else TokenizerSettings
        return parse(kind, given, f"model.{about.field_name}") if isinstance(given, Mapping) else given


class Train(Settings):
    epochs: Count | None = None
    max_steps: Whole | None = None
    batch_size: Count | None = None
    micro_batch_size: Count | None = None
    optimizer: Literal["adamw", "adagrad", "sgd", "lion"] = "adamw"
    learning_rate: NonNegative | None = None
    betas: tuple[Rate, Rate] | None = None
    momentum: Rate = 0.0
    weight_decay: NonNegative = 0.0
    max_grad_norm: NonNegative | None = None
    schedule: Literal["constant", "linear", "cosine", "plateau"] | None = None
    warmup_steps: Whole | None = None
    plateau_factor: Annotated[float, Field(gt=0, lt=1)] = 0.1
    plateau_patience: Count | None = None
    early_stopping: Whole | None = None
    min_gain: NonNegative = 0.0
    metric: str | None = None
    metrics: Names = Field(default_factory=list)
    callbacks: Names = Field(default_factory=list)
    loss: Literal["pairwise", "in_batch"] | None = None
    class_weights: Literal["balanced"] | dict[str, NonNegative] | None = None
    label_smoothing: Rate | None = None
    label_weights: dict[str, NonNegative] = Field(default_factory=dict)
    embedding_l2: NonNegative | None = None
    embedding_update: Literal["auto", "dense", "lazy"] = "auto"
    id_dropout: Rate | None = None
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    log_every: Interval = 50
    eval_every: Interval = "epoch"
    save_every: Interval = "epoch"
    keep_checkpoints: Count = 2
    report: bool = True
    mlflow: bool | Annotated[str, Field(min_length=1)] = False
    beta: Positive | None = None
    gradient_checkpointing: bool = False
    engine: Literal["auto", "ddp", "deepspeed"] = "auto"
    zero_stage: Annotated[Count, Field(le=3)] | None = None
    offload: Literal["optimizer", "all"] | None = None
    deepspeed: Path | dict[str, Any] | None = None

    @model_validator(mode="after")
    def _suits_the_optimizer(self) -> Self:
        if self.momentum and self.optimizer != "sgd":
            raise InputError(f"train.momentum belongs to sgd, and train.optimizer is {self.optimizer}. Remove it.")
        if self.betas and self.optimizer not in ("adamw", "lion"):
            raise InputError(f"train.betas belong to adamw and lion, not to {self.optimizer}. Remove them.")
        return self


class Cluster(Settings):
    workers: Whole | tuple[Count, Count] | None = None
    device: Literal["auto", "cpu", "gpu"] = "auto"
    cpus_per_worker: Positive | None = None
    max_restarts: Whole = 10

    @field_validator("workers")
    @classmethod
    def _rising(cls, workers: Any) -> Any:
        if isinstance(workers, tuple) and workers[0] > workers[1]:
            raise ValueError("expected [fewest, most]")
        return workers


class Tune(Settings):
    """A search over the job's other keys. `scarabs train` passes it over."""

    space: dict[str, Any] | None = None
    trials: Count | None = None
    minutes: Positive | None = None
    metric: str | None = None
    searcher: Literal["random", "grid", "optuna"] = "random"
    scheduler: Literal["asha", "none"] | None = "asha"
    concurrent: Count | None = None
    gpus_per_trial: Annotated[Positive, Field(le=1)] = 1.0


class Job(Settings):
    """Everything that `scarabs.train` needs. Takes the keys of a job file, and raises `InputError` for a bad one."""

    task: str
    output_dir: Path | None = None
    seed: Annotated[Whole, Field(lt=2**63)] = 2025
    overwrite: bool = False
    code: Annotated[list[Path], BeforeValidator(as_list)] = Field(default_factory=list)
    data: Data
    model: Model = Field(default_factory=Model)
    train: Train = Field(default_factory=Train)
    cluster: Cluster = Field(default_factory=Cluster)
    tune: Tune = Field(default_factory=Tune)

    def __init__(self, /, **keys: Any) -> None:
        plugins.import_code(keys.get("code") or [])  # it may register the task
        if (own := plugins.TASKS.get(str(keys.get("task")))) and isinstance(train := keys.get("train") or {}, Mapping):
            keys["train"] = {**train, **{key: value for key, value in own.defaults.items() if train.get(key) is None}}
        try:
            super().__init__(**keys)
        except ValidationError as error:
            raise explain(error, Job) from None

    @field_validator("model", "train", "cluster", "tune", mode="before")
    @classmethod
    def _empty_section(cls, section: Any) -> Any:
        return {} if section is None else section

    @model_validator(mode="after")
    def _suits_the_task(self) -> Self:
        if self.task not in (known := [*TASKS, *plugins.TASKS]):
            raise InputError(f"Unknown task {quoted(self.task)}. {suggestion(self.task, known, 'tasks')}")
        task_rules(self.task)(self)
        return self

    @property
    def is_language(self) -> bool:
        return self.task in LANGUAGE_TASKS

    @property
    def starts_from_folder(self) -> bool:
        return is_path(self.model.name or "") if self.task in PRETRAINED_TASKS else is_folder_name(self.model.name)

    @property
    def needs_code(self) -> list[str]:
        """The names of the user's own task and model."""
        return [self.task] * (self.task in plugins.TASKS) + [str(self.model.name)] * (self.model.name in plugins.MODELS)

    def to_dict(self) -> dict[str, Any]:
        """The job as plain nested values. Tables given in memory are passed through, not copied."""
        keys = self.model_dump(mode="json", exclude={"data": set(SPLITS), "tune": True})
        if self.tune.model_fields_set:  # its space may hold Ray Tune's own objects
            keys["tune"] = {key: value for key, value in self.tune if key in self.tune.model_fields_set}
        features = {name: kind.model_dump(mode="json", exclude_none=True) for name, kind in self.data.features.items()}
        sources = {split: getattr(self.data, split) for split in SPLITS}
        keys["data"] = {**sources, **keys["data"], "features": features}
        return keys

    def updated(self, **changes: Any) -> "Job":
        """A checked copy. A mapping changes some keys of a section; any other value replaces a top-level key."""
        keys = self.to_dict()
        for name, change in changes.items():
            keys[name] = {**keys.get(name, {}), **change} if isinstance(change, Mapping) else change
        return Job(**keys)
