"""A job: its sections, which `scarabs.core.settings` defines, checked together against the task."""

import os
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from scarabs.core import plugins
from scarabs.core.errors import InputError, listed, quoted, suggestion
from scarabs.core.location import Location, as_location, with_locations
from scarabs.core.settings.base import Path, Settings, Whole, as_list, explain
from scarabs.core.settings.cluster import Cluster, Tune
from scarabs.core.settings.data import IN_MEMORY, SPLITS, Data, Join, Ranking, Reading
from scarabs.core.settings.events import Past
from scarabs.core.settings.keys import MAY_CHANGE, Key, keys_in
from scarabs.core.settings.model import Generation, Lora, Model
from scarabs.core.settings.train import Interval, Train
from scarabs.core.task_registry import (
    DEFAULT_NEXT_ITEM_MODEL,
    DEFAULT_ZOO_MODELS,
    LANGUAGE_TASKS,
    PRETRAINED_TASKS,
    TASKS,
    new_task,
)
from scarabs.core.zoo import ZOO, complete_config

__all__ = [
    "IN_MEMORY",
    "SPLITS",
    "Cluster",
    "Data",
    "Generation",
    "Interval",
    "Job",
    "Join",
    "Lora",
    "Model",
    "Path",
    "Ranking",
    "Reading",
    "Train",
    "Tune",
    "is_folder_name",
    "is_path",
    "with_side_tables",
]


def with_side_tables(join: Any, change: Callable[[Any], Any]) -> Any:
    """`data.join` with each entry's `table` changed. What is not of the expected form stays as it is."""
    if isinstance(join, Mapping):
        return {**join, "table": change(join["table"])} if "table" in join else join
    return [with_side_tables(entry, change) for entry in join] if isinstance(join, list | tuple) else join


def _with_locations(key: str, value: Any, is_searched: bool = False) -> Any:
    """Other keys stay as they are, since a column's name may look like a URI."""
    if key == "tune.space":
        return _with_locations("", value, is_searched=True)
    if key == "data.join" and not is_searched:
        return with_side_tables(value, lambda table: _with_locations("data.train", table))
    if key == "data.vectors" and isinstance(value, Mapping) and not is_searched:
        return {name: as_location(path) for name, path in value.items()}
    if key in location_keys():
        if is_searched:
            return with_locations(value)
        is_paths = isinstance(value, list | tuple) and any(isinstance(item, str) for item in value[:1])
        return list(map(as_location, value)) if is_paths else as_location(value)
    if key in ("", "data", "model", "train", "tune") and isinstance(value, Mapping):
        return {name: _with_locations(f"{key}.{name}".lstrip("."), inner, is_searched) for name, inner in value.items()}
    # A search may also choose among whole sections.
    return with_locations(value) if is_searched and key.endswith((".choice", ".grid", ".grid_search")) else value


def is_folder_name(name: str | None) -> bool:
    """Whether a tabular job's `model.name` is a path, not the name of an architecture."""
    return name is not None and name not in ZOO and ("/" in name or os.path.isdir(name))


def is_path(name: str) -> bool:
    """Whether a transformers model's name is a path, once the job's paths are absolute. A hub id has a slash too."""
    return name.startswith("/") or "://" in name


