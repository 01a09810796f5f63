"""Refusing a key that has no effect on its job, given the job's other keys, its files and its features.

`rules.py` refuses the keys that a task never takes. These checks are no part of `Job`, since a job is validated again
whenever a default is filled in, and a search may draw a value that only some of its trials use.

A value that asks for what happens anyway, such as a default or `train.id_dropout=0` without ids, is never refused.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from scarabs.core import plugins
from scarabs.core.console import warn
from scarabs.core.errors import InputError, quoted
from scarabs.core.job import Job, Reading
from scarabs.core.settings import features
from scarabs.core.zoo import ZOO, complete_config
from scarabs.core.zoo.idle import idle_settings
from scarabs.data.formats.file import File
from scarabs.data.formats.sentences import Sentences
from scarabs.data.formats.text import TextFile
from scarabs.data.formats.workbook import Sheet
from scarabs.data.source import Source, every_source
from scarabs.pretrained.heads import ENCODER
from scarabs.pretrained.model_source import PretrainedTask
from scarabs.pretrained.unused_config import idle_entries
from scarabs.tables.parts import architecture
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks.checks import LABEL_KINDS
from scarabs.training.tasks.loading import task_class

Sources = Mapping[str, Sequence[Source]]
Reasons = Iterator[tuple[str, str]]  # a dotted key, and why it has no effect

# A run's job.yaml has a value for each of these, and hardly any other job has them all.
_ALWAYS_WRITTEN = ("max_grad_norm", "schedule", "warmup_steps", "plateau_patience", "early_stopping", "metric")
_FILLED_IN = ("train.plateau_patience", "train.metric", "train.id_dropout")
_TABLE_TASKS = (*LABEL_KINDS, "retrieval")
_WITH_LABELS = ("text_classification", "text_matching", "token_classification", "image_classification")


def refuse_idle_keys(
    job: Job, sources: Sources, origin: Origin | None, continues: bool, settled: Job | None = None, steps: int = 0
) -> None:
    """Called before the data is prepared, and again with the `settled` job and the run's length in `steps`.

    A run that `continues`, and a job.yaml that a run wrote, only get a warning: they must train as they did.
    """
    is_recorded = continues or is_written_out(job)
    if is_recorded and settled is None:
        return
    for key, reason in idle_keys(job, sources, origin, settled, steps).items():
        if not is_recorded:
            raise InputError(f"{key} has no effect: {reason}. Remove it.")
        warn(f"{key} has no effect: {reason}.")


def idle_keys(job: Job, sources: Sources, origin: Origin | None, settled: Job | None, steps: int) -> dict[str, str]:
    """The keys that the job states to no effect, each with the reason."""
    unread = dict([*_of_the_loop(settled or job, steps), *_of_the_rows(job, origin), *_of_the_files(sources)])
    if settled and job.task in _TABLE_TASKS and settled.data.features:
        unread |= _of_the_vocabularies(settled)
    idle = {key: reason for key, reason in unread.items() if _is_stated(job, key)}
    idle |= _of_the_columns(job)
    if job.task in _TABLE_TASKS:
        idle |= _of_the_features(job, origin, settled)
        idle |= _of_a_table_model(job, origin, settled)
    elif job.model.config and not origin and issubclass(kind := task_class(job.task), PretrainedTask):
        named = kind.named(settled or job)
        has_towers = job.model.two_towers or job.model.pooling or job.train.loss
        entries = idle_entries(replace(named, head=ENCODER) if has_towers else named, kind.model_of(job)[1])
        idle |= {f"model.config.{key}": reason for key, reason in entries}
    if job.task == "dpo":
        rates = [
            key for key, rate in job.model.config.items() if rate and key.endswith(("dropout", "pdrop", "layerdrop"))
        ]
        idle |= {f"model.config.{key}": "dpo turns the model's dropout off" for key in rates}
    if job.model.name in plugins.MODELS and job.task in _WITH_LABELS:
        idle |= _of_an_own_classifier(job)
    return idle


def is_written_out(job: Job) -> bool:
    return all(getattr(job.train, key) is not None for key in _ALWAYS_WRITTEN)


def _is_stated(job: Job, key: str) -> bool:
    """Whether the user, and not scarabs or their task's defaults, has moved a key off its default."""
    section, name = key.split(".")
    settings = getattr(job, section)
    default = type(settings).model_fields[name].get_default(call_default_factory=True)
    if section == "train" and job.task in plugins.TASKS:
        default = plugins.TASKS[job.task].defaults.get(name, default)
    is_filled_in = key in _FILLED_IN and is_written_out(job)
    value = getattr(settings, name)
    is_off = not value and name not in Reading.model_fields
    return value != default and not is_off and not is_filled_in


def _of_the_loop(job: Job, steps: int) -> Reasons:
    data, train = job.data, job.train
    if data.valid is None and not data.holds_out:
        reason = "data.valid_fraction is 0, so there are no validation rows"
        for key in ("metric", "min_gain", "plateau_factor", "plateau_patience"):
            yield f"train.{key}", reason
        # An interval as long as the run says not to evaluate along the way.
        if train.eval_every != "epoch" and train.eval_every < steps:
            yield "train.eval_every", reason
        if data.test is None:
            yield "train.metrics", f"{reason}, and no data.test either"
    elif train.schedule not in (None, "plateau"):
        for key in ("plateau_factor", "plateau_patience"):
            yield f"train.{key}", f"it belongs to train.schedule=plateau, and the schedule is {train.schedule}"
        if train.early_stopping == 0:
            yield "train.min_gain", "it belongs to train.early_stopping and train.schedule=plateau, and both are off"


def _of_the_rows(job: Job, origin: Origin | None) -> Reasons:
    data = job.data
    if data.valid is not None:
        yield "data.valid_fraction", "the validation rows are those of data.valid"
    if not origin:
        yield "data.grow_vocabulary", "it appends to a trained model's vocabularies, and model.name names none"
    if job.task not in _TABLE_TASKS and not data.split_by:
        yield "data.day_first", "the job reads no column as a time"
    if data.mix and len(data.mix) == 1:
        yield "data.mix", "data.train has only one entry"


def _of_the_files(sources: Sources) -> Reasons:
    opened = [source.words if isinstance(source, Sentences) else source for source in every_source(sources)]
    files = [source for source in opened if isinstance(source, File)]
    sheets = [file for file in files if isinstance(file, Sheet)]
    texts = [file for file in files if isinstance(file, TextFile) and not isinstance(file, Sheet)]
    delimited = [file for file in texts if file.is_delimited]
    acts_on: dict[str, tuple[str, Sequence[Source]]] = {
        "format": ("files", files),
        "encoding": ("text files", texts),
        "sheet": ("workbooks", sheets),
        **dict.fromkeys(("delimiter", "quotes"), ("CSV and TSV files", delimited)),
        **dict.fromkeys(("decimal", "column_names", "header_line"), ("CSV files and workbooks", [*delimited, *sheets])),
    }
    for key, (what, concerned) in acts_on.items():
        if not concerned:
            yield f"data.{key}", f"it is for {what}, and the job has none"


def _of_an_own_classifier(job: Job) -> Reasons:
    from scarabs.models.own_config import means

    for key in job.model.config:
        if means(key, "num_labels"):
            yield f"model.config.{key}", "the model's outputs follow the task and its labels"


def _of_the_columns(job: Job) -> Reasons:
    roles = job.data.columns
    if "label" in roles and "score" in roles:
        yield "data.columns.score", "data.columns.label names what is learnt"


def _of_the_vocabularies(settled: Job) -> Reasons:
    """A settled feature has a `min_count` exactly if it has a vocabulary."""
    counts = [count for feature in settled.data.features.values() if (count := getattr(feature, "min_count", None))]
    if not counts:
        for key in ("data.min_count", "data.grow_vocabulary", "train.id_dropout"):
            yield key, "no column has a vocabulary"
    elif settled.data.min_count not in counts:
        if settled.starts_from_folder and not settled.data.grow_vocabulary:
            yield "data.min_count", "the trained model's vocabularies stay as they are without data.grow_vocabulary"
        else:
            yield "data.min_count", "every column with a vocabulary has a min_count of its own"


def _of_the_features(job: Job, origin: Origin | None, settled: Job | None) -> Reasons:
    for name, feature in job.data.features.items():
        stated = feature.model_dump(exclude_defaults=True)
        if isinstance(feature, features.Timestamp) and feature.format:
            for key in ("day_first", "serial_days"):
                if stated.get(key):
                    yield f"data.features.{name}.{key}", "its format says how a time is read"
        if isinstance(feature, features.Text) and feature.normalize is False:
            yield f"data.features.{name}.normalize", "a text's words are always read in one spelling"
        if origin and settled and (inherited := settled.data.features.get(name)):
            for key in ("min_count", "max_size"):
                if key in stated and stated[key] != getattr(inherited, key, None):
                    reason = "the trained model's vocabulary stays as it is without data.grow_vocabulary"
                    yield f"data.features.{name}.{key}", reason


def _of_a_table_model(job: Job, origin: Origin | None, settled: Job | None) -> Reasons:
    if origin and not (settled and settled.data.features):  # the rest of its config is not known yet
        return
    if (name := architecture(job, origin)) in plugins.MODELS:  # only its own code knows what it reads
        return
    config, defaults = complete_config(name, (settled or job).model.config), complete_config(name, {})
    idle = idle_settings(name, config)
    columns = settled.data.features if settled else {}
    if name == "dlrm" and columns and not any(map(_has_dense_values, columns.values())):
        idle["bottom_units"] = "no column has numbers for the bottom network to read"
        if not config["hidden_units"]:
            idle |= dict.fromkeys(("dropout", "batch_norm"), "the model has no hidden layer")
    for key, reason in idle.items():
        if key in job.model.config and config[key] not in (defaults[key], []):
            yield f"model.config.{key}", reason
    if ZOO[name].group == "sequence":
        yield from _pooling_of_histories(job, columns, name, config)


def _has_dense_values(feature: features.Feature) -> bool:
    if isinstance(feature, features.Timestamp):
        return bool(feature.timeline)
    if isinstance(feature, features.Object):
        return bool(feature.numbers)
    return isinstance(feature, features.Number | features.Integer | features.Vector)


def _pooling_of_histories(job: Job, columns: Mapping[str, Any], model: str, config: Mapping[str, Any]) -> Reasons:
    chosen = None if config["histories"] is None else [name for names in config["histories"] for name in names]
    for name, feature in job.data.features.items():
        if isinstance(feature, features.Sequence) and feature.pooling != "mean":
            is_history = name in chosen if chosen else isinstance(columns.get(feature.share or ""), features.Category)
            if is_history:
                yield f"data.features.{name}.pooling", f"{model} reads the history {quoted(name)} step by step"