class Job(Settings):
    """Everything that `scarabs.train` needs. Takes the keys of a job file, and raises `InputError` for a bad one."""

    task: str
    """[`ctr`, `tabular_classification`, `tabular_regression`](labels.md), [`retrieval`](retrieval.md), [`pretrain`,
    `sft`](language-models.md), [`dpo`, `kto`, `reward`, `grpo`](post-training.md), [a task on text](text.md),
    [`image_classification`](images.md), or [your own](extending.md)."""
    output_dir: Annotated[Path | None, Key(may_change=True, location="path")] = None
    """[The run's folder](jobs.md#a-runs-folder). Unset: `runs/TASK-HASH`, which is the same each time for the same
    job."""
    seed: Annotated[Whole, Field(lt=2**63)] = 2025
    """Seeds the initial weights, the shuffling, dropout and the validation split."""
    overwrite: Annotated[bool, MAY_CHANGE] = False
    """Replaces the run in `output_dir` instead of [resuming it](resuming.md)."""
    code: Annotated[list[Path], BeforeValidator(as_list), Key(may_change=True, location="path")] = Field(
        default_factory=list
    )
    """Python files that register [your own models, metrics, callbacks or tasks](extending.md)."""
    data: Data
    """[The input files and their columns](#data)."""
    model: Model = Field(default_factory=Model)
    """[The model](#model)."""
    train: Train = Field(default_factory=Train)
    """[The optimizer, the run's length, logging and saving](#train)."""
    cluster: Annotated[Cluster, MAY_CHANGE] = Field(default_factory=Cluster)
    """[The workers](#cluster)."""
    tune: Annotated[Tune, MAY_CHANGE] = Field(default_factory=Tune)
    """[A hyperparameter search](#tune)."""

    def __init__(self, /, **keys: Any) -> None:
        keys = _with_locations("", keys)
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
        if self.task in DEFAULT_ZOO_MODELS:  # before the task is imported, so that a misspelt setting is instant too
            self._check_zoo_model()
        new_task(self.task).check_job(self)
        return self

    def _check_zoo_model(self) -> None:
        name, is_retrieval = self.zoo_model, self.task == "retrieval"
        if name in ZOO and ZOO[name].is_retrieval != is_retrieval:
            models = [other for other, entry in ZOO.items() if entry.is_retrieval]
            fix = f"Choose one of {listed(models)}." if is_retrieval else "Set task=retrieval, or choose another."
            raise InputError(f"model.name is {name}, which is not a model for the task {self.task}. {fix}")
        if not is_folder_name(name):
            complete_config(name, self.model.config)

    @property
    def zoo_model(self) -> str:
        data = self.data
        needs_towers = data.user_features or data.weight or data.past not in (None, Past())
        if self.task == "retrieval" and "time" in data.columns and not needs_towers:
            return self.model.name or DEFAULT_NEXT_ITEM_MODEL
        # A job file from when DeepFM was every table's default may have settings that only it takes.
        if DEFAULT_ZOO_MODELS[self.task] == "tabm" and self.model.config.keys() & {"batch_norm", "weighted_products"}:
            return self.model.name or "deepfm"
        return self.model.name or DEFAULT_ZOO_MODELS[self.task]

    def is_default(self, key: str) -> bool:
        """For a key of a section, such as `train.beta`."""
        section, name = key.split(".")
        settings = getattr(self, section)
        kind: type = type(settings)
        return getattr(settings, name) == _default(kind, name)

    @property
    def is_language(self) -> bool:
        return self.task in LANGUAGE_TASKS

    @property
    def starts_from_folder(self) -> bool:
        return is_path(self.model.name or "") if self.task in PRETRAINED_TASKS else is_folder_name(self.model.name)

    @property
    def needs_code(self) -> list[str]:
        """The names of the user's own task and model."""
        names = [self.task] if self.task in plugins.TASKS else []
        if self.model.name in plugins.MODELS:
            names.append(str(self.model.name))
        return names

    def to_dict(self) -> dict[str, Any]:
        """The job as plain nested values. Tables given in memory are passed through, not copied."""
        keys = self.model_dump(mode="json", exclude={"data": set(SPLITS), "tune": True})
        if self.tune.model_fields_set:  # its space may hold Ray Tune's own objects
            keys["tune"] = {key: value for key, value in self.tune if key in self.tune.model_fields_set}
        features = {name: kind.model_dump(mode="json", exclude_none=True) for name, kind in self.data.features.items()}
        sources = {split: getattr(self.data, split) for split in SPLITS}
        joins = [
            {"table": join.table, **join.model_dump(mode="json", exclude_defaults=True)} for join in self.data.join
        ]
        keys["data"] = {**sources, **keys["data"], "features": features, "join": joins}
        for section, _, name in (key.rpartition(".") for key in location_keys()):  # the dump has lost their secrets
            if isinstance(value := getattr(getattr(self, section) if section else self, name), Location):
                (keys[section] if section else keys)[name] = value
        return keys

    def updated(self, **changes: Any) -> "Job":
        """A checked copy. A mapping changes some keys of a section; any other value replaces a top-level key."""
        keys = self.to_dict()
        for name, change in changes.items():
            keys[name] = {**keys.get(name, {}), **change} if isinstance(change, Mapping) else change
        return Job(**keys)


@cache
def _default(section: type[Settings], name: str) -> Any:
    """pydantic reads the signature of a default's factory each time, which would be most of the time to check a job."""
    return section.model_fields[name].get_default(call_default_factory=True)


def location_keys(kind: str | None = None) -> list[str]:
    """The keys that may hold a URI, and so its secrets; or those with one kind of `Key.location`."""
    return [name for name, key in keys_in(Job).items() if key.location and kind in (None, key.location)]
